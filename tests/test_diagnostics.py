import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from cbopt import diagnostics
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import eager, mlp, train


def with_singular_values(values):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in (30, 8))
    return jnp.asarray(left * values @ right.T, jnp.float32)


def test_the_dead_share_counts_examples():
    h = (jnp.arange(1000)[:, None] < jnp.array([0, 1, 10, 11, 1000])) * -2.0
    for given in (h, h.reshape(10, 100, 5), cbopt.activation_stats(h)):
        assert jax.jit(diagnostics.dead_share)(given) == pytest.approx(1 / 5)
        assert diagnostics.dead_share(given, 0.01) == pytest.approx(3 / 5)
    assert jnp.isnan(diagnostics.dead_share(cbopt.activation_stats(h, where=h > 0)))
    with pytest.raises(ValueError, match="threshold must be"):
        diagnostics.dormant_share(h, 5)


def test_dormant_units_need_not_be_zero_and_a_nan_hides_none():
    inputs = np.random.default_rng(0).normal(size=(200, 20)) - 6 * (np.arange(20) < 18)
    for share, h in [
        (diagnostics.dormant_share, jax.nn.gelu(inputs)),
        (diagnostics.dead_share, jax.nn.relu(inputs)),
    ]:
        broken = h.at[0].set(jnp.nan)
        assert [*map(share, (h, cbopt.activation_stats(h), broken))] == [pytest.approx(0.9)] * 3
        assert jnp.isnan(share(cbopt.activation_stats(broken)))


def test_ranks_follow_the_singular_values():
    # The entropy of (1/2, 1/4, 1/4) is 1.5 bits.
    h = with_singular_values([2, 1, 1])
    assert jax.jit(diagnostics.effective_rank)(h) == pytest.approx(2**1.5, rel=1e-4)
    assert jax.jit(diagnostics.stable_rank)(h) == 3
    # Squared, the first value alone would pass 99%.
    assert diagnostics.stable_rank(with_singular_values([95, 3, 1.5, 0.5])) == 3
    assert diagnostics.effective_rank(0 * h) == diagnostics.stable_rank(0 * h) == 0
    with pytest.raises(ValueError, match="activations themselves"):
        diagnostics.effective_rank(cbopt.activation_stats(h))


def test_weight_magnitude_weighs_entries_alike_and_sums_in_float32():
    params = {"w": jnp.full(3000, -30, jnp.float16), "b": jnp.full(1000, 2.0), "n": jnp.arange(9)}
    assert jax.jit(diagnostics.weight_magnitude)(params) == pytest.approx(23)


def test_summary_is_a_flat_dict_of_scalars():
    params, units = mlp()
    params, state, masks = train(eager(optax.sgd(0.1), units), params, 9)
    activations = {"h0": jnp.eye(8), "h1": cbopt.activation_stats(jnp.eye(2, 8))}
    scalars = jax.jit(diagnostics.summary)(params=params, activations=activations, state=state)
    assert len(scalars) == 1 + 4 + 2 + 2 * 3
    assert all(value.shape == () for value in scalars.values())
    assert scalars["h0/effective_rank"] == pytest.approx(8, rel=1e-5)
    assert scalars["h1/dead_share"] == 0.75
    assert scalars["h1/replacements"] == masks["h1"].sum() > 0
    assert list(diagnostics.summary(params=params, state=optax.EmptyState())) == [
        "weight_magnitude"
    ]


@pytest.mark.parametrize("name", sorted(METHODS.keys() - {"keep_params"}))
def test_every_method_has_a_summary(name):
    params, units = mlp((4, 6, 3))
    tx = METHODS[name](optax.sgd(0.1), units)
    scalars = jax.eval_shape(lambda p: diagnostics.summary(params=p, state=tx.init(p)), params)
    assert len(scalars) > 1 and all(x.shape == () for x in scalars.values())


def test_the_summary_measures_the_present_weights():
    start, key = {"w": jnp.diag(jnp.array([3.0, 1.0]))}, jax.random.key(0)
    tx = cbopt.l2_init(cbopt.regularize_spectrum(optax.sgd(0.0), key=key), strength=1.0)
    now = {"w": 2 * start["w"]}
    state = jax.lax.fori_loop(0, 9, lambda _, x: tx.update(now, x, now)[1], tx.init(start))
    scalars = diagnostics.summary(params=now, state=state)
    assert scalars["l2_init/distance"] == pytest.approx(10**0.5)
    assert scalars["regularize_spectrum/largest_singular_value"] == pytest.approx(6)
