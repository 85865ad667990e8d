"""L-BFGS. Its step couples all parameters, so it is no rule of one leaf."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt._core import trees
from cbopt._core.abstract import initial_state
from cbopt._core.leaves import Scalar, working_dtype
from cbopt._core.meshes import refuse_blocks
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.validation import (
    INT32_MAX,
    NONNEGATIVE,
    POSITIVE,
    check,
    check_count,
    check_flag,
    check_schedule,
)

Vector = dict[str, jax.Array]
"""All trainable parameters as one vector, in pieces keyed by path."""

Loss = Callable[[Vector], jax.Array]

_MAX_LINESEARCH_STEPS = 20


class LBFGSState(NamedTuple):
    """The state of `lbfgs`. To forget the history, take all but `count` from a fresh `init`.

    Attributes:
        count: the number of steps taken.
        has_previous: whether the next two fields are set.
        previous_params: the parameters before the latest step, in a dict keyed by path.
        previous_grad: the gradient there, likewise.
        diff_params_memory: the stored changes s of the parameters, likewise, in a ring along a
            leading axis.
        diff_updates_memory: the changes y of the gradient that go with them.
        weights_memory: 1 / (y·s) for each pair, and 0 where none is stored.
        newest: the ring's index of the newest pair. Older ones are at lower indices.
        value: the loss after the latest step if the line search found it, else infinity.
        grad: the gradient that goes with `value`, like the parameters. None without line search.
    """

    count: jax.Array  # type: ignore[assignment]
    has_previous: jax.Array
    previous_params: Vector
    previous_grad: Vector
    diff_params_memory: Vector
    diff_updates_memory: Vector
    weights_memory: jax.Array
    newest: jax.Array
    value: jax.Array
    grad: PyTree


def lbfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    memory_size: int = 10,
    linesearch: bool = True,
    min_curvature: Scalar = 1e-10,
    max_iter: int | None = None,
    max_eval: int | None = None,
    tolerance_grad: Scalar = 1e-7,
    tolerance_change: Scalar = 1e-9,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS, by default one iteration for each update, with optax's zoom line search.

    The rule, with s and y the changes of θ and of g since the previous step::

        store (s, y) if y·s > `min_curvature`, and drop the oldest pair when full
        H = the inverse Hessian that the pairs give, from H₀ = y·s / y·y of the newest
        θ ← θ − h·η·Hg

    At the first step H = min(1, 1/‖g‖₁). The line search picks h by the strong Wolfe conditions.
    If it finds no lower loss, the step is zero and the pairs are dropped, so that going on past
    convergence is harmless.

    With the line search, `update` and `step` need the keywords `value` (the loss) and `value_fn`
    (the loss as a function of the parameters). `grad` is its gradient, if that is not what you
    pass as updates. Other keywords go to `value_fn` if it names them.
    `optax.value_and_grad_from_state` reuses what the search has evaluated.

    Args:
        learning_rate: η, a number or a schedule. None is 1.
        memory_size: the number of pairs kept.
        linesearch: False sets h = 1, as torch and Burn do by default.
        min_curvature: the least y·s of a stored pair.
        max_iter: if given, an update runs up to this many iterations, as in Burn and torch, whose
            default is 20. It then needs `value` and `value_fn`, and heeds the next three.
        max_eval: it stops after this many evaluations of the loss. The default is 1.25·`max_iter`.
        tolerance_grad: it stops when no entry of the gradient is larger.
        tolerance_change: it stops when the loss or every parameter changes by less, or the slope
            along the next direction is less steep.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> loss = lambda x: jnp.sum((x - 3.0) ** 2)
        >>> tx, params = cbopt.lbfgs(), jnp.zeros(2)
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     value, grads = jax.value_and_grad(loss)(params)
        ...     params, state = cbopt.step(tx, params, state, grads, value=value, value_fn=loss)
        >>> [round(x, 4) for x in params.tolist()]
        [3.0, 3.0]

    Reference:
        Liu and Nocedal, On the limited memory BFGS method for large scale optimization, 1989.
    """
    rate = 1.0 if learning_rate is None else learning_rate
    check_schedule(NONNEGATIVE, learning_rate=rate)
    check(POSITIVE, min_curvature=min_curvature)
    check_count(1, memory_size=memory_size)
    check_flag(linesearch=linesearch)
    check(NONNEGATIVE, tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
    if max_iter is None and max_eval is not None:
        raise ValueError("max_eval limits the iterations of one update, so it needs max_iter.")
    if max_iter is not None:
        check_count(1, max_iter=max_iter)
        max_eval = min(max_iter * 5 // 4, INT32_MAX) if max_eval is None else max_eval
        check_count(1, max_eval=max_eval)

    def init(params: PyTree) -> LBFGSState:
        moving = trees.trainable(leaves_by_path(params))
        dtype = working_dtype(*moving.values())

        def zeros(*leading: int) -> Vector:
            return {
                p: jax.lax.broadcast(jnp.zeros_like(x, dtype), leading) for p, x in moving.items()
            }

        return LBFGSState(
            count=jnp.zeros((), jnp.int32),
            has_previous=jnp.zeros((), bool),
            previous_params=zeros(),
            previous_grad=zeros(),
            diff_params_memory=zeros(memory_size),
            diff_updates_memory=zeros(memory_size),
            weights_memory=jnp.zeros(memory_size, dtype),
            newest=jnp.zeros((), jnp.int32),
            value=jnp.full((), jnp.inf, dtype),
            grad=trees.mirror(params, optax.tree.zeros_like(moving)) if linesearch else None,
        )

    def update(
        updates: PyTree, state: LBFGSState, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, LBFGSState]:
        if params is None:
            raise ValueError("lbfgs reads the parameters: call update(grads, state, params).")
        refuse_blocks("lbfgs", params, state.count)
        x, g = _vectors(updates, params, state)
        has_gradient = leaves_by_path(updates).keys()

        def restricted(vector: Vector) -> Vector:
            return {p: v if p in has_gradient else jnp.zeros_like(v) for p, v in vector.items()}

        size = jnp.asarray(rate(state.count) if callable(rate) else rate, state.value.dtype)

        def propose(
            state: LBFGSState, x: Vector, g: Vector
        ) -> tuple[Vector, jax.Array, LBFGSState]:
            """A direction, how far to go along it, and the state with this point in it."""
            l1_norm = sum(jnp.sum(jnp.abs(piece)) for piece in g.values())
            length = jnp.where(state.has_previous, size, size / jnp.maximum(1, l1_norm))
            state = _remember(state, x, g, min_curvature)
            return restricted(optax.tree.scale(-1, _precondition(state, g))), length, state

        if max_iter is None:
            direction, length, state = propose(state, x, g)
            deltas = optax.tree.scale(length, direction)
            if linesearch:
                if extra.get("grad") is not None:
                    _, g = _vectors(extra["grad"], params, state)
                deltas, state, _ = _search(deltas, state, x, g, *_loss(params, state, extra))
        else:
            limits = _Limits(max_iter, max_eval or 1, tolerance_grad, tolerance_change)
            value, loss = _loss(params, state, extra)
            start = _Progress(optax.tree.zeros_like(x), g, value, state, 0, 1, False)
            deltas, state = _iterate(propose, restricted, loss, x, start, limits)
        state = state._replace(count=optax.safe_increment(state.count))
        return trees.as_updates(updates, params, deltas), state

    return optax.GradientTransformationExtraArgs(lambda p: initial_state(init, p), update)


def _vectors(grads: PyTree, params: PyTree, state: LBFGSState) -> tuple[Vector, Vector]:
    """The parameters and their gradient, in the state's dtype. A None gradient counts as zero."""
    pairs, moving = trees.pair(grads, params), trees.trainable(leaves_by_path(params))
    expected = {path: x.shape for path, x in state.previous_params.items()}
    if (found := {path: x.shape for path, x in moving.items()}) != expected:
        raise ValueError(
            f"The state is for parameters of the shapes {expected}, but got {found}. "
            "Make the state with this optimizer's init, on these parameters."
        )
    g = {path: pairs[path][1] if path in pairs else jnp.zeros_like(x) for path, x in moving.items()}
    return optax.tree.cast((moving, g), state.weights_memory.dtype)


def _dot(a: Vector, b: Vector) -> jax.Array:
    # Not vdot, which flattens, and so cannot take the sharded arrays of an Explicit mesh.
    return jnp.asarray(sum(jnp.sum(a[path] * b[path]) for path in a))


def _at(memory: PyTree, index: jax.Array) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, keepdims=False), memory)


