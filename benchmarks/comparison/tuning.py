"""Tunes one method on one problem and runs it on new seeds. Every finished run is kept."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.comparison.contenders import Contender
from cbopt.demo import methods
from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import score

FIRST_TUNING_SEED, FIRST_REPORTED_SEED, MOST_RUNGS = 100, 1000, 8
# Seeds for tuning and for the report. These two problems differ most from seed to seed.
SEEDS = {"ppo": (4, 8), "regression-tanh": (8, 16)}
USUAL_SEEDS = (1, 3)


class Outcome(NamedTuple):
    """The chosen value, whether worse ones lie on both sides, and the metric by seed and task."""

    value: float | None
    is_enclosed: bool
    tried: int
    metric: np.ndarray


def climb(merit: Callable[[int], float], allowed: Callable[[int], bool]) -> tuple[int, bool, int]:
    """Tries five rungs, then more beyond the best for as long as it is the last on its side."""
    merits = {rung: merit(rung) for rung in (0, -1, 1, -2, 2) if allowed(rung)}
    while True:
        best = max(merits, key=merits.__getitem__)
        untried = [rung for rung in (best - 1, best + 1) if rung not in merits and allowed(rung)]
        if not untried or len(merits) == MOST_RUNGS:
            return best, not untried, len(merits)
        merits[untried[0]] = merit(untried[0])


def evaluate(loaded: Loaded, contender: Contender, folder: Path) -> Outcome:
    settings = loaded.settings
    tuning, count = SEEDS.get(settings["problem"], USUAL_SEEDS)
    reported = range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + count)
    runs = Runs(loaded, contender, folder)
    if contender.knob is None:
        return Outcome(None, True, 0, runs.metrics(0.0, reported)[:, 0])

    def value(rung: int) -> float:
        return contender.value(rung, settings["learning_rate"])

    def merit(rung: int) -> float:
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + tuning)
        mean = score(runs.metrics(value(rung), seeds)[:, 0]).mean()
        return -math.inf if np.isnan(mean) else mean if loaded.problem.higher_is_better else -mean

    best, is_enclosed, tried = climb(merit, lambda rung: value(rung) <= contender.most)
    return Outcome(value(best), is_enclosed, tried, runs.metrics(value(best), reported)[:, 0])


class Runs:
    """A method's runs on a problem, in a file that is valid only for the same settings."""

    def __init__(self, loaded: Loaded, contender: Contender, folder: Path) -> None:
        self.loaded, self.contender = loaded, contender
        self.settings = loaded.settings | {"method": contender.label}
        name = contender.label.partition(":")[0]
        self.path = folder / self.settings["problem"] / f"{name}.json"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        saved = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.done = saved["runs"] if saved.get("settings") == self.settings else {}

    def metrics(self, value: float, seeds: Sequence[int]) -> np.ndarray:
        """Seeds × the online and the held-out metric × tasks."""
        # Always as many seeds at a time, so that one compiled program serves them all.
        size, _ = SEEDS.get(self.settings["problem"], USUAL_SEEDS)
        batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
        return np.concatenate([self._run(value, batch) for batch in batches])

    def _run(self, value: float, seeds: Sequence[int]) -> np.ndarray:
        settings = self.settings
        numbers = {"learning_rate": settings["learning_rate"]} | self.contender.numbers(value)
        name = f"{numbers} {list(seeds)}"
        if name not in self.done:
            method = methods.parse(
                settings["method"], settings["optimizer"], settings["learning_rate"]
            )
            trainer = method.trainer(self.loaded.problem, seeds, **numbers)
            self.done[name] = trainer.metrics(self.loaded.data, settings["tasks"]).tolist()
            draft = self.path.with_suffix(".tmp")
            draft.write_text(json.dumps({"settings": settings, "runs": self.done}))
            draft.replace(self.path)
        return np.array(self.done[name])
