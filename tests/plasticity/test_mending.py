"""A reset leaves the inner optimizer with no memory of the old unit, and with sane steps."""

import re
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.marks import chosen, few
from tests.plasticity.inner_optimizers import LR, OPTIMIZERS, REFUSED
from tests.plasticity.networks import ROUTES, eager, mlp, noise_like, resets, stepper

PARAMS, UNITS = mlp((4, 6, 5))
UNIT = 2
SILENT = {"h0": jnp.ones((1, 6)).at[0, UNIT].set(0)}


def resetting_at(step, inner, units=UNITS, size=6, **options):
    """Replaces the silent unit on that step, and on no other."""
    rate = lambda count: jnp.where(count + 1 == step, 1.5 / size, 0)  # noqa: E731
    return eager(inner, units, replacement_rate=rate, maturity_steps=1, **options)


def own_entries(tree):
    return jnp.concatenate([tree["w0"][:, UNIT], tree["b0"][UNIT, None], tree["w1"][UNIT]])


def without_unit(grads):
    others = SILENT["h0"][0]
    return grads | {
        "w0": grads["w0"] * others,
        "b0": grads["b0"] * others,
        "w1": grads["w1"] * others[:, None],
    }


each_optimizer = pytest.mark.parametrize(
    "name",
    chosen(
        (name for name in OPTIMIZERS if name not in REFUSED),
        "cbopt.adam, amsgrad",
        "cbopt.adafactor",
        "cbopt.lbfgs",
        "optax.partition",
        "optax.contrib.schedule_free",
    ),
)


@pytest.mark.slow
@each_optimizer
def test_the_old_unit_does_not_move_the_new_one(name):
    """After the reset the unit gets no gradient, so only stale state could move it."""
    tx = resetting_at(8, OPTIMIZERS[name]())
    target = noise_like(PARAMS, np.random.default_rng(0), 3.0)

    def body(carry, count):
        params, state = carry

        def loss(params):
            offsets = optax.tree.sub(params, target)
            offsets = optax.tree.where(count > 8, without_unit(offsets), offsets)
            return sum(jnp.sum(jnp.sqrt(1 + x**2)) for x in offsets.values())

        value, grads = jax.value_and_grad(loss)(params)
        extra = {"activations": SILENT}
        if re.search("lbfgs|polyak|momo", name):
            extra |= {"value": value, "grad": grads, "value_fn": loss}
        if "sophia" in name:
            extra["obj_fn"] = loss
        if "dpsgd" in name:
            grads = jax.tree.map(lambda g: g[None], grads)
        params, state = cbopt.step(tx, params, state, grads, **extra)
        return (params, state), (own_entries(params), resets(state)["h0"])

    (params, _), (entries, masks) = jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), jnp.arange(1, 17))
    chex.assert_tree_all_finite(params)
    assert np.argwhere(masks).tolist() == [[7, UNIT]]
    assert not entries[7, -5:].any()
    if name == "optax.noisy_sgd":
        return  # its noise moves every weight
    assert np.abs(entries[7:, -5:]).max() < 1e-6
    # Weight decay may shrink the fresh weights, but nothing may turn them.
    kept = entries[-1, :4] / entries[7, :4]
    np.testing.assert_allclose(kept, kept[0], rtol=1e-4)
    assert 0.9 < kept[0] < 1 + 1e-4


@pytest.mark.parametrize("name", REFUSED)
def test_state_that_cannot_be_mended_is_refused_with_a_remedy(name):
    remedy = "undo every reset. Use another" if "lookahead" in name else "Pass moments='keep'"
    with pytest.raises(ValueError, match=remedy):
        eager(OPTIMIZERS[name](), UNITS).init(PARAMS)


