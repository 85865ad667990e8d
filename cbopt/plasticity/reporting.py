"""`report`: what a unit-replacing method has seen and done."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, is_box, join
from cbopt.plasticity.unit_resets import UnitResetState


class GroupReport(NamedTuple):
    """One group's figures. Per-unit arrays have the group's stack shape, then its size.

    Attributes:
        age: steps since each unit was made.
        utility: each unit's utility. Unless weights are tracked, its weight norms are those of
            the group's latest replacement.
        replacements: the group's total number of replacements.
        reset: a mask of the units that the latest step replaced.
    """

    age: jax.Array
    utility: jax.Array
    replacements: jax.Array
    reset: jax.Array


def report(state: PyTree) -> dict[str, GroupReport]:
    """Each group's ages, utilities, total replacements and latest reset mask. Works inside jit.

    Args:
        state: any tree that holds the state of `continual_backprop` or `redo`: a chain's state, a
            `TrainState`, an `nnx.Optimizer`. If it holds several, each name starts with the path
            of its state.

    Example:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.continual_backprop(optax.sgd(0.1), units, key=jax.random.key(0))
        >>> cbopt.report(tx.init(params))["hidden"].age.tolist()
        [0, 0, 0]
    """
    reports = group_reports(state)
    if not reports:
        raise ValueError(
            f"This {type(state).__name__} holds no state of continual_backprop or redo. Pass the "
            "optimizer's state. Restore a checkpoint into tx.init(params) as the target, or its "
            "states come back as plain dicts."
        )
    return reports


def group_reports(state: PyTree) -> dict[str, GroupReport]:
    """`report`, but empty if there is nothing to report."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, UnitResetState))
    found = {join(keys): node for keys, node in nodes if isinstance(node, UnitResetState)}
    reports = {}
    for path, node in found.items():
        count, groups = jax.tree.map(
            lambda x: jax.tree.leaves(x)[0], (node.count, node.groups), is_leaf=is_box
        )
        for name, (age, utility, _, _, replacements) in groups.items():
            # Ages grow before units are chosen, so after a step only the replaced have age 0.
            stepped = jnp.expand_dims(count > 0, range(jnp.ndim(count), age.ndim))
            key = name if len(found) == 1 else f"{path}/{name}"
            reports[key] = GroupReport(age, utility, replacements, (age == 0) & stepped)
    return reports
