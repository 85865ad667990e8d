"""The suite's networks, in plain JAX, each with its units."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Protocol, TypeAlias

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.units.declare import Axis, Units

Hidden: TypeAlias = dict[str, jax.Array]
Layer: TypeAlias = dict[str, jax.Array]


class Network(Protocol):
    def init(self, key: jax.Array) -> PyTree: ...

    def apply(self, params: PyTree, x: jax.Array) -> tuple[jax.Array, Hidden]:
        """The output, and each group's activations with the units last, from first to last."""

    def units(self) -> dict[str, Units]: ...

    def example(self) -> jax.ShapeDtypeStruct:
        """The form of a batch of inputs."""


def _layer(key: jax.Array, shape: tuple[int, ...], gain: float) -> Layer:
    """Kaiming's uniform weights, and zero biases."""
    draw = jax.nn.initializers.variance_scaling(gain, "fan_in", "uniform")
    return {"kernel": draw(key, shape), "bias": jnp.zeros(shape[-1])}


def _dense(layer: Layer, x: jax.Array) -> jax.Array:
    return x @ layer["kernel"] + layer["bias"]


def _between(first: str, second: str, *attached: str, axis: int = 0, block: int = 1) -> Units:
    return Units(
        incoming=[Axis(f"{first}/kernel", -1, block=block)],
        outgoing=[Axis(f"{second}/kernel", axis, block=block)],
        attached=[Axis(f"{first}/{name}", 0, block=block) for name in ("bias", *attached)],
    )


@dataclasses.dataclass(frozen=True)
class MLP:
    """Dense layers. With `norm`, a layer norm stands before each activation."""

    widths: tuple[int, ...]
    activation: Callable[[jax.Array], jax.Array] = jax.nn.relu
    norm: bool = False

    def init(self, key: jax.Array) -> list[Layer]:
        layers = []
        for index, shape in enumerate(itertools.pairwise(self.widths)):
            is_output = index == len(self.widths) - 2
            layers.append(_layer(jax.random.fold_in(key, index), shape, 1 if is_output else 2))
            if self.norm and not is_output:
                layers[-1] |= {"scale": jnp.ones(shape[1]), "offset": jnp.zeros(shape[1])}
        return layers

    def apply(self, params: list[Layer], x: jax.Array) -> tuple[jax.Array, Hidden]:
        hidden = {}
        for index, layer in enumerate(params[:-1]):
            x = _dense(layer, x)
            if self.norm:
                x = jax.nn.standardize(x) * layer["scale"] + layer["offset"]
            x = hidden[f"hidden{index}"] = self.activation(x)
        return _dense(params[-1], x), hidden

    def units(self, prefix: str = "") -> dict[str, Units]:
        norm = ("scale", "offset") if self.norm else ()
        return {
            f"{prefix}hidden{index}": _between(f"{prefix}{index}", f"{prefix}{index + 1}", *norm)
            for index in range(len(self.widths) - 2)
        }

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, self.widths[0]), jnp.float32)


@dataclasses.dataclass(frozen=True)
class ActorCritic:
    """Two separate networks. The output is the actor's logits, then the critic's value."""

    actor: MLP
    critic: MLP

    def init(self, key: jax.Array) -> dict[str, list[Layer]]:
        actor_key, critic_key = jax.random.split(key)
        return {"actor": self.actor.init(actor_key), "critic": self.critic.init(critic_key)}

    def apply(self, params: PyTree, x: jax.Array) -> tuple[jax.Array, Hidden]:
        value, critic = self.critic.apply(params["critic"], x)
        logits, actor = self.actor.apply(params["actor"], x)
        hidden = {f"critic/{name}": h for name, h in critic.items()}
        hidden |= {f"actor/{name}": h for name, h in actor.items()}
        return jnp.concatenate([logits, value], -1), hidden

    def units(self) -> dict[str, Units]:
        return self.actor.units("actor/") | self.critic.units("critic/")

    def example(self) -> jax.ShapeDtypeStruct:
        return self.actor.example()


