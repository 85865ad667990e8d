"""Runs a jaxpr as it is, while following marked weights to where they read their units."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from cbopt.units.observing.taps import Mark, Tap, measure
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.contractions import CONTRACTIONS, contraction

Marks = dict[int, Mark]  # Keyed by the outgoing span that each one started from.


class Result(NamedTuple):
    """Of an equation or a body. A pytree, whose only leaves are the values and the taps' sums."""

    values: list[Any]
    marks: list[Marks]
    taps: list[Tap]


@dataclasses.dataclass
class Context:
    """The mask of each group, and the first operation at which each lost track of a weight."""

    masks: Mapping[str, jax.Array | None]
    lost: dict[str, str] = dataclasses.field(default_factory=dict)

    def lose(self, eqn: JaxprEqn, marks: Marks) -> None:
        for mark in marks.values():
            self.lost.setdefault(mark.group, eqn.primitive.name)


Rule = Callable[[Context, JaxprEqn, list[Any], list[Marks]], Result]


def replay(
    context: Context, body: jaxprs.Body, values: Sequence[Any], marks: Sequence[Marks]
) -> Result:
    jaxpr = body.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*body.consts, *values], strict=True))
    marked = dict(zip(jaxpr.invars, marks, strict=True))
    taps: dict[Any, Tap] = {}

    def read(variables: Sequence[Any]) -> tuple[list[Any], list[Marks]]:
        values = [v.val if isinstance(v, Literal) else known[v] for v in variables]
        return values, [{} if isinstance(v, Literal) else marked.get(v, {}) for v in variables]

    for eqn in jaxpr.eqns:
        operands, operand_marks = read(eqn.invars)
        rule = _RULES.get(jaxprs.name(eqn), _plain) if any(operand_marks) else _plain
        scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with (
            source_info_util.user_context(eqn.source_info.traceback, name_stack=scope),
            eqn.ctx.manager,
        ):
            result = rule(context, eqn, operands, operand_marks)
        known.update(zip(eqn.outvars, result.values, strict=True))
        marked.update(zip(eqn.outvars, result.marks, strict=True))
        for tap in result.taps:
            taps.setdefault(_identity(eqn, operands, operand_marks, tap), tap)
    return Result(*read(jaxpr.outvars), list(taps.values()))


def _identity(eqn: JaxprEqn, values: list[Any], marks: list[Marks], tap: Tap) -> Any:
    """Equal for taps of the same units in the same array, as when several heads read a trunk."""
    if eqn.primitive.name not in CONTRACTIONS:
        return id(tap)
    data = values[tap.origin in marks[0]]
    return id(data), tap.mark.group, tap.mark.units.tobytes()


