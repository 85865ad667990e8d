import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from cbopt import Axis
from tests.units.zoo.case import Case, W, case, group, normal

KEY = jax.random.key(0)
group = functools.partial(group, under="params/")


def compact(body):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, *args):
            return body(*args)

    return Model


def build(body, x, groups, **expected):
    model = compact(body)()
    variables = model.init(KEY, x)
    state = {name: tree for name, tree in variables.items() if name != "params"}

    def fn(p, x):
        return model.apply(p | state, x, rngs={"dropout": KEY}, mutable=list(state) or False)

    return Case(fn, {"params": variables["params"]}, x, groups, **expected)


def dense(first, second, **options):
    return group(f"{first}/kernel:1", f"{second}/kernel:0", f"{first}/bias:0", **options)


@case
def linen_mlp_with_dropout_and_boxes():
    def body(x):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        x = nn.Dropout(0.25, deterministic=False)(x)
        x = nn.Dropout(0.25, deterministic=False)(nn.PReLU()(nn.Dense(W, kernel_init=boxed)(x)))
        return nn.Dense(W, kernel_init=boxed)(nn.elu(nn.Dense(W, use_bias=False)(x)))

    groups = dense("Dense_0", "Dense_2") | group("Dense_2/kernel:1", "Dense_1/kernel:0")
    return build(body, normal(W, W), groups)


@case
def linen_mixed_precision():
    def body(x):
        h = nn.gelu(nn.Dense(W, dtype=jnp.bfloat16)(x))
        return nn.Dense(W, dtype=jnp.bfloat16)(h).astype(jnp.float32)

    return build(body, normal(W, W), dense("Dense_0", "Dense_1"))


@case
def linen_norms():
    def body(x):
        x = nn.relu(nn.LayerNorm()(nn.Dense(W)(x)))
        x = nn.relu(nn.RMSNorm()(nn.Dense(W, use_bias=False)(x)))
        return nn.Dense(W)(x)

    attached = "Dense_0/bias:0 LayerNorm_0/bias:0 LayerNorm_0/scale:0"
    groups = group("Dense_0/kernel:1", "Dense_1/kernel:0", attached)
    groups |= group("Dense_1/kernel:1", "Dense_2/kernel:0", "RMSNorm_0/scale:0")
    return build(body, normal(W, W), groups, inexact=tuple(groups))


@case
def linen_cnn_with_batch_norm_flattened():
    def body(x):
        x = nn.BatchNorm(use_running_average=False)(nn.Conv(W, (W, W), use_bias=False)(x))
        x = nn.Conv(W, (W, W), padding="CIRCULAR")(nn.max_pool(nn.relu(x), (2, 2), padding="SAME"))
        x = nn.avg_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(W)(x.reshape(len(x), -1))

    groups = group("Conv_0/kernel:3", "Conv_1/kernel:2", "BatchNorm_0/bias:0 BatchNorm_0/scale:0")
    groups |= group("Conv_1/kernel:3", "Dense_0/kernel:0", "Conv_1/bias:0")
    return build(body, normal(W, W, W, W), groups)


@case
def linen_inverted_residual():
    def body(x):
        x = nn.Conv(W, (1, 1), name="stem")(x)
        h = nn.relu6(nn.Conv(W, (1, 1), use_bias=False, name="expand")(x))
        h = nn.relu6(nn.Conv(W, (W, W), feature_group_count=W, use_bias=False, name="depth")(h))
        x = x + nn.ConvTranspose(W, (2, 2), name="project")(h)
        return nn.Dense(W)(x.mean((1, 2)))

    groups = group("expand/kernel:3", "project/kernel:2", "depth/kernel:3")
    left_out = {"params/stem/kernel": "residual", "params/project/kernel": "residual"}
    return build(body, normal(W, W, W, W), groups, left_out=left_out)


def transformer_block(x, _=None):
    x = x + nn.MultiHeadDotProductAttention(W, qkv_features=W * W, name="attn")(nn.LayerNorm()(x))
    h = nn.LayerNorm()(x)
    h = nn.silu(nn.Dense(W, name="gate")(h)) * nn.Dense(W, name="up")(h)
    return x + nn.Dense(W, name="down")(h), None


def transformer_groups(under, stack):
    n = len(stack)
    kernels, biases = (
        " ".join(f"attn/{name}/{leaf}" for name in ("key", "query", "value"))
        for leaf in (f"kernel:{n + 1}", f"bias:{n}")
    )
    heads = group(kernels, f"attn/out/kernel:{n}", biases, under=under, stack=stack)
    gated = f"gate/kernel:{n + 1} up/kernel:{n + 1}", f"down/kernel:{n}"
    return heads | group(*gated, f"gate/bias:{n} up/bias:{n}", under=under, stack=stack)


@case
def linen_transformer_with_tied_embedding():
    def body(tokens):
        embed = nn.Embed(W, W)
        return embed.attend(nn.LayerNorm()(transformer_block(embed(tokens))[0]))

    tokens = jnp.arange(W * W).reshape(W, W) * 3 // 2 % W
    left_out = {"params/down/kernel": "residual", "params/attn/out/kernel": "residual"}
    return build(body, tokens, transformer_groups("params/", ()), left_out=left_out)


@case
def linen_scanned_transformer():
    def body(x):
        block = nn.remat(compact(transformer_block), prevent_cse=False)
        layers = nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=W)
        return layers(name="layers")(x, None)[0]

    return build(body, normal(W, W, W), transformer_groups("params/layers/", (0,)))


@case
def linen_critic_ensemble_with_layer_norm():
    def critic(x):
        return nn.Dense(W, name="b")(
            nn.relu(nn.LayerNorm(use_bias=False)(nn.Dense(W, name="a")(x)))
        )

    def body(x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        critics = nn.vmap(compact(critic), in_axes=None, axis_size=W, **axes)
        return critics(name="q")(nn.relu(nn.Dense(W, name="trunk")(x))).min(0)

    groups = group("q/a/kernel:2", "q/b/kernel:1", "q/LayerNorm_0/scale:1 q/a/bias:1", stack=(0,))
    groups |= group("trunk/kernel:1", "q/a/kernel:1", "trunk/bias:0")
    return build(body, normal(W, W), groups, inexact=("params/q/a/kernel",))


@case
def linen_lstm_between_dense_layers():
    def body(x):
        x = nn.RNN(nn.OptimizedLSTMCell(W, name="cell"))(nn.relu(nn.Dense(W, name="a")(x)))
        return nn.Dense(W, name="c")(nn.relu(nn.Dense(W, name="b")(x[:, -1])))

    gates = [Axis(f"params/cell/i{gate}/kernel", 0) for gate in "fgio"]
    groups = group("a/kernel:1", gates, "a/bias:0") | dense("b", "c")
    hidden, inputs = (" ".join(f"cell/{side}{gate}/kernel:1" for gate in "fgio") for side in "hi")
    cell = group(
        f"{hidden} {inputs}",
        f"{hidden.replace(':1', ':0')} b/kernel:0",
        hidden.replace("kernel:1", "bias:0"),
    )
    return build(body, normal(W, W, W), groups | cell, kinds="neuron recurrent")
