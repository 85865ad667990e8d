"""Finds, observes and resets the units of other people's architectures, and checks the result.

Run as `python -m benchmarks.third_party`. It prints each model's coverage, and fails if a
group is unsound or less than 95% of a model's hidden features are covered. Masks and counts come
from the parameters' shapes and the formula of `Axis`, not from what `find_units` reports.
"""

import argparse
import re
import sys

import jax
import numpy as np
import optax

import cbopt
from benchmarks.third_party_models import MODELS
from cbopt._core.paths import leaves_by_path, replace_leaves
from tests.units.checks import entries, prediction, reset_effects, rewritten

WEIGHT = re.compile(r"/(kernel|weight|weight_[ih]h|w|w_[ih])$")
SCALE = re.compile(r"/(scale|weight)$")
LEAST_COVERAGE = 0.95
TRIES = 6


def drawn(shapes, rng):
    """Parameters of which none is zero, so that every fresh weight could reach the output."""

    def draw(path, shape):
        noise = rng.normal(size=shape).astype("f")
        if len(shape) == 1:
            return noise / 10 + bool(SCALE.search(path))
        return noise if "embed" in path else noise * (max(shape) / noise.size) ** 0.5 / 2

    leaves = leaves_by_path(shapes).items()
    return replace_leaves(shapes, {path: draw(path, leaf.shape) for path, leaf in leaves})


def hidden_features(model, params, units):
    """How many output features of hidden layers are computed by a unit, and how many there are."""
    covered = total = 0
    for path, weight in leaves_by_path(params).items():
        is_hidden = not any(part in path for part in model.not_hidden.split())
        if WEIGHT.search(path) and weight.ndim > 1 and is_hidden:
            reset = np.zeros(weight.shape, bool)
            for group in units.values():
                for axis in (axis for axis in group.incoming if axis.path == path):
                    stack = [weight.shape[a] for a in axis.stack]
                    reset |= entries(axis, weight.shape, np.ones((*stack, group.size), bool))
            features = np.moveaxis(reset, model.output_axis, 0)
            covered += sum(feature.all() for feature in features)
            total += len(features)
    return covered, total


def leaks(fn, params, x, units, rng):
    for name, group in units.items():
        for _ in range(TRIES):  # A draw of which all units are dead shows nothing.
            leak, unguarded = reset_effects(fn, params, x, group, rng)
            if leak or unguarded:
                break
        if leak or not unguarded:
            yield f"fresh weights of {name} move the output by {leak}, and by {unguarded} if read"


def faults(model, params, units, rng):
    fn, x = jax.jit(model.fn), model.x
    exact = units.without(*units.inexact)
    yield from leaks(fn, params, x, exact, rng)

    rates = {group.kind: 0.5 for group in exact.values()}  # Heads are spared unless named.
    options = {"replacement_rate": rates, "maturity_steps": 1, "key": jax.random.key(0)}
    tx = cbopt.continual_backprop(optax.sgd(0.0), exact, **options)

    @jax.jit
    def observe_and_reset(params, state):
        output, stats = cbopt.observe(model.fn, units)(params, x)
        activations = {name: stats[name] for name in exact}
        return output, stats, cbopt.step(tx, params, state, params, activations=activations)

    state, waiting = jax.jit(tx.init)(params), set(exact)
    for _ in range(TRIES):  # Small groups take turns.
        output, stats, (new, state) = observe_and_reset(params, state)
        silenced = params
        for name, report in cbopt.report(state).items():
            reset = np.asarray(report.reset)
            waiting -= {name} if reset.any() else set()
            silenced = rewritten(silenced, exact[name].outgoing, reset, np.zeros)
        if change := np.abs(prediction(fn(new, x)) - prediction(fn(silenced, x))).max():
            yield f"a reset differs from silencing its units by {change}"
        if not waiting:
            break
    yield from (f"no unit of {name} was reset" for name in sorted(waiting))
    if not np.allclose(prediction(output), prediction(fn(params, x)), atol=1e-5):
        yield "observe changes the output"
    for name, sums in stats.items():
        if not (sums.count.all() and sums.abs_sum.any() and np.isfinite(sums).all()):
            yield f"observe saw nothing of {name}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of the models' names; by default all")
    parser.add_argument("--show", action="store_true", help="print what was found in each")
    args = parser.parse_args()
    print("| Package | Architecture | Kinds | Groups | Hidden features | Covered |")
    print("|---|---|---|---|---|---|")
    failures = []
    for (package, name), build in MODELS.items():
        if args.names and not any(part in name for part in args.names):
            continue
        model, rng = build(), np.random.default_rng(0)
        params = drawn(model.params, rng)
        units = cbopt.find_units(model.fn, params, model.x)
        covered, total = hidden_features(model, params, units)
        kinds = ", ".join(sorted({group.kind for group in units.values()}))
        row = (package, name, kinds, len(units), total, f"{covered / total:.1%}")
        print(f"| {' | '.join(map(str, row))} |", flush=True)
        if args.show:
            print(units)
        failures += [f"{name}: {fault}" for fault in faults(model, params, units, rng)]
        if covered < LEAST_COVERAGE * total:
            failures.append(f"{name}: only {covered} of {total} hidden features are covered")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
