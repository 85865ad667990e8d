"""Decides which saved array goes to each place in one new part, and what can go nowhere."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cbopt.adoption import arrays, lifelong, meanings, signals
from cbopt.adoption.ledger import Ledger
from cbopt.adoption.origins import Origins, is_within
from cbopt.adoption.parts import Entry, Field, Part, below
from cbopt.adoption.releases import UnitResetState
from cbopt.plasticity.moments.roles import Role

_FACTORS = (Role.OPTAX_ROW, Role.OPTAX_COLUMN)


class Handover(NamedTuple):
    """A new part, and what it takes.

    Attributes:
        new: the part.
        sources: the saved parts that it goes on from.
        fields: their arrays, under the names of the places that they go to.
    """

    new: Part
    sources: Sequence[Part]
    fields: dict[str, Field]


def handover(new: Part, sources: Sequence[Part], origins: Origins, ledger: Ledger) -> Handover:
    fields = _joined(new, sources, ledger)
    valid = _still_valid(new, fields, origins)
    kept = {x.path for field in valid.values() for x in field.values()}
    ledger.outdated.extend(
        x.path for f in fields.values() for x in f.values() if x.path not in kept
    )
    if "nu_max" in new.fields:  # The largest so far is at least the latest.
        valid["nu_max"] = valid.get("nu", {}) | valid.get("nu_max", {})
    misfits = _misfits(new, valid, origins)
    for entry in (x for part in sources for x in part.entries if _subject(x) in misfits):
        ledger.lost[entry.path] = misfits[_subject(entry)]
    return Handover(new, sources, valid)


def rows_of(new: Part, name: str, rest: str, origins: Origins) -> dict[int, np.ndarray] | None:
    """The user's rows, by the axes of this array. `None` if its axes are not the tensor's."""
    place = new.fields[name][rest]
    if place.tensor not in origins.rows or name == "groups":
        return {}
    rows, shape = origins.rows[place.tensor], origins.shapes[place.tensor]
    axes, role = [*range(len(shape))], meanings.role(new, name)
    if role is Role.PER_AXIS:
        axes = [int(rest.rpartition("/")[2])]
    elif role in _FACTORS and len(shape) > 1:
        del axes[np.argsort(shape)[-1 - _FACTORS.index(role)]]
    lengths = dict(zip(axes, place.array.shape, strict=False))
    if len(axes) != place.array.ndim or any(n not in (1, shape[x]) for x, n in lengths.items()):
        return None if place.array.size > 1 else {}
    return {own: rows[x] for own, x in enumerate(axes) if x in rows and lengths[x] == shape[x]}


def _joined(new: Part, sources: Sequence[Part], ledger: Ledger) -> dict[str, Field]:
    """The sources' arrays that mean what a field of `new` does."""
    names = {meanings.meaning(new, name): name for name in new.names}
    joined: dict[str, Field] = {}
    for saved in sorted(sources, key=lambda part: -len(part.tensors)):
        for name, field in saved.fields.items():
            own = names.get(meanings.meaning(saved, name))
            if own is None or meanings.is_stated(new, own):
                continue
            for rest, entry in field.items():
                other = joined.setdefault(own, {}).setdefault(rest, entry)
                if other is not entry and not arrays.are_equal(entry.array, other.array):
                    advice = (
                        f"{other.path!r} and {entry.path!r} would become one, but they differ, or "
                        "are traced and cannot be compared."
                    )
                    ledger.lost.update({below(saved.path, x): advice for x in saved.fields})
    return joined


