"""Trains one network under a given layout. Run as a script, it is one of two processes."""

import sys

import jax
import numpy as np

if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    address = sys.argv[1]
    jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)

from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import cbopt
from cbopt._core.paths import leaf_paths
from tests.plasticity.networks import eager, loss, mlp, resets

PARAMS, UNITS = jax.device_get(mlp((12, 16, 16, 6)))
BATCHES = np.random.default_rng(0).normal(size=(12, 8, 12)).astype(np.float32)
REPLICATED = dict.fromkeys(PARAMS, P())
SPLIT_UNITS = {
    "w0": P(None, "model"),
    "b0": P("model"),
    "w1": P("model", "data"),
    "b1": P("data"),
    "w2": P("data", None),
    "b2": P(),
}


def make_mesh(shape, kind=AxisType.Auto):
    devices = jax.devices()[: np.prod(shape)]
    return jax.make_mesh(shape, ("data", "model"), (kind, kind), devices=devices)


def place(tree, mesh, specs):
    def one(x, spec):
        return jax.make_array_from_callback(x.shape, NamedSharding(mesh, spec), x.__getitem__)

    return jax.tree.map(one, tree, specs)


def state_specs(state, specs):
    """Each leaf shaped like a parameter has that parameter's spec. The rest are replicated."""
    leaves, treedef = jax.tree.flatten(state)
    names = [path.rpartition("/")[2] for path in leaf_paths(state)]
    return treedef.unflatten(
        specs[name] if name in specs and leaf.shape == PARAMS[name].shape else P()
        for name, leaf in zip(names, leaves, strict=True)
    )


def gradients(params, x):
    grads, hidden = jax.grad(loss, has_aux=True)(params, x)
    return grads, {name: cbopt.activation_stats(h) for name, h in hidden.items()}


def train_on_mesh(tx, mesh, specs):
    """The final parameters, and the reset masks of every step as this process holds them."""
    params = place(PARAMS, mesh, specs)
    state, masks = jax.jit(tx.init)(params), []

    @jax.jit
    def step(params, state, x):
        grads, stats = gradients(params, x)
        return cbopt.step(tx, params, state, grads, activations=stats)

    whole = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    for x in BATCHES:
        params, state = step(params, state, place(x, mesh, P("data")))
        masks.append(np.stack([m.addressable_data(0) for m in whole(resets(state)).values()]))
    return {k: np.asarray(x.addressable_data(0)) for k, x in whole(params).items()}, np.array(masks)


def method():
    return eager(cbopt.adam(0.01), UNITS)


if __name__ == "__main__":
    final, masks = train_on_mesh(method(), make_mesh((2, 2)), SPLIT_UNITS)
    np.savez(sys.argv[3], masks=masks, **final)
