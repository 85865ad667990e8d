"""Tunes every method on permuted images with the same budget, then compares them on new seeds.

python -m benchmarks.compare_methods --data /usr/share/datasets/fashion-mnist
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from cbopt.demo import cli

TUNING_SEED, REPORTED_SEEDS = 100, 5
_REDO = [f"threshold={t},replace_every={n}" for t in (0.1, 0.3) for n in (100, 1000)]
CANDIDATES = [
    [f"backprop:learning_rate={x}" for x in (1e-4, 3e-4, 1e-3, 3e-3)],
    [f"weight_decay:weight_decay={x}" for x in (0.03, 0.1, 0.3, 1.0)],
    [f"continual_backprop:replacement_rate={x}" for x in (1e-4, 3e-4, 1e-3, 3e-3)],
    [f"redo:{options}" for options in _REDO],
    [f"redo:utility=gradient,{options}" for options in _REDO],
    [
        f"shrink_and_perturb:shrink={shrink},noise_std={std}"
        for shrink in (0.999, 0.997)
        for std in (1e-3, 3e-3)
    ],
    [f"l2_init:strength={x}" for x in (1e-4, 1e-3, 3e-3, 1e-2)],
    [f"selective_reinit:threshold={t},every={n}" for t in (1e-5, 1e-3) for n in (256, 2048)],
    [f"clip_weights:kappa={x}" for x in (1, 2, 3, 5)],
]


def final_accuracies(labels: list[str], out: Path, options: list[str]) -> dict[str, float]:
    """Runs the demo, and returns each method's accuracy over the last tenth of the tasks."""
    folders = ["--out", str(out), "--checkpoint", str(out / "checkpoints")]
    if status := cli.main(["demo", "permuted", *folders, *options, "--methods", *labels]):
        sys.exit(status)
    methods = json.loads((out / "permuted.json").read_text())["methods"]
    curves = {label: np.array(methods[label]["metric"], float) for label in labels}
    return {label: c[:, -max(1, c.shape[1] // 10) :].mean() for label, c in curves.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the demo.")
    parser.add_argument("--out", type=Path, default=Path("cbopt-results/comparison"))
    args, options = parser.parse_known_args()
    labels = [label for candidates in CANDIDATES for label in candidates]
    tuning = [*options, "--seeds", "1", "--first-seed", str(TUNING_SEED)]
    scores = final_accuracies(labels, args.out / "tuning", tuning)
    best = [max(candidates, key=scores.__getitem__) for candidates in CANDIDATES]
    final_accuracies(best, args.out / "final", [*options, "--seeds", str(REPORTED_SEEDS)])


if __name__ == "__main__":
    main()
