"""In trainers that the user did not write, changing the optimizer's line is enough."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import cbopt
import cbopt.linen
import cbopt.nnx
from cbopt.plasticity.need.outputs import output_paths
from cbopt.units.binding import bind
from tests import contract
from tests.plasticity.networks import KEY, eager, mlp

X = jnp.ones((2, 3))


def network(width, outputs):
    model = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(outputs)])
    params = model.init(KEY, X)
    return model, params, cbopt.find_units(model.apply, params, X)


ACTOR, ACTOR_PARAMS, ACTOR_UNITS = network(4, 2)
CRITIC, CRITIC_PARAMS, CRITIC_UNITS = network(8, 1)
CRITICS = jax.vmap(CRITIC.init, (0, None))(jax.random.split(KEY, 3), X)
TEMPERATURE = {"log_alpha": jnp.zeros(())}
(GROUP,) = ACTOR_UNITS


def method(units, learning_rate=0.01):
    return eager(optax.adam(learning_rate), units, utility="gradient", replacement_rate=0.25)


def trained(tx, params):
    step = jax.jit(lambda state: state.apply_gradients(grads=contract.random_like(params)))
    return step(step(TrainState.create(apply_fn=None, params=params, tx=tx)))


@pytest.mark.slow
def test_one_transformation_serves_actor_stacked_critics_and_temperature():
    tx = method([ACTOR_UNITS, CRITIC_UNITS])
    actor, critics = trained(tx, ACTOR_PARAMS), trained(tx, CRITICS)
    assert cbopt.report(actor)[GROUP].reset.sum() == 1
    reset = cbopt.report(critics)[GROUP].reset
    assert reset.shape == (3, 8) and (reset.sum(1) == 2).all()
    np.testing.assert_array_equal(
        critics.params["params"]["layers_2"]["kernel"][..., 0] == 0, reset
    )
    expected = trained(optax.adam(0.01), TEMPERATURE).params
    chex.assert_trees_all_close(trained(tx, TEMPERATURE).params, expected)


def test_units_of_another_network_are_refused_unless_none_is_listed():
    with pytest.raises(
        ValueError, match=r"was found where.*\(3, 4\).*a list with the units of each"
    ):
        method(ACTOR_UNITS).init(CRITIC_PARAMS)
    with pytest.raises(ValueError, match="no leaf"):
        method([ACTOR_UNITS, CRITIC_UNITS]).init({"other": CRITIC_PARAMS})
    expected = trained(optax.adam(0.01), CRITIC_PARAMS).params
    chex.assert_trees_all_close(
        trained(method([ACTOR_UNITS, None]), CRITIC_PARAMS).params, expected
    )


@pytest.mark.parametrize("width", [4, 8])
def test_a_deeper_critic_gets_its_own_units_and_output_layer(width):
    critic = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(1)])
    params = jax.eval_shape(critic.init, KEY, X)
    units = cbopt.find_units(critic.apply, params, X)
    for listed in ([ACTOR_UNITS, units], [units, ACTOR_UNITS]):
        assert list(bind(listed, params)) == list(units)
        assert output_paths(params, listed) == {f"params/layers_4/{x}" for x in ("kernel", "bias")}
    assert bind([ACTOR_UNITS, None], params) == {}


def test_declared_units_that_fit_alike_are_refused():
    params, units = mlp()
    first, second = ({name: units[name]} for name in units)
    assert list(bind([first, units], params)) == list(units)
    with pytest.raises(ValueError, match="nothing shows which is meant"):
        bind([first, second], params)


def plastic(learning_rate, units=ACTOR_UNITS):
    return cbopt.plastic(optax.adam(learning_rate), units, key=KEY)


@pytest.mark.slow
def test_plastic_under_inject_hyperparams_and_without_params():
    expected = trained(plastic(0.01), ACTOR_PARAMS).params
    injected = optax.inject_hyperparams(lambda learning_rate: plastic(learning_rate))(0.01)
    kept = cbopt.keep_params(plastic(0.01))
    forgetful = optax.GradientTransformation(kept.init, lambda g, s, _: kept.update(g, s))
    for tx in (injected, forgetful):
        contract.assert_close(trained(tx, ACTOR_PARAMS).params, expected)
    with pytest.raises(ValueError, match=r"cbopt.keep_params\(tx\)"):
        plastic(0.01).update(ACTOR_PARAMS, plastic(0.01).init(ACTOR_PARAMS))


def test_keep_params_follows_resets():
    kept = cbopt.keep_params(method(ACTOR_UNITS))
    forgetful = optax.GradientTransformation(kept.init, lambda g, s, _: kept.update(g, s))
    state = trained(forgetful, ACTOR_PARAMS)
    assert cbopt.report(state)[GROUP].replacements == 1
    chex.assert_trees_all_equal(state.opt_state.params, state.params)


@pytest.mark.sweep
def test_plastic_takes_every_tree_of_an_agent():
    tx = plastic(0.01, [ACTOR_UNITS, CRITIC_UNITS])
    for params in (CRITICS, TEMPERATURE):  # in two steps it has no cause to act
        contract.assert_close(trained(tx, params).params, trained(optax.adam(0.01), params).params)


@pytest.mark.sweep
def test_plastic_in_nnx():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), nnx.relu, nnx.Linear(4, 2, rngs=rngs))
    contract.check_nnx(plastic(0.01, cbopt.find_units(lambda m: m(X), model)), model)


@pytest.mark.slow
def test_the_trainers_of_cbopt_take_the_tuned_route():
    tx, rngs = cbopt.adam(0.01), nnx.Rngs(0)
    model = nnx.Linear(200, 200, rngs=rngs)
    params = nnx.to_pure_dict(nnx.state(model))
    expected = optax.apply_updates(params, tx.update(params, tx.init(params))[0])

    state = cbopt.linen.TrainState.create(apply_fn=None, params=params, tx=tx)
    linen_step = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    contract.assert_close(linen_step(state).params, expected)

    @jax.jit
    def nnx_step(model, optimizer):
        model, optimizer = nnx.clone((model, optimizer))
        optimizer.update(model, nnx.state(model))
        return model, optimizer

    optimizer = cbopt.nnx.Optimizer(model, tx, wrt=nnx.Param)
    new, stepped = nnx_step(model, optimizer)
    contract.assert_close(nnx.state(new), expected)
    assert stepped.step[...] == stepped.opt_state.count[...] == 1
    for program in (linen_step.lower(state), nnx_step.lower(model, optimizer)):
        assert ("cbopt_step" in program.as_text()) == cbopt.cpu_kernels()


def test_the_linen_state_overwrites_fp8_scales_as_flax_does():
    params = {"params": TEMPERATURE, "_overwrite_with_gradient": {"scale": jnp.ones(1)}}
    ours, theirs = (
        kind.create(apply_fn=None, params=params, tx=optax.adam(0.1)).apply_gradients(
            grads=contract.random_like(params)
        )
        for kind in (cbopt.linen.TrainState, TrainState)
    )
    contract.assert_close(ours, theirs)
