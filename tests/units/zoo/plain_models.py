import jax
import jax.numpy as jnp
from jax.nn import gelu, relu, silu, softmax

from cbopt import Axis
from tests.units.zoo.case import Case, W, case, group, normal, weights

SQUARE = (W, W)


def squares(names):
    return weights(**dict.fromkeys(names, SQUARE))


def mlp(p, x):
    return relu(x @ p["a"]) @ p["b"]


def norm(x):
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)


@case
def plain_names_and_layouts_mislead():
    def fn(p, x):
        h = jnp.tanh(x @ p["c"].T + p["z"])
        return jnp.einsum("oi,bi->bo", p["b"], jnp.sin(h @ p["a"]))

    params = weights(a=SQUARE, b=SQUARE, c=SQUARE, z=(W,))
    groups = group("c:0", "a:0", "z:0") | group("a:1", "b:1")
    return Case(fn, params, normal(W, W), groups, left_out={"b": "output"})


@case
def plain_trunk_with_two_heads():
    def fn(p, x):
        h = relu(x @ p["a"])
        return {"policy": softmax(h @ p["b"]), "value": gelu(h @ p["c"]) @ p["d"]}

    return Case(fn, squares("abcd"), normal(W, W), group("a:1", "b:0 c:0") | group("c:1", "d:0"))


@case
def plain_features_beside_inputs():
    def fn(p, x):
        return jnp.concatenate([relu(x @ p["a"]), x, jnp.tanh(x @ p["b"])], -1) @ p["c"]

    groups = group("a:1", [Axis("c", 0, stop=W)]) | group("b:1", [Axis("c", 0, start=2 * W)])
    return Case(fn, weights(a=SQUARE, b=SQUARE, c=(3 * W, W)), normal(W, W), groups)


@case
def plain_densely_connected():
    def fn(p, x):
        h = silu(x @ p["a"])
        return silu(jnp.concatenate([h, silu(h @ p["b"])], -1)) @ p["c"]

    groups = group("a:1", [Axis("b", 0), Axis("c", 0, stop=W)])
    groups |= group("b:1", [Axis("c", 0, start=W)])
    return Case(fn, weights(a=SQUARE, b=SQUARE, c=(2 * W, W)), normal(W, W), groups)


@case
def plain_residual_on_the_input():
    def fn(p, x):
        return (x + mlp(p, x)) @ p["c"]

    return Case(fn, squares("abc"), normal(W, W), group("a:1", "b:0"), left_out={"b": "residual"})


@case
def plain_masked_mean_over_time():
    def fn(p, x):
        mask = x[..., :1] > -1
        return relu((x * mask) @ p["a"]).mean(1, where=mask) @ p["b"]

    return Case(fn, squares("ab"), normal(W, W, W), group("a:1", "b:0"))


@case
def plain_mixture_of_experts():
    def fn(p, x):
        return jnp.einsum("be,ebd->bd", softmax(x @ p["router"]), jax.vmap(mlp, (0, None))(p, x))

    params = weights(router=SQUARE, a=(W, W, W), b=(W, W, W))
    return Case(
        fn, params, normal(W, W), group("a:2", "b:1", stack=(0,)), left_out={"router": "output"}
    )


@case
def plain_fused_gate():
    def fn(p, x):
        gate, value = jnp.split(x @ p["a"] + p["z"], 2, axis=-1)
        return (silu(gate) * value) @ p["b"]

    params = weights(a=(W, 2 * W), z=(2 * W,), b=SQUARE)
    return Case(fn, params, normal(W, W), group("a:1", "b:0", "z:0"))


@case
def plain_interleaved_gate():
    def fn(p, x):
        h = x @ p["a"]
        return (silu(h[:, ::2]) * h[:, 1::2]) @ p["b"]

    groups = group([Axis("a", 1, block=2)], "b:0")
    return Case(fn, weights(a=(W, 2 * W), b=SQUARE), normal(W, W), groups)


@case
def plain_concatenated_weights():
    def fn(p, x):
        gate, value = jnp.split(x @ jnp.concatenate([p["a"], p["b"]], 1), 2, axis=-1)
        return (silu(gate) * value) @ jnp.concatenate([p["c"], p["d"]], 1)

    return Case(fn, squares("abcd"), normal(W, W), group("a:1 b:1", "c:0 d:0"))


