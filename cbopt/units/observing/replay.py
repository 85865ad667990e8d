"""Runs a jaxpr as it is, while following marked weights to where they read their units."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from cbopt.units.observing import operations
from cbopt.units.observing.marks import Mark, Marks, of_units, offsets_along
from cbopt.units.observing.operations import Context, Result, Rule, bind, plain
from cbopt.units.observing.taps import Tap
from cbopt.units.program import grids, jaxprs
from cbopt.units.program.contractions import CONTRACTIONS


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
        rules = _RULES if any(map(of_units, operand_marks)) else operations.MOVES
        rule = rules.get(jaxprs.name(eqn), plain) if any(operand_marks) else plain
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
    position = int(tap.origin not in marks[0])
    picks = marks[position][tap.origin].picks
    chosen = None if picks is None else id(picks.chosen)
    return id(values[1 - position]), tap.mark.group, tap.mark.units.tobytes(), chosen


def _call(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    return replay(context, jaxprs.body(eqn), values, marks)


def _static(context: Context, eqn: JaxprEqn, result: Result) -> Result:
    """`result` without the marks that cannot leave a transformation."""
    marks = [context.keep(eqn, each, lambda mark: mark.is_static) for each in result.marks]
    return result._replace(marks=marks)


def _remat(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    # The taps are reduced inside, so that no activation outlives the block.
    def block(*values: Any) -> Result:
        return _static(context, eqn, _call(context, eqn, list(values), marks))

    return jax.checkpoint(block, **jaxprs.remat_options(eqn))(*values)


def _custom_derivative(
    context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]
) -> Result:
    """The call is kept, for its derivative. A copy supplies the taps, and XLA merges the two."""
    if eqn.effects:
        return plain(context, eqn, values, marks)
    copy = _call(context, eqn, jax.lax.stop_gradient(values), marks)
    return copy._replace(values=bind(eqn, values))


def _cond(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    index, *operands = values
    bodies = [jaxprs.unpack(branch) for branch in eqn.params["branches"]]

    def run(body: jaxprs.Body, *operands: Any) -> Result:
        return _static(context, eqn, replay(context, body, operands, marks[1:]))

    # Every branch returns the taps of all, with zeros for those of the others.
    shapes = [jax.eval_shape(functools.partial(run, body), *operands) for body in bodies]

    def branch(taken: int, *operands: Any) -> tuple[list[Any], list[list[Any]]]:
        result = run(bodies[taken], *operands)
        sums = [[jax.tree.map(jnp.zeros_like, tap.sums) for tap in s.taps] for s in shapes]
        sums[taken] = [tap.sums for tap in result.taps]
        return result.values, sums

    branches = [functools.partial(branch, taken) for taken in range(len(bodies))]
    if (platforms := eqn.params.get("branches_platforms")) is None:
        outputs, sums = jax.lax.switch(index, branches, *operands)
    else:  # Only the branch of the platform at hand may be compiled.
        pairs = zip(platforms, branches, strict=True)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        outputs, sums = jax.lax.platform_dependent(*operands, **named)
    taps = []
    for shape, branch_sums in zip(shapes, sums, strict=True):
        taken = zip(shape.taps, branch_sums, strict=True)
        taps += [dataclasses.replace(tap, sums=tap_sums) for tap, tap_sums in taken]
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
            offset = offsets_along(mark.units, 0, eqn.params["length"])
            if offset is None or not mark.is_static:
                context.lose(eqn, {origin: mark})
                continue
            start = Mark(mark.group, grids.compact(np.asarray(mark.units[0])))
            first[id(start)], offsets[id(start)] = start, (origin, offset)
    body_marks = [*const_marks, *([{}] * len(carry)), *first_marks]

    # Weights that all steps share read one time step each.
    shared = {mark.group for operand in const_marks for mark in of_units(operand).values()}
    by_step = {name: context.masks[name].by_step(eqn.params["length"]) for name in shared}

    def step(state: list[Any], xs: Any) -> tuple[list[Any], Any]:
        inputs, rows = xs
        now = {n: context.masks[n]._replace(step=row) for n, row in rows.items() if row is not None}
        inner = dataclasses.replace(context, masks={**context.masks, **now})
        result = replay(inner, jaxprs.body(eqn), [*consts, *state, *inputs], body_marks)
        outputs = _static(context, eqn, result)._replace(values=result.values[len(state) :])
        return result.values[: len(state)], outputs

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    final, (stacked, step_marks, step_taps) = jax.lax.scan(
        step, carry, (scanned, by_step), **options
    )
    taps = []
    for tap in step_taps:
        if tap.origin not in offsets:
            taps.append(dataclasses.replace(tap, sums=jax.tree.map(lambda x: x.sum(0), tap.sums)))
            continue
        origin, offset = offsets[tap.origin]
        units = np.where(tap.mark.units, np.add.outer(offset, tap.mark.units), 0)
        taps.append(dataclasses.replace(tap, mark=Mark(tap.mark.group, units), origin=origin))
    output_marks: list[Marks] = []
    for position, output in enumerate(step_marks):
        if position >= len(carry) and output and output in first_marks:
            # NNX hands back the stack of weights that it scans over, and may use it again.
            output_marks.append(scanned_marks[first_marks.index(output)])
        else:
            context.lose(eqn, output)
            output_marks.append({})
    return Result([*final, *stacked], output_marks, taps)


def _shard_map(context: Context, eqn: JaxprEqn, values: list[Any], marks: list[Marks]) -> Result:
    in_specs, out_specs = eqn.params["in_specs"], eqn.params["out_specs"]

    def is_whole(split: set[int], mark: Mark) -> bool:
        return mark.is_static and not grids.varying(mark.units) & split

    inner_marks = []
    for operand, spec in zip(marks, in_specs, strict=True):
        split = jaxprs.sharded_axes(spec)
        inner_marks.append(context.keep(eqn, operand, functools.partial(is_whole, split)))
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
    **operations.RULES,
    **dict.fromkeys(jaxprs.CALLS, _call),
    **dict.fromkeys(jaxprs.CUSTOM_DERIVATIVES, _custom_derivative),
    jaxprs.REMAT: _remat,
    "cond": _cond,
    "scan": _scan,
    "shard_map": _shard_map,
}
