"""What is particular to `lifelong`, which measures all that it needs within a few steps."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from cbopt.adoption import meanings
from cbopt.adoption.ledger import Ledger
from cbopt.adoption.parts import Field, Part


def take_over(
    saved: Sequence[Part], new: Sequence[Part], ledger: Ledger
) -> tuple[list[Part], set[Part]]:
    """The saved parts, with only the count of each Adam that `lifelong` replaces, and its heirs.

    It has no momentum, and Adam's rate is not in the state, so the moments are of no use to it.
    """
    running = {x for part in saved if part.type_name == meanings.LIFELONG for x in part.tensors}
    heirs = {x for x in new if x.type_name == meanings.LIFELONG and running.isdisjoint(x.tensors)}
    taken = {tensor for part in heirs for tensor in part.tensors}
    parts, used = [], set()
    for part in saved:
        if meanings.ADAMS_SQUARE in meanings.kept_by(part) and taken & part.tensors:
            used |= {heir for heir in heirs if heir.tensors & part.tensors}
            ledger.outdated.extend(x.path for x in part.entries if x.tensor in taken)
            part = part.with_fields(
                {
                    name: {rest: x for rest, x in field.items() if x.tensor not in taken}
                    for name, field in part.fields.items()
                }
            )
            if part.is_clock:
                part = dataclasses.replace(part, kind=None, type_name="count")
        parts.append(part)
    return parts, used


def without_tensors(fields: Mapping[str, Field], edited: Collection[str]) -> dict[str, Field]:
    """A tensor whose rows have changed starts afresh, since its directions mix all of them."""

    def is_kept(name: str, rest: str) -> bool:
        tensor = rest.rpartition("/")[0] if name == "learnt" else rest
        return name in ("count", "shared") or tensor not in edited

    return {
        name: {rest: x for rest, x in field.items() if is_kept(name, rest)}
        for name, field in fields.items()
    }