def _remember(state: LBFGSState, x: Vector, g: Vector, min_curvature: Scalar) -> LBFGSState:
    s, y = optax.tree.sub(x, state.previous_params), optax.tree.sub(g, state.previous_grad)
    curvature = _dot(y, s)
    keep = state.has_previous & (curvature > min_curvature) & jnp.isfinite(curvature)
    newest = jnp.where(keep, (state.newest + 1) % len(state.weights_memory), state.newest)

    def push(memory: PyTree, new: PyTree) -> PyTree:
        return jax.tree.map(
            lambda ring, x: jax.lax.dynamic_update_index_in_dim(ring, x, newest, 0), memory, new
        )

    # A select would read the ring that it writes, and XLA would then copy it.
    pairs = state.diff_params_memory, state.diff_updates_memory
    pairs = jax.lax.cond(keep, lambda pairs: push(pairs, (s, y)), lambda pairs: pairs, pairs)
    weights = push(state.weights_memory, 1 / jnp.where(keep, curvature, 1))
    return state._replace(
        has_previous=jnp.ones_like(state.has_previous),
        # Copies, since parameters and state that share a buffer cannot both be donated.
        previous_params=jax.tree.map(jnp.copy, x),
        previous_grad=jax.tree.map(jnp.copy, g),
        diff_params_memory=pairs[0],
        diff_updates_memory=pairs[1],
        weights_memory=jnp.where(keep, weights, state.weights_memory),
        newest=newest,
    )


