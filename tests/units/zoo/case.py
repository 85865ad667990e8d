import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from cbopt import Axis, Units

W = 4
ZOO: dict[str, Callable[[], "Case"]] = {}


@dataclasses.dataclass
class Case:
    fn: Callable
    params: Any
    x: Any
    groups: dict[str, Units]
    inexact: tuple[str, ...] = ()
    kinds: str | None = None
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)  # Part of each reason.


def case(build):
    ZOO[build.__name__] = functools.cache(build)
    return build


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), jnp.float32)


def weights(**shapes):
    return {name: normal(*shape, seed=i + 1) / 2 for i, (name, shape) in enumerate(shapes.items())}


def group(incoming, outgoing, attached="", *, size=W, under="", **options):
    """`Units` from lists of `path:axis`, with a common prefix and common `Axis` options."""

    def axes(spec):
        if not isinstance(spec, str):
            return spec
        pairs = sorted(item.split(":") for item in spec.split())
        return [Axis(under + path, int(axis), **options) for path, axis in pairs]

    units = Units(axes(incoming), axes(outgoing), axes(attached), size=size)
    return {units.incoming[0].path: units}
