"""What every cbopt transformation promises, as checks that any of them can be put through.

Each `check_*(tx, params, **extra)` runs a few steps on random gradients, and passes `extra` to
every `update`. Those in `CHECKS` take any tree of parameters.

`make gpu` runs these where pytest and chex may be missing.
"""

import tempfile
from collections.abc import Callable
from typing import Any
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState

import cbopt
from cbopt._core.rounding import is_narrow

INT32_MAX = np.iinfo(np.int32).max


def random_like(tree: Any, seed: int = 0) -> Any:
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape).astype(x.dtype)), tree)


def through_update(tx, params, state, grads, **extra):
    """`cbopt.step`'s result, by optax's two calls."""
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


ROUTES = {"update": through_update, "step": cbopt.step}


def stepper(tx, extra, route=cbopt.step, **jit_options) -> Callable[..., Any]:
    """A jitted `(params, state, grads) -> (params, state)`."""
    return jax.jit(lambda *args: route(tx, *args, **extra), **jit_options)


def train(step, params, state, steps=3):
    for seed in range(steps):
        params, state = step(params, state, random_like(params, seed))
    return params, state


def assert_close(actual, expected):
    """Equal to float32 rounding, leaf by leaf, whatever the containers."""
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        a, b = (np.asarray(x, np.float32 if is_narrow(x) else None) for x in (a, b))
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def assert_same_types(first, *others):
    """The same containers, shapes and dtypes."""
    for other in others:
        assert jax.tree.structure(other) == jax.tree.structure(first)
        for a, b in zip(*map(jax.tree.leaves, (first, other)), strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)


def check_plain_state(tx, params, **extra):
    """The state is strongly typed arrays, none empty or a typed key, each with its own buffer."""
    leaves = jax.tree.leaves(tx.init(params))
    for leaf in leaves:
        assert leaf.size > 0 and not leaf.weak_type
        assert not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    buffers = [x.unsafe_buffer_pointer() for x in leaves + jax.tree.leaves(params)]
    assert len(set(buffers)) == len(buffers)


def check_routes_trace_once_donate_and_agree(tx, params, **extra):
    """Both routes: one trace over many donated steps, a reusable `init`, and the same result."""
    results = []
    for route in ROUTES.values():
        traced = mock.Mock(wraps=route)
        step = stepper(tx, extra, traced, donate_argnums=(0, 1))
        own = jax.tree.map(jnp.copy, params)
        results.append(train(step, own, tx.init(own), steps=5))
        traced.assert_called_once()
    assert_same_types(*results, (params, tx.init(params)))
    assert_close(*results)


def check_scan_carry(tx, params, **extra):
    """Parameters and state are a valid carry, with 64-bit types on and off."""
    for x64 in (False, True):
        for route in ROUTES.values():

            def scanned(params, route=route):
                def body(carry, _):
                    return route(tx, *carry, params, **extra), None

                return jax.lax.scan(body, (params, tx.init(params)), length=2)[0]

            with jax.enable_x64(x64):
                assert_same_types(jax.eval_shape(scanned, params)[0], params)


def check_no_rank_promotion(tx, params, **extra):
    """Both routes trace where broadcasting to a higher rank is forbidden."""
    with jax.numpy_rank_promotion("raise"):
        for route in ROUTES.values():
            state = jax.eval_shape(tx.init, params)
            stepped, _ = jax.eval_shape(stepper(tx, extra, route), params, state, params)
            assert_same_types(stepped, params)


def check_counters_saturate(tx, params, **extra):
    """Every field named `count` stops at the largest int32, and training goes on."""

    def is_count(path):
        return bool(path) and getattr(path[-1], "name", None) == "count"

    step = stepper(tx, extra)
    params, state = train(step, params, tx.init(params), steps=1)
    state = jax.tree.map_with_path(
        lambda path, x: jnp.full_like(x, INT32_MAX - 1) if is_count(path) else x, state
    )
    params, state = train(step, params, state)
    counts = [x for path, x in jax.tree.leaves_with_path(state) if is_count(path)]
    assert counts and all(np.all(count == INT32_MAX) for count in counts)
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(params))


