"""`with_edits`: a method from two pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import optax

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.trees import trainable
from cbopt._core.validation import check_flag
from cbopt.plasticity.edits import Edit, Proposal
from cbopt.plasticity.method import Method
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step, Tensors

Propose = Callable[[Step, Any], tuple[Edit | None, Any]]


class EditsState(NamedTuple):
    """The state of `with_edits`.

    Attributes:
        own: what the method's two functions keep.
        inner_state: the inner optimizer's state.
    """

    own: PyTree
    inner_state: optax.OptState


class ResetsState(EditsState):
    """That with `resets=True`. A state's type is all that shows of a method inside a wrapper."""


def with_edits(
    inner: optax.GradientTransformation,
    init: Callable[[Tensors], PyTree],
    propose: Propose,
    *,
    resets: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """After each step of `inner`, makes the edit that `propose` returns.

    The result nests with all other methods, and `cbopt.check` tries it like them.

    Args:
        inner: any optax optimizer, or a nest of methods around one.
        init: gives the method's state, any tree of arrays, from the weights. They are a dict by
            path, as in a `Step`.
        propose: gives an `Edit` or `None`, and the next state, from a `Step` and the state.
        resets: whether some edits start weights afresh.

    Examples:
        >>> import cbopt, optax, jax.numpy as jnp
        >>> def propose(step, count):
        ...     halved = lambda weights: optax.tree.scale(0.5, weights)
        ...     return cbopt.extend.Edit(halved, when=count % 100 == 0), count + 1
        >>> tx = cbopt.extend.with_edits(optax.sgd(1.0), lambda _: jnp.int32(0), propose)
        >>> params = jnp.array([5.0])
        >>> cbopt.step(tx, params, tx.init(params), jnp.ones(1))[0].tolist()
        [2.0]
    """
    check_flag(resets=resets)
    if not (callable(init) and callable(propose)):
        raise ValueError("init and propose must be functions: with_edits(inner, init, propose).")
    return wrap(inner, (_Resets if resets else _Edits)(init, propose))


@dataclasses.dataclass(frozen=True)
class _Edits(Method):
    own_init: Callable[[Tensors], PyTree]
    own_propose: Propose

    name = "with_edits"
    state_type = EditsState

    def init(self, params: PyTree) -> EditsState:
        return self.state_type(self.own_init(trainable(leaves_by_path(params))), None)

    def propose(self, step: Step, state: EditsState) -> tuple[Proposal, EditsState]:
        edit, own = self.own_propose(step, state.own)
        if isinstance(edit, Edit):
            then = edit.then
            edit = dataclasses.replace(edit, then=lambda x: x._replace(own=then(x.own)))
        return edit, state._replace(own=own)


class _Resets(_Edits):
    state_type = ResetsState
    resets = "units"
