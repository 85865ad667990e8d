"""`Health`: what a probe found, as numbers, as a table and as a plot."""

import collections
import dataclasses
import html
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from cbopt.health import verdicts
from cbopt.units.finding.report import folded

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Measures = dict[str, jax.Array]
_MOST_ROWS = 24
# Each measure's heading and format, and which of several values is the worst.
_COLUMNS = {
    "dormant": ("dormant", "{:.0%}", np.max),
    "dead": ("dead", "{:.0%}", np.max),
    "saturated": ("saturated", "{:.0%}", np.max),
    "rank": ("rank", "{:.1f}", np.min),
    "rank_kept": ("rank kept", "{:.2f}×", np.min),
    "weight_size": ("weight size", "{:.3g}", np.max),
    "weight_growth": ("growth", "{:.2f}×", np.max),
}
_KEY = (
    "Dormant units are far less active than their layer, and dead ones always zero. The rank is "
    "that of all the features which the next layer reads. Sizes are root mean squares."
)


class Row(NamedTuple):
    """What is fixed about a layer. `units` is 0 if no weight reads its activations."""

    name: str
    stack: tuple[int, ...]
    units: int
    resettable: bool
    fan_in: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Health:
    """What `probe` returns. It prints as a table with a verdict, in a notebook too.

    It is a pytree, so it can leave `jit`. Stacked by `scan`, it is a series: the table and the
    verdict are then those of the last probe.

    Attributes:
        layers: by layer, its measures, each with one value for each member of the layer's stack.
            `dormant`, `dead` and `saturated` are shares of its units, and `rank` is the effective
            rank of its activations. These leave out the share that is `nonfinite`.
            `weight_size` is a root mean square. With `earlier`, there are also the ratios
            `rank_kept` and `weight_growth`.
        outputs: for each output, its root mean square `size`, and the shares of examples on
            which it is `saturated` and `nonfinite`. Masked logits do not count.
        refit: with `fresh`, the share of random targets' variance that is left `unfitted`, and
            `unfitted_fresh`.

    Examples:
        See `cbopt.probe`.
    """

    layers: dict[str, Measures]
    outputs: dict[str, Measures]
    refit: Measures
    _inputs: Measures
    _rows: tuple[Row, ...] = dataclasses.field(metadata={"static": True})

    def scalars(self) -> dict[str, jax.Array]:
        """All the numbers as a flat dict, such as `{"layer/dead": ...}`. It works inside `jit`."""
        parts = [(name, measures) for name, _, measures in self._members()]
        parts += [*self.outputs.items(), ("refit", self.refit)]
        return {f"{name}/{key}": x for name, measures in parts for key, x in measures.items()}

    @property
    def losing_plasticity(self) -> bool | None:
        """The verdict as a flag, or `None` where the probe cannot tell."""
        verdict = verdicts.judge(*self._latest()._evidence())
        return verdict.is_losing if verdict.can_tell else None

    @property
    def verdict(self) -> str:
        """What the measures suggest, and what to try."""
        return verdicts.judge(*self._latest()._evidence()).text

    def plot(self, *later: "Health", steps: Sequence[float] | None = None) -> "Figure":
        """A matplotlib figure: bars for one probe, and lines for a series.

        Args:
            *later: more probes of the same model, as in `cbopt.Health.plot(*probes)`.
            steps: the training step of each probe, for the horizontal axis.
        """
        from cbopt.health.plots import plot  # Importing cbopt does not import matplotlib.

        if not all(isinstance(health, Health) for health in (self, *later)):
            raise ValueError("Pass the probes one by one, as in cbopt.Health.plot(*probes).")
        series = [probe for health in (self, *later) for probe in health._series()]
        if any(probe._rows != self._rows for probe in series):
            raise ValueError("These probes are of different models, so they form no series.")
        if steps is not None and len(steps) != len(series):
            raise ValueError(f"There are {len(series)} probes, but {len(steps)} steps.")
        return plot([{name: m for name, _, m in p._members()} | p.outputs for p in series], steps)

    def __repr__(self) -> str:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            return f"Health(of {len(self._rows)} layers, being traced)"
        rows, notes = self._latest()._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        return "\n".join([*lines, "", *(textwrap.fill(note, 100) for note in notes)])

    def _repr_html_(self) -> str:
        (header, *rows), notes = self._latest()._table()

        def line(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(line(row, "td") for row in rows)
        paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        return (
            f"<table><thead>{line(header, 'th')}</thead><tbody>{body}</tbody></table>{paragraphs}"
        )

    def _members(self) -> Iterator[tuple[str, Row, Measures]]:
        for row in self._rows:
            for index in np.ndindex(row.stack):
                name = f"{row.name}[{','.join(map(str, index))}]" if index else row.name
                yield name, row, {key: x[..., *index] for key, x in self.layers[row.name].items()}

    def _series(self) -> list["Health"]:
        health, row = jax.device_get(self), self._rows[0]
        sizes = health.layers[row.name]["weight_size"]
        times = np.ndindex(sizes.shape[: sizes.ndim - len(row.stack)])
        return [jax.tree.map(lambda x, time=time: np.asarray(x[time]), health) for time in times]

    def _latest(self) -> "Health":
        return self._series()[-1]

    def _evidence(self) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
        members = {
            name: {key: float(x) for key, x in measures.items()} | {"fan_in": row.fan_in}
            for name, row, measures in self._members()
        }
        members |= {
            f"the {k}": {"nonfinite": float(y["nonfinite"])} for k, y in self.outputs.items()
        }
        members["the inputs"] = {key: float(x) for key, x in self._inputs.items()}
        return members, {key: float(x) for key, x in self.refit.items()}

    def _table(self) -> tuple[list[list[str]], list[str]]:
        members, alike = list(self._members()), collections.defaultdict(list)
        is_long = len(members) > _MOST_ROWS
        for name, row, measures in members:
            outline = re.sub(r"\d+", "", name) if is_long else name
            alike[outline, row.units, row.resettable, *measures].append((name, measures))
        keys = [key for key in _COLUMNS if any(key in measures for _, _, measures in members)]
        rows = [["layer", "units", "resettable", *(_COLUMNS[key][0] for key in keys)]]
        for (_, units, resettable, *own), group in alike.items():
            cells = [
                folded([name for name, _ in group]),
                str(units or "-"),
                "yes" if resettable else "no",
            ]
            for key in keys:
                _, form, worst = _COLUMNS[key]
                cells.append(form.format(worst([m[key] for _, m in group])) if key in own else "-")
            rows.append(cells)
        notes = ["A row for several layers shows the worst of each measure."] * (
            len(alike) < len(members)
        )
        notes += [
            f"{name}: size {y['size']:.3g}, saturated on {y['saturated']:.0%} of the examples."
            for name, y in self.outputs.items()
        ]
        return rows, [_KEY, *notes, self.verdict]