def round_trip(tree):
    """`tree`, saved by orbax and restored into an abstract target."""
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(f"{folder}/saved", {"tree": tree})
        checkpointer.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, {"tree": tree})
        return checkpointer.restore(f"{folder}/saved", target)["tree"]


def check_checkpoint(tx, params, **extra):
    """After an orbax round trip, the next step has the same bits."""
    step = stepper(tx, extra)
    saved = train(step, params, tx.init(params))
    restored = round_trip(saved)
    results = train(step, *restored, 1), train(step, *saved, 1)
    assert_same_types(*results)
    jax.tree.map(np.testing.assert_array_equal, *results)


def check_export(tx, params, **extra):
    """Both routes lower for GPUs and TPUs, with no kernel or callback left in them."""
    for route in ROUTES.values():
        export = jax.export.export(stepper(tx, extra, route), platforms=("cuda", "tpu"))
        module = export(params, tx.init(params), params).mlir_module()
        assert "@cbopt_" not in module and "@xla_ffi_python" not in module


def check_wrappers(tx, params, **extra):
    """Inside each of optax's wrappers, set to change nothing, the result is the bare one."""
    wrapped = [
        optax.chain(optax.identity(), tx),
        optax.apply_if_finite(tx, 3),
        optax.masked(tx, lambda tree: jax.tree.map(lambda _: True, tree)),
        optax.partition({"all": tx}, lambda tree: jax.tree.map(lambda _: "all", tree)),
    ]
    expected, _ = train(stepper(tx, extra), params, tx.init(params))
    for wrapper in wrapped:
        assert_close(train(stepper(wrapper, extra), params, wrapper.init(params))[0], expected)

    accumulating = optax.MultiSteps(tx, 2)
    step = stepper(accumulating, extra, through_update)
    twice = lambda params, state, grads: step(*step(params, state, grads), grads)  # noqa: E731
    assert_close(train(twice, params, accumulating.init(params))[0], expected)


def check_train_state(tx, params, **extra):
    """flax's `TrainState` gives the bare result. It passes no keywords, so they are bound."""
    bound = optax.GradientTransformation(tx.init, lambda *args: tx.update(*args, **extra))
    state, grads = TrainState.create(apply_fn=None, params=params, tx=bound), random_like(params)
    state = jax.jit(lambda state: state.apply_gradients(grads=grads))(state)
    assert_close(state.params, stepper(tx, extra)(params, tx.init(params), grads)[0])


CHECKS = [
    check_plain_state,
    check_routes_trace_once_donate_and_agree,
    check_scan_carry,
    check_no_rank_promotion,
    check_counters_saturate,
    check_checkpoint,
    check_export,
    check_wrappers,
    check_train_state,
]


def check_nnx(tx, model, **extra):
    """`nnx.Optimizer`, which shows boxes to `init` and not to `update`, gives the bare result."""
    from flax import nnx  # Not above, since it cannot be imported with every JAX.

    params = nnx.to_pure_dict(nnx.state(model, nnx.Param))
    expected, _ = train(stepper(tx, extra), params, tx.init(params))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, grads: optimizer.update(model, grads, **extra))
    for seed in range(3):
        step(model, optimizer, random_like(nnx.state(model, nnx.Param), seed))
    assert_close(nnx.state(model, nnx.Param), expected)


def check_equinox(tx, model: eqx.Module, **extra):
    """Equinox's filtered trees work, and `step` takes the whole model, functions and all."""
    params = eqx.filter(model, eqx.is_inexact_array)
    state, grads = tx.init(params), random_like(params)
    updates, _ = jax.jit(lambda: tx.update(grads, state, params, **extra))()
    expected = eqx.apply_updates(model, updates)
    stepped, _ = eqx.filter_jit(lambda model: cbopt.step(tx, model, state, grads, **extra))(model)
    assert jax.tree.structure(stepped) == jax.tree.structure(model)
    assert_close(eqx.filter(stepped, eqx.is_array), eqx.filter(expected, eqx.is_array))
