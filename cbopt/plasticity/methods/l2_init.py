"""L2 Init: a penalty on the distance from the initial weights."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import trees
from cbopt._core.leaves import Adjustment, Scalar
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.storage import scaled, widen
from cbopt._core.validation import NONNEGATIVE, check, real
from cbopt.plasticity.gradients import Terms
from cbopt.plasticity.method import Method
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step, Tensors


class L2InitState(NamedTuple):
    """The state of `l2_init`.

    Attributes:
        anchor: a copy of the initial parameters, with `None` outside the mask.
        inner_state: the inner optimizer's state.
    """

    anchor: PyTree
    inner_state: optax.OptState


def l2_init(
    inner: optax.GradientTransformation, *, strength: ArrayLike, mask: trees.Mask | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds (strength / 2)·‖θ − θ₀‖² to the loss, where θ₀ are the parameters at `init`.

    The penalty's gradient is added before `inner`, so it passes through Adam's scaling. A line
    search gets the penalty in `value`, `grad` and `value_fn` too. Where another method resets a
    weight, the fresh value becomes its θ₀.

    Args:
        inner: any optax optimizer.
        strength: the penalty's weight. It may be traced.
        mask: the parameters to act on, as for weight decay. The default is all; the authors
            leave out layer norms.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx = cbopt.l2_init(optax.sgd(1.0), strength=0.5)
        >>> state = tx.init(jnp.array([1.0]))
        >>> params, _ = cbopt.step(tx, jnp.array([3.0]), state, jnp.zeros(1))
        >>> params.tolist()
        [2.0]

    Reference:
        Kumar, Marklund and Van Roy, Maintaining plasticity in continual learning via
        regenerative regularization, 2023.
    """
    check(NONNEGATIVE, strength=strength)
    return wrap(inner, _L2Init(real(strength), mask))


@dataclasses.dataclass(frozen=True)
class _L2Init(Method):
    strength: Scalar
    mask: trees.Mask | None

    name = "l2_init"
    state_type = L2InitState
    roles: ClassVar = {"anchor": "anchor"}
    takes_blocks = True

    def init(self, params: PyTree) -> L2InitState:
        copies = {path: jnp.copy(x) for path, x in trees.selected(self.mask, params).items()}
        return L2InitState(trees.mirror(params, copies), None)

    def gradient(self, step: Step, state: L2InitState) -> tuple[Terms, L2InitState]:
        anchors = leaves_by_path(state.anchor).items()
        return {p: Adjustment(None, self.strength, x) for p, x in anchors if p in step.grads}, state

    def penalty(self, weights: Tensors, state: L2InitState) -> jax.Array | float:
        squares = (jnp.sum(jnp.square(x)) for x in _distances(weights, state).values())
        return sum(scaled(self.strength, x) for x in squares) / 2


def _distances(weights: Tensors, state: L2InitState) -> Tensors:
    anchors = leaves_by_path(state.anchor)
    return {path: widen(x) - widen(anchors[path]) for path, x in weights.items() if path in anchors}
