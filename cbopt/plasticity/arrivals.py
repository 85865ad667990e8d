"""Reads off a traced program whether the updates that hold edits arrive as they were sent.

An update arrives where it is added to something, or leaves the program. What happens to the sum,
such as a decay, a projection or a cast, happens to the weights and is the loop's own business. A
sum that is only measured, as in a trial step or a logged spread, is no new weight and never counts.
Whatever may be harmless counts as an arrival, so a sound program is never refused.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from cbopt.plasticity import flows
from cbopt.plasticity.flows import NONE, Labels
from cbopt.units.program import jaxprs

MARK = "cbopt_edited"
"""The operation that marks an update. Its parameters are a `method` and a count of `runs` axes."""


class Multiple(NamedTuple):
    """A label: the value is a marked update times a factor, or with no `mark` the factor itself.

    A factor of `None` is not known, or differs between entries.
    """

    mark: JaxprEqn | None
    factor: float | None
    has_arrived: bool = False


_PASSING = jaxprs.COPIES | {"broadcast_in_dim", "reshape", "squeeze", "select_n"}
_BENDING = {"clamp", "max", "min", "sign", "tanh"}
_MEASURING = {"abs", "dot_general", "integer_pow", "square"}
_FLAG = frozenset({Multiple(None, 1.0)})


def spoilt(jaxpr: Any) -> Multiple | None:
    """An update that arrives in this program, but never whole."""
    outputs: list[Labels] = []

    def run(program: Any) -> None:
        outputs.extend(flows.follow(program, [NONE] * len(program.invars), rule, _of_literal))

    def rule(eqn: JaxprEqn, operands: list[Labels]) -> Labels:
        name = eqn.primitive.name
        if name == "cond":
            return NONE
        for body in jaxprs_in_params(eqn.params):  # The body of a loop is a program of its own.
            run(jaxprs.unpack(body).jaxpr)
        if name == MARK:
            return frozenset({Multiple(eqn, 1.0)}) if eqn.params["method"] else NONE
        if name in jaxprs.REDUCTIONS or not any(map(jaxprs.is_float, eqn.outvars)):
            return NONE
        if name == "convert_element_type" and not jaxprs.is_float(eqn.invars[0]):
            return operands[0] or _FLAG  # A flag lets an update through or skips it.
        if name == "select_n" and not all(operands[1:]):  # Then it is no known number.
            return frozenset(x for x in flows.union(operands[1:]) if x.mark is not None)
        if name in _PASSING or (name == "integer_pow" and eqn.params["y"] == 1):
            return flows.union(operands[name == "select_n" :])
        if name in ("mul", "sub") and all(map(_is_flag, operands)):
            return _FLAG
        sums = frozenset(x for labels in operands for x in labels if x.has_arrived)
        return sums | _changed(eqn, operands)

    run(jaxpr)
    found = [x for labels in outputs for x in _ended(labels)]
    whole = {x.mark for x in found if x.factor == 1}
    return next((x for x in found if x.mark not in whole), None)


def handed_on(closed: Any, paths: Sequence[str]) -> list[frozenset[str | None]]:
    """For each output of a program that takes the updates at `paths`, those that it may be.

    `None` stands for any other value but a constant, since even a sum would spoil a reset here.
    """
    other = frozenset({None})

    def rule(eqn: JaxprEqn, operands: list[Labels]) -> Labels:
        if eqn.primitive.name in _PASSING:
            return flows.union(operands[eqn.primitive.name == "select_n" :])
        return NONE if eqn.primitive.name == "cond" else other

    inputs, consts = [frozenset({path}) for path in paths], [other] * len(closed.consts)
    return flows.follow(closed.jaxpr, inputs, rule, consts=consts)


def _changed(eqn: JaxprEqn, operands: list[Labels]) -> Labels:
    """What this operation makes of the updates that are still on their way."""
    name, updates = eqn.primitive.name, _updates(flows.union(operands))
    if not updates or name in _MEASURING:
        return NONE
    if name in ("mul", "div"):
        return _product(eqn, operands)
    if name == "neg":
        return _times(updates, -1.0)
    if name in _BENDING:
        return _times(updates, None)
    if name in ("add", "sub"):
        first, second = map(_updates, operands)
        return _ended(first) | _ended(_times(second, -1.0 if name == "sub" else 1.0))
    return frozenset(Multiple(x.mark, 1.0, True) for x in updates)


def _ended(labels: Labels) -> Labels:
    """The updates as arrived. One that a select may have scaled has not arrived whole."""
    scaled = {x.mark for x in _updates(labels) if x.factor != 1}
    return frozenset(
        x._replace(has_arrived=True)
        for x in labels
        if x.mark is not None and (x.has_arrived or x.factor != 1 or x.mark not in scaled)
    )


def _product(eqn: JaxprEqn, operands: list[Labels]) -> Labels:
    own = 0 if _updates(operands[0]) else 1
    updates, others = _updates(operands[own]), operands[1 - own]
    is_quotient = eqn.primitive.name == "div"
    if _updates(others) or (is_quotient and own):
        return NONE
    if _is_flag(others):
        return updates
    if len(others) == 1 and (number := min(others)).mark is None and number.factor:
        return _times(updates, 1 / number.factor if is_quotient else number.factor)
    # A factor for each entry may be a mask. One for each run of a `vmap` is a rate.
    runs = min(x.mark.params["runs"] for x in updates)
    is_rate = is_quotient or math.prod(jaxprs.shape(eqn.invars[1 - own])[runs:]) == 1
    return _times(updates, None) if is_rate else updates


def _times(labels: Labels, factor: float | None) -> Labels:
    return frozenset(
        Multiple(x.mark, None if factor is None or x.factor is None else x.factor * factor)
        for x in labels
    )


def _updates(labels: Labels) -> Labels:
    return frozenset(x for x in labels if x.mark is not None and not x.has_arrived)


def _is_flag(labels: Labels) -> bool:
    return bool(labels) and all(x.mark is None and x.factor in (0, 1) for x in labels)


def _of_literal(value: Any) -> Labels:
    is_real = np.ndim(value) == 0 and not np.iscomplexobj(value)
    return frozenset({Multiple(None, float(value))}) if is_real else NONE
