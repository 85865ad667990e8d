"""Stacks and slices change what a reset costs, and nothing that it does."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Axis, Units
from cbopt.plasticity import stacking
from tests.contract import ROUTES, assert_close, random_like, stepper
from tests.marks import few
from tests.plasticity.networks import KEY, eager, mlp, random_activations

ADAM = cbopt.adam(0.01)


def blocks(layers):
    """Equal residual blocks, each with two heads of eight entries."""
    shapes = {"in": (4, 16), "bias": (16,), "out": (16, 4)}
    params = {f"{name}{i}": np.zeros(s, "f4") for name, s in shapes.items() for i in range(layers)}
    units = {
        f"h{i}": Units(
            *([Axis(f"{n}{i}", a, block=8)] for n, a in (("in", 1), ("out", 0), ("bias", 0)))
        )
        for i in range(layers)
    }
    return random_like(params), units


# A utility that would go wrong if it saw a stack, and one with noise.
OWN = {
    "utility": lambda outgoing, gradient, noise: (
        jnp.abs(outgoing - outgoing.mean()) * gradient + noise
    )
}
CASES = {
    "heads in turns": (
        blocks(3),
        lambda u: eager(ADAM, u, replacement_rate=0.2, sample_every=2, **OWN),
    ),
    "anchors": (mlp((8,) * 6), lambda u: cbopt.l2_init(eager(ADAM, u), strength=0.1)),
    "sgd": (mlp((8,) * 6), lambda u: eager(optax.sgd(0.1), u, fresh=mlp((8,) * 6, 1)[0])),
    "rates": (
        mlp((8,) * 6),
        lambda u: eager(cbopt.adafactor(), u, replacement_rate={"*": 0.1, "h1": 0.3}),
    ),
    "redo": (
        mlp((8,) * 6),
        lambda u: cbopt.redo(cbopt.rewind(ADAM), u, key=KEY, threshold=0.8, replace_every=2),
    ),
}


def trained(name, route):
    (params, units), build = CASES[name]
    tx = build(units)
    step = jax.jit(lambda *args, **extra: ROUTES[route](tx, *args, **extra))
    state, rng = tx.init(params), np.random.default_rng(0)
    for seed in range(8):
        extra = {} if "heads" in name else {"activations": random_activations(params, rng)}
        params, state = step(params, state, random_like(params, seed), **extra)
    assert all(group.replacements > 0 for group in cbopt.report(state).values())
    return params, state


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "route"),
    few(
        [
            ("heads in turns", "step"),
            ("anchors", "update"),
            ("sgd", "update"),
            ("rates", "step"),
            ("redo", "step"),
        ]
    ),
)
def test_stacks_and_slices_give_what_masks_on_single_tensors_give(name, route, monkeypatch):
    stacked = trained(name, route)
    with monkeypatch.context() as all_large:
        all_large.setattr(stacking, "MOST_ENTRIES", 0)
        sliced = trained(name, route)
    monkeypatch.setattr(stacking, "is_whole", lambda *_: False)
    single = trained(name, route)
    assert_close(stacked, single)
    assert_close(sliced, single)


def exported(tx, params, route="step", **extra):
    """The main function of a step for GPUs, with all that it calls."""
    step = jax.jit(lambda *args: ROUTES[route](tx, *args, **extra))
    export = jax.export.export(step, platforms=["cuda"])
    return export(params, jax.eval_shape(tx.init, params), params).mlir_module()


def test_depth_adds_no_sort_and_no_conditional():
    def counts(layers):
        params, units = blocks(layers)
        text = exported(eager(ADAM, units, utility="gradient"), params)
        return [text.count(f"stablehlo.{name}") for name in ("case", "sort", "reduce")]

    assert counts(2) == counts(6)


CLIP = optax.clip_by_global_norm(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("row", "build", "sums"),
    [
        ("adamw", lambda _: cbopt.adamw(0.1, state_dtype=jnp.bfloat16, rounding="stochastic"), 0),
        ("l2_init", lambda _: cbopt.l2_init(cbopt.adamw(0.1, clip=CLIP), strength=0.1), 3),
        ("continual_backprop", lambda units: eager(ADAM, units, sample_every=8), 0),
        ("plastic", lambda _: cbopt.plastic(ADAM), 1),  # of the output layer
        ("plastic", lambda units: cbopt.plastic(ADAM, units, key=KEY), 1),
    ],
)
def test_a_quiet_step_on_a_gpu_is_as_the_manual_says(row, build, sums, route, monkeypatch):
    """Conditionals that every step meets, and sums over three matrices before their one pass."""
    page = (Path(__file__).resolve().parents[2] / "docs/performance.md").read_text()
    table = page.partition("| Conditionals through `update` | Through `step` |")[2]
    cells = re.search(rf"^\| `{row}`[^|]*\| (\d) \| (\d) \| (\d)", table, re.MULTILINE).groups()
    monkeypatch.setenv("CBOPT_CPU_KERNELS", "0")
    params, units = mlp((150,) * 4)
    activations = dict.fromkeys(units, jnp.ones((1, 150)))
    text = exported(build(units), params, route, activations=activations)
    outermost = re.findall(r"^    %.*", text.partition("func.func private")[0], re.MULTILINE)
    assert sum("stablehlo.case" in line for line in outermost) == int(cells[route == "step"])
    assert sum("stablehlo.reduce" in x and "(tensor<150x150x" in x for x in outermost) == sums
    assert sums // 3 == int(cells[2])


def test_plastic_writes_out_no_updates():
    params, _ = mlp((200,) * 4)
    step = stepper(
        tx := cbopt.plastic(optax.adam(0.1), key=KEY), {}, ROUTES["update"], donate_argnums=(0, 1)
    )
    compiled = step.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < params["w1"].nbytes
