import jax
from flax import nnx

from tests.units.zoo.case import Case, W, case, group, normal


def call(model, x):
    return model(x)


def linear(rngs, **options):
    return nnx.Linear(W, W, rngs=rngs, **options)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(W, rngs=rngs)
        self.up, self.down = linear(rngs), linear(rngs)

    def __call__(self, x):
        return x + self.down(nnx.gelu(self.up(self.norm(x))))


@case
def nnx_cnn_with_batch_norm_averaged():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Conv(W, W, (W, W), rngs=rngs),
        nnx.BatchNorm(W, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Conv(W, W, (W, W), use_bias=False, rngs=rngs),
        nnx.GroupNorm(W, num_groups=2, use_bias=False, rngs=rngs),
        lambda x: nnx.relu(x).mean((1, 2)),
        linear(rngs),
    )
    groups = group("0/kernel:3", "4/kernel:2", "0/bias:0 1/bias:0 1/scale:0", under="layers/")
    groups |= group("4/kernel:3", "7/kernel:0", "5/scale:0", under="layers/")
    return Case(call, model, normal(W, W, W, W), groups, inexact=("layers/4/kernel",))


@case
def nnx_state_with_attention():
    rngs = nnx.Rngs(0)
    options = {"decode": False, "use_bias": False, "normalize_qk": True}
    model = nnx.Sequential(nnx.MultiHeadAttention(W, W, W * W, rngs=rngs, **options), Block(rngs))
    graph, params = nnx.split(model)
    groups = group("key/kernel:1 query/kernel:1 value/kernel:1", "out/kernel:0", under="layers/0/")
    groups |= group("up/kernel:1", "down/kernel:0", "up/bias:0", under="layers/1/")
    return Case(lambda p, x: nnx.merge(graph, p)(x), params, normal(W, W, W), groups)


@case
def nnx_scanned_blocks():
    blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), W))
    fn = nnx.scan(nnx.remat(call), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
    groups = group("up/kernel:2", "down/kernel:1", "up/bias:1", stack=(0,))
    return Case(fn, blocks, normal(W, W), groups)


@case
def nnx_gru():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        linear(rngs), nnx.tanh, nnx.RNN(nnx.GRUCell(W, W, rngs=rngs)), linear(rngs)
    )
    groups = group("0/kernel:1", "2/cell/dense_i/kernel:0", "0/bias:0", under="layers/")
    cell = group(
        "2/cell/dense_h/kernel:1 2/cell/dense_i/kernel:1",
        "2/cell/dense_h/kernel:0 3/kernel:0",
        "2/cell/dense_i/bias:0",
        under="layers/",
    )
    return Case(call, model, normal(W, W, W), groups | cell, kinds="neuron recurrent")
