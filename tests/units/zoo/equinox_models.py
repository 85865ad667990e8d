import equinox as eqx
import jax
import jax.numpy as jnp

from cbopt import Axis
from tests.units.zoo.case import Case, W, case, group, normal

KEYS = jax.random.split(jax.random.key(0), 4)


def batched(model, x):
    return jax.vmap(model)(x)


def mlp_groups(under="", stack=()):
    n = len(stack)
    specs = f"0/weight:{n}", f"1/weight:{n + 1}", f"0/bias:{n}"
    return group(*specs, under=f"{under}layers/", stack=stack)


@case
def equinox_mlp():
    groups = mlp_groups() | group("1/weight:0", "2/weight:1", "1/bias:0", under="layers/")
    return Case(batched, eqx.nn.MLP(W, W, W, 2, key=KEYS[0]), normal(W, W), groups)


@case
def equinox_cnn_flattened():
    layers = [
        eqx.nn.Conv2d(W, W, W, padding="SAME", key=KEYS[0]),
        eqx.nn.Lambda(jax.nn.relu),
        eqx.nn.MaxPool2d(2, 2),
        eqx.nn.Conv2d(W, W, W, padding="SAME", use_bias=False, key=KEYS[1]),
        eqx.nn.AvgPool2d(2, 1, padding=((0, 1), (0, 1))),
        eqx.nn.Lambda(jnp.ravel),
        eqx.nn.Linear(W * W, W, key=KEYS[2]),
    ]
    groups = group("0/weight:0", "3/weight:1", "0/bias:0", under="layers/")
    groups |= group("3/weight:0", [Axis("layers/6/weight", 1, block=W)], under="layers/")
    return Case(batched, eqx.nn.Sequential(layers), normal(W, W, W, W), groups)


@case
def equinox_batch_norm():
    def make():
        linear = [eqx.nn.Linear(W, W, use_bias=False, key=key) for key in KEYS[:2]]
        return eqx.nn.Sequential([linear[0], eqx.nn.BatchNorm(W, "batch", mode="batch"), linear[1]])

    model, state = eqx.nn.make_with_state(make)()

    def fn(model, x):
        return jax.vmap(model, (0, None), (0, None), axis_name="batch")(x, state)

    groups = group("0/weight:0", "2/weight:1", "1/bias:0 1/weight:0", under="layers/")
    return Case(fn, model, normal(W, W), groups)


@case
def equinox_transformer():
    model = {
        "attn": eqx.nn.MultiheadAttention(W, W, qk_size=W, vo_size=W, dropout_p=0.1, key=KEYS[0]),
        "norm": eqx.nn.LayerNorm(W),
        "mlp": eqx.nn.MLP(W, W, W, 1, jax.nn.gelu, key=KEYS[1]),
    }

    def sequence(model, x):
        h = jax.vmap(model["norm"])(x)
        x = x + model["attn"](h, h, h, mask=jnp.tri(W, dtype=bool), key=KEYS[2])
        return x + jax.vmap(eqx.filter_checkpoint(model["mlp"]))(x)

    projections = "key_proj/weight:0 query_proj/weight:0 value_proj/weight:0"
    groups = group(projections, "output_proj/weight:1", under="attn/", block=W) | mlp_groups("mlp/")
    return Case(lambda m, x: jax.vmap(lambda x: sequence(m, x))(x), model, normal(W, W, W), groups)


@case
def equinox_ensemble():
    models = eqx.filter_vmap(lambda key: eqx.nn.MLP(W, W, W, 1, key=key))(KEYS)
    fn = eqx.filter_jit(eqx.filter_vmap(batched, in_axes=(eqx.if_array(0), None)))
    return Case(fn, models, normal(W, W), mlp_groups(stack=(0,)))


@case
def equinox_lstm_in_a_python_loop():
    model = eqx.nn.LSTMCell(W, W, key=KEYS[0]), eqx.nn.MLP(W, W, W, 1, key=KEYS[1])

    def fn(model, xs):
        state = jnp.zeros(W), jnp.zeros(W)
        for x in xs:
            state = model[0](x, state)
        return model[1](state[0])

    cell = group("0/weight_hh:0 0/weight_ih:0", "0/weight_hh:1 1/layers/0/weight:1", "0/bias:0")
    return Case(fn, model, normal(W, W), mlp_groups("1/") | cell, kinds="recurrent neuron")
