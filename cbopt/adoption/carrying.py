"""Makes the arrays of the new state, once it is settled what goes where."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from cbopt._core.paths import leaves_by_path, replace_leaves
from cbopt.adoption import arrays, meanings
from cbopt.adoption.handover import Handover, rows_of
from cbopt.adoption.ledger import Ledger
from cbopt.adoption.origins import Origins
from cbopt.adoption.parts import Entry, Part, below
from cbopt.plasticity.moments.roles import Role


@dataclasses.dataclass(frozen=True)
class Carrier:
    """Writes into a ledger.

    Attributes:
        ledger: takes the arrays.
        origins: where rows come from.
        saved: all saved parts, whose second moments show what is usual for a new tensor.
        probed: the role of a new array whose class does not say, by its path.
    """

    ledger: Ledger
    origins: Origins
    saved: Sequence[Part]
    probed: Callable[[str], Role | None]
    _usual: dict[str, Any] = dataclasses.field(default_factory=dict)

    def carry(self, handover: Handover, fills_gaps: bool = True) -> None:
        new = handover.new
        for name, places in new.fields.items():
            for rest, place in places.items():
                if (saved := handover.fields.get(name, {}).get(rest)) is not None:
                    self._copy(new, name, rest, saved)
                elif (
                    fills_gaps
                    and place.tensor is not None
                    and self._is_mean_square(new, name, place)
                ):
                    self._start(new, name, place)
        for source in handover.sources:
            self._upgrade(source, new)

    def go_on(self, new: Part, count: Entry, is_new: bool) -> None:
        """Gives a part the run's count, and a new one the mean squares that go with that."""
        for name in new.fields if is_new else ():
            is_mean_square = meanings.is_square(meanings.role(new, name))
            if is_mean_square and not meanings.is_sum(new, name) and not self._peers(new, name):
                raise ValueError(
                    f"The new optimizer at {new.path!r} has one count for its schedule and for its "
                    "moments, and saved has no such moments to start it from at a later step. Give "
                    "the schedule a count of its own, as optax.inject_hyperparams(cbopt.adam)"
                    "(schedule) does."
                )
        self.carry(Handover(new, (), {"count": {"": count}}), fills_gaps=is_new)

    def _is_mean_square(self, new: Part, name: str, place: Entry) -> bool:
        role = meanings.role(new, name)
        if (
            role is None
            and not new.is_method
            and not new.type_name.startswith(("cbopt.", "optax."))
        ):
            role = self.probed(place.path)
        return meanings.is_square(role) and not meanings.is_sum(new, name)

    def _peers(self, new: Part, name: str) -> list[tuple[str, Entry]]:
        """The saved arrays that mean what this field does, with their fields' names."""
        wanted = meanings.meaning(new, "nu" if name == "nu_max" else name)
        return [
            (own, entry)
            for part in self.saved
            for own, field in part.fields.items()
            if meanings.meaning(part, own) == wanted
            for entry in field.values()
        ]

    def _copy(self, new: Part, name: str, rest: str, saved: Entry) -> None:
        place, rows = new.fields[name][rest], rows_of(new, name, rest, self.origins)
        if is_copy := not rows and arrays.is_same_size(saved, place):
            self.ledger.arrays.update(arrays.converted(name, saved, place, _is_coded(new)))
        else:
            is_mean_square = self._is_mean_square(new, name, place)
            values = arrays.rearranged(name, saved, place, rows or {}, is_mean_square)
            self.ledger.arrays.update(arrays.written(name, values, place, _is_coded(new)))
        is_derived = name == "nu_max" and "/nu_max/" not in f"/{saved.path}/"
        is_copy = is_copy and saved.array.dtype == place.array.dtype and not is_derived
        self.ledger.note(place, [saved], is_copy)

    def _start(self, new: Part, name: str, place: Entry) -> None:
        """Beside a count that is far on, a mean square of zero would make the steps too large."""
        if (key := meanings.meaning(new, name)) not in self._usual:
            peers = self._peers(new, name)
            self._usual[key] = arrays.usual_square(peers) if peers else 0.0
        values = arrays.filled(name, self._usual[key], place)
        self.ledger.arrays.update(arrays.written(name, values, place, _is_coded(new)))

    def _upgrade(self, saved: Part, new: Part) -> None:
        if not (layout := meanings.earlier_layout(saved, new)):
            return
        gone = {
            below(name, rest): entry
            for name in saved.fields.keys() - new.names
            for rest, entry in saved.fields[name].items()
        }
        own = {x.path[len(new.path) :].lstrip("/"): x for x in new.entries}
        carried = {rest: self.ledger.arrays.get(x.path, x.array) for rest, x in own.items()}
        old = {name: jnp.asarray(entry.array) for name, entry in gone.items()}
        upgraded = leaves_by_path(layout.upgrade(old, replace_leaves(new.node, carried)))
        used = [entry for name, entry in gone.items() if name not in layout.retired]
        for rest in (rest for rest in own if upgraded[rest] is not carried[rest]):
            self.ledger.arrays[own[rest].path] = arrays.placed(upgraded[rest], own[rest].array)
            self.ledger.note(own[rest], used, is_copy=False)
        self.ledger.outdated.extend(gone[name].path for name in layout.retired if name in gone)


def _is_coded(part: Part) -> bool:
    return part.kind is not None and part.kind.__module__.startswith("cbopt.optimizers")
