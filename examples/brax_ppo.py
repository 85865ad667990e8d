"""`cbopt.plastic` in Brax's PPO, which builds its own Adam and calls it without the parameters.

pip install brax==0.14.2
"""

import argparse
from unittest import mock

import jax
import jax.numpy as jnp
import optax
from brax import envs
from brax.training.agents.ppo import losses, networks, train

import cbopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
parser.add_argument("--env", default="inverted_pendulum")
options = parser.parse_args()
env, key, adam = envs.create(options.env), jax.random.key(0), optax.adam


def make_networks(*args, **kwargs):
    return networks.make_ppo_networks(*args, value_hidden_layer_sizes=(64, 64), **kwargs)


# The optimizer gets both networks in one tree, so the units are found on that tree.
nets = make_networks(env.observation_size, env.action_size)
policy, value = nets.policy_network, nets.value_network
units = cbopt.find_units(
    lambda p, obs: (policy.apply(None, p.policy, obs), value.apply(None, p.value, obs)),
    losses.PPONetworkParams(policy.init(key), value.init(key)),
    jnp.ones((1, env.observation_size)),
)


def plastic_adam(learning_rate):
    return cbopt.keep_params(cbopt.plastic(adam(learning_rate), units, key=key))


def replicate(tree, devices):
    sharding = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    return jax.device_put(jax.tree.map(lambda x: jnp.stack([x] * len(devices)), tree), sharding)


jax.device_put_replicated = replicate  # Brax 0.14.2 calls this, and JAX 0.10 has removed it.

# `train` has no argument for the optimizer, so ours stands in for optax.adam while it runs.
with mock.patch.object(optax, "adam", side_effect=plastic_adam) as built:
    _, _, metrics = train.train(
        envs.get_environment(options.env),
        options.steps,
        num_envs=32,
        episode_length=100,
        batch_size=32,
        num_minibatches=4,
        learning_rate=1e-3,
        num_eval_envs=16,
        network_factory=make_networks,
    )
built.assert_called_once()
print(f"{len(units)} groups of units; episode reward {metrics['eval/episode_reward']:.1f}")
