"""`Method`: what a cure for loss of plasticity does at each stage of a step."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

import jax

from cbopt._core.paths import PyTree
from cbopt.plasticity.gradients import Slopes, Terms
from cbopt.plasticity.moments.roles import RoleName
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.step import Step, Tensors


class Method:
    """A method, as data for `wrap`. Override `init` and the stages that it needs.

    A step runs every method's `gradient`, the optimizer, and then every method's `weights`, from
    the innermost outwards. Each stage gets and returns the method's own state.

    Attributes:
        state_type: a NamedTuple with a field `inner_state`, which cbopt fills in.
        roles: by field of that state, how it follows other methods' changes to the weights; see
            `register_state`. Other fields are left alone.
        keywords: the extra arguments that it reads from `step.extra`. They do not reach the
            inner optimizer.
        resets: whether `weights` calls `step.reset`, on single `"entries"` or on whole `"units"`.

    Examples:
        See `cbopt.extend.wrap`.
    """

    state_type: ClassVar[Any]
    roles: ClassVar[Mapping[str, RoleName]] = {}
    keywords: ClassVar[tuple[str, ...]] = ()
    resets: ClassVar[Literal["entries", "units"] | None] = None
    # Whether it is right on the blocks of tensors that shard_map has split.
    _handles_blocks: ClassVar[bool] = False
    _replaces_units: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """What error messages call it."""
        return type(self).__name__

    def init(self, params: PyTree) -> Any:
        """The method's state, with `inner_state=None`."""
        raise NotImplementedError(f"{self.name} needs an init(params) that returns its state.")

    def gradient(self, step: Step, state: Any) -> tuple[Tensors, Any]:
        """What to add to the gradients, by path, and the state."""
        return {}, state

    def penalty(self, weights: Tensors, state: Any) -> jax.Array | float:
        """The term of the loss that `gradient` is the gradient of. Line searches need it."""
        return 0.0

    def updates(self, step: Step, updates: Tensors, state: Any) -> tuple[Tensors, Any]:
        """The optimizer's updates, rescaled before any method changes weights, and the state."""
        return updates, state

    def weights(self, step: Step, state: Any) -> tuple[Step, Any]:
        """The step after `step.move` or `step.reset`, and the state."""
        return step, state

    def follow(self, step: Step, state: Any, renewed: Tensors) -> Any:
        """The state after another method's reset. `renewed` has a mask for each tensor in it."""
        return state

    def _terms(self, step: Step, state: Any) -> tuple[Terms, Any]:
        """`gradient`, for a method whose terms a kernel can take in."""
        return self.gradient(step, state)

    def _after_step(self, step: Step, state: Any, slopes: Slopes) -> Any:
        """The state once the optimizer has run. `step` is the one that `_terms` got."""
        return state

    def _outlook(self, params: PyTree, frozen: frozenset[str]) -> tuple[Collection[str], Change]:
        """The tensors that it will change, and how, so that `init` can refuse what cannot work."""
        return (), "move"

    def _group_names(self) -> Collection[str]:
        return ()

    def _overrides(self, stage: str) -> bool:
        return getattr(type(self), stage) is not getattr(Method, stage)