@pytest.mark.slow
@each_optimizer
def test_a_new_unit_steps_like_its_peers(name):
    """The old unit is dead, so a second moment that is kept, or cleared, gives far larger steps."""
    params, units = mlp((32, 6, 32))
    tx = resetting_at(301, OPTIMIZERS[name](), units)
    signs = jax.tree.map(jnp.sign, noise_like(params, np.random.default_rng(0)))

    def body(carry, count):
        before = optax.tree.scale(1 - 2 * (count // 3 % 2), without_unit(signs))
        grads = optax.tree.where(count > 301, signs, before)
        grads = jax.tree.map(lambda g: g[None], grads) if "dpsgd" in name else grads
        extra = {"value": 1e4} if re.search("polyak|momo", name) else {}
        extra |= {"obj_fn": lambda p: optax.tree.norm(p, squared=True)} if "sophia" in name else {}
        new = cbopt.step(tx, *carry, grads, activations=SILENT, **extra)
        return new, jnp.sqrt(jnp.mean((new[0]["w1"] - carry[0]["w1"]) ** 2, 1))

    if "lbfgs" in name:
        pytest.skip("it has no step size of its own for an entry")
    # A second run starts anew with the gradients that follow the reset.
    counts = jnp.stack([jnp.arange(1, 322), jnp.arange(302, 623)])
    sizes, anew = jax.lax.map(lambda c: jax.lax.scan(body, (params, tx.init(params)), c)[1], counts)
    fresh, own, peers = anew[:20, 0].max(), sizes[301:, UNIT].max(), sizes[301:, 0].max()
    if name == "optax.optimistic_gradient_descent":
        # Its step is η(2g − the previous g), and a new unit's previous g is zero.
        np.testing.assert_allclose(sizes[301:304, UNIT], [2 * LR, LR, LR], rtol=1e-4)
    else:
        assert 0 < own <= 1.5 * max(fresh, peers)


def test_keep_accepts_such_state():
    tx = resetting_at(1, OPTIMIZERS["optax.flatten"](), moments="keep")
    params, _ = stepper(tx)(PARAMS, tx.init(PARAMS), PARAMS, activations=SILENT)
    assert not params["w1"][UNIT].any()


def test_the_manual_lists_every_optimizer():
    page = (Path(__file__).parents[2] / "docs/pipelines.md").read_text()
    names = {re.split(r"[.]", name.partition(",")[0])[-1] for name in OPTIMIZERS}
    assert {name for name in names if f"`{name}`" not in page} == set()


def step_sizes_after_reset(inner, moments, noisy):
    """The reset unit's RMS step, over that of a fresh optimizer given the same gradients."""
    params, units = mlp((64, 6, 64))
    tx, late = resetting_at(4000, inner, units, moments=moments), 4000

    def run(tx, counts):
        def body(carry, count):
            key = jax.random.key(count)
            grads = optax.tree.random_like(key, params) if noisy else optax.tree.ones_like(params)
            new = cbopt.step(tx, *carry, grads, activations=SILENT)
            return new, jnp.sqrt(jnp.mean(own_entries(optax.tree.sub(new[0], carry[0])) ** 2))

        return jax.lax.scan(body, (params, tx.init(params)), counts)[1]

    counts = jnp.arange(late + 100)
    fresh = run(optax.with_extra_args_support(inner), counts[late:])
    return run(tx, counts)[late:].max() / fresh.max()


@pytest.mark.parametrize("adam", [cbopt.adam, optax.adam])
@pytest.mark.parametrize("noisy", [False, True])
@pytest.mark.slow
def test_a_late_reset_takes_no_step_larger_than_a_fresh_adams(adam, noisy):
    assert step_sizes_after_reset(adam(1e-3), "typical", noisy) <= 1.02


@pytest.mark.slow
def test_zeroed_moments_overshoot():
    # The peak of (1 - 0.9^t) / sqrt(1 - 0.999^t) is 6.57, and the bias correction leaves 0.991.
    assert step_sizes_after_reset(optax.adam(1e-3), "zero", False) == pytest.approx(6.51, rel=0.01)


def before_and_after(inner, route="step", **options):
    grads = noise_like(PARAMS, np.random.default_rng(0))
    tx = resetting_at(1, inner, **options)
    _, plain = stepper(inner)(PARAMS, inner.init(PARAMS), grads)
    params, state = stepper(tx, route)(PARAMS, tx.init(PARAMS), grads, activations=SILENT)
    return plain, state.inner_state, params


def made_typical(x, axis):
    x = np.moveaxis(np.array(x), axis, 0)
    x[UNIT] = np.delete(x, UNIT, 0).mean(0)
    return np.moveaxis(x, 0, axis)


@pytest.mark.parametrize(
    ("name", "own", "shared"),
    few(
        [
            (
                "optax.amsgrad",
                lambda s: [(s[0].nu_max["w0"], 1), (s[0].nu["w1"], 0)],
                lambda s: s[0].nu["b1"],
            ),
            (
                "cbopt.adam, amsgrad",
                lambda s: [(s.nu_max["w1"], 0), (s.nu["b0"], 0)],
                lambda s: s.count,
            ),
            (
                "optax.adagrad",
                lambda s: [(s[0].sum_of_squares["w0"], 1)],
                lambda s: s[0].sum_of_squares["b1"],
            ),
            ("cbopt.adagrad", lambda s: [(s.sum_of_squares["w0"], 1)], lambda s: s.count),
            ("cbopt.rmsprop", lambda s: [(s.nu["w0"], 1)], lambda s: s.count),
            ("cbopt.lamb", lambda s: [(s.nu["w0"], 1)], lambda s: s.count),
            ("cbopt.adan", lambda s: [(s.nu["w0"], 1)], lambda s: s.count),
            (
                "optax.sm3",
                lambda s: [(s[0].mu["w0"][1], 0), (s[0].mu["w1"][0], 0)],
                lambda s: s[0].mu["w0"][0],
            ),
            (
                "optax.adafactor, factored",
                lambda s: [(s[0].v_col["w0"], 0), (s[0].v_col["w1"], 0), (s[0].v["b0"], 0)],
                lambda s: s[0].v_row,
            ),
            (
                "cbopt.adafactor",
                lambda s: [(s.nu_col["w0"], 1), (s.nu_row["w1"], 0), (s.nu["b0"], 0)],
                lambda s: (s.nu_row["w0"], s.nu_col["w1"]),
            ),
        ],
        2,
        pytest.mark.slow,
    ),
)
def test_second_moments_become_typical(name, own, shared):
    plain, mended, _ = before_and_after(OPTIMIZERS[name]())
    for (before, axis), (after, _) in zip(own(plain), own(mended), strict=True):
        np.testing.assert_allclose(after, made_typical(before, axis), rtol=1e-5)
    chex.assert_trees_all_close(shared(plain), shared(mended), rtol=1e-6)


def test_zero_means_the_initial_value():
    _, mended, _ = before_and_after(optax.adagrad(0.1), moments="zero")
    np.testing.assert_array_equal(own_entries(mended[0].sum_of_squares), np.float32(0.1))


@pytest.mark.parametrize("route", ROUTES)
def test_a_copy_of_the_weights_follows_even_if_moments_are_kept(route):
    inner = optax.contrib.schedule_free_adamw(0.01)
    plain, mended, params = before_and_after(inner, route, moments="keep")
    np.testing.assert_allclose(own_entries(mended.z), own_entries(params), atol=1e-7)
    chex.assert_trees_all_close(plain.base_optimizer_state, mended.base_optimizer_state, rtol=1e-6)


def test_unknown_state_made_from_the_weights_takes_its_init_on_the_new_ones():
    doubling = optax.GradientTransformation(
        lambda params: optax.tree.scale(2, params), lambda grads, state, params=None: (grads, state)
    )
    plain, mended, params = before_and_after(doubling)
    np.testing.assert_allclose(own_entries(mended), 2 * own_entries(params), rtol=1e-6)
    chex.assert_trees_all_equal(without_unit(plain), without_unit(mended))
