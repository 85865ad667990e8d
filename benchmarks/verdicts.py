"""Which measures tell that a network has lost plasticity: python -m benchmarks.verdicts --data DIR

Networks are taken from runs on the suite's problems: early, midway and late; with the plain
optimizer, with a tenth of its learning rate, and with L2 Init. Each then learns two more tasks with
a new plain optimizer, beside a fresh network. It has lost plasticity if it does over 10% worse, and
has kept it if it does at most 3% worse. Those in between are left out.
"""

import argparse
import json
from itertools import chain
from pathlib import Path

import jax
import numpy as np
from scipy import stats
from tqdm import tqdm

import cbopt
from benchmarks import harness
from cbopt.demo import methods
from cbopt.health import verdicts
from cbopt.suite import catalogue

RUNS = (("backprop", 1.0), ("backprop", 0.1), ("l2_init", 1.0))
WAYS = ("alone", "with earlier", "and fresh")
LOST, KEPT = 0.10, 0.03


def networks(name, data, seeds):
    loaded = catalogue.load(name, data if "images" in str(catalogue.SUITE[name].data) else None, {})
    problem, tasks, rate = (
        loaded.problem,
        loaded.settings["tasks"],
        loaded.settings["learning_rate"],
    )

    def trainer(label, share):
        method = methods.parse(label, loaded.settings["optimizer"], rate)
        return method.trainer(problem, seeds, learning_rate=share * rate)

    trial = Trial(loaded, trainer("backprop", 1.0))
    stops = max(1, tasks // 10), tasks // 2, tasks - 2
    for label, share in RUNS:
        own = trainer(label, share)
        run = own.start()
        for index in range(1, max(stops) + 1):
            run = own._learn(run, loaded.data, index - 1)[0]
            if index in stops:
                yield from trial(run["params"], index)


class Trial:
    """For each seed: how much worse than a fresh network it learns, and what a probe finds."""

    def __init__(self, loaded, plain, tasks=2, is_direct=True):
        self.loaded, self.plain, self.tasks, self.of_fresh = loaded, plain, tasks, {}
        self.start, self.fresh = plain.start()["params"], plain.start(1)["params"]

        def probe(each):
            params, start, fresh, x = each
            model = lambda params, x: loaded.problem.network.apply(params, x)[0]  # noqa: E731
            return cbopt.probe(model, params, x, earlier=start, fresh=fresh if is_direct else None)

        self.probes = jax.jit(lambda *each: jax.lax.map(probe, each))

    def __call__(self, params, index):
        if index not in self.of_fresh:
            self.of_fresh[index] = self._next_tasks(self.fresh, index)[0]
        metric, x = self._next_tasks(params, index)
        sign = 1 if self.loaded.problem.higher_is_better else -1
        gaps = sign * (1 - metric / self.of_fresh[index])
        series = self.probes(params, self.start, self.fresh, x)._series()
        for gap, health in zip(gaps, series, strict=True):
            saturated = float(health.outputs["output"]["saturated"])
            yield {"gap": float(gap), "evidence": health._evidence(), "output": saturated}

    def _next_tasks(self, params, first):
        run, metrics, inputs = self.plain.start() | {"params": params}, [], []
        for index in range(first, first + self.tasks):
            run, metric, x = self.plain._learn(run, self.loaded.data, index)
            metrics.append(metric)
            inputs.append(x[:, :512])
        return np.sum(metrics, 0), inputs[0]


def signs(network):
    """Each candidate measure, such that more is worse."""
    keys = ("dormant", "dead", "saturated", "rank_kept", "weight_growth")
    layers, refit = network["evidence"]
    found = {key: verdicts.worst(layers, key, key == "rank_kept")[0] for key in keys}
    own, fresh = (1 - refit[key] for key in ("unfitted", "unfitted_fresh"))
    others = {"saturated outputs": network["output"], "direct test": -own / fresh}
    return found | {"rank_kept": -found["rank_kept"]} | others


def verdict(network, way):
    layers, refit = network["evidence"]
    ratios = ("rank_kept", "weight_growth") if way == "alone" else ()
    layers = {
        name: {key: x for key, x in measures.items() if key not in ratios}
        for name, measures in layers.items()
    }
    return verdicts.judge(layers, refit if way == "and fresh" else {})


def sides(networks):
    """Those that have lost plasticity, or diverged, and those that have kept it."""
    return [n for n in networks if not n["gap"] <= LOST], [n for n in networks if n["gap"] <= KEPT]


def chances(records):
    lost, kept = ([*map(signs, side)] for side in sides([*chain(*records.values())]))
    rows = []
    for key in lost[0]:
        samples = (
            np.nan_to_num([found[key] for found in side], nan=np.inf) for side in (lost, kept)
        )
        rows.append([key, f"{stats.mannwhitneyu(*samples).statistic / len(lost) / len(kept):.2f}"])
    title = "The chance that a measure is worse in a network that has lost plasticity"
    harness.table(title, ["measure", "chance"], rows)


def count(records, ways=WAYS):
    def cell(networks, way):
        found = [verdict(network, way) for network in networks]
        told = [x.is_losing for x in found if x.can_tell]
        untold = len(found) - len(told)
        return f"{sum(told)} of {len(told)}" + f"; cannot tell {untold}" * bool(untold)

    header = [f"{way}: {what}" for way in ways for what in ("hits", "false alarms")]
    rows = [
        [name, *(cell(side, way) for way in ways for side in sides(networks))]
        for name, networks in (records | {"all": [*chain(*records.values())]}).items()
    ]
    harness.table("Verdicts", ["problem", *header], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="Fashion-MNIST's folder")
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/verdicts"))
    parser.add_argument("--first-seed", type=int, default=0, help="the thresholds are from 100")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    seeds, records = tuple(range(args.first_seed, args.first_seed + 3)), {}
    for name in tqdm(catalogue.CHANGING | catalogue.CONTROLS):
        saved = args.out / f"{name}-{args.first_seed}.json"
        if not saved.exists():
            saved.write_text(json.dumps(list(networks(name, args.data, seeds))))
        records[name] = json.loads(saved.read_text())
    chances(records)
    count(records)


if __name__ == "__main__":
    main()
