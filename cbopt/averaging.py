"""`average`: a running mean of the weights; and `evaluation_params`, which reads it out."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import trees
from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree, leaves_by_path, nearest, replace_leaves
from cbopt._core.storage import widen
from cbopt._core.validation import Range, check, real
from cbopt.plasticity.gradients import Terms
from cbopt.plasticity.method import Method
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step, Tensors

_HORIZON = Range("at least 1", lambda steps: steps >= 1)


class AverageState(NamedTuple):
    """The state of `average`. Read it with `evaluation_params`.

    Attributes:
        span: the number of steps so far, up to the horizon.
        earlier: the mean of the weights before the present ones, in at least float32. Those join
            it in the next step, when all that may still change them has done so.
        inner_state: the inner optimizer's state.
    """

    span: jax.Array
    earlier: PyTree
    inner_state: optax.OptState


def average(
    inner: optax.GradientTransformation, *, horizon: ArrayLike = 100, mask: trees.Mask | None = None
) -> optax.GradientTransformationExtraArgs:
    """Trains as `inner` does, and keeps a running mean of the weights for `evaluation_params`.

    After step t, the mean moves 1 / min(t, horizon) of the way to the weights. So it is their
    plain mean at first, and owes nothing to the initial ones. Where a method inside or around it
    resets a weight, the mean takes the fresh value, and never blends two unrelated units. It is
    kept in float32, or in float64 for such weights.

    The averaged network needs batch statistics of its own: run it in training mode on each batch.

    Args:
        inner: any optax optimizer, or a nest of methods around one.
        horizon: about how many steps the mean spans. It may be traced.
        mask: the parameters to average, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx, params = cbopt.average(optax.sgd(1.0)), jnp.array([9.0])
        >>> state = tx.init(params)
        >>> for _ in range(2):
        ...     params, state = cbopt.step(tx, params, state, jnp.array([4.0]))
        >>> params.tolist(), cbopt.evaluation_params(state, params).tolist()
        ([1.0], [3.0])

    Reference:
        Polyak and Juditsky, Acceleration of stochastic approximation by averaging, 1992.
    """
    check(_HORIZON, horizon=horizon)
    return wrap(inner, _Average(real(horizon), mask))


@dataclasses.dataclass(frozen=True)
class _Average(Method):
    horizon: Scalar
    mask: trees.Mask | None

    name = "average"
    state_type = AverageState
    roles: ClassVar = {"earlier": "anchor"}
    takes_blocks = True

    def init(self, params: PyTree) -> AverageState:
        copies = {path: jnp.copy(widen(x)) for path, x in trees.selected(self.mask, params).items()}
        return AverageState(jnp.zeros((), jnp.float32), trees.mirror(params, copies), None)

    def gradient(self, step: Step, state: AverageState) -> tuple[Terms, AverageState]:
        earlier = replace_leaves(state.earlier, _means(state, step.old))
        return {}, AverageState(jnp.minimum(state.span + 1, self.horizon), earlier, None)


def evaluation_params(state: PyTree, params: PyTree) -> PyTree:
    """The weights to predict with, in the tree and the dtypes of `params`. Works inside `jit`.

    They are the mean that `average` keeps, or those that optax's schedule-free optimizers are
    meant to be evaluated at. If one is inside the other, the outer one counts. With any other
    optimizer they are `params`. Go on training with `params`.

    Args:
        state: the optimizer's state, or a tree that holds it: a chain's state, a `TrainState`, an
            `nnx.Optimizer`.
        params: the parameters that the latest step gave.

    Examples:
        See `cbopt.average`.
    """
    if _keepers(params):
        raise ValueError("params holds an optimizer's state. The order is (state, params).")
    weights = leaves_by_path(params)
    found = _evaluated(state, weights).items()
    return replace_leaves(params, {p: x.astype(jnp.result_type(weights[p])) for p, x in found})


def _evaluated(state: PyTree, weights: Tensors) -> Tensors:
    """The evaluation weights of those tensors that have any."""
    found: Tensors = {}
    for node in _keepers(state):
        if isinstance(node, Mapping):
            raise ValueError(
                "This state was restored without a target, and has become plain dicts. Pass it "
                "through cbopt.adopt_state(tx, params, state) first."
            )
        if isinstance(node, AverageState):
            own = _evaluated(node.inner_state, weights) | _means(node, weights)
        else:
            own = _evaluated(node.base_optimizer_state, weights) | _schedule_free(node, weights)
        if both := own.keys() & found.keys():
            raise ValueError(
                f"The state holds several optimizers with evaluation weights for {min(both)!r}. "
                "Pass the state of the one that trains these params."
            )
        found |= own
    return found


def _keepers(tree: PyTree) -> list[Any]:
    """The outermost states that keep evaluation weights, with or without their class."""
    kinds = (AverageState, optax.contrib.ScheduleFreeState)

    def keeps(node: Any) -> bool:
        fields = set(node) if isinstance(node, Mapping) else None
        return isinstance(node, kinds) or any(fields == set(kind._fields) for kind in kinds)

    return [node for node in jax.tree.leaves(tree, is_leaf=keeps) if keeps(node)]


def _means(state: AverageState, weights: Tensors) -> Tensors:
    def mean(earlier: jax.Array, weight: jax.Array) -> jax.Array:
        span = _beside(state.span, weight)
        return jnp.where(span > 1, earlier + (weight - earlier) / jnp.maximum(span, 1), weight)

    return {path: mean(*pair) for path, pair in _paired(state.earlier, weights).items()}


def _schedule_free(state: Any, weights: Tensors) -> Tensors:
    """They train at y = b1·x + (1 − b1)·z, and are evaluated at x (Defazio et al., 2024)."""
    pairs = _paired(state.z, weights).items()
    return {path: z + (y - z) / _beside(state.b1, y) for path, (z, y) in pairs}


def _paired(copies: PyTree, weights: Tensors) -> dict[str, tuple[jax.Array, jax.Array]]:
    """By path, each float of a state's tree and its weight, in at least float32."""
    pairs = {}
    for path, copy in trees.trainable(leaves_by_path(copies)).items():
        if path not in weights or jnp.shape(weights[path]) != copy.shape:
            raise ValueError(
                f"The state is for a parameter {path!r} of shape {copy.shape}, and params has no "
                f"such leaf; the nearest are {nearest(path, weights)}. Pass the tree that the "
                "optimizer trains, and put no wrapper around it that reshapes that tree."
            )
        weight = widen(weights[path])
        pairs[path] = copy.astype(weight.dtype), weight
    return pairs


def _beside(number: PyTree, weight: jax.Array) -> jax.Array:
    """A state's number, which NNX may have boxed or `vmap` stacked, to go with this weight."""
    (array,) = (jnp.asarray(x, weight.dtype) for x in jax.tree.leaves(number))
    return jnp.expand_dims(array, range(array.ndim, weight.ndim))
