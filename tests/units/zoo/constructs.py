"""Recurrent cells, experts, shared heads, graphs and altered weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn import relu, sigmoid, softmax

from cbopt import Axis
from tests.units.zoo import linen_models
from tests.units.zoo.case import Case, W, case, group, normal, weights
from tests.units.zoo.plain_models import mlp, squares

EDGES = jnp.array([[0, 1, 2, 3, 3], [1, 2, 3, 0, 1]])


def new(fn, params, x, groups, kinds, **expected):
    return Case(fn, params, x, groups, kinds=kinds, **expected)


@case
def gru_with_a_given_state():
    def fn(p, x):
        def step(h, x):
            z, r = jnp.split(sigmoid(jnp.concatenate([x, h], -1) @ p["gates"]), 2, -1)
            h = z * h + (1 - z) * jnp.tanh(x @ p["w"] + (r * h) @ p["u"])
            return h, h

        return jax.lax.scan(step, x[0], x)[1] @ p["out"]

    params = weights(gates=(2 * W, 2 * W), w=(W, W), u=(W, W), out=(W, W))
    readers = [Axis("gates", 0, start=W), Axis("out", 0), Axis("u", 0)]
    return new(fn, params, normal(W, W, W), group("gates:1 u:1 w:1", readers), "recurrent")


@case
def leaky_rnn_with_a_learned_state():
    def fn(p, x):
        def step(h, x):
            return h + 0.1 * jnp.tanh(x @ p["a"] + h @ p["u"]), None

        return jax.lax.scan(step, jnp.broadcast_to(p["start"], (W, W)), x)[0] @ p["out"]

    params = squares(["a", "u", "out"]) | weights(start=(W,))
    return new(fn, params, normal(W, W, W), group("a:1 u:1", "out:0 u:0"), "recurrent")


@case
def diagonal_recurrence():
    def fn(p, x):
        def step(h, x):
            return sigmoid(p["decay"]) * h + x, h

        return jax.lax.scan(step, jnp.zeros((W, W)), x @ p["a"])[1] @ p["b"]

    params = squares("ab") | weights(decay=(W,))
    return new(fn, params, normal(W, W, W), group("a:1", "b:0", "decay:0"), "recurrent")


@case
def linen_stacked_bidirectional_rnn():
    def body(x):
        x = nn.Bidirectional(*(nn.RNN(nn.SimpleCell(W, name=name)) for name in "fb"))(x)
        return nn.Dense(W, name="out")(nn.RNN(nn.SimpleCell(W, name="top"))(x))

    def cell(name, reader):
        readers = sorted([Axis(f"params/{name}/h/kernel", 0), reader], key=lambda axis: axis.path)
        incoming = f"{name}/h/kernel:1 {name}/i/kernel:1"
        return linen_models.group(incoming, readers, f"{name}/i/bias:0")

    groups = cell("f", Axis("params/top/i/kernel", 0, stop=W))
    groups |= cell("b", Axis("params/top/i/kernel", 0, start=W))
    groups |= cell("top", Axis("params/out/kernel", 0))
    return linen_models.build(body, normal(W, W, W), groups, kinds="recurrent")


def convolve(x, w, groups=1):
    return jax.lax.conv_general_dilated(x, w, (1,), "SAME", feature_group_count=groups)


@case
def squeeze_excite():
    def fn(p, x):
        h = jnp.tanh(convolve(x, p["a"]))
        gate = sigmoid(jnp.tanh(h.mean(2) @ p["squeeze"]) @ p["excite"])
        return x + convolve(h * gate[..., None], p["b"])

    params = weights(a=(W, W, W), b=(W, W, W)) | squares(["squeeze", "excite"])
    groups = group("a:0 excite:1", "b:1 squeeze:0") | group("squeeze:1", "excite:0")
    return new(fn, params, normal(W, W, W), groups, "channel neuron")


def grouped(groups, width):
    def fn(p, x):
        return convolve(jnp.tanh(convolve(jnp.tanh(convolve(x, p["a"])), p["g"], groups)), p["z"])

    n = groups * width
    return fn, weights(a=(n, W, 1), g=(n, width, W), z=(W, n, 1)), normal(W, W, W)


@case
def few_wide_convolution_groups():
    return new(*grouped(2, W), group("a:0", "g:1") | group("g:0", "z:1", size=8), "channel")


@case
def many_narrow_convolution_groups():
    paths = group("a:0 g:0", "z:1", block=2) | group("g:0", "z:1", size=8)
    return new(*grouped(W, 2), paths, "channel")


@case
def pixel_shuffle():
    def fn(p, x):
        h = convolve(x, p["a"]).reshape(W, W, 2, W).swapaxes(2, 3).reshape(W, W, 2 * W)
        return convolve(relu(h), p["b"])

    params = weights(a=(2 * W, W, W), b=(W, W, W))
    return new(fn, params, normal(W, W, W), group([Axis("a", 0, block=2)], "b:1"), "channel")


@case
def maxout():
    def fn(p, x):
        return (x @ p["a"]).reshape(W, W, 2).max(-1) @ p["b"]

    params = weights(a=(W, 2 * W), b=(W, W))
    return new(fn, params, normal(W, W), group([Axis("a", 1, block=2)], "b:0"), "neuron")


@case
def half_a_layer_returned():
    def fn(p, x):
        h = relu(x @ p["a"])
        return {"y": h @ p["b"], "features": h[:, W:]}

    params, groups = weights(a=(W, 2 * W), b=(2 * W, W)), group("a:1", "b:0", stop=W)
    return new(fn, params, normal(W, W), groups, "neuron", left_out={"a": "output"})


def experts():
    return weights(a=(W, W, W), b=(W, W, W), bias=(W, W), router=(W, W))


def gathered(p, x, reader=lambda chosen: chosen):
    gates, chosen = jax.lax.top_k(softmax(x @ p["router"]), 2)
    h = jnp.tanh(jnp.einsum("td,tkdf->tkf", x, p["a"][chosen]) + p["bias"][chosen])
    return jnp.einsum("tkf,tkfd->td", h * gates[..., None], p["b"][reader(chosen)])


def one_expert_each(p, x):
    def token(x):
        chosen = x.argmax()
        return jnp.tanh(x @ p["a"][chosen] + p["bias"][chosen]) @ p["b"][chosen]

    return jax.vmap(token)(x)


def ragged(p, x):
    gates, chosen = jax.lax.top_k(softmax(x @ p["router"]), 2)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=W)
    h = jnp.tanh(jax.lax.ragged_dot(x[order // 2], p["a"], sizes))
    y = jax.lax.ragged_dot(h, p["b"], sizes) * gates.ravel()[order, None]
    return jnp.zeros_like(x).at[order // 2].add(y)


TOKENS = normal(8 * W, W)
EXPERT_NEURONS = group("a:2", "b:1", "bias:1", stack=(0,))


@case
def gathered_experts():
    return new(gathered, experts(), TOKENS, EXPERT_NEURONS, "neuron", left_out={"router": "top_k"})


@case
def gathered_experts_under_vmap():
    return new(one_expert_each, experts(), TOKENS, EXPERT_NEURONS, "neuron")


@case
def experts_that_read_each_other():
    def fn(p, x):
        return gathered(p, x, lambda chosen: chosen[:, ::-1])

    return new(fn, experts(), TOKENS, group("a:2", "b:1", "bias:1"), "neuron")


@case
def ragged_experts():
    return new(ragged, experts(), TOKENS, group("a:2", "b:1", stack=(0,)), "neuron")


@case
def experts_gated_before_their_outputs():
    def fn(p, x):
        h = jnp.tanh(jnp.einsum("td,edf->tef", x, p["a"]) + p["bias"])
        return jnp.einsum("tef,efd->td", h * softmax(x @ p["router"])[..., None], p["b"])

    whole, neurons = group("a:0 router:1", "b:0", "bias:0"), {"a@neuron": EXPERT_NEURONS["a"]}
    return new(fn, experts(), TOKENS, whole | neurons, "expert neuron", inexact=("a",))


def attention(heads):
    def fn(p, x):
        q, k, v = ((x @ p[name]).reshape(W, W, -1, W) for name in "qkv")
        k, v = (jnp.repeat(part, heads, 2) for part in (k, v))
        scores = softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(W, W, -1) @ p["o"]

    return fn, weights(q=(W, heads * W), k=(W, W), v=(W, W), o=(heads * W, W)), normal(W, W, W)


@case
def multi_query_attention():
    left_out = dict.fromkeys("kv", "only query or key-value head")
    return new(*attention(W), group("q:1", "o:0", block=W), "head", left_out=left_out)


@case
def single_head_attention():
    left_out = dict.fromkeys("qk", "only query or key-value head")
    return new(*attention(1), group("v:1", "o:0"), "neuron", left_out=left_out)


@case
def message_passing():
    def fn(p, x):
        h = jnp.tanh(x @ p["a"])
        messages = jnp.tanh(jnp.concatenate([h[EDGES[0]], h[EDGES[1]]], -1) @ p["b"])
        return jax.ops.segment_sum(messages, EDGES[1], W) @ p["c"]

    params = weights(a=(W, W), b=(2 * W, W), c=(W, W))
    return new(fn, params, normal(W, W), group("a:1", "b:0") | group("b:1", "c:0"), "neuron")


@case
def noisy_weights():
    def fn(p, x):
        noise = jax.random.normal(jax.random.key(0), (W,))
        noisy = {name: p[name] + p[f"{name}_sigma"] * jnp.outer(noise, noise) for name in "ab"}
        return mlp(noisy, x)

    groups = group("a:1 a_sigma:1", "b:0 b_sigma:0")
    return new(fn, squares(["a", "a_sigma", "b", "b_sigma"]), normal(W, W), groups, "neuron")


@case
def masked_weights():
    mask = normal(W, W) > -1

    def fn(p, x):
        return relu(x @ (p["a"] * mask)) @ (jnp.where(mask, p["b"], 0) * sigmoid(p["scores"]))

    return new(fn, squares(["a", "b", "scores"]), normal(W, W), group("a:1", "b:0"), "neuron")


@case
def adapters_merged_into_a_frozen_base():
    base = squares("ab")

    def fn(p, x):
        h = relu(x @ (base["a"] + 0.5 * p["down"] @ p["up"]))
        return h @ (base["b"] + p["torch_up"] @ p["torch_down"]).T

    groups = group("down:1", "up:0") | group("torch_down:0", "torch_up:1")
    params = squares(["down", "up", "torch_down", "torch_up"])
    return new(fn, params, normal(W, W), groups, "neuron", left_out={"up": "frozen"})


@case
def adapter_merged_into_a_trained_base():
    def fn(p, x):
        return relu(x @ p["a"]) @ (p["b"] + p["c"] @ p["d"])

    groups = group("a:1", "b:0 c:0") | group("c:1", "d:0")
    return new(fn, squares("abcd"), normal(W, W), groups, "neuron")


@case
def nnx_adapters_beside_a_frozen_base():
    options = {
        "lora_rank": W,
        "b_initializer": jax.nn.initializers.normal(1.0),
        "rngs": nnx.Rngs(0),
    }
    model = nnx.Sequential(nnx.LoRALinear(W, W, **options), relu, nnx.LoRALinear(W, W, **options))
    graph, adapters, base = nnx.split(model, nnx.LoRAParam, ...)
    groups = {}
    for layer in (0, 2):
        groups |= group("lora_a:1", "lora_b:0", under=f"layers/{layer}/lora/")
    left_out = {"layers/0/lora/lora_b": "frozen"}

    def fn(p, x):
        return nnx.merge(graph, p, base)(x)

    return Case(fn, adapters, normal(W, W), groups, left_out=left_out)


@case
def norm_scale_by_einsum():
    def fn(p, x):
        h = jnp.einsum("bd,d->bd", x, p["first"]) @ p["a"]
        return relu(jnp.einsum("bd,d->bd", h, p["scale"])) @ p["b"]

    params = squares("ab") | weights(first=(W,), scale=(W,))
    return Case(fn, params, normal(W, W), group("a:1", "b:0", "scale:0"))


@case
def barrier_and_platforms():
    def fn(p, x):
        h, w = jax.lax.optimization_barrier((relu(x @ p["a"]), p["b"]))
        return jax.lax.platform_dependent(h, w, tpu=lambda h, w: 2 * h @ w, default=jnp.matmul)

    return new(fn, squares("ab"), normal(W, W), group("a:1", "b:0"), "neuron")
