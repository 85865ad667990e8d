"""Where each group of units lies in a packed state."""

import dataclasses
import functools
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import PyTree
from cbopt.plasticity import stacking

FORMAT = 2
Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Groups of one shape are the rows of one stack, so arrays do not multiply with depth.

    It depends on names and shapes alone: not on rates, dtypes or sharding.

    Attributes:
        groups: each group's shape, in order of name.
        spreads: by state key, the shape of each tensor's `Spread`. They lie end to end.
    """

    groups: Shapes
    spreads: Shapes

    @functools.cached_property
    def stacks(self) -> dict[str, list[str]]:
        """The groups in each stack."""
        found = stacking.sorts(self.groups, self.groups.__getitem__)
        return {f"stack{index}": names for index, names in enumerate(found)}

    @functools.cached_property
    def places(self) -> dict[str, tuple[str, int]]:
        """Each group's stack and row."""
        return {x: (key, row) for key, names in self.stacks.items() for row, x in enumerate(names)}

    @property
    def offsets(self) -> dict[str, int]:
        sizes = [0, *map(math.prod, self.spreads.values())]
        return dict(zip(self.spreads, np.cumsum(sizes).tolist(), strict=False))

    def pack(self, by_name: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The stacks that hold any of these groups. Their other rows are zero."""
        packed = {}
        for key, names in self.stacks.items():
            if given := [by_name[name] for name in names if name in by_name]:
                blank = None if len(given) == len(names) else jax.tree.map(jnp.zeros_like, given[0])
                rows = (by_name.get(name, blank) for name in names)
                packed[key] = jax.tree.map(lambda *x: jnp.stack(x), *rows)
        return packed

    def unpack(self, stacks: Mapping[str, PyTree], axis: int = 0) -> dict[str, PyTree]:
        """By name. `axis` is that of the rows, after those that `vmap` has added."""

        def own(key: str, row: int) -> PyTree:
            return jax.tree.map(lambda x: x[(slice(None),) * axis + (row,)], stacks[key])

        return {name: own(*self.places[name]) for name in self.groups}

    @property
    def text(self) -> str:
        fields = {"format": FORMAT, "groups": dict(self.groups), "spreads": dict(self.spreads)}
        return json.dumps(fields, separators=(",", ":"))

    def stored(self) -> dict[str, Any]:
        """The text twice: as a key, which `jit` sees, and as bytes, which any checkpoint keeps.

        The bytes' key is the format and a fingerprint, so another layout's target refuses them.
        """
        data = self.text.encode()
        fingerprint = f"format{FORMAT}_{zlib.crc32(data):08x}"
        return {fingerprint: jnp.asarray(np.frombuffer(data, np.uint8)), self.text: None}

    @classmethod
    def find(cls, keys: Iterable[str]) -> Self | None:
        """The layout whose text is among these keys."""
        if (text := next((key for key in keys if key.startswith("{")), None)) is None:
            return None
        fields = json.loads(text)
        if fields["format"] != FORMAT:
            raise ValueError(
                f"This state has format {fields['format']}, and this cbopt knows none later than "
                f"{FORMAT}. Upgrade cbopt."
            )
        return cls(*({k: tuple(x) for k, x in fields[f].items()} for f in ("groups", "spreads")))
