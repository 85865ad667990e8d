"""What a traced program holds is found through JAX's and Python's public doors alone."""

import collections
import dataclasses
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

import cbopt
from cbopt.units.finding import interpreter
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


# Whatever enters one of these is left out, with the primitive's name as the reason.
WITHOUT_A_RULE = {
    "of bits or integers": """bitcast_convert_type clz mulhi population_count reduce_xor shift_left
        shift_right_arithmetic shift_right_logical""",
    "that order or choose entries": "approx_top_k argmax argmin sort top_k",
    "that mix all entries": """cholesky custom_linear_solve eig eigh fft hessenberg
        householder_product lu qr schur svd triangular_solve tridiagonal tridiagonal_solve""",
    "that take no features": """after_all axis_index create_token dce_sink empty2 iota random_bits
        random_fold_in random_gamma random_seed random_split rng_bit_generator rng_uniform
        threefry2x32""",
    "between devices": "all_gather all_to_all ppermute ragged_all_to_all",
    "of derivatives": "custom_lin select_and_gather_add select_and_scatter select_and_scatter_add",
    "whose body or state is not followed": "get reduce swap while",
}


def test_each_of_jaxs_primitives_has_a_rule_or_is_listed():
    modules = jax.lax, core.primitives
    public = (getattr(x, name, None) for x in modules for name in dir(x) if name.endswith("_p"))
    names = {x.name for x in public if isinstance(x, core.Primitive)}
    listed = set(" ".join(WITHOUT_A_RULE.values()).split())
    assert len(names) > 150
    assert names - interpreter._RULES.keys() - listed == set()
    assert listed & interpreter._RULES.keys() == set()


def scaled_product(x, w, **options):
    scaling = jax.lax.BlockScaling(jnp.ones((1, w.shape[1])), **options)
    return jax.lax.dot_general_ext(x, w, (((1,), (0,)), ((), ())), rhs_block_scaling=scaling)


NEWER = {
    "stage": lambda h, w: jax.lax.stage(h) @ w,
    "sinpi": lambda h, w: jax.lax.sinpi(h) @ w,
    "fmuladd": lambda h, w: jax.lax.fmuladd(h, h, h) @ w,
    "polynomial": lambda h, w: jax.lax.polynomial(h, [0.0, 1.0, 2.0]) @ w,
    "dot_general_ext": scaled_product,
}


@pytest.mark.parametrize("name", [name for name in NEWER if hasattr(jax.lax, name)])
def test_units_pass_through_newer_primitives(name):
    params, x = {"a": jnp.ones((3, 8)), "b": jnp.ones((8, 2))}, jnp.ones((4, 3))

    def model(p, x):
        return NEWER[name](x @ p["a"], p["b"])

    units = cbopt.find_units(model, params, x)
    assert units == cbopt.find_units(lambda p, x: jnp.tanh(x @ p["a"]) @ p["b"], params, x)
    assert jax.eval_shape(cbopt.observe(model, units), params, x)[1]["a"].sum.shape == (8,)
    if name == "dot_general_ext":  # A stored zero would no longer silence a unit.
        shifted = functools.partial(scaled_product, zero_point=jnp.ones((1, 2)))
        with pytest.raises(ValueError, match="dot_general_ext"):
            cbopt.find_units(lambda p, x: shifted(jnp.tanh(x @ p["a"]), p["b"]), params, x)


def test_a_scanned_model_is_found_and_observed_under_jax_scan3():
    params, x = {"a": jnp.ones((2, 3, 8)), "b": jnp.ones((2, 8, 3))}, jnp.ones((4, 3))

    def model(params, x):
        return jax.lax.scan(lambda h, w: (h + jax.nn.relu(h @ w["a"]) @ w["b"], None), x, params)[0]

    expected = cbopt.find_units(model, params, x)
    jax.config.update("jax_scan3", True)
    try:
        units = cbopt.find_units(model, params, x)
        _, stats = cbopt.observe(model, units)(params, x)
        assert jax.config.values["jax_scan3"]
    finally:
        jax.config.update("jax_scan3", False)
    assert units == expected and list(units) == ["a"]
    # Each of four examples gives 3 in the first block, and 3 · (1 + 8 · 3) in the second.
    np.testing.assert_array_equal(stats["a"].sum, [[12] * 8, [300] * 8])