def _precondition(state: LBFGSState, g: Vector) -> Vector:
    """Hg, by the two-loop recursion. A pair of weight 0 changes nothing."""
    pairs = (state.diff_params_memory, state.diff_updates_memory, state.weights_memory)

    def towards_oldest(q: Vector, index: jax.Array) -> tuple[Vector, jax.Array]:
        s, y, weight = _at(pairs, index)
        alpha = weight * _dot(s, q)
        return optax.tree.add_scale(q, -alpha, y), alpha

    def towards_newest(q: Vector, visit: tuple[jax.Array, jax.Array]) -> tuple[Vector, None]:
        index, alpha = visit
        s, y, weight = _at(pairs, index)
        return optax.tree.add_scale(q, alpha - weight * _dot(y, q), s), None

    size = len(state.weights_memory)
    order = (state.newest - jnp.arange(size, dtype=jnp.int32)) % size
    _, y, weight = _at(pairs, state.newest)
    inverse_scale = weight * _dot(y, y)
    q, alphas = jax.lax.scan(towards_oldest, g, order)
    q = optax.tree.scale(1 / jnp.where(inverse_scale > 0, inverse_scale, 1), q)
    return jax.lax.scan(towards_newest, q, (order, alphas), reverse=True)[0]


def _like(tree: PyTree, vector: Vector) -> PyTree:
    old = leaves_by_path(tree)
    return replace_leaves(tree, {p: v.astype(jnp.result_type(old[p])) for p, v in vector.items()})


