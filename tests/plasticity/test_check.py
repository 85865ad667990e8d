"""`cbopt.check` passes sound pipelines, and names what spoils a reset in the others."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from cbopt import Axis, Units
from tests.marks import few
from tests.plasticity.inner_optimizers import OPTIMIZERS
from tests.plasticity.methods import METHODS
from tests.plasticity.networks import KEY, loss, mlp

PARAMS, UNITS = mlp((4, 8, 3))
X = jnp.asarray(np.random.default_rng(0).normal(size=(16, 4)), jnp.float32)
ADAM = optax.adam(1e-3)
slow = pytest.mark.slow


def cbp(inner=ADAM, units=UNITS, **options):
    return cbopt.continual_backprop(inner, units, key=KEY, **options)


def pull_to_start():
    return optax.stateless(lambda g, p: optax.tree.add_scale(g, 1e-3, optax.tree.sub(p, PARAMS)))


@pytest.mark.parametrize(
    "tx",
    [
        cbopt.l2_init(cbopt.chain(cbp(), optax.scale(0.5)), strength=1e-3),
        pytest.param(optax.MultiSteps(optax.chain(optax.clip(1.0), cbp()), 3), marks=slow),
        pytest.param(
            cbp(optax.adam(optax.linear_schedule(0.0, 1e-3, 5000))), marks=pytest.mark.sweep
        ),
        pytest.param(cbopt.keep_params(optax.apply_if_finite(cbp(), 2)), marks=slow),
        pytest.param(cbp(optax.sgd(0.1), moments="keep"), marks=pytest.mark.sweep),
        *(
            pytest.param(build(cbp(), UNITS), marks=pytest.mark.sweep, id=name)
            for name, build in METHODS.items()
        ),
        *(
            pytest.param(cbp(OPTIMIZERS[name]()), marks=pytest.mark.sweep, id=name)
            for name in (
                *("cbopt.muon", "cbopt.adafactor", "cbopt.lion", "cbopt.lbfgs", "optax.rprop"),
                *("optax.noisy_sgd", "optax.adamw", "optax.contrib.schedule_free_adamw"),
            )
        ),
    ],
)
def test_sound_pipelines_pass(tx):
    assert cbopt.check(tx, UNITS, loss, PARAMS, X) is None


FROZEN_LATER = optax.chain(ADAM, optax.masked(optax.scale(0.0), {p: p == "w1" for p in PARAMS}))


@pytest.mark.parametrize(
    ("tx", "message"),
    few(
        [
            (
                optax.chain(cbp(), optax.scale(0.5)),
                "'h0': the reset .* not arrive intact.*cbopt.chain",
            ),
            (optax.chain(cbp(), optax.clip(0.1)), "'h0'.* not arrive intact"),
            (optax.chain(cbp(), optax.add_decayed_weights(-1e-4)), "'h0'.* not arrive intact"),
            (cbp(FROZEN_LATER), "'h0': the reset of 'w1' alters .* frozen.*without"),
            (
                optax.chain(pull_to_start(), cbp()),
                "'h0': a new unit is pulled back.*inner optimizer",
            ),
            (cbp(moments="zero"), r"'h0': a new unit overshoots.*moments='typical'"),
            (
                optax.chain(optax.scale_by_adam(), cbp(optax.scale(-1e-3))),
                "'h0'.*overshoots.*chain",
            ),
            (ADAM, "'h0': no method in this pipeline"),
        ],
        1,
        pytest.mark.slow,
    ),
)
def test_spoilt_resets_are_named(tx, message):
    with pytest.raises(ValueError, match=message):
        cbopt.check(tx, UNITS, loss, PARAMS, X)


@pytest.mark.slow
def test_methods_without_units_are_checked_too():
    tx = cbopt.reset_layers(ADAM, "w1", key=KEY, at=[10_000])
    cbopt.check(tx, None, loss, PARAMS, X)
    with pytest.raises(ValueError, match=r"change of 'w1' does not arrive intact"):
        cbopt.check(optax.chain(tx, optax.scale(0.5)), None, loss, PARAMS, X)


@pytest.mark.parametrize("multiplies", [False, True])
@pytest.mark.slow
def test_a_unit_that_cannot_learn_is_named_and_the_remedy_works(multiplies):
    params = PARAMS | {"b0": jnp.zeros(8)}
    units = {"h": Units([Axis("w0", 1)], [Axis("w1", 0)], [Axis("b0", 0, multiplies=multiplies)])}

    def scaled(p):
        return jnp.mean(((p["b0"] * jnp.tanh(X @ p["w0"])) @ p["w1"] - 1) ** 2)

    if multiplies:
        cbopt.check(cbp(units=units), units, scaled, params)
        return
    with pytest.raises(ValueError, match=r"'h': a new unit cannot learn.*multiplies=True"):
        cbopt.check(cbp(units=units), units, scaled, params)


@pytest.mark.parametrize("path", ["w0", "w1"])
def test_a_tensor_that_stop_gradient_freezes_is_named(path):
    def frozen(params, x):
        return loss(params | {path: jax.lax.stop_gradient(params[path])}, x)

    with pytest.raises(ValueError, match=rf"'h0' resets '{path}'.*stop_gradient.*without"):
        cbopt.check(cbp(optax.sgd(0.1), utility="gradient"), UNITS, frozen, PARAMS, X)


def test_a_layer_that_starts_at_zero_freezes_nothing_and_nothing_calls_the_host(monkeypatch):
    """Under JAX_PLATFORMS=cuda there is no backend for a callback."""
    for module, name in ((jax.debug, "callback"), (jax, "pure_callback")):
        monkeypatch.delattr(module, name)
    params = PARAMS | {"w1": 0 * PARAMS["w1"]}
    assert cbopt.check(cbp(optax.sgd(0.1)), UNITS, loss, params, X) is None


@slow
def test_a_spoilt_reset_is_seen_through_a_condition():
    tx = optax.apply_if_finite(
        optax.MultiSteps(optax.chain(cbp(utility="gradient"), optax.scale(0.5)), 2), 1
    )
    with pytest.raises(ValueError, match="does not arrive intact"):
        cbopt.check(tx, UNITS, loss, PARAMS, X)


def test_a_model_is_no_loss():
    with pytest.raises(ValueError, match="Pass the loss, not the model"):
        cbopt.check(cbp(), UNITS, lambda p: X @ p["w0"], PARAMS)


@slow
def test_equinox_and_nnx_models():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.relu
    in_nnx = nnx.Sequential(*layers, nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 3, rngs=rngs))
    for model, call in ((eqx.nn.MLP(4, 3, 8, 1, key=KEY), jax.vmap), (in_nnx, lambda m: m)):

        def loss(model, x, call=call):
            return jnp.mean((call(model)(x) - 1) ** 2)

        units = cbopt.find_units(loss, model, X)
        cbopt.check(cbp(units=units), units, loss, model, X)
        with pytest.raises(ValueError, match="does not arrive intact"):
            cbopt.check(optax.chain(cbp(units=units), optax.scale(2.0)), units, loss, model, X)
    assert not layers[1].mean[...].any()
