"""Tiny configurations of other people's architectures, for `benchmarks.third_party`.

Each names the layers that are not hidden, read off its source and not off `find_units`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import transformers as hf
from flax import nnx
from nano_moe.config import NanoMoEConfig
from nano_moe.model import NanoMoE

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
TOKENS = RNG.integers(3, 32, (2, 6))
IMAGES = RNG.normal(size=(2, 3, 32, 32)).astype("f")
SEQUENCES = RNG.normal(size=(2, 5, 3)).astype("f")


@dataclasses.dataclass(frozen=True)
class Model:
    """`fn(params, x)`. The parameters are only shapes.

    Attributes:
        not_hidden: parts of the paths of output layers and of layers on a residual stream.
        output_axis: where a weight has its output features.
    """

    fn: Callable[[Any, Any], Any]
    params: Any
    x: Any
    not_hidden: str
    output_axis: int = -1


MODELS: dict[tuple[str, str], Callable[[], Model]] = {}


def architecture(package: str, name: str):
    return functools.partial(MODELS.setdefault, (package, name))


def transformer(cls, config, not_hidden, x=TOKENS, input_shape=None, **inputs):
    shape = {} if input_shape is None else {"input_shape": input_shape}
    model = cls(config, _do_init=False, **shape)
    return Model(
        lambda p, x: model(x, params=p, **inputs)[0], model.params_shape_tree, x, not_hidden
    )


SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "max_position_embeddings": 16,
}
GPT_SIZES = {"vocab_size": 32, "n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": 16}
LLAMA_OUTPUTS = "o_proj down_proj lm_head"


@architecture("transformers", "GPT-2")
def gpt2():
    model = transformer(hf.FlaxGPT2LMHeadModel, hf.GPT2Config(**GPT_SIZES), "c_proj")
    return dataclasses.replace(model, output_axis=0)


@architecture("transformers", "GPT-J")
def gptj():
    config = hf.GPTJConfig(**GPT_SIZES, rotary_dim=2)
    return transformer(hf.FlaxGPTJForCausalLM, config, "out_proj fc_out lm_head")


@architecture("transformers", "BLOOM")
def bloom():
    config = hf.BloomConfig(vocab_size=32, hidden_size=16, n_layer=2, n_head=4)
    return transformer(hf.FlaxBloomForCausalLM, config, "attention/dense dense_4h_to_h")


@architecture("transformers", "BERT")
def bert():
    cls = hf.FlaxBertForSequenceClassification
    return transformer(cls, hf.BertConfig(**SIZES), "output/dense classifier")


@architecture("transformers", "Llama")
def llama():
    return transformer(hf.FlaxLlamaForCausalLM, hf.LlamaConfig(**SIZES), LLAMA_OUTPUTS)


@architecture("transformers", "Mistral (grouped-query)")
def mistral():
    config = hf.MistralConfig(**SIZES, num_key_value_heads=2, sliding_window=4)
    return transformer(hf.FlaxMistralForCausalLM, config, LLAMA_OUTPUTS)


@architecture("transformers", "Gemma (multi-query)")
def gemma():
    # The proportions of Gemma 2B.
    sizes = SIZES | {"hidden_size": 32, "num_attention_heads": 8, "intermediate_size": 256}
    config = hf.GemmaConfig(**sizes, num_key_value_heads=1, head_dim=4)
    config.hidden_activation = "gelu_pytorch_tanh"
    return transformer(hf.FlaxGemmaForCausalLM, config, LLAMA_OUTPUTS)


@architecture("transformers", "T5")
def t5():
    config = hf.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=4)
    clip = jnp.clip

    def old_clip(x, a_min=None, a_max=None):  # transformers uses names that JAX has dropped.
        return clip(x, a_min, a_max)

    patched = mock.patch.object(jnp, "clip", old_clip)
    build = functools.partial(transformer, hf.FlaxT5ForConditionalGeneration, config, "/o/ /wo/")
    model = patched(build)(decoder_input_ids=TOKENS)
    return dataclasses.replace(model, fn=patched(model.fn))


@architecture("transformers", "Whisper")
def whisper():
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
    config = hf.WhisperConfig(
        **{f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
        decoder_start_token_id=0,
        vocab_size=32,
        d_model=16,
        num_mel_bins=3,
        max_source_positions=16,
        max_target_positions=16,
    )
    cls, outputs = hf.FlaxWhisperForConditionalGeneration, "conv2 out_proj fc2"
    return transformer(cls, config, outputs, IMAGES[..., 0], decoder_input_ids=TOKENS)


@architecture("transformers", "ViT")
def vit():
    config = hf.ViTConfig(**SIZES, image_size=32, patch_size=16)
    outputs = "patch_embeddings output/dense classifier"
    return transformer(hf.FlaxViTForImageClassification, config, outputs, IMAGES)


def convolutional(cls, config, not_hidden):
    model = cls(config, input_shape=(1, 32, 32, 3), _do_init=False)
    shapes = model.params_shape_tree
    stats = jax.tree.map_with_path(
        lambda path, s: np.full(s.shape, path[-1].key == "var", s.dtype), shapes["batch_stats"]
    )

    def fn(p, x):  # In training mode: the new batch statistics come second.
        output, state = model(x, params={"params": p, "batch_stats": stats}, train=True)
        return output[0], state

    return Model(fn, shapes["params"], IMAGES, not_hidden)


@architecture("transformers", "ResNet")
def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2])
    outputs = "shortcut layer/2/ classifier"
    return convolutional(hf.FlaxResNetForImageClassification, config, outputs)


@architecture("transformers", "RegNet-Y")
def regnet():
    config = hf.RegNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[2, 2], groups_width=4)
    config.downsample_in_first_stage = True
    outputs = "shortcut layer/3/ classifier"
    return convolutional(hf.FlaxRegNetForImageClassification, config, outputs)


def linen(body, x, not_hidden):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return body(x)

    return Model(Net().apply, jax.eval_shape(Net().init, KEY, x), x, not_hidden)


def haiku(body, x, not_hidden):
    net = hk.without_apply_rng(hk.transform(body))
    return Model(net.apply, jax.eval_shape(net.init, KEY, x), x, not_hidden)


@architecture("nano-moe-jax", "Mixture of experts")
def mixture():
    sizes = {"vocab_size": 32, "n_layers": 2, "d_model": 16, "d_ff": 32, "block_size": 16}
    model, tokens = NanoMoE(NanoMoEConfig(**sizes)), RNG.integers(32, size=(4, 16))
    outputs = "Attention_0/Dense_1 params/Dense_0 " + " ".join(f"{i}/Dense_1" for i in range(4))
    return Model(model.apply, jax.eval_shape(model.init, KEY, tokens), tokens, outputs)


GRAPHS = jraph.GraphsTuple(
    nodes=RNG.normal(size=(7, 3)).astype("f"),
    edges=RNG.normal(size=(8, 2)).astype("f"),
    globals=RNG.normal(size=(2, 2)).astype("f"),
    senders=np.array([0, 1, 2, 3, 4, 5, 6, 6]),
    receivers=np.array([1, 2, 0, 4, 5, 6, 3, 4]),
    n_node=np.array([3, 4]),
    n_edge=np.array([3, 5]),
)


@architecture("jraph", "Graph network")
def graph_network():
    def body(graphs):
        for _ in range(2):
            parts = (jraph.concatenated_args(hk.nets.MLP([8, 8])) for _ in range(3))
            graphs = jraph.GraphNetwork(*parts)(graphs)
        return hk.Linear(2, name="out")(graphs.globals)

    return haiku(body, GRAPHS, "out")


@architecture("jraph", "Graph convolution")
def graph_convolution():
    def body(graphs):
        for _ in range(2):
            update = nn.Sequential([nn.Dense(8), nn.relu])
            graphs = jraph.GraphConvolution(update, add_self_edges=True)(graphs)
        return nn.Dense(2, name="out")(graphs.nodes)

    return linen(body, GRAPHS, "out")


@architecture("jraph", "Graph attention")
def graph_attention():
    def logits(sender, receiver, _):
        return nn.leaky_relu(nn.Dense(1)(jnp.concatenate([sender, receiver], -1)))

    def body(graphs):
        for _ in range(2):
            graphs = jraph.GAT(nn.Dense(32), logits, nn.elu)(graphs)
        return nn.Dense(2, name="out")(graphs.nodes)

    return linen(body, GRAPHS, "out")


@architecture("flax", "Stacked bidirectional LSTM")
def linen_lstm():
    def body(x):
        for cell in (nn.OptimizedLSTMCell, nn.LSTMCell):
            x = nn.Bidirectional(nn.RNN(cell(4)), nn.RNN(cell(4)))(x)
        return nn.Dense(2, name="out")(x)

    return linen(body, SEQUENCES, "out")


@architecture("flax", "Convolutional LSTM")
def linen_convolutional_lstm():
    def body(x):
        return nn.Conv(2, (1,), name="out")(nn.RNN(nn.ConvLSTMCell(4, (3,)))(x))

    return linen(body, IMAGES[:, :, :5, :3], "out")


@architecture("flax", "GRU (NNX)")
def nnx_gru():
    def build():
        rngs = nnx.Rngs(0)
        cells = nnx.GRUCell(3, 8, rngs=rngs), nnx.GRUCell(8, 8, rngs=rngs)
        return nnx.Sequential(*map(nnx.RNN, cells), nnx.Linear(8, 2, rngs=rngs))

    graph, params, rest = nnx.split(build(), nnx.Param, ...)

    def fn(p, x):
        return nnx.merge(graph, p, rest, copy=True)(x)

    return Model(fn, params, SEQUENCES, "layers/2")


@architecture("equinox", "LSTM under a GRU")
def equinox_cells():
    params = {
        "lstm": eqx.nn.LSTMCell(3, 8, key=KEY),
        "gru": eqx.nn.GRUCell(8, 8, key=KEY),
        "out": eqx.nn.Linear(8, 2, key=KEY),
    }

    def sequence(p, xs):
        def step(state, x):
            lower = p["lstm"](x, state[0])
            return (lower, p["gru"](lower[0], state[1])), None

        zeros = jnp.zeros(8)
        return p["out"](jax.lax.scan(step, ((zeros, zeros), zeros), xs)[0][1])

    return Model(jax.vmap(sequence, (None, 0)), params, SEQUENCES, "out", output_axis=0)


@architecture("dm-haiku", "Deep RNN of LSTM, GRU and RNN")
def haiku_cells():
    def body(x):
        core = hk.DeepRNN([hk.LSTM(8), hk.GRU(8), hk.VanillaRNN(8), hk.Linear(2, name="out")])
        return hk.dynamic_unroll(core, x, core.initial_state(x.shape[1]))[0]

    return haiku(body, SEQUENCES, "out")