def _loss(params: PyTree, state: LBFGSState, extra: dict[str, Any]) -> tuple[jax.Array, Loss]:
    """The loss at `params`, and as a function of the vector."""
    if extra.get("value") is None or extra.get("value_fn") is None:
        raise ValueError(
            "The line search of lbfgs needs the loss, and so does max_iter: pass value= and "
            "value_fn= to update or step, or use linesearch=False. TrainState, and MultiSteps in a "
            "chain, drop these keywords."
        )
    value_fn: Callable[..., jax.Array] = extra["value_fn"]
    _, *named = inspect.signature(value_fn).parameters
    keywords = {name: extra[name] for name in named if name in extra}
    value = jnp.asarray(extra["value"], state.value.dtype)
    return value, lambda point: value_fn(_like(params, point), **keywords).astype(value.dtype)


def _search(
    direction: Vector, state: LBFGSState, x: Vector, g: Vector, value: jax.Array, loss: Loss
) -> tuple[Vector, LBFGSState, jax.Array]:
    """The step, the state with the loss and gradient there, and the evaluations that it took."""
    # Each search starts from h = 1, so none of its state has to outlive the step.
    zoom = optax.scale_by_zoom_linesearch(_MAX_LINESEARCH_STEPS, initial_guess_strategy="one")
    _, found = zoom.update(direction, zoom.init(x), x, value=value, grad=g, value_fn=loss)
    is_lower = found.value < value
    size = jnp.where(is_lower, found.learning_rate, 0).astype(value.dtype)
    state = state._replace(
        # The same pairs would give the same direction, and fail again.
        weights_memory=jnp.where(is_lower, state.weights_memory, 0),
        value=jnp.where(is_lower, found.value, value).astype(value.dtype),
        grad=_like(state.grad, optax.tree.where(is_lower, found.grad, g)),
    )
    return optax.tree.scale(size, direction), state, found.info.num_linesearch_steps


class _Limits(NamedTuple):
    iterations: int
    evaluations: int
    gradient: Scalar
    change: Scalar


class _Progress(NamedTuple):
    moved: Vector
    grad: Vector
    value: jax.Array
    state: LBFGSState
    iterations: Any
    evaluations: Any
    has_settled: Any


def _iterate(
    propose: Callable[[LBFGSState, Vector, Vector], tuple[Vector, jax.Array, LBFGSState]],
    restricted: Callable[[Vector], Vector],
    loss: Loss,
    x: Vector,
    start: _Progress,
    limits: _Limits,
) -> tuple[Vector, LBFGSState]:
    """Several iterations in one update, with Burn's and torch's rules for stopping."""

    def goes_on(at: _Progress) -> jax.Array:
        has_budget = (at.evaluations < limits.evaluations) | (at.iterations == 0)
        is_steep = optax.tree.norm(at.grad, "inf") > limits.gradient
        return has_budget & is_steep & (at.iterations < limits.iterations) & ~at.has_settled

    def advance(at: _Progress) -> _Progress:
        here = optax.tree.add(x, at.moved)
        direction, length, state = propose(at.state, here, at.grad)
        descends = _dot(at.grad, direction) <= -limits.change
        step = optax.tree.scale(jnp.where(descends, length, 0), direction)
        if state.grad is None:
            value, g = jax.value_and_grad(loss)(optax.tree.add(here, step))
            spent = jnp.int32(1)
        else:
            step, state, spent = _search(step, state, here, at.grad, at.value, loss)
            value, g = state.value, optax.tree.cast_like(leaves_by_path(state.grad), at.grad)
        has_settled = (optax.tree.norm(step, "inf") <= limits.change) | (
            jnp.abs(value - at.value) < limits.change
        )
        counts = at.iterations + 1, at.evaluations + spent
        moved = optax.tree.add(at.moved, step)
        return _Progress(moved, restricted(g), value, state, *counts, has_settled)

    end = jax.lax.while_loop(goes_on, advance, start)
    return end.moved, end.state
