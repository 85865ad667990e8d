"""`find_units`."""

import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.units.declare import Units
from cbopt.units.finding.fitting import fit
from cbopt.units.finding.flow import Average, Flow, View, downstream
from cbopt.units.finding.grouping import candidates
from cbopt.units.finding.interpreter import interpret
from cbopt.units.finding.result import FoundUnits, list_reasons
from cbopt.units.finding.wiring import Wiring
from cbopt.units.program.tracing import Program, trace

_NO_FIT = "it is a single unit, or its weights lie in a pattern that no Axis describes"


def find_units(fn: Callable[..., Any], params: PyTree, /, *args: Any, **kwargs: Any) -> FoundUnits:
    """Finds the units of a model that are safe to replace, from the operations that it performs.

    A group is safe if all that it computes leaves through its outgoing weights. Inputs, outputs,
    residual streams, recurrent state, tied weights and whatever passes through an operation that
    is not understood are left out, each with its reason. Print the result to see both.

    Args:
        fn: the model or the loss, called as `fn(params, *args, **kwargs)`. It is traced, not run,
            and must reach every use of the parameters that matters: all heads, for example.
        params: the tree that the optimizer will get, an Equinox model, or an NNX model, whose
            `nnx.Param`s count.
        *args, **kwargs: example inputs. Here and in `params`, a `jax.ShapeDtypeStruct` will do for
            an array.

    Returns:
        A mapping from names to `Units`. A group's name is the first path, in alphabetical order,
        of its incoming weights, with `_` for any dot, and `@start` if its span starts after 0.

    Raises:
        ValueError: if there is no safe group.

    Example:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> params = {"w1": jnp.ones((3, 8)), "b1": jnp.zeros(8), "w2": jnp.ones((8, 2))}
        >>> def model(p, x):
        ...     return jax.nn.relu(x @ p["w1"] + p["b1"]) @ p["w2"]
        >>> cbopt.find_units(model, params, jnp.ones((5, 3)))
        group  size  exact  role      tensor  axis
        w1     8     yes    incoming  w1      1
                            attached  b1      0
                            outgoing  w2      0
        <BLANKLINE>
        left out, because it reaches an output:
          w2
    """
    if not callable(fn):
        raise ValueError(
            "find_units takes a function and then its parameters, as in "
            f"find_units(model.apply, params, x); got a {type(fn).__name__} first."
        )
    wiring, learners = _record(trace(fn, (params, *args), kwargs, abstract=True))
    groups, shapes, inexact, left_out = dict[str, Units](), {}, [], dict[str, str]()
    for candidate in sorted(candidates(wiring, learners), key=lambda c: sorted(c.paths)):
        fitted = None if candidate.reason else fit(candidate.tables)
        if fitted is None:
            left_out |= dict.fromkeys(candidate.paths, candidate.reason or _NO_FIT)
            continue
        name = _name(fitted[0])
        while name in groups:
            name += "_"
        groups[name], shapes[name] = fitted
        inexact += [] if candidate.exact else [name]
    for path in wiring.unread:
        if ("incoming", path) not in wiring.claims and sum(n > 1 for n in wiring.shapes[path]) > 1:
            left_out[path] = f"it {wiring.strays[path]}"
    left_out = _in_reading_order(left_out)
    if not groups:
        raise ValueError(_nothing_found(wiring, left_out))
    return FoundUnits(_in_reading_order(groups), shapes, inexact, left_out)


def _record(program: Program) -> tuple[Wiring, int]:
    """The program's wiring, and the layers that the gradient of its outputs reaches."""
    shapes = {
        leaf.path: tuple(leaf.value.shape)
        for leaf in program.inputs
        if leaf.path is not None
        and leaf.trainable
        and jnp.issubdtype(leaf.value.dtype, jnp.floating)
    }
    wiring = Wiring(shapes)
    inputs = [
        Flow(views=(View.whole(leaf.path, shapes[leaf.path]),))
        if leaf.path in shapes
        else Flow(sources=wiring.new_source(), average=Average.STORED)
        for leaf in program.inputs
    ]
    outputs = interpret(wiring, program.body, inputs)
    for position, flow in enumerate(outputs):
        # Neither a batch norm's new state nor a weight that NNX puts back is a prediction.
        is_put_back = position >= program.returned and flow.is_weight
        if flow.average == Average.RUNNING and flow.wires is not None:
            wiring.running.append(flow.wires.ravel())
        elif not is_put_back:
            wiring.escape(flow, "reaches an output")
    return wiring, downstream(outputs).learners


def _name(units: Units) -> str:
    first = units.incoming[0]
    return first.path.replace(".", "_") + (f"@{first.start}" if first.start else "")


def _in_reading_order(items: dict[str, Any]) -> dict[str, Any]:
    """Sorted so that layer 2 comes before layer 10."""

    def key(name: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(12), name)

    return {name: items[name] for name in sorted(items, key=key)}


def _nothing_found(wiring: Wiring, left_out: dict[str, str]) -> str:
    if not wiring.shapes:
        return (
            "find_units found no units, because its second argument holds no array of floats "
            "(for NNX, no nnx.Param). Call it as find_units(fn, params, *inputs)."
        )
    if list(wiring.shapes) == [""]:
        return (
            "find_units found no units in its second argument, which is a single array. For a "
            "model that holds its parameters, call find_units(lambda m, x: m(x), model, x)."
        )
    if not left_out:
        return (
            "find_units found no units, because the function uses none of its first argument in a "
            "matrix product or a convolution. Check that it takes the parameters from there, and "
            "not from a closure."
        )
    return (
        f"find_units found no units that are safe to replace.\n\n{list_reasons(left_out)}\n\n"
        "Find the units on a version of the function without these obstacles, or declare them by "
        "hand with cbopt.Units. It should return only the model's prediction, without hidden "
        "features or penalties, and take batch statistics apart from the parameters."
    )
