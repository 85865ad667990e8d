"""Follows labels through a traced program, from its inputs to its outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from cbopt.units.program import jaxprs

Labels = frozenset[Any]
Rule = Callable[[JaxprEqn, list[Labels]], Labels]
"""The labels of an operation's results, from those of its operands."""

NONE: Labels = frozenset()
_WRAPPERS = jaxprs.CALLS | jaxprs.CUSTOM_DERIVATIVES | {jaxprs.REMAT, "shard_map"}


def union(labels: Sequence[Labels]) -> Labels:
    return NONE.union(*labels)


def follow(
    jaxpr: Any,
    inputs: Sequence[Labels],
    rule: Rule,
    of_literal: Callable[[Any], Labels] = lambda value: NONE,
    consts: Sequence[Labels] = (),
) -> list[Labels]:
    """The labels of each output. Calls and both sides of a conditional are followed inside."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, consts, strict=False))

    def read(var: Any) -> Labels:
        return of_literal(var.val) if isinstance(var, Literal) else known.get(var, NONE)

    def inside(body: Any, operands: Sequence[Labels]) -> list[Labels]:
        return follow(jaxprs.unpack(body).jaxpr, operands, rule, of_literal)

    for eqn in jaxpr.eqns:
        operands = [*map(read, eqn.invars)]
        if eqn.primitive.name in _WRAPPERS:
            results = inside(jaxprs.body(eqn).jaxpr, operands)
        elif eqn.primitive.name == "cond":
            sides = (inside(branch, operands[1:]) for branch in eqn.params["branches"])
            choice = rule(eqn, operands[:1])
            results = [union([choice, *each]) for each in zip(*sides, strict=True)]
        else:
            results = [rule(eqn, operands)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]
