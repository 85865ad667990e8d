"""What the driver does for all rules: dtypes, odd leaves, masks, clipping and refusals."""

import inspect

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import freeze

import cbopt
from tests.contract import assert_close, random_like, stepper, through_update
from tests.marks import chosen
from tests.optimizers.cases import (
    ALL,
    WITH_RATES,
    each_route,
    each_rule,
    few_optimizers,
    layer,
    one_rule,
    run,
)


@few_optimizers
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_rounds_the_float32_step_once(make, dtype):
    tx, params = (
        make(0.01, **({"rounding": "nearest"} if make is not ALL["lbfgs"] else {})),
        layer(dtype),
    )
    step, state = stepper(tx, {}), tx.init(params)
    assert {x.dtype.name for x in jax.tree.leaves(state)} <= {"float32", "int32", "bool"}
    chex.assert_tree_all_finite(step(params, state, optax.tree.zeros_like(params))[0])

    grads = optax.tree.scale(1e-3, random_like(params))  # Their squares vanish in float16.
    wide, _ = step(optax.tree.cast(params, "float32"), state, optax.tree.cast(grads, "float32"))
    chex.assert_trees_all_equal(
        step(params, state, grads)[0], optax.tree.cast(wide, dtype), strict=True
    )

    accumulating = optax.MultiSteps(tx, 2)
    updates, _ = jax.eval_shape(accumulating.update, grads, accumulating.init(params), params)
    chex.assert_trees_all_equal_dtypes(updates, params)


@one_rule
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_state_takes_the_steps_of_float32(make, dtype):
    """Gradients from 1 down to 3e-5, whose squares float16 cannot hold, and then none."""
    params = {"kernel": jnp.ones((4, 4)), "bias": jnp.ones(4)}
    sizes = np.float32([1, 1e-2, 1e-3, 3e-5]) * np.random.default_rng(0).normal(1, 0.3, (60, 5, 4))
    sizes[40:] = 0
    gradients = {"kernel": jnp.float32(sizes[:, :4]), "bias": jnp.float32(sizes[:, 4])}

    def moved(tx):
        step = lambda run, grads: (cbopt.step(tx, *run, grads), None)  # noqa: E731
        new, state = jax.lax.scan(step, (params, tx.init(params)), gradients)[0]
        return new["bias"] - 1, {x.dtype for x in jax.tree.leaves(state._replace(count=None))}

    (half, dtypes), (full, _) = moved(make(0.01, state_dtype=dtype)), moved(make(0.01))
    assert dtypes == {jnp.dtype(dtype)}
    np.testing.assert_allclose(half, full, rtol=0.05)


def test_an_update_has_the_promoted_dtype():
    tx, half, full = cbopt.adam(0.1), jnp.ones(2, jnp.bfloat16), jnp.ones(2)
    for grad, param, dtype in [
        (half, half, "bfloat16"),
        (half, full, "float32"),
        (full, half, "float32"),
    ]:
        assert tx.update(grad, tx.init(param), param)[0].dtype == dtype


@few_optimizers
@each_route
def test_odd_leaves(make, route):
    params = {"scalar": 2.0, "empty": jnp.zeros((0, 3)), "none": None, "int": jnp.arange(3)}
    grads = jax.grad(lambda p: p["scalar"] ** 2, allow_int=True)(params)
    tx = make(0.01)
    new, state = jax.jit(lambda p: route(tx, p, tx.init(p), grads))(params)
    assert new["scalar"] < 2 and new["empty"].shape == (0, 3) and new["none"] is None
    chex.assert_trees_all_equal(new["int"], params["int"], strict=True)
    assert all(x.size > 0 for x in jax.tree.leaves(state))


@one_rule
def test_a_none_gradient_leaves_parameter_and_state_alone(make):
    tx, params = make(0.01, weight_decay=0.1), layer()
    before = run(tx, params, [params])
    after = stepper(tx, {})(*before, {"kernel": None, "bias": 2 * params["bias"]})
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True
    ):
        assert np.array_equal(old, new) == ("kernel" in str(path))


@few_optimizers
def test_complex_parameters_are_refused_with_a_remedy_that_works(make):
    params = {"z": jnp.array([1 + 2j])}
    with pytest.raises(TypeError, match=r"'z' is complex.*split_real_and_imaginary"):
        make(0.01).init(params)
    new, _ = run(optax.contrib.split_real_and_imaginary(make(0.01)), params, [params])
    assert abs(new["z"]) < abs(params["z"])


