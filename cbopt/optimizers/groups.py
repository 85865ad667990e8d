"""`by_path`: a different optimizer for each group of parameters."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import optax

from cbopt._core import patterns, stepping
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path, replace_leaves
from cbopt._core.trees import mirror


class ByPathState(NamedTuple):
    """The state of `by_path`.

    Attributes:
        inner_states: each group's state, in order, for the parameters with None outside it.
    """

    inner_states: tuple[optax.OptState, ...]


def by_path(
    groups: Mapping[patterns.Pattern | tuple[patterns.Pattern, ...], optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """Gives each parameter to the last optimizer whose pattern matches its path.

    A path is a leaf's keys joined by `/`, such as `layers/0/bias`. Unlike `optax.partition`, this
    needs no tree of labels, and `cbopt.step` keeps each group's tuned route. A parameter that no
    pattern matches is an error at `init`, and so is a group that ends up without a parameter.

    Args:
        groups: maps a pattern to any optax transformation. A string is a glob over the whole path,
            whose `*` also crosses a `/`. A compiled regular expression may match anywhere in the
            path. A tuple of patterns matches what any of them does.

    Examples:
        >>> import cbopt, optax, jax.numpy as jnp
        >>> tx = cbopt.by_path({"*": cbopt.sgd(0.5), "frozen/*": optax.set_to_zero()})
        >>> params = {"frozen": {"w": jnp.ones(())}, "head": {"w": jnp.ones(())}}
        >>> params, state = cbopt.step(tx, params, tx.init(params), params)
        >>> float(params["frozen"]["w"]), float(params["head"]["w"])
        (1.0, 0.5)
    """
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError(f"groups must be a dict from path patterns to optimizers; got {groups!r}.")
    for key, tx in groups.items():
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ValueError(f"The group {key!r} needs an optax transformation; got {tx!r}.")
    keys = [patterns.as_tuple(key) for key in groups]
    optimizers = [optax.with_extra_args_support(tx) for tx in groups.values()]

    def owner(path: str) -> int:
        for index in reversed(range(len(keys))):
            if patterns.matches(keys[index], path):
                return index
        raise ValueError(
            f"No pattern of by_path matches the parameter {path!r}. Start the groups with '*' as "
            "a default; optax.set_to_zero() freezes what it gets."
        )

    def split(tree: PyTree) -> Iterator[PyTree]:
        parts: list[dict[str, Any]] = [{} for _ in keys]
        for path, leaf in leaves_by_path(tree).items():
            parts[owner(path)][path] = leaf
        return (mirror(tree, part) for part in parts)

    def merge(tree: PyTree, results: list[tuple[PyTree, Any]]) -> tuple[PyTree, ByPathState]:
        leaves = {path: x for part, _ in results for path, x in leaves_by_path(part).items()}
        merged = replace_leaves(tree, {path: leaves.get(path) for path in leaf_paths(tree)})
        return merged, ByPathState(tuple(state for _, state in results))

    def init(params: PyTree) -> ByPathState:
        paths = leaf_paths(params)
        owners = set(map(owner, paths))
        for index, key in enumerate(groups):
            patterns.check_used(keys[index], paths)
            if paths and index not in owners:
                raise ValueError(
                    f"The group {key!r} gets no parameter, since later groups take all that it "
                    "matches. The last match wins: put general patterns first."
                )
        parts = zip(optimizers, split(params), strict=True)
        return ByPathState(tuple(tx.init(part) for tx, part in parts))

    tunings = [*map(stepping.tuning_of, optimizers)]

    def update(
        updates: PyTree, state: ByPathState, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, ByPathState]:
        return adjusted_update(params, state, updates, {}, **extra)

    def adjusted_update(
        params: PyTree, state: ByPathState, grads: PyTree, changes: Any, /, **extra: Any
    ) -> tuple[PyTree, ByPathState]:
        parts = zip(tunings, split(params), state.inner_states, split(grads), strict=True)
        return merge(grads, [tuning.update(p, s, g, changes, **extra) for tuning, p, s, g in parts])

    def adjusted_step(
        params: PyTree, state: ByPathState, grads: PyTree, changes: Any, /, **extra: Any
    ) -> tuple[PyTree, ByPathState]:
        parts = zip(tunings, split(params), state.inner_states, split(grads), strict=True)
        return merge(params, [tuning.step(p, s, g, changes, **extra) for tuning, p, s, g in parts])

    is_stochastic = all(tuning.is_stochastic for tuning in tunings)
    tuning = stepping.Tuning(adjusted_step, adjusted_update, is_stochastic)
    return stepping.optimizer(init, update, tuning)
