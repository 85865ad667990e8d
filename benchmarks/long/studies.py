"""All runs on one long problem. The plain optimizer is tuned, and the cures take its setting."""

import dataclasses
import functools
import json
from pathlib import Path

from benchmarks.long import runs
from benchmarks.long.plans import Plan
from benchmarks.verdicts import Trial
from cbopt.suite.catalogue import Loaded

FIRST_TUNING_SEED = 100


def label(method, setting):
    return "{}:learning_rate={:g},weight_decay={:g}".format(method, *setting)


@dataclasses.dataclass
class Study:
    loaded: Loaded
    plan: Plan
    out: Path

    @functools.cached_property
    def tuning(self):
        """The plain optimizer's measures, for each rate and decay."""
        seeds = range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.plan.tuning_seeds)
        return {x: self._run("backprop", x, seeds).measures for x in self.plan.grid}

    @property
    def best(self):
        """The setting with the best mean over the whole run."""
        choose = max if self.loaded.problem.higher_is_better else min
        return choose(self.tuning, key=lambda x: self.tuning[x]["metric"].mean())

    @functools.cached_property
    def results(self):
        """By setting and method, the runs on the seeds that are reported."""
        cures = dict.fromkeys(self.plan.untuned, ("plastic",))
        cures[self.best] = "plastic", "continual_backprop", self.plan.rival
        return {
            setting: {x: self._run(x, setting, self.loaded.seeds) for x in ("backprop", *own)}
            for setting, own in reversed(cures.items())
        }

    def probed(self):
        """Networks from the plain runs and `plastic`'s, as `benchmarks.verdicts` counts them."""
        file = self.out / f"{self.loaded.settings['problem']} probes.json"
        if not file.exists():
            file.write_text(json.dumps([*self._probes()]))
        return json.loads(file.read_text())

    def _probes(self):
        for setting, own in self.results.items():
            plain = runs.trainer(self.loaded, label("backprop", setting), self.loaded.seeds)
            trial = Trial(self.loaded, plain, tasks=1, is_direct=False)
            for method in ("backprop", "plastic"):
                for stop, params in own[method].params.items():
                    yield from trial(params, stop)

    def _run(self, method, setting, seeds):
        return runs.run(self.loaded, label(method, setting), seeds, self.out)