@pytest.mark.parametrize(
    "mask",
    [
        {"dense": {"kernel": True, "bias": False}, "head": False},
        lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    ],
)
@each_route
def test_mask_limits_decay(mask, route):
    params = freeze({"dense": layer(), "head": [jnp.ones(2)]})
    new, _ = run(
        cbopt.adamw(0.5, weight_decay=1.0, mask=mask),
        params,
        [optax.tree.zeros_like(params)],
        route,
    )
    assert_close(new, [params["dense"]["bias"], params["dense"]["kernel"] / 2, jnp.ones(2)])


def test_a_callable_module_of_flags_is_a_tree():
    model = eqx.nn.Linear(2, 3, key=jax.random.key(0))
    tx = cbopt.sgd(0.5, weight_decay=1.0, mask=jax.tree.map(lambda x: x.ndim > 1, model))
    new, _ = run(tx, model, [optax.tree.zeros_like(model)])
    assert_close(new, [model.weight / 2, model.bias])


def test_clip_takes_the_global_norm_in_float32():
    grads = [jnp.array([300.0], jnp.float16), jnp.array([400.0], jnp.float16), jnp.arange(2)]
    tx = cbopt.sgd(1.0, clip=optax.clip_by_global_norm(5.0), rounding="nearest")
    assert [x.tolist() for x in tx.update(grads, tx.init(grads))[0]] == [[-3], [-4], [0, 0]]


@pytest.mark.parametrize("grads", [[jnp.array([1.5e19])], [None], []])
def test_a_clip_that_has_nothing_to_do_does_nothing(grads):
    tx = cbopt.chain(optax.clip_by_global_norm(1e30), cbopt.sgd(1.0))
    params = [jnp.zeros(1) for _ in grads]
    assert tx.update(grads, tx.init(params), params)[0] == jax.tree.map(jnp.negative, grads)


