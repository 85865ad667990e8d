"""State that cbopt does not know is recognised by its behaviour, registered, or refused."""

from typing import NamedTuple

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.marks import few
from tests.plasticity.networks import KEY, eager, mlp, noise_like, stepper
from tests.plasticity.test_mending import (
    PARAMS,
    SILENT,
    UNIT,
    UNITS,
    before_and_after,
    made_typical,
    own_entries,
    resetting_at,
)


class AdamState(NamedTuple):
    """The name is cbopt's, and the fields mean the opposite of cbopt's."""

    count: jax.Array
    nu: dict
    mu: dict


@flax.struct.dataclass
class Moments:
    t: jax.Array
    first: dict
    second: dict


def disguised_adam(pack, unpack, learning_rate=0.01):
    adam = optax.adamw(learning_rate)

    def update(grads, state, params=None):
        inner = (optax.ScaleByAdamState(*unpack(state)), optax.EmptyState(), optax.EmptyState())
        updates, inner = adam.update(grads, inner, params)
        return updates, pack(*inner[0])

    return optax.GradientTransformation(lambda params: pack(*adam.init(params)[0]), update)


DISGUISES = {
    "a misleading name": (AdamState, tuple),
    "a dataclass": (Moments, lambda s: (s.t, s.first, s.second)),
    "a dict": (lambda *s: dict(zip("tmv", s, strict=True)), lambda s: [s[k] for k in "tmv"]),
}


@pytest.mark.parametrize("name", few(DISGUISES))
def test_adam_in_disguise_is_mended_as_adam(name):
    pack, unpack = DISGUISES[name]
    plain, mended, _ = before_and_after(disguised_adam(pack, unpack))
    (_, _, old), (_, first, second) = unpack(plain), unpack(mended)
    assert not own_entries(first).any() and first["w0"][:, 0].all()
    np.testing.assert_allclose(second["w0"], made_typical(old["w0"], 1), rtol=1e-5)


@pytest.mark.slow
def test_the_probe_works_on_large_models_under_micro_steps_and_with_traced_rates():
    params, units = mlp((300, 6, 20_000))

    def second_moment(learning_rate):
        inner = optax.MultiSteps(disguised_adam(AdamState, tuple, learning_rate), 4)
        tx = resetting_at(4, inner, units)
        run = params, tx.init(params)
        run = jax.lax.fori_loop(
            0, 4, lambda _, run: cbopt.step(tx, *run, params, activations=SILENT), run
        )
        return run[1].inner_state.inner_opt_state.mu["w0"]

    expected = made_typical(0.001 * params["w0"] ** 2, 1)
    np.testing.assert_allclose(jax.jit(second_moment)(0.01), expected, rtol=1e-4)


def test_state_that_depends_on_a_traced_setting_is_not_guessed_at():
    class Mean(NamedTuple):
        mean: dict

    def mended(decay):
        inner = keeping(
            lambda p: Mean(optax.tree.zeros_like(p)),
            lambda s, g: Mean(optax.incremental_update(g, s.mean, 1 - decay)),
        )
        tx = resetting_at(1, inner)
        return cbopt.step(tx, PARAMS, tx.init(PARAMS), PARAMS, activations=SILENT)[1].inner_state

    with pytest.raises(ValueError, match=r"Mean.mean.*is traced.*register_state"):
        jax.eval_shape(mended, 0.75)
    cbopt.extend.register_state(Mean, mean="first_moment")
    mean = jax.jit(mended)(0.75).mean
    assert not own_entries(mean).any() and mean["w0"][0, 0] == PARAMS["w0"][0, 0] / 4


def keeping(init, advance):
    """SGD that also keeps a state."""

    def update(grads, state, params=None):
        return optax.tree.scale(-0.1, grads), advance(state, grads)

    return optax.GradientTransformation(init, update)


def codes(tree):
    return jax.tree.map(lambda x: jnp.round(127 * x / jnp.abs(x).max()).astype(jnp.int8), tree)


