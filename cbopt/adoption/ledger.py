"""Keeps account of what becomes of each array, and says so: as a refusal, a warning or a report."""

import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cbopt.adoption.parts import Entry

_SHOWN = 4


class Report(NamedTuple):
    """What `adopt_state` has done, by path. Printed, it is four lines.

    Attributes:
        carried: the new state's arrays that hold the saved values.
        converted: those that were made from saved values: rounded, rearranged or derived.
        afresh: those that owe nothing to their own saved values.
        dropped: the saved arrays that nothing goes on from. A schedule's count is among them if the
            schedule now reads the optimizer's count.
    """

    carried: tuple[str, ...]
    converted: tuple[str, ...]
    afresh: tuple[str, ...]
    dropped: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(f"{name}: {listed(x) or 'none'}" for name, x in self._asdict().items())


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The account of one call.

    Attributes:
        arrays: the new state's arrays so far, by path.
        sources: for each that goes on from saved arrays, their paths.
        converted: those of them that are not plain copies.
        lost: the saved paths that need the user's consent, each with advice.
        outdated: the saved paths that no longer apply, which is logged.
    """

    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    sources: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    converted: set[str] = dataclasses.field(default_factory=set)
    lost: dict[str, str] = dataclasses.field(default_factory=dict)
    outdated: list[str] = dataclasses.field(default_factory=list)

    def note(self, new: Entry, saved: Iterable[Entry], is_copy: bool) -> None:
        self.sources.setdefault(new.path, []).extend(entry.path for entry in saved)
        if not is_copy:
            self.converted.add(new.path)

    def refuse_losses(self, dropped: Sequence[str]) -> None:
        """All at once, so that the one remedy is enough."""
        if self.lost:
            advice = [*dict.fromkeys(filter(None, self.lost.values()))][:_SHOWN]
            raise ValueError(
                f"saved holds {listed([*self.lost])}, which would be lost: the new state has no "
                f"place for that. {''.join(f'{x} ' for x in advice)}Keep in tx and params what it "
                f"belongs to, or give it up with drop={[*dropped, *self.lost]}."
            )

    def warn(self) -> None:
        if self.outdated:
            logging.getLogger("cbopt").warning(
                "adopt_state leaves these out, since tx or what they describe has changed: %s",
                listed(self.outdated),
            )

    def report(self, saved: Iterable[Entry], new: Iterable[Entry]) -> Report:
        paths, used = [x.path for x in new], {x for each in self.sources.values() for x in each}
        return Report(
            carried=tuple(x for x in paths if x in self.sources and x not in self.converted),
            converted=tuple(x for x in paths if x in self.converted),
            afresh=tuple(x for x in paths if x not in self.sources),
            dropped=tuple(x.path for x in saved if x.path not in used),
        )


def listed(paths: Sequence[str]) -> str:
    more = len(paths) - _SHOWN
    return ", ".join(map(repr, paths[:_SHOWN])) + f" and {more} more" * (more > 0)