@each_rule
def test_tree_map_params_finds_what_mirrors_the_parameters(make):
    tx, params = make(0.1), layer()
    state = optax.tree_map_params(tx, jnp.ones_like, tx.init(params))
    shapes = [leaf.shape for leaf in params.values()]
    assert all((leaf == (leaf.shape in shapes)).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("make", [cbopt.adamw, cbopt.rmsprop, cbopt.sgd])
def test_tree_map_params_takes_a_tree_of_specs(make):
    tx, specs = make(0.1), {"kernel": "split", "bias": "whole"}
    mapped = optax.tree_map_params(tx, lambda _, spec: spec, tx.init(layer()), specs)
    assert mapped[1:] == tuple(None if field is None else specs for field in tx.init(layer())[1:])


def numeric_arguments(make):
    defaults = {name: p.default for name, p in inspect.signature(make).parameters.items()}
    return {name: x for name, x in defaults.items() if isinstance(x, float)} | {
        "learning_rate": 0.01
    }


@pytest.mark.parametrize("make", WITH_RATES.values(), ids=WITH_RATES)
def test_every_number_is_validated(make):
    good = numeric_arguments(make)
    for name in good:
        for bad in (np.nan, np.inf, 0.8 if name == "decay_rate" else -1.0, "0.1", jnp.ones(2)):
            with pytest.raises(ValueError, match=f"^{name} must be .*; got "):
                make(**{**good, name: bad})


@pytest.mark.slow
@pytest.mark.parametrize("name", chosen(WITH_RATES, "adamw"))
def test_every_number_may_be_traced(name):
    make = ALL[name]
    values, params = numeric_arguments(make), layer()
    # A row of zeros, as a dead unit gives, must not make a derivative NaN.
    gradients = jax.tree.map(
        lambda *g: jnp.stack(g).at[:, 0].set(0), *(random_like(params, s) for s in range(3))
    )

    def loss(values):
        tx = make(**values)
        body = lambda carry, grads: (cbopt.step(tx, *carry, grads), None)  # noqa: E731
        (new, _), _ = jax.lax.scan(body, (params, tx.init(params)), gradients)
        return sum(jnp.sum(jnp.sin(x)) for x in new.values())

    with jax.enable_x64(True):
        params = optax.tree.cast(params, "float64")
        batch = {key: jnp.full(3, x) for key, x in values.items()}
        batch["learning_rate"] += jnp.array([-1e-6, 0, 1e-6])
        losses, slopes = jax.jit(jax.vmap(jax.value_and_grad(loss)))(batch)
        chex.assert_tree_all_finite(slopes)
        np.testing.assert_allclose(losses[1], loss(values), rtol=1e-12)
        np.testing.assert_allclose(
            slopes["learning_rate"][1], (losses[2] - losses[0]) / 2e-6, rtol=1e-5
        )


@pytest.mark.parametrize("name", chosen(ALL, "adamw", rest=pytest.mark.slow))
def test_inject_hyperparams(name):
    static = {"muon": ("stack_axes",), "lbfgs": ("memory_size",)}.get(name, ())
    injected = optax.inject_hyperparams(ALL[name], static_args=static)(learning_rate=0.01)
    gradients = [random_like(layer(), seed) for seed in range(3)]
    assert_close(run(injected, layer(), gradients)[0], run(ALL[name](0.01), layer(), gradients)[0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: cbopt.adam(0.1, b2=1.0), r"b2 must be in \[0, 1\); got 1.0"),
        (lambda: cbopt.adam(0.1, amsgrad="yes"), "amsgrad must be True or False"),
        (lambda: cbopt.sgd(0.1, nesterov=True), "set momentum too"),
        (lambda: cbopt.sgd(0.1, dampening=0.1), "set momentum too"),
        (lambda: cbopt.adafactor(decay_rate=0.8), "optax uses the opposite sign"),
        (lambda: cbopt.adam(0.1, clip=1.0), "clip must be a transformation"),
        (lambda: cbopt.adam(0.1, clip=optax.ema(0.9)).init(layer()), "clip must be stateless"),
        (lambda: cbopt.adam(0.1, state_dtype=jnp.int16), "state_dtype must be a floating"),
        (lambda: cbopt.adam(0.1, mask={"kernal": True, "bias": True}).init(layer()), "'kernel'"),
        (lambda: cbopt.adam(0.1, mask=layer()).init(layer()), "one concrete bool"),
        (lambda: cbopt.muon(0.1, layout="flax"), "layout must be 'in_out' or 'out_in'"),
        (lambda: cbopt.muon(0.1, ns_steps=0), "ns_steps must be an integer of at least 1"),
        (lambda: cbopt.lbfgs(memory_size=0), "memory_size must be an integer of at least 1"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@each_route
def test_mismatched_trees(route):
    tx, params = cbopt.adam(0.1), layer()
    state, bias = tx.init(params), params["bias"]
    with pytest.raises(ValueError, match="gradient for 'biases' but no such parameter"):
        route(tx, params, state, {"biases": bias})
    with pytest.raises(ValueError, match=r"gradient of 'bias' has shape \(1, 6\)"):
        route(tx, params, state, {**params, "bias": bias[None]})
    with pytest.raises(TypeError, match="gradient of 'bias' must be floating point"):
        route(tx, params, state, {**params, "bias": bias.astype(int)})
    with pytest.raises(ValueError, match="state does not fit the parameter 'bias'"):
        route(tx, params, cbopt.adam(0.1, amsgrad=True).init(params), params)
    with pytest.raises(TypeError, match="Expected a state of type AdamState"):
        route(tx, params, params, params)


def test_params_are_needed_only_where_they_are_read():
    params = layer()
    for tx in (cbopt.adamw(0.1), cbopt.lamb(0.1), cbopt.adafactor(), cbopt.lbfgs()):
        with pytest.raises(ValueError, match="reads the parameters"):
            tx.update(params, tx.init(params))
    tx = cbopt.adam(0.1)
    assert_close(tx.update(params, tx.init(params)), tx.update(params, tx.init(params), params))


def test_summed_accumulation():
    tx = optax.MultiSteps(cbopt.sgd(1.0), 3, use_grad_mean=False)
    new, _ = run(tx, jnp.zeros(()), [jnp.float32(g) for g in (1, 10, 100)], through_update)
    assert new == -111


def test_centered_rmsprop_survives_a_steady_gradient():
    grads = random_like(jnp.zeros(200))
    chex.assert_tree_all_finite(run(cbopt.rmsprop(1e-3, 0.5, centered=True), grads, [grads] * 60))


def test_adafactor_survives_a_zero_row_beside_enormous_ones():
    grads = jnp.array([[0.0, 0.0], [1e12, 1e12]])
    new, _ = run(cbopt.adafactor(0.1, scale_parameter=False), jnp.zeros((2, 2)), [grads])
    assert_close(new, jnp.array([[0, 0], [-0.1, -0.1]]))
