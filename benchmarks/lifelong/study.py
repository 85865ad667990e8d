"""Runs and tunes optimizers on one problem. Every finished run is kept, so a study resumes."""

import dataclasses
import json
import math
import zlib

import numpy as np

from benchmarks.lifelong.candidates import TUNED
from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import Trainer

TUNING_SEED, FIRST_SEED, FIRST_RATE = 100, 1000, 3e-3


@dataclasses.dataclass
class Study:
    """`start` is the share of the tasks that a score leaves out. `seeds` are those reported."""

    loaded: Loaded
    folder: object
    seeds: int
    start: float = 0.0
    average: object = np.mean

    def curves(self, build, seeds=None, **numbers):
        """Seeds × the online and the held-out metric × tasks."""
        seeds = seeds or range(FIRST_SEED, FIRST_SEED + self.seeds)
        together = self.loaded.problem.vectorise_seeds
        groups = [list(seeds)] if together else [[seed] for seed in seeds]
        return np.concatenate([self._run(build, group, numbers) for group in groups])

    def scores(self, build, seeds=None, **numbers):
        curves = self.curves(build, seeds, **numbers)[:, 0]
        return self.average(curves[:, int(self.start * curves.shape[1]) :], 1)

    def cost(self, scores):
        """Lower is better, and a run that diverged is worst."""
        mean = np.mean(scores)
        if not np.isfinite(mean):
            return math.inf
        return -mean if self.loaded.problem.higher_is_better else mean

    def tuned(self, name):
        """A rival, and its best numbers on another seed: a walk downhill over rates and decays."""
        build, fixed, decays = TUNED[name]

        def numbers(rung, decay):
            rate = float(f"{FIRST_RATE * 10 ** (rung / 2):.1g}")
            return {"rate": rate, "decay": decays[decay], **fixed}

        def cost(place):
            # Among runs that diverged, the way out is a lower rate.
            return self.cost(self.scores(build, [TUNING_SEED], **numbers(*place))), place

        best, place = (0, 0), None
        while best != place:
            place = rung, decay = best
            near = [place, (rung - 1, decay), (rung + 1, decay)]
            near += [(rung, other) for other in (decay - 1, decay + 1) if 0 <= other < len(decays)]
            best = min((x for x in near if abs(x[0]) <= 12), key=cost)
        return build, numbers(*best)

    def _run(self, build, seeds, numbers):
        settings = self.loaded.settings
        ignored = ("seeds", "optimizer", "learning_rate", "weight_decay")
        own = {name: x for name, x in settings.items() if name not in ignored}
        mark = zlib.crc32(json.dumps([own, numbers, seeds], sort_keys=True).encode())
        file = self.folder / build.__name__ / f"{settings['problem']} {mark:08x}.npy"
        if not file.exists():
            trainer = Trainer(self.loaded.problem, build, seeds, numbers)
            file.parent.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(".draft.npy")
            np.save(draft, trainer.metrics(self.loaded.data, settings["tasks"]))
            draft.replace(file)
        return np.load(file)
