"""Reads a program in each way that can add to what is known, and collects the groups."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.units.declare import Units
from cbopt.units.finding import reasons
from cbopt.units.finding.fitting import fit
from cbopt.units.finding.flow import Average, Flow, View, downstream
from cbopt.units.finding.grouping import Candidate, Features, candidates
from cbopt.units.finding.interpreter import interpret
from cbopt.units.finding.report import in_reading_order
from cbopt.units.finding.result import Coverage, FoundUnits
from cbopt.units.finding.wiring import Reading, Wiring
from cbopt.units.program.tracing import Program, trace


class Survey(NamedTuple):
    """The groups, which may be none, and the wiring and candidates of the last reading."""

    found: FoundUnits
    wiring: Wiring
    candidates: list[Candidate]


def survey(
    caller: str, fn: Callable[..., Any], params: PyTree, args: tuple[Any, ...], kwargs: Any
) -> Survey:
    if not callable(fn):
        raise ValueError(
            f"{caller} takes a function and then its parameters, as in "
            f"{caller}(model.apply, params, x); got a {type(fn).__name__} first."
        )
    program = trace(fn, (params, *args), kwargs, abstract=True)
    groups, left_out = _Groups(), dict[str, str]()
    for reading in Reading:
        wiring, learners = _record(program, reading)
        seen = sorted(candidates(wiring, learners), key=lambda c: sorted(c.paths))
        for candidate in seen:
            fitted = candidate.reason or fit(candidate.tables, wiring.shapes)
            if isinstance(fitted, str):
                candidate.reason = fitted
            else:
                groups.offer(candidate, _described(fitted[0], wiring), fitted[1])
        left_out = _reasons(seen, left_out)
        # The parts of an ordinary head are not wanted.
        wholes = (c for c in seen if c.has_parts and (c.reason or c.kind != "head"))
        if not wiring.joins_parts and not any(wholes):
            break
    # What one reading gave up, another may have found.
    missed = {
        p for c in seen for (p, _), mask in groups.uncovered(c.features).items() if mask.any()
    }
    left_out = {path: reason for path, reason in left_out.items() if path in missed}
    unknown = unread(wiring)
    left_out |= {path: f"it {wiring.strays[path]}" for path in unknown}
    for path in _tables(wiring):
        if left_out.get(path, reasons.OUTPUT) == reasons.OUTPUT:  # Also if it is the head.
            left_out[path] = f"it {reasons.LOOKED_UP}"
    coverage = Coverage([c.features for c in seen if c.hidden], groups.features, len(unknown))
    found = FoundUnits(
        in_reading_order(groups.units),
        groups.shapes,
        groups.inexact,
        in_reading_order(left_out),
        coverage,
    )
    return Survey(found, wiring, seen)


def _record(program: Program, reading: Reading) -> tuple[Wiring, int]:
    """The program's wiring, and the layers that the gradient of its outputs reaches."""
    shapes = {
        leaf.path: tuple(leaf.value.shape)
        for leaf in program.inputs
        if leaf.path is not None
        and leaf.trainable
        and jnp.issubdtype(leaf.value.dtype, jnp.floating)
    }
    wiring = Wiring(shapes, reading)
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
            wiring.note("running", flow.wires)
        elif not is_put_back:
            wiring.escape(flow, "reaches an output")
    return wiring, downstream(outputs).learners


def _described(units: Units, wiring: Wiring) -> Units:
    """`units`, with what is known of each tensor beyond where the units lie in it."""
    attached = [dataclasses.replace(a, multiplies=a.path in wiring.factors) for a in units.attached]
    for axis in (*units.incoming, *units.outgoing, *attached):
        object.__setattr__(axis, "found_shape", wiring.shapes[axis.path])
    return dataclasses.replace(units, attached=attached)


def _reasons(seen: list[Candidate], earlier: dict[str, str]) -> dict[str, str]:
    """Why each weight is left out. Reading in parts only explains what had been lumped together."""
    hidden_last = sorted(seen, key=lambda candidate: candidate.hidden)
    now = {path: c.reason for c in hidden_last if c.reason for path in c.paths}
    vague = (reasons.SINGLE, reasons.NO_FIT, reasons.RESIDUAL, reasons.BESIDE_DATA)
    return earlier | {p: why for p, why in now.items() if earlier.get(p, vague[0]) in vague}


def unread(wiring: Wiring) -> list[str]:
    """The parameters that have the shape of a matrix, but are neither a layer nor a table."""
    known = wiring.uses.keys() | wiring.tables.keys()
    return [p for p in sorted(wiring.unread - known) if sum(n > 1 for n in wiring.shapes[p]) > 1]


def _tables(wiring: Wiring) -> list[str]:
    return [path for path in wiring.tables if len(wiring.shapes[path]) > 1]


class _Groups:
    """The groups so far. Earlier readings keep their groups and their names."""

    def __init__(self) -> None:
        self.units: dict[str, Units] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.features: dict[str, Features] = {}
        self.inexact: list[str] = []
        self._names = collections.defaultdict[object, list[str]](list)

    def uncovered(self, features: Features) -> Features:
        rest = dict(features)
        for key in features:
            for name in self._names[key]:
                rest[key] = rest[key] & ~self.features[name][key]
        return rest

    def adds(self, candidate: Candidate) -> bool:
        return any(mask.any() for mask in self.uncovered(candidate.features).values())

    def offer(self, candidate: Candidate, units: Units, shape: tuple[int, ...]) -> None:
        """Takes a group if it has features that none has, or is a finer part of a coarse one."""
        if not (self.adds(candidate) or self._refines(candidate, shape)):
            return
        first = units.incoming[0]
        name = first.path.replace(".", "_") + (f"@{first.start}" if first.start else "")
        if name in self.units:
            name += f"@{candidate.kind}"
        while name in self.units:
            name += "_"
        self.units[name] = dataclasses.replace(units, kind=candidate.kind)
        self.shapes[name], self.features[name] = shape, candidate.features
        self.inexact += [] if candidate.exact else [name]
        for key in candidate.features:
            self._names[key].append(name)

    def _refines(self, candidate: Candidate, shape: tuple[int, ...]) -> bool:
        """Whether these are an expert's neurons, or the heads or channels of a group of them."""
        coarse = (
            ("expert", candidate.kind) if candidate.kind in ("head", "channel") else ("expert",)
        )
        return all(
            self.units[name].kind in coarse and math.prod(self.shapes[name]) < math.prod(shape)
            for key, mask in candidate.features.items()
            for name in self._names[key]
            if (mask & self.features[name][key]).any()
        )