def _still_valid(new: Part, fields: Mapping[str, Field], origins: Origins) -> dict[str, Field]:
    """The fields, less what only describes another utility or a model of another form."""
    valid, changed = dict(fields), _changed(new, fields)
    if new.type_name == meanings.LIFELONG:
        return lifelong.without_tensors(fields, {*changed.get("trail", ()), *origins.rows})
    has_changed = any(changed.values()) or not new.tensors.isdisjoint(origins.rows)
    for name, field in fields.items():
        places = new.fields.get(name, {})
        if has_changed and meanings.role(new, name) in (Role.HISTORY, Role.CACHE):
            valid[name] = {}
        elif name == "groups" and new.kind is UnitResetState:
            valid[name] = signals.in_place(signals.fitted(field, places), places, origins.rows)
        elif new.is_method:
            stale = {rest for rest in places if rows_of(new, name, rest, origins) is None}
            stale |= {rest for rest in changed.get(name, ()) if places[rest].tensor is None}
            if name == "fresh":  # It is made from the arguments, which may have changed.
                stale |= changed.get(name, set()) | field.keys() - places.keys()
            valid[name] = {rest: x for rest, x in field.items() if rest not in stale}
    return valid


def _changed(new: Part, fields: Mapping[str, Field]) -> dict[str, set[str]]:
    """By field, the paths of the new arrays that were not saved at that size."""
    return {
        name: {r for r, x in field.items() if r not in old or not arrays.is_same_size(old[r], x)}
        for name, field in new.fields.items()
        if (old := fields.get(name))
    }


def _subject(saved: Entry) -> Hashable:
    """A tensor's arrays are of use only together. Any other array stands alone."""
    return (saved.path,) if saved.tensor is None else saved.tensor


def _misfits(new: Part, fields: Mapping[str, Field], origins: Origins) -> dict[Hashable, str]:
    """The subjects whose saved arrays cannot be used, with advice."""
    found: dict[Hashable, str] = {}
    known = {x.tensor for field in fields.values() for x in field.values()} - {None}
    for name, places in new.fields.items():
        for rest, place in places.items():
            saved, tensor = fields.get(name, {}).get(rest), place.tensor
            if saved is None:
                is_needed = meanings.is_square(meanings.role(new, name)) and name != "nu_max"
                if is_needed and tensor in known:
                    found[tensor] = f"saved has no second moment for {tensor!r}, and tx needs one."
            elif not _fits(saved, place, rows_of(new, name, rest, origins), name == "groups"):
                found.setdefault(_subject(saved), _reshaped(saved, place))
    for tensor in _maybe_swapped(new, fields):
        found[tensor] = f"Adafactor's factors of {tensor!r} may have swapped places."
    return found


def _fits(saved: Entry, new: Entry, rows: Mapping[int, np.ndarray] | None, is_group: bool) -> bool:
    old, shape = saved.array.shape, new.array.shape
    if not rows and arrays.is_same_size(saved, new):
        return rows is not None
    if rows is None or len(old) != len(shape) or (new.tensor is None and not is_group):
        return False
    for axis, indices in rows.items():
        if indices.max(initial=-1) >= old[axis]:
            raise ValueError(
                f"origins takes the row {indices.max()} for {new.tensor!r}, but {saved.path!r} has "
                f"only {old[axis]} along that axis."
            )
    return is_within(tuple(0 if axis in rows else n for axis, n in enumerate(old)), shape)


def _reshaped(saved: Entry, new: Entry) -> str:
    shapes = f"{saved.path!r} has the shape {saved.array.shape}, and its place {new.array.shape}."
    if new.tensor is None:
        return shapes
    return (
        f"{shapes} A tensor may grow, but not shrink or change its rank, unless you say where its "
        f"rows come from: give origins the item {new.tensor!r}: {{axis: saved_rows}}."
    )


def _maybe_swapped(new: Part, fields: Mapping[str, Field]) -> list[str | None]:
    """optax orders its factors by the lengths of the axes, which may have changed places."""
    names = [name for name in new.fields if meanings.role(new, name) in _FACTORS]
    found = []
    for rest, place in new.fields[names[0]].items() if names else ():
        if all(rest in fields.get(name, {}) for name in names):
            old, own = ([x[name][rest].array.shape for name in names] for x in (fields, new.fields))
            were_tied = any(math.prod(row) == math.prod(column) for row, column in (old, own))
            if old != own and (were_tied or (old[0] != own[0] and old[1] != own[1])):
                found.append(place.tensor)
    return found
