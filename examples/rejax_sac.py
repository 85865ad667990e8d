"""`cbopt.plastic` in rejax's SAC, whose actor, stacked critics and temperature share an optimizer.

rejax 0.1.3 needs gymnax 0.0.9: pip install rejax==0.1.3 gymnax==0.0.9
"""

import argparse

import jax
import jax.numpy as jnp
import optax
import rejax
from flax.training.train_state import TrainState
from rejax.algos.algorithm import register_init

import cbopt


class PlasticSAC(rejax.SAC):
    @register_init
    def initialize_network_params(self, rng):
        """rejax builds its optimizer in here, so its train states are made again with ours."""
        states = super().initialize_network_params(rng)
        obs, action = jnp.ones((1, *self.obs_space.shape)), jnp.ones((1, *self.action_space.shape))
        units = [
            cbopt.find_units(self.actor.apply, states["actor_ts"].params, obs, rng),
            cbopt.find_units(self.vmap_critic, states["critic_ts"].params, obs, action),
        ]
        inner = optax.chain(optax.clip(self.max_grad_norm), optax.adam(self.learning_rate))
        tx = cbopt.plastic(inner, units, key=jax.random.fold_in(rng, 1))
        for name in ("actor_ts", "critic_ts", "alpha_ts"):
            states[name] = TrainState.create(apply_fn=(), params=states[name].params, tx=tx)
        return states


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=10_000)
steps = parser.parse_args().steps

agent = PlasticSAC.create(
    env="Pendulum-v1",
    total_timesteps=steps,
    eval_freq=steps // 2,
    fill_buffer=256,
    learning_rate=3e-3,
    target_entropy_ratio=1.0,
)
state, (_, returns) = jax.jit(agent.train)(jax.random.PRNGKey(0))
print("mean return at each evaluation:", returns.mean(-1))
for name, group in cbopt.report(state).items():
    print(
        f"{name}: units {group.age.shape}, oldest {group.age.max()}, replaced {group.replacements}"
    )
