"""Split MNIST in its three scenarios: cbopt, the published rules, and the published figures.

    python -m benchmarks.split_mnist --data FOLDER

The protocol, strengths and figures are those of Hsu et al., Re-evaluating continual learning
scenarios (2018). The figures hold only for MNIST, at the default size.

It has run only on Fashion-MNIST, with --side 14 --width 100 --seeds 2. There cbopt at its defaults
was close to each published rule, except that with shared outputs SI kept 93.5% and "path" 78.0%.
SI's strength was tuned for that scenario.
"""

import argparse
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import cbopt
from benchmarks.keeping import published, streams
from cbopt.comparison.seeds import keys, mean_and_error
from cbopt.comparison.tables import markdown
from cbopt.suite import images

SCENARIOS, EPOCHS, BATCH, MEMORY = ("task", "domain", "class"), 4, 128, 1100
# Each rule's name, setting in each scenario, and accuracy ± standard deviation there.
RULES = {
    "adam": ("Adam", (0, 0, 0), ("93.5 ± 2.0", "55.2 ± 1.4", "19.7 ± 0.1")),
    "ewc": ("Online EWC", (400, 700, 100), ("98.0 ± 1.1", "57.3 ± 1.4", "19.8 ± 0.0")),
    "si": ("SI", (300, 3000, 600), ("98.6 ± 0.5", "64.8 ± 3.1", "19.7 ± 0.1")),
    "replay": ("Replay", (MEMORY,) * 3, ("99.4 ± 0.1", "95.2 ± 0.5", "90.8 ± 0.9")),
}
OURS = {
    "adam": published.ADAM,
    "ewc": cbopt.consolidate(published.ADAM),
    "si": cbopt.consolidate(published.ADAM, importance="path"),
    "replay": published.ADAM,
}


def read(folder, part, side):
    def array(kind, rank):
        if not (found := sorted(folder.expanduser().glob(f"{part}-{kind}*idx{rank}-ubyte*"))):
            raise ValueError(f"{folder}: it holds no {part}-{kind}-idx{rank}-ubyte[.gz]")
        return images._read_idx(found[0], rank)

    x, y = array("images", 3) / np.float32(255), array("labels", 1).astype(np.int32)
    if side == 32:
        x = np.pad(x, ((0, 0), (2, 2), (2, 2)))
    else:
        x = np.asarray(jax.image.resize(x, (len(x), side, side), "linear"))
    return (x.reshape(len(x), -1) - 0.1) / 0.2752, y


def split(x, y, scenario, is_test=False):
    """Five tasks. An example may use the outputs from `low` up to `high`."""
    for task in range(5):
        low, high = {"task": (2 * task, 2 * task + 2), "domain": (0, 2)}.get(
            scenario, (0, 10 if is_test else 2 * task + 2)
        )
        own = y // 2 == task
        facts = {"low": low, "high": high, "task": task, "shares": scenario == "class"}
        labels = y[own] % 2 if scenario == "domain" else y[own]
        yield {"x": x[own], "y": labels} | {k: np.full(own.sum(), v) for k, v in facts.items()}


def logits(params, batch):
    # With one output layer, a replayed example faces the new classes too.
    high, outputs = jnp.where(batch["shares"], batch["high"].max(), batch["high"]), jnp.arange(10)
    is_allowed = (batch["low"][:, None] <= outputs) & (outputs < high[:, None])
    return jnp.where(is_allowed, streams.logits(params, batch["x"]), -1e9)


@jax.jit
def accuracy(params, batch):
    return 100 * jnp.mean(logits(params, batch).argmax(-1) == batch["y"])


def batches(task, rng):
    count = len(task["y"])
    for _ in range(EPOCHS):
        for chosen in rng.permutation(count)[: count // BATCH * BATCH].reshape(-1, BATCH):
            yield {name: x[chosen] for name, x in task.items()}


def main(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the four MNIST-format files")
    parser.add_argument("--side", type=int, default=32, help="32 pads, and others resize")
    parser.add_argument("--width", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args(argv)
    try:
        train, test = (read(args.data, part, args.side) for part in ("train", "t10k"))
    except ValueError as error:
        parser.error(str(error))
    seeds = tuple(range(1000, 1000 + args.seeds))
    init = functools.partial(streams.network, (args.side**2, args.width, args.width, 10))

    def column(index, scenario):
        tasks, tests = list(split(*train, scenario)), list(split(*test, scenario, is_test=True))

        def stream(seed):
            rng = np.random.default_rng(seed)
            return (batch for task in tasks for batch in batches(task, rng))

        def restated(rule, seed, key):
            setting, rng = RULES[rule][1][index], np.random.default_rng(seed)
            params = published.train(rule, setting, logits, init(key), tasks, batches, rng)
            return np.mean([accuracy(params, own) for own in tests])

        result = cbopt.compare(
            OURS,
            init=init,
            loss=functools.partial(published.cross_entropy, logits),
            score=accuracy,
            higher_is_better=True,
            stream=stream,
            held_out={f"task {task}": own for task, own in enumerate(tests)},
            replay={"replay": MEMORY},
            extra=streams.task_of,
            seeds=seeds,
            every=500,
        )
        for rule, (_, _, figures) in RULES.items():
            theirs = [restated(rule, *own) for own in zip(seeds, keys(seeds)[0], strict=True)]
            for values in (result.summary[rule]["held_out"], np.array(theirs)):
                yield "{:.1f} ± {:.1f}".format(*mean_and_error(values))
            yield figures[index]

    sources = "cbopt", "published rule, run here", "published, on MNIST"
    labels = [f"{name}: {source}" for name, _, _ in RULES.values() for source in sources]
    columns = [list(column(*each)) for each in enumerate(SCENARIOS)]
    print(markdown([["final accuracy (%)", *SCENARIOS], *zip(labels, *columns, strict=True)]))


if __name__ == "__main__":
    main()
