"""Fills one part of a new state from the saved part that it goes on from."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp

from cbopt._core.paths import leaves_by_path, replace_leaves
from cbopt.adoption import arrays, signals
from cbopt.adoption.matching import earlier_layout
from cbopt.adoption.parts import Entry, Field, Part, plain_path
from cbopt.adoption.releases import UnitResetState, is_method_state
from cbopt.plasticity.moments.roles import Role, roles_of

_OPTAX_FACTORS = {Role.OPTAX_ROW, Role.OPTAX_COLUMN}
_SQUARES = {
    Role.SECOND,
    Role.PACKED,
    Role.FACTOR,
    Role.OPTAX_FACTOR,
    Role.PER_AXIS,
    *_OPTAX_FACTORS,
}


@dataclasses.dataclass(frozen=True)
class Carrier:
    """Collects the new state's arrays, and what could not go into it.

    Attributes:
        tensors: the parameters' paths.
        probed: the role of a new array whose class does not say, by its path.
        arrays: the result, by path.
        lost: the saved arrays that have no place, each with its field and its path below that.
        restarted: the paths of saved readings that no longer apply, and will be taken anew.
    """

    tensors: Collection[str]
    probed: Callable[[str], Role | None]
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    lost: list[tuple[Entry, str, str]] = dataclasses.field(default_factory=list)
    restarted: list[str] = dataclasses.field(default_factory=list)

    def carry(self, saved: Part, new: Part) -> None:
        layout, fields = earlier_layout(saved, new), self._still_valid(saved, new)
        gone = {name: fields.pop(name) for name in saved.fields.keys() - new.names if layout}
        if "nu_max" in new.fields and "nu" in fields:  # The largest is at least the latest.
            fields.setdefault("nu_max", fields["nu"])
        for name, field in fields.items():
            places = new.fields.get(name, {})
            self.lost.extend((x, name, rest) for rest, x in field.items() if rest not in places)
            for rest, place in places.items():
                self.arrays.update(self._filled(new, name, rest, field, place))
        if layout:
            own = {x.path[len(new.path) :].lstrip("/"): x for x in new.entries}
            carried = {rest: self.arrays.get(x.path, x.array) for rest, x in own.items()}
            old = {name: jnp.asarray(field[""].array) for name, field in gone.items()}
            upgraded = leaves_by_path(layout.upgrade(old, replace_leaves(new.node, carried)))
            for rest in (rest for rest in own if upgraded[rest] is not carried[rest]):
                self.arrays[own[rest].path] = arrays.placed(upgraded[rest], own[rest].array)

    def _filled(
        self, new: Part, name: str, rest: str, field: Field, place: Entry
    ) -> dict[str, Any]:
        is_coded = new.kind is not None and new.kind.__module__.startswith("cbopt.optimizers")
        saved = field.get(rest)
        if saved is not None and arrays.is_same_size(saved, place):
            return arrays.converted(name, saved, place, is_coded)
        if saved is not None and not (
            arrays.is_within(saved, place) and self._can_grow(name, rest)
        ):
            raise ValueError(
                f"saved has the shape {saved.array.shape} at {saved.path!r}, and the new state "
                f"{place.array.shape}. A tensor may grow, but not shrink or change its rank. Pass "
                f"the run's own parameters, or start that array afresh with drop=[{saved.path!r}]."
            )
        is_square = (_role(new, name) or self.probed(place.path)) in _SQUARES
        if saved is not None:
            return arrays.written(
                name, arrays.grown(name, saved, place, is_square), place, is_coded
            )
        if is_square:  # Beside a count that is far on, a zero here would make its steps too large.
            values = arrays.like_others(name, field.values(), place)
            return arrays.written(name, values, place, is_coded)
        return {}

    def _can_grow(self, name: str, rest: str) -> bool:
        """Whether its entries are a tensor's or a group's, and not, say, one for each tensor."""
        rest = "/" + rest.replace("%2E", ".").replace("%25", "%") + "/"
        tensors = map(plain_path, self.tensors)
        return name == "groups" or any(not path or f"/{path}/" in rest for path in tensors)

    def _still_valid(self, saved: Part, new: Part) -> dict[str, Field]:
        """The saved fields, less what only describes another utility or a model of another size."""
        fields, changed = dict(saved.fields), _changed(saved, new)
        factors = [
            changed.get(name, set()) for name in new.names if _role(new, name) in _OPTAX_FACTORS
        ]
        if factors and (both := set.intersection(*factors) & saved.fields.get("v_row", {}).keys()):
            raise ValueError(
                f"Both of Adafactor's factors of {min(both)!r} have changed, so its axes may have "
                "swapped places. Adopt it in steps that keep the order of its axes' lengths, or "
                "start it afresh with drop."
            )
        has_grown = any(changed.values())
        for name, field in saved.fields.items():
            if has_grown and _role(new, name) in (Role.HISTORY, Role.CACHE):
                fields[name] = {}
            elif is_method_state(new.kind) and name in new.names:
                stale = {r for r in changed.get(name, ()) if not self._can_grow(name, r)}
                if name == "fresh":  # It is made from the arguments, which may have changed.
                    stale = (
                        changed.get(name, set()) | field.keys() - new.fields.get(name, {}).keys()
                    )
                fields[name] = {rest: x for rest, x in field.items() if rest not in stale}
        if new.kind is UnitResetState and "groups" in fields:
            fields["groups"] = signals.fitted(fields["groups"], new.fields.get("groups", {}))
        kept = {x.path for field in fields.values() for x in field.values()}
        self.restarted.extend(x.path for x in saved.entries if x.path not in kept)
        return {name: field for name, field in fields.items() if field or name not in new.names}


def _changed(saved: Part, new: Part) -> Mapping[str, set[str]]:
    """By field, the paths of the new arrays that were not saved at that size."""
    return {
        name: {r for r, x in field.items() if r not in old or not arrays.is_same_size(old[r], x)}
        for name, field in new.fields.items()
        if (old := saved.fields.get(name))
    }


def _role(part: Part, name: str) -> Role | None:
    roles = roles_of(part.kind) if part.kind else {}
    return roles.get(name, roles.get("*"))
