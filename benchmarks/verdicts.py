"""Which measures tell that a network has lost plasticity: python -m benchmarks.verdicts --data DIR

Networks are taken from runs on the suite's problems: early, midway and late; with the plain
optimizer, with a tenth of its learning rate, and with L2 Init. Each then learns two more tasks with
a new plain optimizer, beside a fresh network. It has lost plasticity if it does over 10% worse, and
has kept it if it does at most 3% worse. Those in between are left out.
"""

import argparse
import json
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
    """For each network: how much worse than a fresh one it learns, and what a probe finds."""
    loaded = catalogue.load(name, data if "images" in str(catalogue.SUITE[name].data) else None, {})
    problem, tasks, rate = (
        loaded.problem,
        loaded.settings["tasks"],
        loaded.settings["learning_rate"],
    )

    def trainer(label, share):
        method = methods.parse(label, loaded.settings["optimizer"], rate)
        return method.trainer(problem, seeds, learning_rate=share * rate)

    def next_tasks(params, index):
        run = plain.start() | {"params": params}
        run, first, x = plain._learn(run, loaded.data, index)
        return np.asarray(first + plain._learn(run, loaded.data, index + 1)[1]), x[:, :512]

    def probe(each):
        params, start, fresh, x = each
        model = lambda params, x: problem.network.apply(params, x)[0]  # noqa: E731
        return cbopt.probe(model, params, x, earlier=start, fresh=fresh)

    plain, probes = trainer("backprop", 1.0), jax.jit(lambda *each: jax.lax.map(probe, each))
    start, fresh = plain.start()["params"], plain.start(1)["params"]
    stops = {
        stop: next_tasks(fresh, stop)[0] for stop in (max(1, tasks // 10), tasks // 2, tasks - 2)
    }
    for label, share in RUNS:
        own = trainer(label, share)
        run = own.start()
        for index in range(1, max(stops) + 1):
            run = own._learn(run, loaded.data, index - 1)[0]
            if index not in stops:
                continue
            metric, x = next_tasks(run["params"], index)
            worse = (1 - metric / stops[index]) * (1 if problem.higher_is_better else -1)
            for gap, health in zip(
                worse, probes(run["params"], start, fresh, x)._series(), strict=True
            ):
                layers, refit = health._evidence()
                saturated = float(health.outputs["output"]["saturated"])
                yield {"gap": float(gap), "layers": layers, "refit": refit, "output": saturated}


def signs(network):
    """Each candidate measure, such that more is worse."""
    keys = ("dormant", "dead", "saturated", "rank_kept", "weight_growth")
    found = {key: verdicts.worst(network["layers"], key, key == "rank_kept")[0] for key in keys}
    own, fresh = (1 - network["refit"][key] for key in ("unfitted", "unfitted_fresh"))
    others = {"saturated outputs": network["output"], "direct test": -own / fresh}
    return found | {"rank_kept": -found["rank_kept"]} | others


def verdict(network, way):
    ratios = ("rank_kept", "weight_growth") if way == "alone" else ()
    layers = {
        name: {key: x for key, x in measures.items() if key not in ratios}
        for name, measures in network["layers"].items()
    }
    return verdicts.judge(layers, network["refit"] if way == "and fresh" else {}).is_losing


def tables(records):
    labelled = {
        name: [(not n["gap"] <= LOST, n) for n in found if not KEPT < n["gap"] <= LOST]
        for name, found in records.items()
    }
    everything = [pair for pairs in labelled.values() for pair in pairs]
    lost, kept = (
        [signs(n) for is_lost, n in everything if is_lost == flag] for flag in (True, False)
    )
    rows = []
    for key in lost[0]:
        samples = (
            np.nan_to_num([found[key] for found in side], nan=np.inf) for side in (lost, kept)
        )
        rows.append([key, f"{stats.mannwhitneyu(*samples).statistic / len(lost) / len(kept):.2f}"])
    title = "The chance that a measure is worse in a network that has lost plasticity"
    harness.table(title, ["measure", "chance"], rows)

    def counts(pairs):
        for way in WAYS:
            for flag in (True, False):
                flags = [verdict(n, way) for is_lost, n in pairs if is_lost == flag]
                yield f"{sum(flags)} of {len(flags)}"

    header = [f"{way}: {what}" for way in WAYS for what in ("hits", "false alarms")]
    rows = [[name, *counts(pairs)] for name, pairs in (labelled | {"all": everything}).items()]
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
    tables(records)


if __name__ == "__main__":
    main()
