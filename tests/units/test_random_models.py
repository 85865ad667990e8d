"""Whatever the architecture, an exact group's fresh weights must not reach the output."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import cbopt
from tests.units.checks import reset_effects
from tests.units.zoo import W
from tests.units.zoo.case import normal


def attention(a, b, c):
    q, k, v = (x.reshape(W, 2, 2) for x in (a, b, c))
    scores = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k))
    return jnp.einsum("hqk,khd->qhd", scores, v).reshape(W, W)


def scanned(a, ws):
    return jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w[0]) @ w[1], None), a, ws)[0]


# Each takes three earlier arrays, and a function that gives a new or an old parameter by shape.
LAYERS = [
    lambda a, b, c, w: jnp.tanh(a @ w(W, W) + w(W)),
    lambda a, b, c, w: jnp.sin(a @ w(W, W).T),
    lambda a, b, c, w: jnp.concatenate([a, b], 1) @ w(2 * W, W),
    lambda a, b, c, w: jnp.multiply(*jnp.split(jnp.tanh(a @ w(W, 2 * W)), 2, 1)),
    lambda a, b, c, w: attention(a @ w(W, W), a @ w(W, W), b @ w(W, W)),
    lambda a, b, c, w: jax.lax.conv(a.T[None], w(W, W, 3), (1,), "SAME")[0].T,
    lambda a, b, c, w: jnp.einsum("ebi,eio->bo", jnp.tanh(a @ w(2, W, W)), w(2, W, W)),
]
OTHERS = [
    lambda a, b, c, w: a + b,
    lambda a, b, c, w: a * jnp.tanh(b),
    lambda a, b, c, w: a * w(W) + w(W, W),
    lambda a, b, c, w: a.T,
    lambda a, b, c, w: a[::-1] + a.cumsum(0),
    lambda a, b, c, w: jnp.roll(a, 2, 1),
    lambda a, b, c, w: a.reshape(2, 2, W).transpose(2, 0, 1).reshape(W, W),
    lambda a, b, c, w: jnp.concatenate([a[:, :2], b[:, 2:]], 1),
    lambda a, b, c, w: jnp.concatenate([a[:2], b[2:]]),
    lambda a, b, c, w: jnp.tile(jnp.maximum(a[:, ::2], a[:, 1::2]), (1, 2)),
    lambda a, b, c, w: jnp.pad(a[:, 1:], ((0, 0), (0, 1))),
    lambda a, b, c, w: a - a.mean(0),
    lambda a, b, c, w: a - b.mean(1, keepdims=True),
    lambda a, b, c, w: jax.nn.softmax(a.reshape(W, 2, 2)).reshape(W, W),
    lambda a, b, c, w: jnp.where(a > 0, b, c),
    lambda a, b, c, w: jnp.tanh(a @ b),
    lambda a, b, c, w: w(W, W) @ a,
    lambda a, b, c, w: a @ jnp.tanh(w(W, W) + 1),
    lambda a, b, c, w: a @ w(2, W, W)[1],
    lambda a, b, c, w: attention(a, b, c),
    lambda a, b, c, w: scanned(a, w(2, 2, W, W)),
    lambda a, b, c, w: jax.lax.map(jnp.tanh, a.T).T,
    lambda a, b, c, w: jax.lax.cond(True, lambda: a, lambda: b),
]


def run(seed, params, x):
    """The model of `seed`. Parameters that `params` lacks are added to it."""
    rng, values, used = np.random.default_rng(seed), [x], []

    def weight(*shape):
        old = [name for name in used if params[name].shape == shape]
        used.append(rng.choice(old) if old and rng.random() < 0.1 else f"w{len(used)}")
        return params.setdefault(str(used[-1]), normal(*shape, seed=len(used)) / 2)

    for _ in range(rng.integers(3, 10)):
        table = LAYERS if rng.random() < 0.6 else OTHERS
        others = (values[i] for i in rng.integers(len(values), size=2))
        values.append(table[rng.integers(len(table))](values[-1], *others, weight))
    return values[-1] @ weight(W, W)


def exact_groups_checked(seed):
    params, x = {}, normal(W, W)
    jax.eval_shape(lambda x: run(seed, params, x), x)
    params = {name: normal(*w.shape, seed=i) / 2 for i, (name, w) in enumerate(params.items())}
    fn = jax.jit(lambda p, x: run(seed, dict(p), x))
    try:
        found = cbopt.find_units(fn, params, x)
    except ValueError as error:
        assert "no units that are safe" in str(error)
        return 0
    jax.eval_shape(cbopt.observe(fn, found), params, x)  # Every group that is found has a tap.
    exact = found.without(*found.inexact)
    for name, units in exact.items():
        leak, _ = reset_effects(fn, params, x, units, np.random.default_rng(seed))
        assert leak == 0, (seed, name)
    return len(exact)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_exact_groups_of_random_models(seeds):
    assert sum(map(exact_groups_checked, seeds)) > len(seeds)
