"""`Method`: what a cure for loss of plasticity does at each stage of a step."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal

import jax

from cbopt._core import trees
from cbopt._core.paths import PyTree
from cbopt.plasticity.edits import Proposal
from cbopt.plasticity.gradients import Terms
from cbopt.plasticity.moments.roles import RoleName
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.declare import Units


class Method:
    """A method, as data for `wrap`. Override `init` and the stages that it needs.

    One that only edits weights needs no class: see `with_edits`.

    A step runs every method's `gradient`, the optimizer, and then every method's `propose`, from
    the innermost outwards. Each stage gets and returns the method's own state.

    Override `gradient` and `penalty` to add to the loss, as `l2_init` does, and `updates` to
    rescale the optimizer's step, as `trac` does. `changes` names the tensors that edits touch,
    `follow` reacts to other methods' resets, and `findings` tells them something.

    Attributes:
        state_type: a NamedTuple with a field `inner_state`, which cbopt fills in.
        roles: by field of that state, how it follows other methods' changes to the weights; see
            `register_state`. Other fields are left alone.
        keywords: the extra arguments that it reads from `step.extra`. They do not reach the
            inner optimizer.
        resets: whether its edits start single `"entries"` or whole `"units"` afresh. Without it,
            such an edit is refused.
        takes_blocks: whether it is right on the blocks of tensors that `shard_map` has split.
            `step.shards` sums over whole tensors.

    Examples:
        See `cbopt.extend.wrap`.
    """

    state_type: ClassVar[Any]
    roles: ClassVar[Mapping[str, RoleName]] = {}
    keywords: ClassVar[tuple[str, ...]] = ()
    resets: ClassVar[Literal["entries", "units"] | None] = None
    takes_blocks: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """What error messages call it."""
        return type(self).__name__

    @property
    def replaces(self) -> Sequence[Mapping[str, Units] | None]:
        """The units that it rates and replaces, for each network that it may be given."""
        return ()

    def init(self, params: PyTree) -> Any:
        """The method's state, with `inner_state=None`."""
        raise NotImplementedError(f"{self.name} needs an init(params) that returns its state.")

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        """The tensors that its edits change, and how: `"move"`, or the `moments` of its resets.

        `init` refuses an optimizer whose state could not follow that.
        """
        return trees.selected(None, params).keys(), "typical" if self.resets else "move"

    def gradient(self, step: Step, state: Any) -> tuple[Terms, Any]:
        """By path, an array to add to the gradient or an `Adjustment` of it; and the state."""
        return {}, state

    def penalty(self, weights: Tensors, state: Any) -> jax.Array | float:
        """The term of the loss that `gradient` is the gradient of. Line searches need it."""
        return 0.0

    def updates(self, step: Step, updates: Tensors, state: Any) -> tuple[Tensors, Any]:
        """The optimizer's updates, rescaled before any method changes weights, and the state."""
        return updates, state

    def propose(self, step: Step, state: Any) -> tuple[Proposal, Any]:
        """An `Edit` of the new weights or `None`, and the state."""
        return None, state

    def findings(self, state: Any) -> Any:
        """What the nest's other methods may read in `step.findings`. None sees another's state."""
        return None

    def follow(self, step: Step, state: Any, renewed: Tensors) -> Any:
        """The state after another method's reset. `renewed` has a mask for each tensor in it."""
        return state


def overrides(method: object, stage: str) -> bool:
    """Whether it is a method with a stage of this name of its own."""
    return isinstance(method, Method) and getattr(type(method), stage) is not getattr(Method, stage)
