"""What a tree of parameters shows of each tensor: by Equinox's types, and by names and shapes."""

import enum
import re
import sys
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from cbopt._core.matrices import Matrix, Shape
from cbopt._core.paths import PyTree, is_box, join, leaves_by_path
from cbopt._core.trees import is_trainable


def _words(words: str) -> re.Pattern[str]:
    """Matches one of `words` as a whole word of a path, with or without a number."""
    return re.compile(rf"(^|[/_.])({words})[_\d]*($|[/_.])", re.IGNORECASE)


_BIAS = re.compile(r"bias|^b($|[_\d])|_b$", re.IGNORECASE)
_OFFSET = _words("offset|beta|shift")
_SCALE = _words("scale|gamma|gain")
_NORM = re.compile(r"norm(?!al[^i])|(^|[/_.])(ln|bn)([/_.\d]|$)", re.IGNORECASE)
_WEIGHT = re.compile(r"kernel|weight|^w($|[_\d]|[qkvo]$)|_w$|^\d*$", re.IGNORECASE)
_TABLE = _words(r"\w*embed\w*|emb|wte|wpe|table")
_HEAD = re.compile(r"(^|[/_])(head|logits|classifier|unembed\w*)(/|$)", re.IGNORECASE)
_SHOWN = 4


class Doubt(enum.Enum):
    """What the tree leaves open about a matrix. Each user refuses those that matter to it."""

    AXES = "may be a convolution, attention heads, experts or stacked layers"
    FILTERS = "may be a depthwise convolution, or one over a single channel"
    SIDES = "may have its outputs first, as in torch, or last"
    TABLE = "may be a layer's matrix or an embedding"


class Shown(NamedTuple):
    """One tensor. A `matrix` that is not `is_certain` has its outputs last, as in `x @ w`."""

    matrix: Matrix | None = None
    vector: Literal["bias", "offset", "scale"] | None = None
    is_certain: bool = True
    doubts: tuple[Doubt, ...] = ()


def read_tree(params: PyTree) -> dict[str, Shown]:
    """What is shown of each trainable tensor, by path."""
    shapes = {p: np.shape(x) for p, x in leaves_by_path(params).items() if is_trainable(x)}
    layers = _equinox_layers(params)
    shown = {}
    for path, shape in shapes.items():
        folder, _, name = path.rpartition("/")
        if folder in layers and name.startswith(("weight", "bias")):
            own = _by_type(layers[folder], name, len(shape))
        else:
            own = _by_name(path, shapes)
        if (axes := own.matrix) and _HEAD.search(path):
            head = Matrix(axes.inputs, axes.outputs, stack=axes.stack, role="head")
            own = own._replace(matrix=head, doubts=tuple(d for d in own.doubts if d != Doubt.TABLE))
        shown[path] = own
    return shown


def outputs_last(rank: int) -> Matrix:
    return Matrix(range(rank - 1), rank - 1)


def refuse_unread(caller: str, problems: Mapping[str, str], otherwise: str = "") -> None:
    """Raises if there are `problems`, each of which continues a sentence about its path."""
    if not problems:
        return
    lines = [f"- {path!r} {problem}" for path, problem in problems.items()]
    if len(lines) > _SHOWN:
        lines[_SHOWN:] = [f"- and {len(lines) - _SHOWN} more"]
    advice = f"Pass matrices=cbopt.find_matrices(model_fn, params, x). {otherwise}".strip()
    raise ValueError("\n".join([f"{caller} needs to know how the model works:", *lines, advice]))


def _equinox_layers(params: PyTree) -> dict[str, Any]:
    nn = sys.modules.get("equinox.nn")  # If it is not loaded, then no tree holds its layers.
    if nn is None:
        return {}
    types = (nn.Linear, nn.Conv, nn.ConvTranspose, nn.Embedding, nn.GRUCell, nn.LSTMCell)
    norms = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.BatchNorm)
    nodes = jax.tree.leaves_with_path(params, lambda x: isinstance(x, types + norms) or is_box(x))
    return {join(keys): node for keys, node in nodes if isinstance(node, types + norms)}


def _by_type(layer: Any, name: str, rank: int) -> Shown:
    """Axes beyond a layer's own are those of a stack, which `eqx.filter_vmap` puts first."""
    nn = sys.modules["equinox.nn"]
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm | nn.GroupNorm | nn.BatchNorm):
        return Shown(vector="scale" if name == "weight" else "offset")
    first = rank - 2 - getattr(layer, "num_spatial_dims", 0)
    if name.startswith("bias") or first < 0:
        return Shown(vector="bias")
    if isinstance(layer, nn.Embedding):
        return Shown(Matrix(first, first + 1, stack=range(first), role="embedding"))
    if getattr(layer, "groups", 1) > 1 and layer.groups == layer.in_channels:
        return Shown(Matrix(range(first + 2, rank), first + 1, stack=range(first + 1)))
    return Shown(Matrix(range(first + 1, rank), first, stack=range(first)))


