"""A loop of the user's own resets the units that it has chosen."""

import chex
import jax
import numpy as np
import optax
import pytest

import cbopt
from tests.plasticity import reference
from tests.plasticity.networks import KEY, eager, mlp, noise_like

PARAMS, UNITS = mlp((4, 6, 5, 3))
RNG = np.random.default_rng(0)
FRESH, MU, NU = noise_like(PARAMS, RNG), noise_like(PARAMS, RNG), noise_like(PARAMS, RNG)
NU = jax.tree.map(np.square, NU)
DEAD = np.arange(6) == 2
ADAM = optax.adam(0.1)


def test_weights_moments_anchors_and_ages_follow():
    tx = cbopt.l2_init(eager(ADAM, UNITS), strength=0.1)
    state = optax.tree.set(tx.init(PARAMS), mu=MU, nu=NU)
    aged = {key: x._replace(age=x.age + 7) for key, x in state.inner_state.stacks.items()}
    state = state._replace(inner_state=state.inner_state._replace(stacks=aged))
    reset = jax.jit(lambda *args: cbopt.reset_units(tx, *args, UNITS, {"h0": DEAD}, **options))
    options = {"key": KEY, "fresh": FRESH}
    params, state = reset(PARAMS, state)

    drawn, zeroed = reference.reset_entries(UNITS, PARAMS, {"h0": DEAD, "h1": np.zeros(5, bool)})
    expected = {k: np.where(drawn[k], FRESH[k], x) * ~zeroed[k] for k, x in PARAMS.items()}
    chex.assert_trees_all_equal(params, state.anchor, expected)
    cleared = {k: x * ~(drawn[k] | zeroed[k]) for k, x in MU.items()}
    chex.assert_trees_all_equal(optax.tree.get(state, "mu"), cleared)
    nu = optax.tree.get(state, "nu")
    np.testing.assert_allclose(nu["w1"][2], NU["w1"][~DEAD].mean(0), rtol=1e-5)
    ages = {name: group.age.tolist() for name, group in cbopt.report(state).items()}
    assert ages == {"h0": [7, 7, 0, 7, 7, 7], "h1": [7] * 5}


def test_each_run_of_a_vmap_draws_its_own_units_with_the_layers_spread():
    params, units = mlp((2000, 6, 3))

    def reset(key, mask):
        return cbopt.reset_units(ADAM, params, ADAM.init(params), units, {"h0": mask}, key=key)[0]

    masks = np.stack([DEAD, DEAD, DEAD & False])
    new = jax.jit(jax.vmap(reset))(jax.random.split(KEY, 3), masks)
    np.testing.assert_array_equal((new["w0"] != params["w0"]).any(1), masks)
    np.testing.assert_array_equal(~new["w1"].any(2), masks)
    np.testing.assert_allclose(new["w0"][:2, :, 2].std(1), 2000**-0.5, rtol=0.05)
    assert abs(np.corrcoef(new["w0"][:2, :, 2])[0, 1]) < 0.1


FROZEN = optax.chain(ADAM, optax.freeze({path: path == "w1" for path in PARAMS}))


def traced(tx, chosen):
    return jax.eval_shape(
        lambda: cbopt.reset_units(tx, PARAMS, tx.init(PARAMS), UNITS, chosen, key=KEY)
    )


@pytest.mark.parametrize(
    ("tx", "chosen", "message"),
    [
        (ADAM, DEAD, "must map some of the groups"),
        (ADAM, {"h9": DEAD}, "no group 'h9'"),
        (ADAM, {"h0": [2]}, r"mask of bools with the shape \(6,\).*For indices"),
        (FROZEN, {"h0": DEAD}, "the optimizer freezes it"),
        (optax.flatten(ADAM), {"h0": DEAD}, "cannot be matched"),
    ],
)
def test_bad_input(tx, chosen, message):
    with pytest.raises(ValueError, match=message):
        traced(tx, chosen)


def test_ages_that_cannot_follow_are_refused_and_the_remedy_works():
    members = optax.clip(1.0), eager(ADAM, UNITS)
    with pytest.raises(ValueError, match=r"hides it.*cbopt.chain"):
        traced(optax.chain(*members), {"h0": DEAD})
    chex.assert_trees_all_equal_shapes(traced(cbopt.chain(*members), {"h0": DEAD})[0], PARAMS)
