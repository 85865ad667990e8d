"""`plastic` beside the plain optimizer, on paired seeds, where a cure could only do harm."""

from pathlib import Path

import numpy as np

from benchmarks.comparison.contenders import CONTENDERS, OURS, PLAIN
from benchmarks.comparison.tuning import Runs
from cbopt.comparison.seeds import mean_and_error
from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import score

HEADER = ["Problem", "Seeds", "Plain, online", "Gain", "Plain, held out", "Gain"]
# Real tables with their columns as they come, at a rate that kills many units.
RAW_TABLES = ("flights_delay", "bikes", "beijing_pm25", "metro_traffic")
RAW = {"scaling": "none", "learning_rate": 0.01, "weight_decay": 0.0}
FIRST_SEED = 3000
# These differ most from seed to seed.
SEEDS, USUAL_SEEDS = {"heavy-tails": 24, **dict.fromkeys(RAW_TABLES, 16)}, 8


def row(loaded: Loaded, folder: Path) -> list[str]:
    """Gains are in points of accuracy, or in percent of a loss."""
    name, is_accuracy = loaded.settings["problem"], loaded.problem.higher_is_better
    seeds = range(FIRST_SEED, FIRST_SEED + SEEDS.get(name, USUAL_SEEDS))
    plain, cured = (
        score(Runs(loaded, CONTENDERS[method], folder).metrics(0.0, seeds)).T
        for method in (PLAIN, OURS)
    )
    gains = cured - plain if is_accuracy else 100 * (plain - cured) / plain.mean(1, keepdims=True)
    cells = [name + " ↓" * (not is_accuracy), str(len(seeds))]
    for level, gain, error in zip(np.mean(plain, 1), *mean_and_error(gains), strict=True):
        own = [f"{level:#.3g}", f"{gain:+.2f} ± {error:.2f}" + "%" * (not is_accuracy)]
        cells += own if np.isfinite(level) else ["", ""]  # A table has no held-out rows.
    return cells
