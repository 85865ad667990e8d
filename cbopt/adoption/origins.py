"""Where each tensor, row and member comes from: what the user says, and when they must say it."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt.adoption.parts import Entry, Field, Part, below, plain_path
from cbopt.plasticity.reset.fresh import state_key

Rows = Mapping[int, Any]
Origin = str | Rows | tuple[str, Rows] | list[str] | None
Shape = tuple[int, ...]

_FUSED = re.compile(r"qkv|query_key_value|c_attn|in_proj|kv_proj|gate_up|fused", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Origins:
    """The argument `origins`, checked.

    Attributes:
        shapes: those of the new parameters, by path.
        sources: for each tensor that the user has named, the saved one, or `None` if it is new.
        rows: by tensor and axis, the saved index of each row, or -1 if it is new.
        members: for each path in the new state that the user has named, the saved ones.
    """

    shapes: Mapping[str, Shape]
    sources: dict[str, str | None] = dataclasses.field(default_factory=dict)
    rows: dict[str, dict[int, np.ndarray]] = dataclasses.field(default_factory=dict)
    members: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[str, Origin] | None, params: PyTree, parts: Sequence[Part]) -> Self:
        if not isinstance(given, Mapping | None):
            raise ValueError(f"origins must be a dict, keyed by path; got {given!r}.")
        leaves = leaves_by_path(params).items()
        own = cls({plain_path(path): getattr(x, "shape", ()) for path, x in leaves})
        members = {below("state", part.path): part.path for part in parts}
        for key, origin in (given or {}).items():
            if inside := [path for path in own.shapes if f"{path}/".startswith(f"{key}/")]:
                for path in inside:
                    own._add(path, key, origin)
            elif key in members:
                paths = origin if isinstance(origin, list) else [origin]
                own.members[members[key]] = [str(x) for x in paths if x is not None]
            else:
                raise ValueError(
                    f"origins names {key!r}, which is neither in params nor a member of the new "
                    f"state. The nearest paths are {nearest(str(key), [*own.shapes, *members])}."
                )
        # A path that a tensor has left, and that none is said to have taken, is a new tensor's.
        vacated = {x for x in own.sources.values() if x in own.shapes} - own.sources.keys()
        own.sources.update({path: None for path in own.shapes if path in vacated})
        return own

    def _add(self, path: str, key: str, origin: Any) -> None:
        source, rows = (key, origin) if isinstance(origin, Mapping) else (origin, {})
        if isinstance(origin, tuple) and len(origin) == 2:
            source, rows = origin
        if not isinstance(source, str | None) or not isinstance(rows, Mapping):
            raise ValueError(
                f"origins[{key!r}] must be None, a saved path, a dict such as {{0: saved_rows}}, "
                f"or a pair of a path and such a dict; got {origin!r}."
            )
        self.sources[path] = None if source is None else source + path[len(key) :]
        shape = self.shapes[path]
        for axis, given in rows.items():
            indices = np.asarray(given)
            is_axis = isinstance(axis, int) and -len(shape) <= axis < len(shape)
            fits = is_axis and indices.shape == (shape[axis],) and indices.dtype.kind in "iu"
            if not fits or indices.min(initial=0) < -1:
                raise ValueError(
                    f"{path!r} has the shape {shape}. For an axis of that, origins needs one "
                    "integer for each row: its saved index, or -1 if it is new. For the axis "
                    f"{axis!r} it has {indices}."
                )
            self.rows.setdefault(path, {})[axis % len(shape)] = indices.astype(int)

    def in_new(self, parts: Sequence[Part]) -> list[Part]:
        """The new parts, with each array knowing its tensor."""

        def owned(name: str, rest: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
            keys = rest.split("/")
            tails = ("/".join(keys[start:]) for start in range(len(keys)))
            owners = (self._owner(name, tail, entry, self.shapes) for tail in tails)
            yield rest, entry._replace(tensor=next((x for x in owners if x is not None), None))

        return _mapped(parts, owned)

    def in_saved(self, parts: Sequence[Part], new: Sequence[Part]) -> list[Part]:
        """Likewise for saved parts, whose arrays move to their tensors' new paths."""
        heirs = collections.defaultdict(list)
        for path, source in self.sources.items():
            if source is not None:
                heirs[source].append(path)
        known, unseen = {*self.shapes, *heirs}, heirs.keys() - self.shapes.keys()
        owners = {(n, r): x.tensor for p in new for n, f in p.fields.items() for r, x in f.items()}

        def moved(name: str, rest: str, entry: Entry) -> Iterator[tuple[str, Entry]]:
            tensor = owners.get((name, rest)) or self._owner(name, rest, entry, known)
            if tensor is not None and (tensor in heirs or tensor in self.sources):
                unseen.discard(tensor)
                for heir in heirs.get(tensor, ()):
                    yield _renamed(rest, tensor, heir), entry._replace(tensor=heir)
            else:
                yield rest, entry._replace(tensor=tensor)

        parts = _mapped(parts, moved)
        if unseen and any(part.tensors for part in new):
            raise ValueError(f"origins takes a tensor from {min(unseen)!r}, which saved lacks.")
        return parts

    def _owner(self, name: str, rest: str, entry: Entry, tensors: Collection[str]) -> str | None:
        """The tensor with the longest path that begins `rest`."""
        is_beside_one_array = self.shapes.get("") and not entry.array.ndim
        if name in ("count", "hyperparams") or is_beside_one_array:
            return None
        keys = rest.replace("%2E", ".").replace("%25", "%").split("/")
        heads = ("/".join(keys[:end]) for end in range(len(keys), -1, -1))
        return next((head for head in heads if head in tensors), None)

    def refuse_doubts(self, saved: Mapping[str, Shape], fresh: Collection[str]) -> None:
        """A tensor is taken to keep its name and to grow at the end, unless there are other signs.

        Args:
            saved: the earlier shape of each tensor that has a saved state.
            fresh: the tensors that need a state, and have none.
        """
        saved = {path: shape for path, shape in saved.items() if path not in self.sources}
        renamed = dict(self._maybe_renamed(saved, [x for x in fresh if x not in self.sources]))
        fused = self._maybe_fused(saved)
        if not renamed and not fused:
            return
        signs = [
            f"{new!r} has no saved state, but that of {old!r} would fit it, as if a layer had "
            f"been inserted. If so, give origins the item {new!r}: {old!r}."
            for new, old in itertools.islice(renamed.items(), 1)
        ]
        signs += [
            f"{path!r} has grown along its axis {axis}, which may hold several blocks side by "
            f"side, as queries, keys and values do. If so, give origins the item {path!r}: "
            f"{{{axis}: saved_rows}}, with each row's saved index, and -1 for a new one."
            for path, axis in itertools.islice(fused.items(), 1)
        ]
        plain = dict.fromkeys(renamed) | {path: path for path in fused}
        raise ValueError(
            f"{' '.join(signs)} If nothing has moved, and all that is new was added at the end, "
            f"pass origins={plain}."
        )

    def _maybe_renamed(
        self, saved: Mapping[str, Shape], fresh: Collection[str]
    ) -> Iterator[tuple[str, str]]:
        resized = {shape: path for path, shape in saved.items() if shape != self.shapes[path]}
        series = collections.defaultdict(list)
        for path in sorted(saved, key=_numbers, reverse=True):
            series[re.sub(r"\d+", "", path)].append(path)
        for path in fresh:
            shape = self.shapes[path]
            earlier = (
                other
                for other in series[re.sub(r"\d+", "", path)]
                if _numbers(other) < _numbers(path) and is_within(saved[other], shape)
            )
            if (other := resized.get(shape, next(earlier, None))) is not None:
                yield path, other

    def _maybe_fused(self, saved: Mapping[str, Shape]) -> dict[str, int]:
        """An axis that grows in proportion to a shorter one may hold several of that."""
        grown = [
            (path, axis, before, after)
            for path, shape in saved.items()
            if is_within(shape, self.shapes[path])
            for axis, (before, after) in enumerate(zip(shape, self.shapes[path], strict=True))
            if before < after
        ]
        lengths = {(before, after) for *_, before, after in grown}
        return {
            path: axis
            for path, axis, before, after in grown
            if _FUSED.search(path)
            or any(a < before and a * after == b * before for a, b in lengths)
        }


def is_within(old: Shape, new: Shape) -> bool:
    return len(old) == len(new) and all(a <= b for a, b in zip(old, new, strict=True))


def _numbers(path: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", path))]


def _mapped(
    parts: Sequence[Part], change: Callable[[str, str, Entry], Iterator[tuple[str, Entry]]]
) -> list[Part]:
    def changed(name: str, field: Field) -> Field:
        return dict(pair for rest, entry in field.items() for pair in change(name, rest, entry))

    parts = [x.with_fields({n: changed(n, field) for n, field in x.fields.items()}) for x in parts]
    return [part for part in parts if part.fields]


def _renamed(rest: str, old: str, new: str) -> str:
    if old not in rest:
        old, new = state_key(old), state_key(new)
    return f"/{rest}/".replace(f"/{old}/", f"/{new}/", 1).strip("/")
