"""PPO collapses on a CartPole whose observations shift. One changed line keeps it learning.

The agent is in cbopt/suite/ppo.py, and the environment beside it. Both are plain JAX.
"""

import argparse

import cbopt.suite

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40, help="rollouts in each of the ten levels")
parser.add_argument("--seeds", type=int, default=4)
args = parser.parse_args()

METHODS = {
    "Adam": lambda adam, units, key: adam,
    "spectrum": lambda adam, units, key: cbopt.regularize_spectrum(adam, key=key, strength=1e-3),
}

print("Mean return in each level, of at most 400")
for name, method in METHODS.items():
    result = cbopt.suite.run("ppo", method, seeds=args.seeds, examples=800 * args.steps)
    levels = "".join(f"{level:5.0f}" for level in result["metric"].mean(0))
    print(f"{name:9}{levels}   dead units at the end: {result['dead_share'][:, -1].mean():.0%}")
