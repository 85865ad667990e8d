"""Runs each method in turn, with progress and checkpoints."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import orbax.checkpoint as ocp

from cbopt.demo import checkpoints
from cbopt.demo.training import MEASURES, Trainer

_SECONDS_BETWEEN_SAVES = 5.0


def compare(
    trainers: Sequence[Trainer], data: Any, tasks: int, manager: ocp.CheckpointManager | None
) -> np.ndarray:
    """The measures, indexed by method, task, seed and measure."""
    curves = np.zeros((len(trainers), tasks, len(trainers[0].keys), len(MEASURES)), np.float32)
    done, total = 0, len(trainers) * tasks
    if manager is not None and (done := manager.latest_step() or 0):
        target = {"run": trainers[(done - 1) // tasks].start(), "curves": curves}
        saved = checkpoints.restore(manager, done, target)
        run, curves = saved["run"], np.array(saved["curves"])
        print(f"Resuming after {done} of {total} tasks.", file=sys.stderr)
    started, last_save = time.monotonic(), -np.inf
    for position in range(done, total):
        method, task = divmod(position, tasks)
        trainer = trainers[method]
        if task == 0:
            run = trainer.start()
        run, curves[method, task] = trainer.advance(run, data, task)
        now = time.monotonic()
        if manager is not None and (task + 1 == tasks or now - last_save > _SECONDS_BETWEEN_SAVES):
            checkpoints.save(manager, position + 1, {"run": run, "curves": curves})
            last_save = time.monotonic()
        _show_progress(trainer, task + 1, tasks, curves[method, task, :, 0].mean(), now - started)
    return curves


def _show_progress(trainer: Trainer, done: int, tasks: int, metric: float, seconds: float) -> None:
    line = (
        f"{trainer.method.label}: task {done}/{tasks}, {trainer.problem.metric} {metric:.2f}, "
        f"{seconds:.0f} s"
    )
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line}", end="\n" if done == tasks else "", file=sys.stderr, flush=True)
    elif done == tasks or done % max(1, tasks // 5) == 0:
        print(line, file=sys.stderr, flush=True)
