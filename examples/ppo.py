"""PPO on a CartPole whose physics keep changing, with and without continual backprop.

The whole run is one jitted function, vmapped over seeds. It needs gymnax: pip install ".[rl]".
"""

import argparse
import functools

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

import cbopt

ENV, DEFAULT_PHYSICS = gymnax.make("CartPole-v1")
ENVS, HORIZON, EPOCHS, MINIBATCHES = 8, 64, 4, 4
DISCOUNT, GAE_LAMBDA, CLIP = 0.99, 0.95, 0.2
ROLLOUTS_PER_TASK = 50


class Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.relu(nn.Dense(32)(x))
        return nn.Dense(self.outputs)(x)


class Agent(nn.Module):
    @nn.compact
    def __call__(self, observation):
        logits = Network(2, name="actor")(observation)
        return nn.log_softmax(logits), Network(1, name="critic")(observation)[..., 0]


AGENT = Agent()


def physics(key, task):
    """Each task has its own pole, gravity and motor, from half to twice the usual."""
    length, gravity, force = 2 ** jax.random.uniform(jax.random.fold_in(key, task), (3,), minval=-1)
    return DEFAULT_PHYSICS.replace(
        length=0.5 * length,
        polemass_length=0.05 * length,
        gravity=9.8 * gravity,
        force_mag=10.0 * force,
    )


def collect(params, world, task_physics, key):
    """One rollout in every environment: the world after it, the training batch, episode ends."""
    step_all = jax.vmap(ENV.step, (0, 0, 0, None))

    def act(world, key):
        observation, env_state = world
        log_policy, value = AGENT.apply(params, observation)
        keys = jax.random.split(key, ENVS + 1)
        action = jax.random.categorical(keys[0], log_policy)
        *world, reward, fell, timed_out, info = step_all(keys[1:], env_state, action, task_physics)
        next_value = AGENT.apply(params, info["final_observation"])[1] * ~fell
        error = (1 - DISCOUNT) * reward + DISCOUNT * next_value - value  # values stay within [0, 1]
        log_prob = log_policy[jnp.arange(ENVS), action]
        return tuple(world), (observation, action, log_prob, value, error, fell | timed_out)

    def accumulate(later, now):
        error, ended = now
        advantage = error + DISCOUNT * GAE_LAMBDA * ~ended * later
        return advantage, advantage

    world, (*seen, value, error, ended) = jax.lax.scan(act, world, jax.random.split(key, HORIZON))
    _, advantage = jax.lax.scan(accumulate, jnp.zeros(ENVS), (error, ended), reverse=True)
    batch = (*seen, jax.nn.standardize(advantage, axis=(0, 1)), value + advantage)
    return world, [x.reshape(-1, *x.shape[2:]) for x in batch], ended.sum()


def ppo_loss(params, observation, action, old_log_prob, advantage, target):
    log_policy, value = AGENT.apply(params, observation)
    ratio = jnp.exp(log_policy[jnp.arange(len(action)), action] - old_log_prob)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return jnp.mean((value - target) ** 2 - gain)


def train(seed, replacement_rate, rollouts):
    """For each rollout: the episodes that ended, and the share of dead units."""
    init_key, reset_key, physics_key, cbp_key, loop_key = jax.random.split(jax.random.key(seed), 5)
    world = jax.vmap(ENV.reset)(jax.random.split(reset_key, ENVS))
    params = AGENT.init(init_key, world[0])
    units = cbopt.find_units(AGENT.apply, params, world[0])  # the actor's and the critic's
    adam = cbopt.adam(3e-3, 0.99, 0.99, clip=optax.clip_by_global_norm(0.5))
    tx = cbopt.continual_backprop(adam, units, key=cbp_key, replacement_rate=replacement_rate)

    def learn(learner, minibatch):
        grads, stats = jax.grad(cbopt.observe(ppo_loss, units), has_aux=True)(
            learner[0], *minibatch
        )
        return cbopt.step(tx, *learner, grads, activations=stats), None

    def iterate(carry, index):
        learner, world = carry
        keys = jax.random.split(jax.random.fold_in(loop_key, index), 1 + EPOCHS)
        task_physics = physics(physics_key, index // ROLLOUTS_PER_TASK)
        world, batch, episodes = collect(learner[0], world, task_physics, keys[0])
        order = jax.vmap(lambda key: jax.random.permutation(key, ENVS * HORIZON))(keys[1:])
        order = order.reshape(EPOCHS * MINIBATCHES, -1)
        learner, _ = jax.lax.scan(learn, learner, [x[order] for x in batch])
        _, stats = cbopt.observe(AGENT.apply, units)(learner[0], batch[0])
        dead = jnp.mean(jnp.array([cbopt.diagnostics.dead_share(s) for s in stats.values()]))
        return (learner, world), (episodes, dead)

    return jax.lax.scan(iterate, ((params, tx.init(params)), world), jnp.arange(rollouts))[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="rollouts, 50 to a task")
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    # The rate is traced, so both methods share one compiled program.
    run = jax.jit(jax.vmap(functools.partial(train, rollouts=args.steps), (0, None)))
    span = max(1, args.steps // 5)

    def cell(values):
        return f"{values.mean():.1f} ± {values.std() / max(1, args.seeds - 1) ** 0.5:.1f}"

    print(
        "| method | episode length, first fifth | last fifth | dead units (%) |\n|---|---|---|---|"
    )
    for name, rate in (("PPO", 0.0), ("with continual backprop", 1e-3)):
        episodes, dead = run(jnp.arange(args.seeds), rate)
        first, last = (
            span * ENVS * HORIZON / jnp.maximum(part.sum(1), 1)
            for part in (episodes[:, :span], episodes[:, -span:])
        )
        print(f"| {name} | {cell(first)} | {cell(last)} | {cell(100 * dead[:, -span:].mean(1))} |")


if __name__ == "__main__":
    main()