def rotary(x):
    angles = jnp.arange(W)[:, None, None] / 10.0 ** jnp.arange(W // 2)
    a, b = x[..., ::2], x[..., 1::2]
    pairs = [a * jnp.cos(angles) - b * jnp.sin(angles), a * jnp.sin(angles) + b * jnp.cos(angles)]
    return jnp.stack(pairs, -1).reshape(x.shape)


@case
def plain_fused_attention_beside_mlp():
    heads = W * W

    def fn(p, x):
        *qkv, h = jnp.split(x @ p["fused"], [heads, 2 * heads, 3 * heads], axis=-1)
        q, k, v = (part.reshape(W, W, W, W) for part in qkv)
        q, k = (rotary(norm(part) * p["gain"]) for part in (q, k))
        scores = jnp.where(jnp.tri(W, dtype=bool), jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", softmax(scores), v).reshape(W, W, heads)
        return x + mixed @ p["out"] + gelu(h) @ p["down"]

    params = weights(fused=(W, 3 * heads + W), gain=(W,), out=(heads, W), down=SQUARE)
    groups = group([Axis("fused", 1, block=W, stop=3 * heads)], "out:0", block=W)
    groups["fused@48"] = group([Axis("fused", 1, start=3 * heads)], "down:0")["fused"]
    return Case(fn, params, normal(W, W, W), groups)


@case
def plain_grouped_query_attention():
    def fn(p, x):
        q, k, v = ((x @ p[name]).reshape(W, W, -1, W) for name in "qkv")
        return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(W, W, -1) @ p["o"]

    params = weights(q=(W, 8 * W), k=(W, 4 * W), v=(W, 4 * W), o=(8 * W, W))
    incoming = [Axis("k", 1, block=W), Axis("q", 1, block=2 * W), Axis("v", 1, block=W)]
    groups, queries = group(incoming, "o:0", block=2 * W), group("q:1", "o:0", block=W, size=8)
    return Case(fn, params, normal(W, W, W), groups | queries, kinds="head")


def stacked_blocks(loop):
    def fn(p, x):
        return loop(lambda x, layer: x + mlp(layer, norm(x)), x, p)

    groups = group("a:2", "b:1", stack=(0,))
    return Case(fn, weights(a=(W, W, W), b=(W, W, W)), normal(W, W), groups)


@case
def plain_scan_of_remat():
    def loop(block, x, p):
        return jax.lax.scan(lambda x, w: (jax.checkpoint(block)(x, w), None), x, p, reverse=True)[0]

    return stacked_blocks(loop)


@case
def plain_stack_in_a_python_loop():
    def loop(block, x, p):
        for i in range(W):
            x = block(x, {name: w[i] for name, w in p.items()})
        return x

    return stacked_blocks(loop)


@case
def plain_ensemble_of_scans():
    def member(p, x):
        return jax.lax.scan(lambda x, w: (x + mlp(w, x), None), x, p)[0]

    params = weights(a=(W, W, W, W), b=(W, W, W, W))
    groups = group("a:3", "b:2", stack=(0, 1))
    return Case(jax.vmap(member, (0, None)), params, normal(W, W), groups)


@case
def plain_ensemble_on_other_axes():
    fn = jax.vmap(mlp, ({"a": 2, "b": 1}, None))
    groups = group([Axis("a", 1, stack=(2,))], [Axis("b", 0, stack=(1,))])
    return Case(fn, weights(a=(W, W, W), b=(W, W, W)), normal(W, W), groups)


@case
def plain_ensemble_of_convolutions():
    def member(p, x):
        h = relu(jax.lax.conv(x, p["a"], (1,), "SAME"))
        return jax.lax.conv(h, p["b"], (1,), "SAME")

    params = weights(a=(W, W, W, W), b=(W, W, W, W))
    return Case(
        jax.vmap(member, (0, None)), params, normal(W, W, W), group("a:1", "b:2", stack=(0,))
    )


@case
def plain_block_applied_three_times():
    def fn(p, x):
        for _ in range(3):
            x = x + jax.jit(mlp)(p, x)
        return x

    return Case(fn, squares("ab"), normal(W, W), group("a:1", "b:0"))


@case
def plain_per_example_loss_with_a_target():
    target = squares("ba")

    def loss(p, x):
        best = mlp(p, -x).argmax()
        goal = mlp(target, -x)[best] + mlp(jax.lax.stop_gradient(p), x)[0]
        return (mlp(p, x)[1] - goal) ** 2

    def fn(p, xs):
        return jax.vmap(loss, (None, 0))(p, xs).mean()

    return Case(fn, squares("ab"), normal(W, W), group("a:1", "b:0"))


@case
def plain_branches():
    def fn(p, x):
        def branch(x):
            return jax.lax.cond(x[0, 0] > 0, lambda: mlp(p, x), lambda: mlp(p, -x) @ p["c"])

        return branch(x) + branch(-x)

    return Case(fn, squares("abc"), normal(W, W), group("a:1", "b:0"))


@case
def plain_tied_embedding():
    def fn(p, tokens):
        x = p["table"][tokens]
        return jnp.tanh((x + mlp(p, x)) @ p["c"]) @ p["table"].T

    params, tokens = squares(["a", "b", "c", "table"]), jnp.arange(W)
    left_out = {"b": "residual", "c": "as an embedding table is"}
    return Case(fn, params, tokens, group("a:1", "b:0"), left_out=left_out)
