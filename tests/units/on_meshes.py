"""Run by `test_observe`, in a process of its own with four devices."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding

import cbopt

P = jax.P
rng = np.random.default_rng(0)
PARAMS = {name: rng.normal(size=(2, 4, 4)).astype("float32") / 2 for name in "ab"}
X, MASK = rng.normal(size=(4, 4)).astype("float32"), np.array([True, True, False, True])
SPECS = {"a": P(None, None, "model"), "b": P(None, "model")}


def model(p, x, out_sharding=None):
    def block(w, x):
        return x + jnp.dot(jax.nn.relu(x @ w["a"]), w["b"], out_sharding=out_sharding)

    def step(x, layer):
        w, flag = layer
        return jax.lax.cond(flag, jax.checkpoint(block), block, w, x), None

    return jax.lax.scan(step, x, (p, jnp.array([True, False])))[0]


def check(stats, mask):
    x, hs = X, []
    for a, b in zip(PARAMS["a"], PARAMS["b"], strict=True):
        hs.append(np.maximum(x @ a, 0))
        x = x + hs[-1] @ b
    np.testing.assert_allclose(stats["a"].sum, np.stack(hs)[:, mask].sum(1), rtol=1e-5)
    np.testing.assert_array_equal(stats["a"].count, np.full((2, 4), mask.sum()))


def statistics(fn, where=None):
    observed = cbopt.observe(lambda p, x, mask: fn(p, x).sum(), UNITS, where=where)
    return lambda *args: jax.grad(observed, has_aux=True)(*args)[1]


def masked(p, x, mask):
    return mask


def under_jit(axis_type):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
    args = jax.tree.map(
        lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)),
        (PARAMS, X, MASK),
        (SPECS, P("data"), P("data")),
    )

    def fn(p, x):
        return model(p, x, P("data") if axis_type == AxisType.Explicit else None)

    with jax.set_mesh(mesh):
        assert cbopt.find_units(fn, *args[:2]) == UNITS
        check(jax.jit(statistics(fn, masked))(*args), MASK)


def gathered_experts():
    def fn(p, x):
        chosen = (x[:, 0] > x[:, 1]).astype(int)
        a, b = (p[name].at[chosen].get(out_sharding=P("data")) for name in "ab")
        return jnp.einsum("tf,tfd->td", jax.nn.relu(jnp.einsum("td,tdf->tf", x, a)), b)

    params, x = jax.tree.map(np.asarray, (PARAMS, X))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        args = jax.device_put((params, x), (P(), P("data")))
        _, stats = jax.jit(cbopt.observe(fn, cbopt.find_units(fn, *args)))(*args)
    expected = [np.maximum(x[(x[:, 0] > x[:, 1]) == e] @ params["a"][e], 0).sum(0) for e in (0, 1)]
    np.testing.assert_allclose(stats["a"].sum, expected, rtol=1e-5)


def with_shard_map():
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)

    def shard(*args):
        return jax.lax.psum(statistics(model, masked)(*args), "data")

    around = jax.shard_map(shard, mesh=mesh, in_specs=(P(), P("data"), P("data")), out_specs=P())
    check(jax.jit(around)(PARAMS, X, MASK), MASK)
    within = jax.shard_map(model, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    assert cbopt.find_units(within, PARAMS, X) == UNITS
    check(jax.jit(statistics(within))(PARAMS, X, MASK), np.ones(4, bool))


if __name__ == "__main__":
    UNITS = cbopt.find_units(model, PARAMS, X)
    under_jit(AxisType.Auto)
    under_jit(AxisType.Explicit)
    gathered_experts()
    with_shard_map()
