"""The methods that are compared, and the one setting that each may tune."""

import math
from collections.abc import Callable
from typing import NamedTuple


class Contender(NamedTuple):
    """A method as `cbopt demo` names it, and a ladder of values for its main setting.

    Attributes:
        knob: the setting's name, or `None` if nothing is tuned.
        middle: the value on rung 0. For the learning rate it is the problem's own.
        ratio: between neighbouring rungs.
        most: the largest value that means anything.
        options: from a value to the method's options, if they are not just the knob.
    """

    label: str
    knob: str | None = None
    middle: float = 1.0
    ratio: float = math.sqrt(10)
    most: float = math.inf
    options: Callable[[float], dict[str, float]] | None = None

    def value(self, rung: int, learning_rate: float) -> float:
        middle = learning_rate if self.knob == "learning_rate" else self.middle
        return float(f"{middle * self.ratio**rung:.2g}")

    def numbers(self, value: float) -> dict[str, float]:
        if self.knob is None:
            return {}
        return self.options(value) if self.options else {self.knob: value}


def _shrink_and_perturb(share: float) -> dict[str, float]:
    """A weight that gets no gradient settles at a deviation of 0.1, near a fresh one's."""
    return {"shrink": 1 - share, "noise_std": 0.1 * math.sqrt(2 * share)}


PLAIN, OURS, FRESH = "Plain optimizer", "`plastic`", "Fresh network each task"
WITHOUT_UNITS, RESET_LAYERS = "`plastic` without units", "`reset_layers` each task"
LIFELONG = "`lifelong`"
CONTENDERS = {
    PLAIN: Contender("backprop"),
    "Tuned learning rate": Contender("backprop", "learning_rate"),
    "Weight decay": Contender("weight_decay", "weight_decay", 0.03),
    FRESH: Contender("fresh", "learning_rate"),
    RESET_LAYERS: Contender("reset_layers", "1 - keep", 0.25, 2, 1, lambda x: {"keep": 1 - x}),
    "`l2_init`": Contender("l2_init", "strength", 1e-3),
    "`shrink_and_perturb`": Contender(
        "shrink_and_perturb", "1 - shrink", 3e-3, most=1, options=_shrink_and_perturb
    ),
    "`continual_backprop`": Contender(
        "continual_backprop:replace_every=10", "replacement_rate", 3e-4, most=0.1
    ),
    "`redo`": Contender("redo:replace_every=100,utility_decay=0.9", "threshold", 0.1, 2, 0.99),
    "`snr`": Contender("snr", "threshold", 0.01, 8, 0.99),
    "`selective_reinit`": Contender("selective_reinit:every=256", "threshold", 1e-4, 10, 1),
    "`clip_weights`": Contender("clip_weights", "kappa", 4, 2),
    "`regularize_spectrum`": Contender("regularize_spectrum", "strength", 1e-4, 10),
    "`normalize_and_project`": Contender("normalize_and_project", "learning_rate"),
    "`trac`": Contender("trac", "learning_rate"),
    WITHOUT_UNITS: Contender("rewind"),
    OURS: Contender("plastic"),
    LIFELONG: Contender("lifelong"),
}
TOLD_OF_TASKS = (FRESH, RESET_LAYERS)
