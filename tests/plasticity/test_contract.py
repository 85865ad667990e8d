"""The promises that every cbopt transformation keeps, for the plasticity methods."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import cbopt
from tests import contract
from tests.plasticity.methods import METHODS, acting
from tests.plasticity.networks import KEY, mlp

PARAMS, UNITS = mlp((4, 6, 3))
HIDDEN = jnp.arange(12.0).reshape(2, 6).at[:, 0].set(0)
EXTRA = {"activations": {"h0": HIDDEN}}
# These compile no step, so they are cheap enough for every method.
TRACED = (contract.check_plain_state, contract.check_scan_carry, contract.check_no_rank_promotion)
# These try the plumbing that all methods share, so one method of each kind will do.
SHARED = (contract.check_wrappers, contract.check_train_state)
KINDS = ("plastic", "continual_backprop", "l2_init", "trac", "average", "keep_params")
KINDS += ("with_edits", "accumulate")


def methods(names, slow=()):
    """`l2_init` is the cheapest, so it always runs. Those that are not `slow` are for a release."""
    marks = dict.fromkeys(slow, pytest.mark.slow) | {"l2_init": ()}
    cases = [pytest.param(name, marks=marks.get(name, pytest.mark.sweep)) for name in names]
    return pytest.mark.parametrize("name", cases)


every_method = methods(METHODS, slow=METHODS)
each_method, each_kind = methods(METHODS, slow=["plastic"]), methods(KINDS, slow=["plastic"])


def build(name, units=UNITS):
    return acting(name, cbopt.adam(0.01), units)


@methods((name for name in METHODS if name not in ("average", "keep_params")), slow=["plastic"])
def test_it_acts_in_the_steps_that_the_contract_takes(name):
    (plain, _), (cured, state) = (
        contract.train(contract.stepper(tx, EXTRA), PARAMS, tx.init(PARAMS))
        for tx in (cbopt.adam(0.01), build(name))
    )
    assert optax.tree.norm(optax.tree.sub(cured, plain)) > 1e-4
    found = cbopt.diagnostics.summary(state=state)
    assert all(found.get(key, 1) > 0 for key in ("plastic/total_pull", "plastic/pull"))
    assert name == "soft" or found.get("h0/replacements", 1) > 0


@every_method
@pytest.mark.parametrize("check", TRACED)
def test_types_and_shapes(name, check):
    check(build(name), PARAMS, **EXTRA)


@each_method
@pytest.mark.parametrize("check", [x for x in contract.CHECKS if x not in (*TRACED, *SHARED)])
def test_contract(name, check):
    check(build(name), PARAMS, **EXTRA)


@methods(KINDS)
@pytest.mark.parametrize("check", SHARED)
def test_wrappers_and_trainers(name, check):
    check(build(name), PARAMS, **EXTRA)


@each_kind
def test_bfloat16_resumes_bit_for_bit(name):
    params = optax.tree.cast(PARAMS, jnp.bfloat16)
    contract.check_checkpoint(build(name), params, activations={"h0": HIDDEN})


@each_method
def test_vmap_over_seeds_equals_separate_runs(name):
    tx = build(name)

    def run(params):
        def body(carry, _):
            return cbopt.step(tx, *carry, params, activations={"h0": HIDDEN * params["b0"]}), None

        return jax.lax.scan(body, (params, tx.init(params)), length=4)[0]

    stacked = jax.tree.map(lambda *x: jnp.stack(x), PARAMS, contract.random_like(PARAMS))
    contract.assert_close(jax.jit(jax.vmap(run))(stacked), jax.lax.map(run, stacked))


@methods(KINDS)
def test_nnx(name):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(4, 6, rngs=rngs), nnx.relu, nnx.Linear(6, 3, rngs=rngs))
    units = cbopt.find_units(lambda model, x: model(x), model, jnp.ones((1, 4)))
    contract.check_nnx(build(name, units), model, activations=dict.fromkeys(units, HIDDEN))


@methods(KINDS)
def test_equinox(name):
    model = eqx.nn.MLP(4, 3, 6, 1, key=KEY)
    units = cbopt.find_units(lambda model, x: model(x), model, jnp.ones(4))
    contract.check_equinox(build(name, units), model, activations=dict.fromkeys(units, HIDDEN))


@each_method
def test_other_leaves_are_left_alone(name):
    others = {"kernel": jnp.full((2, 2), 9.0), "index": jnp.arange(3), "empty": jnp.zeros((0, 2))}
    params = PARAMS | {"others": others}
    grads = PARAMS | {"others": others | {"kernel": None, "index": None}}
    tx = build(name)
    step = contract.stepper(tx, {"activations": {"h0": HIDDEN}})
    new, state = step(*step(params, tx.init(params), grads), grads)
    chex.assert_trees_all_equal(new["others"], others)
    assert all(leaf.size for leaf in jax.tree.leaves(state))


@every_method
def test_tree_map_params_gives_shardings_for_the_state(name):
    tx, specs = METHODS[name](cbopt.adam(0.01), UNITS), {path: jax.P(path) for path in PARAMS}
    state = tx.init(PARAMS)
    mapped = optax.tree_map_params(
        tx, lambda _, spec: spec, state, specs, transform_non_params=lambda _: jax.P()
    )
    assert optax.tree.get(mapped, "mu") == optax.tree.get(mapped, "nu") == specs
    assert jax.tree.structure(jax.tree.broadcast(mapped, state)) == jax.tree.structure(state)


@every_method
def test_the_state_keeps_its_types_when_sam_blends_it(name):
    """`optax.contrib.sam` takes c·a + (1 − c)·b of two states, so none may hold a bool."""
    tx = optax.contrib.sam(METHODS[name](optax.adam(0.01), UNITS), optax.sgd(0.01))
    state = jax.eval_shape(tx.init, PARAMS)
    blended = jax.eval_shape(
        lambda c, state: jax.tree.map(lambda x: c * x + (1 - c) * x, state), jnp.array(True), state
    )
    chex.assert_trees_all_equal_dtypes(blended, state)
