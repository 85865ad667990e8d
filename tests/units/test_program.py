"""What a traced program holds is found through JAX's and Python's public doors alone."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import jax
import pytest
from jax.ad_checkpoint import checkpoint_name

from cbopt.units.program import jaxprs
from cbopt.units.program.hidden import tracers_in


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object

    def read(self):
        return self.value

    @property
    def broken(self):
        raise RuntimeError("A search must run no code of the user's.")


HOLDERS = {
    "attribute": lambda x: SimpleNamespace(inner=[{"x": (x,)}]),
    "instance": lambda x: collections.UserDict(x=collections.deque([x])),
    "slot": Slotted,
    "method": lambda x: Slotted(x).read,
    "closure": lambda x: lambda: x,
    "default": lambda x: lambda *, y=x: y,
    "partial": lambda x: functools.partial(print, end=x),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_tracer_is_found_in_whatever_holds_it(name):
    def search(x):
        assert [found is x for found in tracers_in(HOLDERS[name](x))] == [True]

    jax.eval_shape(search, 1.0)


@pytest.mark.parametrize("is_on", [False, True])
def test_operations_keep_their_names_under_jaxs_newer_implementations(is_on):
    flags = {k: x for k, x in jax.config.values.items() if k.endswith(("remat3", "vp3", "vjp3"))}
    try:
        for flag in flags:
            jax.config.update(flag, is_on)
        double = jax.custom_vjp(lambda x: 2 * x)
        double.defvjp(lambda x: (2 * x, None), lambda _, slope: (2 * slope,))
        program = jax.make_jaxpr(lambda x: jax.checkpoint(abs)(checkpoint_name(double(x), "h")))(
            1.0
        )
        names = [*map(jaxprs.name, program.eqns)]
        inside = [*map(jaxprs.name, jaxprs.body(program.eqns[-1]).jaxpr.eqns)]
    finally:
        for flag, value in flags.items():
            jax.config.update(flag, value)
    assert (names, inside) == (["custom_vjp_call", "name", jaxprs.REMAT], ["abs"])
