"""`Step`: what a method reads in a step."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp

from cbopt._core.leaves import Scalar
from cbopt._core.paths import PyTree
from cbopt._core.trees import Mask, selected
from cbopt.plasticity import conditionals
from cbopt.plasticity.reset.draft import Draft
from cbopt.plasticity.shards import Shard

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
        forced: whether `cbopt.check` is making this method act, whatever its edit's `when` says.
        findings: what the other methods of the nest make known, by how far inside this one they
            are: 1 is the method directly inside it, and -1 the one around it.

    Examples:
        See `cbopt.extend.with_edits`.
    """

    old: Tensors
    grads: Tensors
    extra: Mapping[str, Any]
    params: PyTree
    shards: Mapping[str, Shard]
    frozen: frozenset[str] = frozenset()
    group_names: frozenset[str] = frozenset()
    forced: bool = False
    findings: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    # For those of `grads` that a chain has only scaled: the gradient before, and the factor.
    scalings: Mapping[str, tuple[jax.Array, Scalar]] = dataclasses.field(default_factory=dict)
    # All that is written. There is none until the optimizer has run.
    draft: Draft | None = None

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

    def when(self, due: jax.Array | bool, change: Callable[[State], State], state: State) -> State:
        """`change(state)` if `due`, and else `state`. Other steps skip it, under `vmap` too."""
        if due is True or self.forced:
            return change(state)
        return conditionals.when(due, lambda old: conditionals.choose(due, change(old), old), state)

    tick = staticmethod(conditionals.tick)

    # The rest is for the pipeline.

    @property
    def arrays(self) -> Any:
        return self.written.arrays

    def with_arrays(self, arrays: Any) -> Self:
        return dataclasses.replace(self, draft=self.written.with_arrays(*arrays))

    @property
    def written(self) -> Draft:
        if self.draft is None:
            raise ValueError(
                "There are no new weights before `propose`, so a method can read them only there. "
                "In `gradient` and `updates`, read step.old."
            )
        return self.draft