@pytest.mark.slow
def test_an_int8_moment_is_cleared():
    inner = keeping(lambda p: optax.tree.zeros_like(p, jnp.int8), lambda _, g: codes(g))
    plain, mended, _ = before_and_after(inner)
    assert own_entries(plain).any() and not own_entries(mended).any()


def test_an_int8_moment_in_blocks_is_refused():
    def blocks(tree):
        return jax.tree.map(lambda x: x.ravel(), tree)

    inner = keeping(
        lambda p: blocks(optax.tree.zeros_like(p, jnp.int8)), lambda _, g: blocks(codes(g))
    )
    with pytest.raises(ValueError, match=r"shape \(24,\) that cannot be matched"):
        eager(inner, UNITS).init(PARAMS)


def test_state_that_ignores_the_gradients_is_left_alone():
    inner = keeping(
        lambda p: (optax.tree.zeros_like(p), jnp.arange(7)),
        lambda state, _: jax.tree.map(lambda x: x + 1, state),
    )
    plain, mended, _ = before_and_after(inner)
    chex.assert_trees_all_equal(plain, mended)


def test_what_fits_no_moment_is_refused_until_it_is_registered():
    class Agreement(NamedTuple):
        runs: dict

    inner = keeping(
        lambda p: Agreement(optax.tree.ones_like(p)),
        lambda s, g: Agreement(jax.tree.map(lambda n, x: n + (x != 0), s.runs, g)),
    )
    with pytest.raises(ValueError, match=r"Agreement.runs responds.*register_state"):
        eager(inner, UNITS).init(PARAMS)
    cbopt.extend.register_state(Agreement, runs="initial")
    _, mended, _ = before_and_after(inner)
    assert (own_entries(mended.runs) == 1).all() and mended.runs["w0"][0, 0] == 2


def test_an_unknown_copy_of_the_weights_follows_resets_and_moves():
    def moving(state, grads):
        return optax.tree.add_scale(state, -0.1, grads)

    inner = keeping(lambda p: jax.tree.map(jnp.copy, p), moving)
    _, mended, params = before_and_after(inner, moments="keep")
    chex.assert_trees_all_close(mended, params, atol=1e-7)
    tx = cbopt.shrink_and_perturb(inner, key=KEY, shrink=0.5, noise_std=0.1)
    params, state = stepper(tx)(PARAMS, tx.init(PARAMS), PARAMS)
    chex.assert_trees_all_close(state.inner_state, params, atol=1e-6)
    constant = keeping(inner.init, lambda state, _: state)
    with pytest.raises(ValueError, match=r"may undo.*'weights' if.*'anchor'"):
        cbopt.shrink_and_perturb(constant, key=KEY, shrink=0.5, noise_std=0.1).init(PARAMS)


@pytest.mark.slow
def test_a_leaf_in_no_group_does_not_block_the_rest():
    params = PARAMS | {"z": jnp.ones(3, jnp.complex64)}
    inner = optax.contrib.split_real_and_imaginary(cbopt.adam(0.01))
    tx = cbopt.l2_init(resetting_at(1, inner), strength=0.1, mask={p: p != "z" for p in params})
    grads = noise_like(params, np.random.default_rng(0))
    new, _ = stepper(tx)(params, tx.init(params), grads, activations=SILENT)
    assert not new["w1"][UNIT].any()
    np.testing.assert_allclose(new["z"], 1 - 0.01 * np.sign(grads["z"].real), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cbopt.extend.register_state(dict, a="shared"), "NamedTuple class or a dataclass"),
        (lambda: cbopt.extend.register_state(Moments, third="shared"), "no field 'third'"),
        (lambda: cbopt.extend.register_state(Moments, first="mean"), "must be one of"),
        (lambda: cbopt.extend.wrap(optax.sgd(1), cbopt.extend.Method), "an instance"),
        (lambda: cbopt.extend.wrap(optax.sgd(1), cbopt.extend.Method()), "inner_state"),
    ],
)
def test_bad_extensions(call, message):
    with pytest.raises(ValueError, match=message):
        call()
