"""The rule, by the kernel and by jax.numpy, against its statement in numpy."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import cbopt
from cbopt.kernels import route
from tests.contract import through_update
from tests.lifelong import reference
from tests.lifelong.runs import KEY, follow, needs_kernels, normal, stacked_like
from tests.marks import few


def assert_moved_alike(actual, expected, start):
    """To a ten-thousandth of the furthest move."""
    for new, wanted, old in zip(*map(jax.tree.leaves, (actual, expected, start)), strict=True):
        moved = np.reshape(wanted, old.shape) - old
        np.testing.assert_allclose(new - old, moved, rtol=0, atol=1e-4 * np.abs(moved).max())


def awkward(steps):
    """Inputs of unequal sizes, an unread row, a wild batch, and a start that is too large."""
    params = [normal(21, 19) / 4, np.zeros(19, np.float32)]
    gradients = stacked_like(params, steps)
    gradients[0] *= np.geomspace(1, 20, 21, dtype=np.float32)[:, None]
    gradients[0][:12] += 10 * params[0]
    gradients[0][::2, 3] = 0
    gradients[0][steps // 2] *= 1e4
    return params, gradients


@pytest.mark.parametrize(("kernels", "by"), [("1", cbopt.step), ("0", through_update)])
@pytest.mark.parametrize("delay", few([0, 3], rest=pytest.mark.slow))
def test_the_rule(kernels, by, delay, monkeypatch):
    monkeypatch.setenv("CBOPT_CPU_KERNELS", kernels)
    params, gradients = awkward(40)
    new, _ = follow(cbopt.lifelong(delay=delay), params, gradients, by)
    flat = zip(gradients[0], gradients[1][:, None], strict=True)
    assert_moved_alike(new, reference.train([params[0], params[1][None]], flat, delay), params)


@pytest.mark.slow
def test_the_rule_in_float64_for_longer_than_its_memories():
    params, gradients = awkward(3200)
    with jax.enable_x64(True):
        wide = jax.tree.map(np.float64, (params, gradients))
        new, _ = jax.device_get(follow(cbopt.lifelong(), *wide))
    flat = zip(gradients[0], gradients[1][:, None], strict=True)
    expected = reference.train([params[0], params[1][None]], flat)
    np.testing.assert_allclose(new[0], expected[0], atol=1e-7)


@needs_kernels
@pytest.mark.parametrize("bits", few([512, 256, 128], rest=pytest.mark.slow))
def test_the_kernel_on_awkward_shapes(bits, monkeypatch):
    """Rows that end within a vector, several blocks and tasks, and inputs on either side."""
    monkeypatch.setattr(route, "VECTOR_BITS", bits)
    jax.clear_caches() if bits != 512 else None
    shapes = {"tall": (523, 261), "turned": (267, 531), "small": (3, 17), "row": (1, 700)}
    params = {name: normal(*shape) / 20 for name, shape in shapes.items()}
    matrices = {name: cbopt.Matrix(0, 1) for name in shapes} | {"turned": cbopt.Matrix(1, 0)}
    gradients, names = stacked_like(params, 4), sorted(shapes)
    new, _ = follow(cbopt.lifelong(matrices=matrices), params, gradients, through_update)
    jax.clear_caches() if bits != 512 else None

    def flat(tree):
        return [tree[name].swapaxes(-1, -2) if name == "turned" else tree[name] for name in names]

    expected = reference.train(flat(params), zip(*flat(gradients), strict=True))
    assert_moved_alike(flat(jax.device_get(new)), expected, flat(params))


@needs_kernels
def test_every_tensor_takes_the_kernel():
    tx, params = cbopt.lifelong(), {"kernel": normal(4, 6), "bias": normal(6)}
    step = jax.jit(lambda *args: cbopt.step(tx, *args))
    assert step.lower(params, tx.init(params), params).as_text().count("@cbopt_lifelong") == 2


@pytest.mark.parametrize(
    ("matrix", "flat"),
    few(
        [
            (cbopt.Matrix((2, 3), 1, stack=0), lambda x: x.reshape(2, 20, 12).swapaxes(1, 2)),
            (cbopt.Matrix((0, 3), 1, stack=2), lambda x: x.transpose(2, 0, 3, 1).reshape(4, 6, 20)),
            (
                cbopt.Matrix((0, 1), (2, 3), role="embedding"),
                lambda x: x.reshape(1, 40, 12).swapaxes(1, 2),
            ),
        ],
        rest=pytest.mark.slow,
    ),
)
def test_each_copy_is_a_matrix_of_inputs_by_outputs(matrix, flat):
    params, gradients = normal(2, 20, 4, 3), normal(12, 2, 20, 4, 3, seed=1)
    new, _ = follow(cbopt.lifelong(matrices={"": matrix}), params, gradients)
    expected = reference.train(list(flat(params)), map(flat, gradients))
    assert_moved_alike(list(flat(np.asarray(new))), expected, list(flat(params)))


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Conv(12, 3, name="conv")(nn.Embed(50, 10, name="table")(tokens))
        x = nn.MultiHeadDotProductAttention(2, qkv_features=8, name="attention")(x)
        layers = nn.vmap(nn.Dense, {"params": 0}, {"params": True}, in_axes=None, axis_size=3)
        return layers(5, name="stack")(x)


def in_nnx():
    rngs = nnx.Rngs(0)
    stack = nnx.vmap(lambda key: nnx.Linear(12, 5, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
    attention = nnx.MultiHeadAttention(2, 12, 8, decode=False, rngs=rngs)
    layers = {"table": nnx.Embed(50, 10, rngs=rngs), "conv": nnx.Conv(10, 12, 3, rngs=rngs)}
    return nnx.state(nnx.Dict(layers, attention=attention, stack=stack), nnx.Param)


def in_equinox():
    stack = eqx.filter_vmap(lambda key: eqx.nn.Linear(12, 5, key=key))(jax.random.split(KEY, 3))
    layers = {"table": eqx.nn.Embedding(50, 10, key=KEY), "conv": eqx.nn.Conv1d(10, 12, 3, key=KEY)}
    attention = eqx.nn.MultiheadAttention(2, 12, qk_size=4, vo_size=4, key=KEY)
    return eqx.filter(layers | {"attention": attention, "stack": stack}, eqx.is_inexact_array)


@pytest.mark.parametrize(
    "build", [lambda: Linen().init(KEY, jnp.zeros((1, 4), int))["params"], in_nnx, in_equinox]
)
def test_the_input_side_in_each_library(build):
    state = jax.eval_shape(lambda: cbopt.lifelong().init(build()))
    found = [
        (p.split("/")[0], x.basis.shape) for p, x in state.learnt.items() if x.basis is not None
    ]
    # Directions × inputs. A table is whitened along its features.
    attention = [("attention", (4, 8)), *[("attention", (6, 12))] * 3]
    assert sorted(found) == [
        *attention,
        ("conv", (8, 30)),
        ("stack", (3, 6, 12)),
        ("table", (5, 10)),
    ]


def test_the_state_of_a_large_model_is_about_half_of_adams():
    shapes = {"embedding": (50_000, 768), "up": (12, 768, 3072), "down": (12, 3072, 768)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    matrices = {name: cbopt.Matrix(1, 2, stack=0) for name in ("up", "down")}
    matrices["embedding"] = cbopt.Matrix(0, 1, role="embedding")
    sizes = [
        sum(x.size for x in jax.tree.leaves(jax.eval_shape(tx.init, params)))
        for tx in (cbopt.lifelong(matrices=matrices), optax.adam(0.1))
    ]
    assert 0.5 < sizes[0] / sizes[1] < 0.53
