"""From a function of any pytrees to a jaxpr whose inputs are known by path."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from cbopt._core.paths import leaves_by_path
from cbopt.units.program import jaxprs
from cbopt.units.program.hidden import tracers_in
from cbopt.units.program.nnx_state import Nodes, is_node


@dataclasses.dataclass(frozen=True)
class Input:
    """An input of the jaxpr. Only the leaves of the first argument have a path."""

    value: Any
    path: str | None = None
    trainable: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced call.

    Attributes:
        body: the jaxpr and its constants.
        inputs: one for each of its inputs.
        returned: how many of its outputs are the result's. The rest were stored in NNX objects.
        finish: takes its outputs, writes back what the call mutated, and gives the call's result.
    """

    body: jaxprs.Body
    inputs: list[Input]
    returned: int
    finish: Callable[[Sequence[Any]], Any]


def trace(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], *, abstract: bool
) -> Program:
    """Traces `fn(*args, **kwargs)`, with the arrays of `args[0]` and all NNX state as inputs.

    If `abstract`, the program will not be run: all other arrays are inputs too, so that they may
    be mere shapes, and NNX objects may change their structure. What they store is an output,
    as is what the call leaves in other arguments or returns in objects that are no pytrees.
    """
    leaves, treedef = jax.tree.flatten((args, kwargs), is_leaf=is_node)
    paths = _paths(args[0])
    paths += [None] * (len(leaves) - len(paths))
    node_slots = [slot for slot, leaf in enumerate(leaves) if is_node(leaf)]
    nodes = Nodes([leaves[slot] for slot in node_slots])

    # The state of the NNX objects follows the other leaves, in one list of slots.
    slots = [Input(leaf, path, path is not None) for leaf, path in zip(leaves, paths, strict=True)]
    for leaf, (index, rest), is_param in zip(
        nodes.leaves, nodes.owners, nodes.trainable, strict=True
    ):
        root = paths[node_slots[index]]
        path = None if root is None else "/".join(filter(None, (root, rest)))
        slots.append(Input(leaf, path, is_param and path is not None))
    traced = [
        i
        for i, slot in enumerate(slots)
        if _is_array(slot.value) and (abstract or slot.path is not None or i >= len(leaves))
    ]
    rebuild: Callable[[Sequence[Any]], Any]
    returned = 0

    def flat_fn(*arrays: Any) -> list[Any]:
        nonlocal rebuild, returned
        values = _replaced([slot.value for slot in slots], traced, arrays)
        plain, state = values[: len(leaves)], values[len(leaves) :]
        copies = nodes.copies(state)
        new_args, new_kwargs = jax.tree.unflatten(treedef, _replaced(plain, node_slots, copies))
        arguments = (new_args, new_kwargs) if abstract else ()
        before = {id(x): x for x in tracers_in(arguments, skip_nnx=True)}
        result = fn(*new_args, **new_kwargs)
        changes = nodes.written(copies, state) if abstract else nodes.changes(copies, state)
        outputs, rebuild = _arrays_of((result, changes))
        visible = _arrays_of(result)[0]
        hidden = _hidden(result, visible, abstract)
        hidden += [x for x in tracers_in(arguments, skip_nnx=True) if id(x) not in before]
        returned = len(hidden) + len(visible)
        return hidden + outputs

    def finish(outputs: Sequence[Any]) -> Any:
        result, changes = rebuild(outputs)
        nodes.write(changes)
        return result

    inputs = [slots[i] for i in traced]
    with jaxprs.plain_scans():
        jaxpr = jax.make_jaxpr(flat_fn)(*(slot.value for slot in inputs))
    return Program(jaxprs.unpack(jaxpr), inputs, returned, finish)


def _hidden(result: Any, visible: Sequence[Any], abstract: bool) -> list[Any]:
    """The arrays that `result` holds in objects that are no pytrees."""
    known = set(map(id, visible))
    # A program that is run may hold the tracers of an outer trace in its static parts.
    holders = [result] if abstract else jax.tree.leaves(result)
    for holder in holders:
        hidden = [x for x in tracers_in(holder) if id(x) not in known]
        if hidden and not abstract:
            raise ValueError(
                f"The function returns arrays inside a {type(holder).__name__}, which is no "
                "pytree, so observe cannot hand them back. Return the arrays themselves, or "
                "register the class, as with jax.tree_util.register_dataclass."
            )
        if hidden:
            return hidden
    return []


def _paths(params: Any) -> list[str | None]:
    """The path of each leaf of `params`, where an NNX object counts as a leaf."""
    return list(leaves_by_path(jax.tree.map(lambda _: 0, params, is_leaf=is_node)))


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _replaced(items: Sequence[Any], indices: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(indices, new, strict=True))
    return [replacements.get(index, item) for index, item in enumerate(items)]


def _arrays_of(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The JAX arrays in `tree`, and a function that puts others in their place."""
    leaves, treedef = jax.tree.flatten(tree)
    indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    others = _replaced(leaves, indices, [None] * len(indices))  # Holds on to no tracer.
    arrays = [leaves[index] for index in indices]
    return arrays, lambda new: jax.tree.unflatten(treedef, _replaced(others, indices, new))
