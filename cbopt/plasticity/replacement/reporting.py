"""`report`: what a unit-replacing method has seen and done."""

import collections
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree, is_box, join
from cbopt.plasticity.methods.rewind import RewindState
from cbopt.plasticity.replacement.state import ReplacementState

_FROM_ACTIVATIONS = {"mean", "magnitude", "deviation", "active", "utility", "silence"}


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
        state: any tree that holds the state of a method that replaces units: a chain's state, a
            `TrainState`, an `nnx.Optimizer`. Methods that are nested give one report, with the
            utilities of the outermost. If it holds several optimizers, each name starts with the
            path of its state. It is empty for `plastic` without units, of which
            `cbopt.diagnostics.summary` tells.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.continual_backprop(optax.sgd(0.1), units, key=jax.random.key(0))
        >>> cbopt.report(tx.init(params))["hidden"].age.tolist()
        [0, 0, 0]
    """
    reports = group_reports(state)
    if not reports and not any(states_in(state, RewindState)):
        raise ValueError(
            f"This {type(state).__name__} holds no state of plastic, continual_backprop, redo or "
            "snr. Pass the optimizer's state. Restore a checkpoint into tx.init(params) as the "
            "target, or its states come back as plain dicts."
        )
    return reports


def group_reports(state: PyTree) -> dict[str, GroupReport]:
    """`report`, but empty if there is nothing to report."""
    nests = collections.defaultdict[str, dict[str, GroupReport]](dict)
    for path, node, stepped in states_in(state, ReplacementState):
        root = next((p for p in nests if f"{path}/".startswith(f"{p}/") or not p), path)
        count, stacks = unboxed((node.count, node.stacks))
        stacks = {key: (x.age, x.utility, x.replacements) for key, x in stacks.items()}
        groups = node.read_layout().unpack(stacks, jnp.ndim(count))
        for name, (age, utility, replacements) in groups.items():
            # Ages grow before units are chosen, so after a step only the replaced have age 0.
            is_live = stepped & (count > 0)
            reset = (age == 0) & jnp.expand_dims(is_live, range(is_live.ndim, age.ndim))
            own, outer = GroupReport(age, utility, replacements, reset), nests[root].get(name)
            if outer is None:
                nests[root][name] = own
            elif outer.age.shape == age.shape:
                nests[root][name] = outer._replace(replacements=outer.replacements + replacements)
            else:
                nests[root][f"inner_state/{name}"] = own
    return {
        name if len(nests) == 1 else f"{root}/{name}": group
        for root, groups in nests.items()
        for name, group in groups.items()
    }


def observed_groups(state: PyTree) -> dict[str, tuple[int, ...]]:
    """The shape of each group whose activations a method in this state may read."""
    return {
        name: shape
        for _, node, _ in states_in(state, ReplacementState)
        if any(_FROM_ACTIVATIONS & record.signals.keys() for record in node.stacks.values())
        for name, shape in node.read_layout().groups.items()
    }


def states_in(
    tree: PyTree, state_type: type, path: str = "", stepped: jax.Array | bool = True
) -> Iterator[tuple[str, Any, jax.Array]]:
    """Each state of this type, outermost first: its path, and whether the latest step ran it."""
    kinds = (state_type, optax.MultiStepsState, optax.ApplyIfFiniteState)
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, kinds)):
        here = "/".join(filter(None, (path, join(keys))))
        if isinstance(node, optax.MultiStepsState):
            skip = node.skip_state if isinstance(node.skip_state, dict) else {}
            mini_step, skipped = unboxed((node.mini_step, skip.get("should_skip", False)))
            field, ran = "inner_opt_state", (mini_step == 0) & jnp.logical_not(skipped)
        elif isinstance(node, optax.ApplyIfFiniteState):
            field, ran = "inner_state", unboxed(node.last_finite)
        elif isinstance(node, state_type):
            yield here, node, jnp.asarray(stepped)
            field, ran = "inner_state", True
        else:
            continue
        below = "/".join(filter(None, (here, field)))
        yield from states_in(getattr(node, field), state_type, below, stepped & ran)


def unboxed(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.tree.leaves(x)[0], tree, is_leaf=is_box)