@dataclasses.dataclass(frozen=True)
class ConvNet:
    """For 8 × 8 images: two ReLU convolutions, of 4 × 4 at stride 2 and 2 × 2, then two layers."""

    width: int
    classes: int

    def init(self, key: jax.Array) -> list[Layer]:
        channels = max(1, self.width // 4)
        shapes: list[tuple[int, ...]] = [(4, 4, 1, channels), (2, 2, channels, 2 * channels)]
        shapes += [(8 * channels, self.width), (self.width, self.classes)]
        keys = jax.random.split(key, 4)
        return [_layer(*each) for each in zip(keys, shapes, (2, 2, 2, 1), strict=True)]

    def apply(self, params: list[Layer], x: jax.Array) -> tuple[jax.Array, Hidden]:
        first = jax.nn.relu(_convolve(params[0], x.reshape(-1, 8, 8, 1), 2))
        second = jax.nn.relu(_convolve(params[1], first, 1))
        third = jax.nn.relu(_dense(params[2], second.reshape(len(x), -1)))
        return _dense(params[3], third), {"conv0": first, "conv1": second, "dense": third}

    def units(self) -> dict[str, Units]:
        return {
            "conv0": _between("0", "1", axis=2),
            "conv1": _between("1", "2"),
            "dense": _between("2", "3"),
        }

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, 64), jnp.float32)


def _convolve(layer: Layer, x: jax.Array, stride: int) -> jax.Array:
    """A product with the image's patches. At this size XLA's convolution is far slower."""
    size, _, _, channels = layer["kernel"].shape
    starts = range(0, x.shape[1] - size + 1, stride)
    patches = [x[:, i : i + size, j : j + size].reshape(len(x), -1) for i in starts for j in starts]
    y = jnp.stack(patches, 1).reshape(-1, patches[0].shape[1]) @ layer["kernel"].reshape(
        -1, channels
    )
    return (y + layer["bias"]).reshape(len(x), len(starts), len(starts), channels)


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Causal blocks with layer norms first. Their GELU layers are `expansion` times as wide."""

    vocabulary: int
    context: int
    width: int
    blocks: int = 1
    heads: int = 2
    expansion: int = 2

    @property
    def _suffixes(self) -> list[str]:
        return [str(block) for block in range(self.blocks)] if self.blocks > 1 else [""]

    def init(self, key: jax.Array) -> PyTree:
        d, wide = self.width, self.expansion * self.width
        block = dict.fromkeys(("query", "key", "value", "merge"), (d, d))
        block |= {"up": (d, wide), "down": (wide, d)}
        shapes = {name + n: shape for n in self._suffixes for name, shape in block.items()}
        shapes["head"] = d, self.vocabulary
        token_key, place_key, *keys = jax.random.split(key, 2 + len(shapes))
        return {
            "tokens": jax.random.normal(token_key, (self.vocabulary, d)) / d**0.5,
            "places": jax.random.normal(place_key, (self.context, d)) / d**0.5,
            "norms": [{"scale": jnp.ones(d)} for _ in range(2 * self.blocks + 1)],
            **{name: _layer(k, shapes[name], 1) for k, name in zip(keys, shapes, strict=True)},
        }

    def apply(self, params: PyTree, x: jax.Array) -> tuple[jax.Array, Hidden]:
        scales = (norm["scale"] for norm in params["norms"])
        hidden: Hidden = {}
        stream = (params["tokens"][x] + params["places"]).reshape(-1, self.width)
        for n in self._suffixes:
            normed = jax.nn.standardize(stream) * next(scales)
            q, k, v = (
                _dense(params[name + n], normed).reshape(*x.shape, self.heads, -1)
                for name in ("query", "key", "value")
            )
            scores = jnp.einsum("bthd,bshd->bhts", q, k) / q.shape[-1] ** 0.5
            weights = jax.nn.softmax(jnp.where(jnp.tri(self.context, dtype=bool), scores, -1e9))
            heads = jnp.einsum("bhts,bshd->bthd", weights, v)
            stream += _dense(params["merge" + n], heads.reshape(stream.shape))
            normed = jax.nn.standardize(stream) * next(scales)
            neurons = jax.nn.gelu(_dense(params["up" + n], normed))
            stream += _dense(params["down" + n], neurons)
            hidden |= {"heads" + n: heads.swapaxes(-1, -2), "neurons" + n: neurons}
        logits = _dense(params["head"], jax.nn.standardize(stream) * next(scales))
        return logits.reshape(*x.shape, -1), hidden

    def units(self) -> dict[str, Units]:
        units, size = {}, self.width // self.heads
        for n in self._suffixes:
            parts = [_between(x + n, "merge" + n, block=size) for x in ("query", "key", "value")]
            units["heads" + n] = Units(
                incoming=[part.incoming[0] for part in parts],
                outgoing=parts[0].outgoing,
                attached=[part.attached[0] for part in parts],
            )
            units["neurons" + n] = _between("up" + n, "down" + n)
        return units

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, self.context), jnp.int32)
