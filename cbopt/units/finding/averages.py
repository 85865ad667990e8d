"""Tells a batch norm's running averages, which are state, from predictions that look like them.

A running average is `decay * stored + rate * moment`, where `stored` is an input as it came in,
`moment` has one entry for each unit, and those units are normalised by their moments.
"""

import math

from jax.extend.core import JaxprEqn

from cbopt.units.finding.flow import Average, Flow
from cbopt.units.program import jaxprs
from cbopt.units.program.jaxprs import shape

_BOOKKEEPING = jaxprs.COPIES | {"div", "mul", "select_n"}


def step(eqn: JaxprEqn, flows: list[Flow]) -> Average:
    """How far the result of an elementwise operation is on the way to a running average."""
    name = jaxprs.name(eqn)
    steps = [flow.average for flow in flows if flow.wires is not None]
    others = [(f, shape(v)) for f, v in zip(flows, eqn.invars, strict=True) if f.wires is None]
    if name == "select_n":
        others = others[flows[0].wires is None :]
    arrays = [(flow, lengths) for flow, lengths in others if math.prod(lengths) > 1]
    if not steps:
        is_stored = len(arrays) == 1 and arrays[0][0].average in (Average.STORED, Average.DECAYED)
        if not is_stored or name not in _BOOKKEEPING or any(flow.learners for flow in flows):
            return Average.NONE
        return Average.DECAYED if name == "mul" else arrays[0][0].average
    last = max(steps)
    if min(steps) < Average.MOMENT or (last == Average.RUNNING and name not in _BOOKKEEPING):
        # What is computed from a running average may still normalise, but is no state.
        return Average.MOMENT if min(steps) >= Average.MOMENT and not arrays else Average.NONE
    if not arrays:
        return max(last, Average.SCALED) if name == "mul" and others else last
    old, lengths = arrays[0]
    blends = name == "add" and old.average == Average.DECAYED and lengths == shape(eqn.outvars[0])
    return Average.RUNNING if blends and last == Average.SCALED else Average.NONE


def normalises(flows: list[Flow]) -> bool:
    """Whether an elementwise operation applies the units' moments to the units."""
    is_moment = {f.average >= Average.MOMENT for f in flows if f.wires is not None and not f.pooled}
    return len(is_moment) == 2