def _bind(eqn: JaxprEqn, values: list[Any]) -> list[Any]:
    result = eqn.primitive.bind(*values, **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _plain(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    for operand in marks:
        context.lose(eqn, operand)
    return Result(_bind(eqn, values), [{}] * len(eqn.outvars), [])


def _moved(marks: Marks, move: Callable[[grids.Grid], grids.Grid]) -> Marks:
    moved = {origin: Mark(mark.group, move(mark.units)) for origin, mark in marks.items()}
    return {origin: mark for origin, mark in moved.items() if mark.units.any()}


def _elementwise(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    """A weight that is cast, scaled, masked or normalised still reads the same units."""
    if len(eqn.outvars) == 1:
        merged = {origin: mark for operand in marks for origin, mark in operand.items()}
        ndim = len(jaxprs.shape(eqn.outvars[0]))
        marks = [_moved(merged, lambda units: grids.with_rank(units, ndim))]
    return Result(_bind(eqn, values), marks, [])


def _rearrange(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    results: list[Marks] = [{} for _ in eqn.outvars]
    for origin, mark in marks[0].items():
        for result, units in zip(results, grids.rearrange(eqn, mark.units), strict=True):
            if units.any():
                result[origin] = Mark(mark.group, units)
    return Result(_bind(eqn, values), results, [])


def _concatenate(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    merged: Marks = {}
    for position, operand in enumerate(marks):
        for origin, mark in _moved(operand, functools.partial(grids.place, eqn, position)).items():
            others = merged[origin].units if origin in merged else 0
            merged[origin] = Mark(mark.group, grids.compact(mark.units + others))
    return Result(_bind(eqn, values), [merged], [])


def _contract(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    if all(marks):  # Weights times weights, as in an orthogonality penalty: no activations.
        return _plain(context, eqn, values, marks)
    position = 0 if marks[0] else 1
    axes, taps = contraction(eqn, position), []
    for origin, mark in marks[position].items():
        units = None if axes is None else axes.weight_to_data(mark.units)
        if axes is None or units is None:
            context.lose(eqn, {origin: mark})
            continue
        h, features = jnp.asarray(values[1 - position]), {axes.data_axes[a] for a in axes.summed}
        mask = context.masks[mark.group]
        taps.append(measure(h, Mark(mark.group, units), origin, features, mask))
    return Result(_bind(eqn, values), [{}], taps)


def _call(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    return replay(context, jaxprs.body(eqn), values, marks)


def _remat(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    # The taps are reduced inside, so that no activation outlives the block.
    def block(*values: Any) -> Result:
        return _call(context, eqn, list(values), marks)

    return jax.checkpoint(block, **jaxprs.remat_options(eqn))(*values)


def _custom_derivative(
    context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]
) -> Result:
    """The call is kept, for its derivative. A copy supplies the taps, and XLA merges the two."""
    if eqn.effects:
        return _plain(context, eqn, values, marks)
    copy = _call(context, eqn, jax.lax.stop_gradient(values), marks)
    return copy._replace(values=_bind(eqn, values))


def _cond(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    index, *operands = values
    bodies = [jaxprs.unpack(branch) for branch in eqn.params["branches"]]
    if eqn.params.get("branches_platforms") is not None:  # Only one branch may be compiled.
        return _plain(context, eqn, values, marks)

    def run(body: jaxprs.Body, *operands: Any) -> Result:
        return replay(context, body, operands, marks[1:])

    # Every branch returns the taps of all, with zeros for those of the others.
    shapes = [jax.eval_shape(functools.partial(run, body), *operands) for body in bodies]

    def branch(taken: int, *operands: Any) -> tuple[list[Any], list[list[Any]]]:
        result = run(bodies[taken], *operands)
        sums = [[jax.tree.map(jnp.zeros_like, tap.sums) for tap in s.taps] for s in shapes]
        sums[taken] = [tap.sums for tap in result.taps]
        return result.values, sums

    branches = [functools.partial(branch, taken) for taken in range(len(bodies))]
    outputs, sums = jax.lax.switch(index, branches, *operands)
    taps = []
    for shape, branch_sums in zip(shapes, sums, strict=True):
        pairs = zip(shape.taps, branch_sums, strict=True)
        taps += [dataclasses.replace(tap, sums=tap_sums) for tap, tap_sums in pairs]
    choices = zip(*(shape.marks for shape in shapes), strict=True)
    return Result(outputs, [_common(context, eqn, choice) for choice in choices], taps)


def _common(context: Context, eqn: JaxprEqn, choices: Sequence[Marks]) -> Marks:
    """The marks of a weight that every branch hands back as it is."""
    if all(choice == choices[0] for choice in choices):
        return choices[0]
    for choice in choices:
        context.lose(eqn, choice)
    return {}


def _scan(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    consts, carry, scanned = jaxprs.scan_operands(eqn, values)
    const_marks, carry_marks, scanned_marks = jaxprs.scan_operands(eqn, marks)
    for operand in carry_marks:
        context.lose(eqn, operand)

    # The body is marked as for the first step, under new origins. Later steps' units are those
    # plus an offset, which is added once the taps are stacked.
    first_marks: list[Marks] = [{} for _ in scanned]
    offsets: dict[int, tuple[int, np.ndarray]] = {}
    for first, operand in zip(first_marks, scanned_marks, strict=True):
        for origin, mark in operand.items():
            offset = _step_offsets(mark.units, eqn.params["length"])
            if offset is None:
                context.lose(eqn, {origin: mark})
                continue
            start = Mark(mark.group, grids.compact(np.asarray(mark.units[0])))
            first[id(start)], offsets[id(start)] = start, (origin, offset)
    body_marks = [*const_marks, *([{}] * len(carry)), *first_marks]

    def step(state: list[Any], inputs: list[Any]) -> tuple[list[Any], Any]:
        result = replay(context, jaxprs.body(eqn), [*consts, *state, *inputs], body_marks)
        return result.values[: len(state)], result._replace(values=result.values[len(state) :])

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    final, (stacked, step_marks, step_taps) = jax.lax.scan(step, carry, scanned, **options)
    taps = []
    for tap in step_taps:
        if tap.origin not in offsets:
            taps.append(dataclasses.replace(tap, sums=jax.tree.map(lambda x: x.sum(0), tap.sums)))
            continue
        origin, offset = offsets[tap.origin]
        units = np.where(tap.mark.units, np.add.outer(offset, tap.mark.units), 0)
        taps.append(Tap(tap.sums, Mark(tap.mark.group, units), origin))
    output_marks: list[Marks] = []
    for position, output in enumerate(step_marks):
        if position >= len(carry) and output and output in first_marks:
            # NNX hands back the stack of weights that it scans over, and may use it again.
            output_marks.append(scanned_marks[first_marks.index(output)])
        else:
            context.lose(eqn, output)
            output_marks.append({})
    return Result([*final, *stacked], output_marks, taps)


def _step_offsets(units: grids.Grid, length: int) -> np.ndarray | None:
    """How far each step's units lie from the first's, if they are the same but for that."""
    steps = grids.expand(units, 0, length).reshape(length, -1) if length else np.zeros((1, 1), int)
    offsets = steps.max(1) - steps[0].max()
    is_shifted = (np.where(steps[0], steps[0] + offsets[:, None], 0) == steps).all()
    return offsets if is_shifted and steps.any() else None


def _shard_map(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    in_specs, out_specs = eqn.params["in_specs"], eqn.params["out_specs"]
    inner_marks = []
    for operand, spec in zip(marks, in_specs, strict=True):
        split = jaxprs.sharded_axes(spec)
        context.lose(eqn, {o: m for o, m in operand.items() if grids.varying(m.units) & split})
        inner_marks.append({o: m for o, m in operand.items() if not grids.varying(m.units) & split})
    manual = eqn.params["newly_manual_axes"]
    named = {name for spec in in_specs for name in jax.tree.leaves(tuple(spec))}

    def shard(*values: Any) -> tuple[tuple[Any, ...], list[Tap]]:
        result = _call(context, eqn, list(values), inner_marks)
        for output in result.marks:
            context.lose(eqn, output)
        taps = jax.lax.psum(result.taps, tuple(sorted(named & manual)))
        return tuple(result.values), jax.lax.pmean(taps, tuple(sorted(manual - named)))

    outputs, taps = jax.shard_map(
        shard,
        mesh=eqn.params["mesh"],
        in_specs=tuple(in_specs),
        out_specs=(tuple(out_specs), jax.P()),
        axis_names=manual,
        check_vma=eqn.params["check_vma"],
    )(*values)
    return Result(list(outputs), [{}] * len(outputs), taps)


_RULES: dict[str, Rule] = {
    # Behind stop_gradient, the weights are a target network's, whose activations do not count.
    **dict.fromkeys(jaxprs.ELEMENTWISE - {"stop_gradient"}, _elementwise),
    **dict.fromkeys(grids.REARRANGEMENTS, _rearrange),
    **dict.fromkeys(grids.CONCATENATIONS, _concatenate),
    **dict.fromkeys(CONTRACTIONS, _contract),
    **dict.fromkeys(jaxprs.CALLS, _call),
    **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, _custom_derivative),
    jaxprs.REMAT: _remat,
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
}
