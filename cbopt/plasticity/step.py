"""`Step`: what a method reads in a step, and the only two ways in which it changes weights."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree, nearest
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import check_choice
from cbopt.plasticity import guards
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.reset.draft import Draft
from cbopt.plasticity.reset.rewriting import Reset
from cbopt.plasticity.shards import Shard, put

Tensors = dict[str, jax.Array]
State = TypeVar("State")


@dataclasses.dataclass(frozen=True)
class Step:
    """One step in progress, as a method sees it. Tensors are in dicts keyed by path.

    Attributes:
        old: the weights before the step.
        grads: the gradients of the loss, without any method's penalty.
        extra: the keywords given to `update` or `cbopt.step`.
        params: `old`, as the user's tree.
        shards: each tensor's block under `shard_map`, with its `whole_shape` and `whole_sum`.
        frozen: the tensors that the optimizer never trains.
        group_names: the groups of units of all methods in the nest.
        forced: whether `cbopt.check` is making this method act. `when` then always does.

    Examples:
        See `cbopt.extend.wrap`.
    """

    old: Tensors
    grads: Tensors
    extra: Mapping[str, Any]
    params: PyTree
    shards: Mapping[str, Shard]
    frozen: frozenset[str] = frozenset()
    group_names: frozenset[str] = frozenset()
    forced: bool = False
    # For those of `grads` that a chain has only scaled: the gradient before, and the factor.
    scalings: Mapping[str, tuple[jax.Array, Scalar]] = dataclasses.field(default_factory=dict)
    # All that is written. There is none until the optimizer has run.
    draft: Draft | None = None
    # Whether `when` makes a select, and not a conditional.
    selects: bool = False

    @property
    def weights(self) -> Tensors:
        """The new weights, of those tensors that have a gradient and are not frozen."""
        return {path: self.weight(path) for path in self.editable()}

    def weight(self, path: str) -> jax.Array:
        """One of `weights`."""
        return self.written.weight(path)

    def editable(self, mask: Mask | None = None) -> list[str]:
        """The paths of those `weights` that `mask` marks."""
        marked, results = selected(mask, self.params), self.written.results
        return [path for path in marked if path in results and path not in self.frozen]

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The shape and dtype of each whole tensor, however `shard_map` has split it."""
        return {
            path: jax.ShapeDtypeStruct(self.shards[path].whole_shape, jnp.result_type(leaf))
            for path, leaf in self.old.items()
            if hasattr(leaf, "dtype")
        }

    def factored_grad(self, path: str) -> tuple[jax.Array, Scalar]:
        """`grads[path]` as an array and a factor, which saves writing their product out."""
        return self.scalings.get(path, (self.grads[path], 1.0))

    def move(self, values: Mapping[str, jax.Array]) -> Self:
        """Gives tensors new values. Moments and anchors stay; copies of the weights move too."""
        self._check_paths(values)
        return dataclasses.replace(self, draft=self.written.moved(values))

    def reset(
        self,
        values: Mapping[str, tuple[ArrayLike, ArrayLike] | list[Reset]],
        moments: Moments = "typical",
        keep: ArrayLike | None = None,
    ) -> Self:
        """Starts entries afresh, from `(mask, values)` by path. Moments, anchors and ages follow.

        `moments` is as in `cbopt.reset_layers`. If the values have kept a share of the old weights,
        pass it as `keep`. The mask `True` is the whole tensor.
        """
        check_choice(("typical", "zero", "keep", "restart"), moments=moments)
        self._check_paths(values)
        if not self.written.setting.may_reset:
            raise ValueError(
                "A method that calls step.reset must say so, or init cannot refuse a pipeline that "
                'would miss its resets. In its class, set resets = "units" if it renews whole '
                'units, and otherwise resets = "entries".'
            )
        if not values:
            return self
        resets = {path: _as_resets(given, self.old[path]) for path, given in values.items()}
        draft = self.written.reset(resets, moments, keep)
        step = dataclasses.replace(self, draft=draft)
        return dataclasses.replace(self, draft=draft.followed(step, resets, keep))

    def when(
        self,
        due: jax.Array | bool,
        change: Callable[[Self, State], tuple[Self, State]],
        state: State,
    ) -> tuple[Self, State]:
        """`change(step, state)` if `due`. Other steps skip the work, under `vmap` too."""
        if due is True or self.forced:
            return change(self, state)

        def changed(old: Any) -> Any:
            step, state = change(self.with_arrays(old[0]), old[1])
            return guards.choose(due, (step.arrays, state), old)

        guard = guards.selected if self.selects else guards.when
        arrays, state = guard(due, changed, (self.arrays, state))
        return self.with_arrays(arrays), state

    tick = staticmethod(guards.tick)

    @property
    def states(self) -> tuple[PyTree, ...]:
        """Each method's own state, outermost first, and the optimizer's. This one's is `None`."""
        return self.written.states

    @property
    def inner_state(self) -> Any:
        """The own state of the method directly inside this one, for two that work as a pair."""
        return self.states[self.written.setting.writer + 1]

    def with_inner_state(self, state: Any) -> Self:
        """The step with another `inner_state`."""
        draft = self.written.with_state(self.written.setting.writer + 1, state)
        return dataclasses.replace(self, draft=draft)

    # The rest is for the pipeline.

    @property
    def arrays(self) -> Any:
        return self.draft and self.draft.arrays

    def with_arrays(self, arrays: Any) -> Self:
        return dataclasses.replace(self, draft=self.draft and self.draft.with_arrays(*arrays))

    @property
    def written(self) -> Draft:
        if self.draft is None:
            raise ValueError(
                "There are no new weights before the stage `weights`, so a method can read, move "
                "and reset them only there. In `gradient` and `updates`, read step.old."
            )
        return self.draft

    def _check_paths(self, paths: Collection[str]) -> None:
        known = self.written.results.keys() - self.frozen
        if unknown := set(paths) - known:
            raise ValueError(
                f"A method can change only the tensors in step.weights, and {min(unknown)!r} is "
                f"not among them. The nearest are {nearest(min(unknown), known)}."
            )


def _as_resets(given: Any, like: jax.Array) -> list[Reset]:
    if isinstance(given, list) and all(isinstance(reset, Reset) for reset in given):
        return given
    mask, values = given
    if mask is True:
        return [Reset.of(jnp.ones((1,) * like.ndim, bool), values)]
    return [Reset.of(put(mask, True, jnp.zeros_like(like, bool)), values)]
