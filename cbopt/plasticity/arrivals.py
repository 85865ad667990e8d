"""Reads off a traced program whether the updates that hold edits arrive as they were sent.

An update arrives where it is added to something, or leaves the program. What happens to the sum,
such as a decay, a projection or a cast, happens to the weights and is the loop's own business.
Whatever may be harmless counts as an arrival, so a sound program is never refused.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, jaxprs_in_params

from cbopt.plasticity import flows
from cbopt.plasticity.flows import NONE, Labels
from cbopt.units.program import jaxprs

MARK = "cbopt_edited"
"""The operation that marks an update. Its parameters are a `method` and a count of `runs` axes."""

_PASSING = jaxprs.COPIES | {"broadcast_in_dim", "reshape", "squeeze", "select_n"}
_BENDING = {"clamp", "max", "min", "sign", "tanh"}
_MEASURING = jaxprs.REDUCTIONS | {"abs", "dot_general", "integer_pow", "square"}


class Multiple(NamedTuple):
    """A label: the value is a marked update times a factor, or with no `mark` the factor itself.

    A factor of `None` is not known, or differs between entries.
    """

    mark: JaxprEqn | None
    factor: float | None


def spoilt(jaxpr: Any) -> Multiple | None:
    """An update that arrives in this program, but never whole."""
    arrived: list[Labels] = []

    def run(program: Any) -> None:
        arrived.extend(flows.follow(program, [NONE] * len(program.invars), rule, _of_literal))

    def rule(eqn: JaxprEqn, operands: list[Labels]) -> Labels:
        name, updates = eqn.primitive.name, _updates(flows.union(operands))
        if name == MARK:
            return frozenset({Multiple(eqn, 1.0)}) if eqn.params["method"] else NONE
        if name == "cond":
            return NONE
        if eqn.outvars and getattr(eqn.outvars[0].aval, "dtype", None) == jnp.bool_:
            return _of_literal(1)  # A flag lets an update through or skips it.
        if name in _PASSING or (name == "integer_pow" and eqn.params["y"] == 1):
            return flows.union(operands[name == "select_n" :])
        if not updates:
            for body in jaxprs_in_params(eqn.params):  # The body of a loop is a program of its own.
                run(jaxprs.unpack(body).jaxpr)
            return (
                _of_literal(1) if name in ("mul", "sub") and all(map(_is_flag, operands)) else NONE
            )
        if name in ("mul", "div"):
            return _product(eqn, operands)
        if name == "neg":
            return _times(updates, -1.0)
        if name in _BENDING:
            return _times(updates, None)
        if name in ("add", "sub"):
            arrived.extend([operands[0], _times(operands[1], -1.0 if name == "sub" else 1.0)])
        elif name not in _MEASURING:
            arrived.append(frozenset(Multiple(x.mark, 1.0) for x in updates))
        return NONE

    run(jaxpr)
    each = [*map(_updates, arrived)]
    whole = {x.mark for labels in each if all(x.factor == 1 for x in labels) for x in labels}
    return next(
        (x for labels in each for x in labels if x.mark not in whole and x.factor != 1), None
    )


def _product(eqn: JaxprEqn, operands: list[Labels]) -> Labels:
    own = 0 if _updates(operands[0]) else 1
    updates, others = _updates(operands[own]), operands[1 - own]
    is_quotient = eqn.primitive.name == "div"
    if _updates(others) or (is_quotient and own):
        return NONE
    if _is_flag(others):
        return updates
    if len(others) == 1 and (known := min(others).factor):
        return _times(updates, 1 / known if is_quotient else known)
    # A factor for each entry may be a mask. One for each run of a `vmap` is a rate.
    runs = min(x.mark.params["runs"] for x in updates)
    is_rate = math.prod(jaxprs.shape(eqn.invars[1 - own])[runs:]) == 1
    return _times(updates, None) if is_rate else updates


def _times(labels: Labels, factor: float | None) -> Labels:
    return frozenset(
        Multiple(x.mark, None if factor is None or x.factor is None else x.factor * factor)
        for x in labels
    )


def _updates(labels: Labels) -> Labels:
    return frozenset(x for x in labels if x.mark is not None)


def _is_flag(labels: Labels) -> bool:
    return bool(labels) and all(x.mark is None and x.factor in (0, 1) for x in labels)


def _of_literal(value: Any) -> Labels:
    is_real = np.ndim(value) == 0 and not np.iscomplexobj(value)
    return frozenset({Multiple(None, float(value))}) if is_real else NONE
