"""An `init` that takes shapes in place of parameters, as optax's do."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from cbopt._core.meshes import beside
from cbopt._core.paths import PyTree


def initial_state(init: Callable[[PyTree], PyTree], params: PyTree) -> PyTree:
    """`init(params)`, on the mesh of `params`, whose leaves may be `jax.ShapeDtypeStruct`.

    What the state would take from the values of those, such as an anchor, is a shape too. So it
    can be restored into, but no run starts from made-up weights.
    """
    leaves, treedef = jax.tree.flatten(params)
    shapes = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.ShapeDtypeStruct)}
    if not shapes:
        return beside(params, init(params))

    def filled(arrays: dict[int, jax.Array]) -> PyTree:
        return jax.tree.unflatten(treedef, [arrays.get(i, x) for i, x in enumerate(leaves)])

    zeros = {i: jnp.zeros(x.shape, x.dtype, device=_placed(x)) for i, x in shapes.items()}
    state, structure = jax.tree.flatten(initial_state(init, filled(zeros)))
    jaxpr = jax.make_jaxpr(lambda arrays: init(filled(arrays)))(zeros).jaxpr
    unknown = set(jaxpr.invars)

    def is_unknown(var: object) -> bool:
        return not isinstance(var, Literal) and var in unknown

    for eqn in jaxpr.eqns:
        if any(map(is_unknown, eqn.invars)):
            unknown.update(eqn.outvars)
    pairs = zip(state, jaxpr.outvars, strict=True)
    return jax.tree.unflatten(structure, [_shape(x) if is_unknown(var) else x for x, var in pairs])


def _placed(x: jax.ShapeDtypeStruct) -> jax.sharding.Sharding | None:
    """Its sharding, unless that names no devices, as after `jax.eval_shape` with no mesh set."""
    mesh = getattr(x.sharding, "mesh", None)
    is_abstract = isinstance(mesh, jax.sharding.AbstractMesh)
    return None if is_abstract and jax.sharding.get_abstract_mesh().empty else x.sharding


def _shape(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", None))
