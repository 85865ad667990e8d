"""States to adopt, the ways to save them, and how to follow a refusal's advice."""

import ast
import re

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import cbopt
from tests.plasticity.networks import noise_like

ADAM = optax.adam(0.01)
FORMS = {
    "live": lambda state: state,
    "flax": flax.serialization.to_state_dict,
    "leaves": jax.tree.leaves,
}


def used(state, seed=0):
    """A state like this one in which no two arrays are alike, and that Adam could have made."""
    rng = np.random.default_rng(seed)

    def filled(path, x):
        if ".layout" in jax.tree_util.keystr(path):
            return x
        if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key):
            return jax.random.key(7)
        most = 2 if ".nu" in jax.tree_util.keystr(path) else 40
        return rng.uniform(most / 2, most, np.shape(x)).astype(jnp.result_type(x))

    return jax.tree.map_with_path(filled, state)


def through_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state")


def trained(tx, params, steps=200, scale=1.0):
    shapes = jax.tree.map(lambda x: np.zeros((steps, *x.shape), x.dtype), params)
    grads = noise_like(shapes, np.random.default_rng(0), scale)
    step = lambda run, grads: (cbopt.step(tx, *run, grads), None)  # noqa: E731
    return jax.lax.scan(step, (params, tx.init(params)), grads)[0]


def remedy(keyword, complaint, *arguments, **options):
    """The call must be refused. This is the argument that its error says to pass."""
    with pytest.raises(ValueError, match=complaint) as refusal:
        cbopt.adopt_state(*arguments, **options)
    text = re.search(rf"\b{keyword}=(\{{.*?\}}|\[.*?\])", str(refusal.value))[1]
    return {keyword: ast.literal_eval(text)}