def _by_name(path: str, shapes: Mapping[str, Shape]) -> Shown:
    folder, _, name = path.rpartition("/")
    shape, rank = shapes[path], len(shapes[path])
    is_norms = bool(_NORM.search("/".join(path.split("/")[-2:])))
    if _OFFSET.search(name) or _BIAS.search(name):
        # A lone letter is also what a second matrix is called.
        if len(name) > 1 or sum(n > 1 for n in shape) < 2 or _has_weight(path, shapes):
            return Shown(vector="offset" if is_norms or _OFFSET.search(name) else "bias")
    elif _SCALE.search(name) or (name == "weight" and (is_norms or rank == 1)):
        return Shown(vector="scale")
    if rank < 2:
        return Shown(vector="scale" if is_norms else None, is_certain=False)
    bias = shapes.get(_bias_of(path))
    if not _HEAD.search(path) and name != "kernel" and bias is None and _is_table(path):
        return Shown(Matrix(range(rank - 1), rank - 1, role="embedding"))
    if name == "kernel" and (attention := _attention(folder, shapes)):
        return Shown(attention)
    return _dense(name, shape, bias) if rank == 2 else _of_higher_rank(path, shape, bias)


def _is_table(path: str) -> bool:
    return bool(_TABLE.search("/".join(path.split("/")[-2:])))


def _bias_of(path: str) -> str:
    """The path that a weight's bias would have: `w1` has `b1`, and `kernel` has `bias`."""
    folder, slash, name = path.rpartition("/")
    bias = re.sub("kernel|weight", "bias", name)
    bias = re.sub(r"^[wW]|(?<=_)w$", "b", name) if bias == name else bias
    return folder + slash + bias if bias != name else "/"


def _has_weight(bias: str, shapes: Mapping[str, Shape]) -> bool:
    return any(_bias_of(p) == bias and len(s) > len(shapes[bias]) for p, s in shapes.items())


def _attention(folder: str, shapes: Mapping[str, Shape]) -> Matrix | None:
    """A projection of Flax's attention, whose heads have an axis of their own."""
    parent, slash, name = folder.rpartition("/")
    query, out = (shapes.get(f"{parent}{slash}{n}/kernel", ()) for n in ("query", "out"))
    is_attention = len(query) == len(out) >= 3 and query[-2:] == out[-3:-1]
    if not is_attention or name not in ("query", "key", "value", "out"):
        return None
    first = len(query) - 3
    middle = first + (2 if name == "out" else 1)
    return Matrix(range(first, middle), range(middle, len(query)), stack=range(first))


def _dense(name: str, shape: Shape, bias: Shape | None) -> Shown:
    if name == "kernel":
        return Shown(Matrix(0, 1))
    if shape[0] != shape[1] and bias in (shape[:1], shape[1:]):
        return Shown(Matrix(0, 1) if bias == shape[1:] else Matrix(1, 0))
    doubts = []
    if name == "weight" and shape[0] != shape[1]:
        doubts.append(Doubt.SIDES)
    if bias is None and (name == "weight" or not _WEIGHT.search(name)):
        doubts.append(Doubt.TABLE)
    return Shown(Matrix(0, 1), is_certain=False, doubts=tuple(doubts))


def _of_higher_rank(path: str, shape: Shape, bias: Shape | None) -> Shown:
    """A bias has the axes of the stack and of the outputs, and so gives the inputs away."""
    rank, usual = len(shape), outputs_last(len(shape))
    if bias is not None and 1 < len(bias) < rank:
        copies = len(bias) - 1
        is_stack, has_heads = bias == (*shape[:copies], shape[-1]), bias == shape[-len(bias) :]
        if is_stack and not has_heads:
            return Shown(Matrix(range(copies, rank - 1), rank - 1, stack=range(copies)))
        if has_heads and not is_stack:
            return Shown(Matrix(range(rank - len(bias)), range(rank - len(bias), rank)))
    if bias == shape[:1] != shape[-1:]:
        return Shown(Matrix(range(1, rank), 0), doubts=(Doubt.FILTERS,) * (shape[1] == 1))
    is_window = rank > 3 and len(set(shape[:-2])) == 1 and not path.endswith("weight")
    if bias == shape[-1:] or (bias is None and is_window):
        return Shown(usual, is_certain=False, doubts=(Doubt.FILTERS,) * (shape[-2] == 1))
    is_vector = sum(n > 1 for n in shape) < 2
    return Shown(is_certain=False) if is_vector else Shown(usual, None, False, (Doubt.AXES,))
