import functools

import equinox as eqx
import jax
import numpy as np
import pytest

import cbopt
from cbopt._core.paths import replace_leaves
from tests.marks import chosen
from tests.units.checks import reset_effects, stuck_units
from tests.units.zoo import ZOO, constructs, plain_models

CONSTRUCTS = [name for name, build in ZOO.items() if build.__module__ == constructs.__name__]
# Flax and Equinox compile each operation of a model's `init`, which is most of the time here.
PLAIN = [name for name, build in ZOO.items() if build.__module__ == plain_models.__name__]
every_model = pytest.mark.parametrize(
    "name", chosen(ZOO, *CONSTRUCTS, *PLAIN, "linen_mixed_precision", rest=pytest.mark.slow)
)


@functools.cache
def found_in(name):
    case = ZOO[name]()
    return cbopt.find_units(case.fn, case.params, case.x)


@every_model
def test_groups_are_the_expected_ones(name):
    case, found = ZOO[name](), found_in(name)
    assert dict(found) == case.groups
    if case.kinds:
        assert {units.kind for units in found.values()} == set(case.kinds.split())
    assert found.inexact == set(case.inexact)
    for path, reason in case.left_out.items():
        assert reason in found.left_out[path]


@every_model
def test_fresh_weights_do_not_reach_the_output(name):
    case, found = ZOO[name](), found_in(name)
    fn, rng = eqx.filter_jit(case.fn), np.random.default_rng(0)
    for group, units in found.items():
        leak, unguarded = reset_effects(fn, case.params, case.x, units, rng)
        assert unguarded > 1e-3, group
        assert leak > 1e-3 if group in found.inexact else leak == 0, group


@pytest.mark.sweep
@pytest.mark.parametrize("name", CONSTRUCTS)
def test_replaced_units_learn_again(name):
    case, rng = ZOO[name](), np.random.default_rng(0)

    def loss(params, x):
        return sum(jax.numpy.sin(y + 1).sum() for y in jax.tree.leaves(case.fn(params, x)))

    gradient = jax.jit(jax.grad(loss))
    for group, units in found_in(name).items():
        assert not stuck_units(gradient, case.params, case.x, units, rng), group


@pytest.mark.slow
@pytest.mark.parametrize("name", chosen(ZOO, *list(ZOO)[::5]))
def test_observing_changes_neither_loss_nor_gradients(name):
    case, found = ZOO[name](), found_in(name)

    def loss(params, x):
        output = case.fn(params, x)
        leaves = jax.tree.leaves(output[0] if isinstance(output, tuple) else output)
        return sum(jax.numpy.sin(leaf).sum() for leaf in leaves)

    @eqx.filter_jit
    def both(params, x):
        plain = eqx.filter_value_and_grad(loss)(replace_leaves(params, {}), x)
        return plain, eqx.filter_value_and_grad(cbopt.observe(loss, found), has_aux=True)(params, x)

    plain, ((value, stats), grads) = both(case.params, case.x)
    pairs = zip(jax.tree.leaves((value, grads)), jax.tree.leaves(plain), strict=True)
    for observed, expected in pairs:
        np.testing.assert_allclose(observed, expected, rtol=1e-5, atol=1e-6)
    assert set(stats) == set(found)
    for group, units in found.items():
        stack = (4,) * len(units.incoming[0].stack)
        assert {field.shape for field in stats[group]} == {(*stack, units.size)}
        assert (stats[group].count > 0).all() and stats[group].abs_sum.any()
