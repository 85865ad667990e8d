"""With its settings, cbopt is burn_dragon's continual backprop on BDH's shared latents."""

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import Axis, Units
from tests.marks import few
from tests.plasticity.networks import KEY, ROUTES, noise_like, resets, stepper
from tests.plasticity.reference import AdamW

HEADS, WIDTH, LATENTS = 2, 4, 48
SHAPES = {
    "encoder": (HEADS, WIDTH, LATENTS),
    "encoder_v": (HEADS, WIDTH, LATENTS),
    "decoder": (HEADS * LATENTS, WIDTH),
    "time_decay": (HEADS, LATENTS),
    "embedding": (7, WIDTH),
}
UNITS = {
    "latents": Units(
        incoming=[Axis("encoder", 2), Axis("encoder_v", 2)],
        outgoing=[Axis("decoder", 0)],
        attached=[Axis("time_decay", 1)],
    )
}
SETTINGS = {"utility": "centered", "bias_correction": False, "moments": "zero"}


def statement(params, fresh, batches, learning_rates, *, rate, maturity, every, power):
    """Yields the parameters and the replaced slots after each step."""
    p = {path: np.array(x, float) for path, x in params.items()}
    adam, budget = AdamW(p, eps=1e-5, weight_decay=0.01), 0.0
    age, a, z = np.zeros((3, LATENTS))
    for n, ((grads, y), lr) in enumerate(zip(batches, learning_rates, strict=True), 1):
        adam.step(p, grads, lr)
        age += 1
        if n % 8 == 0:
            a = 0.99 * a + 0.01 * y.mean((0, 1, 2))
            z = 0.99 * z + 0.01 * np.abs(y).mean((0, 1, 2))
        eligible, slots = np.flatnonzero(age >= maturity), []
        if n % every == 0 and len(eligible):
            budget += rate * (0.5 * lr / 0.01) ** power * len(eligible) * every
            incoming = np.abs(p["encoder"]).sum((0, 1)) + np.abs(p["encoder_v"]).sum((0, 1))
            outgoing = np.abs(p["decoder"]).reshape(HEADS, LATENTS, WIDTH).sum((0, 2))
            score = np.maximum(0, z - np.abs(a)) * outgoing / np.maximum(incoming, 1e-6)
            slots = sorted(eligible, key=lambda j: score[j])[: int(budget)]
            budget -= len(slots)
        for j in slots:
            for path in ("encoder", "encoder_v", "time_decay"):
                p[path][..., j] = fresh[path][..., j]
                adam.m[path][..., j] = adam.v[path][..., j] = 0
            for tensors in (p, adam.m, adam.v):
                tensors["decoder"][j::LATENTS] = 0
            age[j] = a[j] = z[j] = 0
        yield p, sorted(slots)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("signed", "rate", "maturity", "every", "power"),
    few([(False, 1e-2, 100, 64, 1.0), (True, 2e-2, 20, 16, 2.0)], 1, pytest.mark.slow),
)
def test_200_steps_match_numpy(route, signed, rate, maturity, every, power):
    rng = np.random.default_rng(0)
    fresh = params = noise_like({k: np.zeros(s, np.float32) for k, s in SHAPES.items()}, rng, 0.02)
    latents = rng.normal(size=(200, 2, HEADS, 3, LATENTS)).astype(np.float32)
    batches = [(noise_like(params, rng), y if signed else np.maximum(y, 0)) for y in latents]
    schedule = optax.linear_schedule(0.01, 0.005, 200)
    tx = cbopt.continual_backprop(
        cbopt.adamw(schedule, eps=1e-5, weight_decay=0.01),
        UNITS,
        key=KEY,
        replacement_rate=cbopt.schedules.lr_coupled(rate, schedule, 0.01, 0.5, power),
        maturity_steps=maturity,
        replace_every=every,
        sample_every=8,
        fresh=fresh,
        **SETTINGS,
    )
    options = {"rate": rate, "maturity": maturity, "every": every, "power": power}
    expected = statement(params, fresh, batches, np.linspace(0.01, 0.005, 201)[:-1], **options)
    step, state = stepper(tx, route), tx.init(params)
    for (grads, y), (expected_params, slots) in zip(batches, expected, strict=True):
        params, state = step(params, state, grads, activations={"latents": y})
        assert np.flatnonzero(resets(state)["latents"]).tolist() == slots
        chex.assert_trees_all_close(params, expected_params, atol=5e-6, rtol=1e-5)
    assert cbopt.report(state)["latents"].replacements > 10


@pytest.mark.parametrize(
    ("shape", "axis", "size", "slot", "cleared"),
    [
        ((2, 2, 3), 2, 3, 1, [1, 4, 7, 10]),
        ((6, 4), 0, 3, 1, [4, 5, 6, 7, 16, 17, 18, 19]),
        ((3, 4), 1, 4, 2, [2, 6, 10]),
    ],
)
def test_a_slot_is_cleared_in_every_head(shape, axis, size, slot, cleared):
    values = np.arange(1, np.prod(shape) + 1, dtype=np.float32)
    params = {"in": jnp.ones(size), "out": values.reshape(shape)}
    units = {"slots": Units([Axis("in", 0)], [Axis("out", axis)])}
    options = {"replacement_rate": 1.5 / size, "maturity_steps": 1, "moments": "zero"}
    tx = cbopt.continual_backprop(optax.sgd(0.0, 0.9), units, key=KEY, **options)
    h = jnp.ones((1, size)).at[0, slot].set(0)
    new, state = stepper(tx)(params, tx.init(params), params, activations={"slots": h})
    expected = np.where(np.isin(np.arange(values.size), cleared), 0, values)
    np.testing.assert_array_equal(new["out"].ravel(), expected)
    np.testing.assert_array_equal(state.inner_state[0].trace["out"].ravel(), expected)


def test_half_the_learning_rate_and_half_the_scale_give_a_quarter_of_the_budget():
    params = {path: jnp.ones(shape) for path, shape in SHAPES.items()}
    rate = cbopt.schedules.lr_coupled(1 / LATENTS, 5e-4, 1e-3, group_scale=0.5)
    options = {"replacement_rate": rate, "maturity_steps": 1, "utility": "weight"}
    tx = cbopt.continual_backprop(optax.sgd(5e-4), UNITS, key=KEY, **options)
    _, state = stepper(tx)(params, tx.init(params), params)
    assert state.groups["latents"].budget == pytest.approx(0.25, abs=1e-6)
