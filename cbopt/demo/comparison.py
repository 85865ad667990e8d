"""Runs each method in turn, with progress and checkpoints."""

import sys
import time
from collections.abc import Mapping

import numpy as np
import orbax.checkpoint as ocp
from tqdm import tqdm

from cbopt.demo import checkpoints
from cbopt.suite.catalogue import Loaded
from cbopt.suite.training import MEASURES, Trainer

_SECONDS_BETWEEN_SAVES = 5.0


def compare(
    loaded: Loaded, trainers: Mapping[str, Trainer], manager: ocp.CheckpointManager | None
) -> np.ndarray:
    """The measures, indexed by method, task, seed and measure."""
    labels, tasks = list(trainers), loaded.settings["tasks"]
    curves = np.zeros((len(labels), tasks, len(loaded.seeds), len(MEASURES)), np.float32)
    done, total = 0, len(labels) * tasks
    if manager is not None and (done := manager.latest_step() or 0):
        target = {"run": trainers[labels[(done - 1) // tasks]].start(), "curves": curves}
        saved = checkpoints.restore(manager, done, target)
        run, curves = saved["run"], np.array(saved["curves"])
        print(f"Resuming after {done} of {total} tasks.", file=sys.stderr)
    last_save = -np.inf
    # A log file gets a line now and then, and no bar.
    with tqdm(initial=done, total=total, unit="task", leave=False, disable=None) as bar:
        for position in range(done, total):
            method, task = divmod(position, tasks)
            trainer, is_last = trainers[labels[method]], task + 1 == tasks
            if task == 0:
                run = trainer.start()
            run, curves[method, task] = trainer.advance(run, loaded.data, task)
            is_due = is_last or time.monotonic() - last_save > _SECONDS_BETWEEN_SAVES
            if manager is not None and is_due:
                checkpoints.save(manager, position + 1, {"run": run, "curves": curves})
                last_save = time.monotonic()
            mean = curves[method, task, :, 0].mean()
            metric = f"{loaded.problem.metric} {mean:.2f}" if np.isfinite(mean) else "diverged"
            line = f"{labels[method]}: task {task + 1}/{tasks}, {metric}"
            bar.set_description_str(line, refresh=False)
            bar.update()
            if is_last or (bar.disable and (task + 1) % max(1, tasks // 5) == 0):
                bar.write(line, sys.stderr)
    return curves
