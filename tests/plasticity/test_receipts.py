"""A method notices at run time that its updates are rescaled, and takes nothing else for that."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt.plasticity import stacking
from tests.plasticity.networks import KEY, eager, mlp

PARAMS, UNITS = mlp((4, 8, 3))
STEPS, REMEDY = 24, "rescales them.*inner optimizer.*cbopt.chain"
RNG = np.random.default_rng(0)
GRADS = {p: RNG.normal(size=(STEPS, *x.shape)).astype(np.float32) for p, x in PARAMS.items()}
PLASTIC = cbopt.plastic(optax.adam(0.1), key=KEY)


def trained(tx, rate=1.0, edit=lambda params, _: params, dtype=jnp.float32, grads=GRADS):
    """The last state, and `updates_rescaled` after each step. The loop scales the updates."""

    def step(run, given):
        updates, state = tx.update(given[0], run[1], run[0])
        params = optax.apply_updates(run[0], optax.tree.scale(given[1], updates))
        flag = cbopt.diagnostics.summary(state=state)["updates_rescaled"]
        return (edit(params, given[2]), state), flag

    params, grads = optax.tree.cast((PARAMS, grads), dtype)
    given = grads, jnp.broadcast_to(rate, STEPS), jnp.arange(STEPS)
    (_, state), flags = jax.lax.scan(step, (params, tx.init(params)), given)
    return state, flags


def test_a_learning_rate_in_the_loop_is_noticed_before_any_reset_is_due():
    tx = cbopt.continual_backprop(optax.identity(), UNITS, key=KEY, utility="gradient")
    state, flags = trained(tx, -3e-3)
    assert flags.tolist() == [0] * 5 + [1] * (STEPS - 5)
    for read in (cbopt.report, lambda state: cbopt.diagnostics.summary(state=state)):
        with pytest.warns(UserWarning, match=REMEDY):
            read(state)


@pytest.mark.slow
def test_each_run_is_judged_for_as_long_as_it_is_rescaled():
    rates = np.ones((5, STEPS), np.float32)
    rates[1], rates[2, 8:16], rates[3, 8:11], rates[4] = 2.0, 0.5, 0.5, 0.0
    _, flags = jax.vmap(lambda rate: trained(PLASTIC, rate))(rates)
    found = [np.flatnonzero(x).tolist() for x in flags]
    assert found == [[], [*range(5, STEPS)], [13, 14, 15, 16], [], []]


@pytest.mark.slow
def test_outside_jit_the_update_warns():
    tx = cbopt.rewind(optax.identity())
    params, state = PARAMS, tx.init(PARAMS)
    with jax.disable_jit(), pytest.warns(UserWarning, match=REMEDY):
        for index in range(6):
            updates, state = tx.update({p: x[index] for p, x in GRADS.items()}, state, params)
            params = optax.apply_updates(params, optax.tree.scale(-0.1, updates))


def each(edit):
    return lambda params, step: {
        path: edit(x, PARAMS[path].astype(x.dtype), step) for path, x in params.items()
    }


EDITS = {
    "loaded": each(lambda x, first, step: jnp.where(step % 3 == 0, first, x)),
    "projected": each(lambda x, *_: x / jnp.linalg.norm(x)),
    "decayed": each(lambda x, *_: 0.9 * x),
    "clipped": each(lambda x, *_: x.at[..., 0].max(0).at[..., 0].min(0.05)),
    "pruned": each(lambda x, *_: x.at[..., 1].set(0)),
    "looked ahead": each(lambda x, first, step: jnp.where(step % 2, (first + x) / 2, x)),
    "stored narrow": each(lambda x, *_: x.astype(jnp.bfloat16).astype(x.dtype)),
}
# Steady gradients line the updates up with the weights and with all that an edit does to them.
STEADY = {path: np.broadcast_to(x[0], x.shape) for path, x in GRADS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_edits_of_the_weights_raise_no_alarm(dtype):
    def flags(index, grads):
        edit = lambda *given: jax.lax.switch(index, [*EDITS.values()], *given)  # noqa: E731
        return trained(PLASTIC, edit=edit, dtype=dtype, grads=grads)[1]

    run = jax.jit(flags)
    alarms = [name for i, name in enumerate(EDITS) for x in (GRADS, STEADY) if run(i, x).any()]
    assert alarms == []


def sweep(name, *values):
    return pytest.param(*values, id=name, marks=pytest.mark.sweep)


WITH_NANS = GRADS | {"w0": np.where(np.arange(STEPS)[:, None, None] % 2, np.nan, GRADS["w0"])}
NARROW = {"dtype": jnp.bfloat16}


@pytest.mark.parametrize(
    ("tx", "options"),
    [
        sweep("resets", eager(optax.adam(0.1), UNITS, utility="gradient"), {}),
        sweep("MultiSteps", optax.MultiSteps(PLASTIC, 2), {}),
        sweep("apply_if_finite", optax.apply_if_finite(PLASTIC, 9), {"grads": WITH_NANS}),
        sweep("bfloat16", cbopt.plastic(optax.adam(1e-3), key=KEY), NARROW),
        sweep("stochastic rounding", cbopt.plastic(cbopt.adam(0.1), key=KEY), NARROW),
        sweep("ema", cbopt.chain(PLASTIC, optax.ema(0.9), optax.scale(0.5)), {}),
    ],
)
def test_sound_pipelines_raise_no_alarm(tx, options):
    assert not trained(tx, **options)[1].any()


@pytest.mark.sweep
def test_bfloat16_hides_no_learning_rate():
    tx = cbopt.plastic(optax.scale_by_adam(), key=KEY)
    assert trained(tx, -0.01, dtype=jnp.bfloat16)[1][-1]


def test_a_split_matrix_gives_the_sample_of_a_whole_one(monkeypatch):
    tx, params = cbopt.rewind(optax.identity()), {"w": jnp.arange(48.0).reshape(3, 16)}
    whole = jax.jit(lambda: tx.init(params).receipt.samples)()
    monkeypatch.setattr(stacking, "is_whole", lambda *_: False)
    split = jax.jit(lambda: tx.init(params).receipt.samples)()
    assert whole.tolist() == split.tolist() == [[*range(0, 16, 2)]] * 2
