"""rejax's PPO, at its own settings for CartPole, with observations that shift between levels.

The shift is that of Muppidi et al. (2024). Only the optimizer and its rate are ours.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import rejax
from flax.training.train_state import TrainState
from rejax.evaluate import evaluate

import cbopt
from cbopt._core.paths import PyTree
from cbopt.comparison.errors import InputError
from cbopt.suite.networks import Hidden
from cbopt.suite.problem import Fit, Learner, Problem

_CARTS, _HORIZON, _EPOCHS, _CLIP = 5, 100, 5, 0.5
_EVALUATIONS, _EPISODES = 4, 4
_PARTS = ("actor", "critic")


@dataclasses.dataclass(frozen=True, eq=False)
class _Shifted:
    """A gymnax environment with an offset in its observations."""

    inner: Any
    offset: jax.Array

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def reset(self, *args: Any) -> Any:
        seen, state = self.inner.reset(*args)
        return seen + self.offset, state

    def step(self, *args: Any) -> Any:
        seen, *rest = self.inner.step(*args)
        return seen + self.offset, *rest


@dataclasses.dataclass(frozen=True)
class _Part:
    """rejax's actor or critic, as a `Network`."""

    module: Any
    name: str

    def init(self, key: jax.Array) -> PyTree:
        return self.module.init(key, jnp.zeros((1, 4)), method=self._output)

    def apply(self, params: PyTree, x: jax.Array) -> tuple[jax.Array, Hidden]:
        output, kept = self.module.apply(params, x, method=self._output, capture_intermediates=True)
        layers = kept["intermediates"].get("features", kept["intermediates"])
        hidden = {f"{self.name}{i}": jnp.tanh(layers[f"Dense_{i}"]["__call__"][0]) for i in (0, 1)}
        return output, hidden

    def units(self) -> Any:
        params = jax.eval_shape(self.init, jax.random.key(0))
        return cbopt.find_units(lambda *args: self.apply(*args)[0], params, self.example())

    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((2, 4), jnp.float32)

    def _output(self, module: Any, x: jax.Array) -> jax.Array:
        is_actor = self.name == "actor"
        return module.action_logits(module.features(x)) if is_actor else module(x)[:, None]


class _Both(NamedTuple):
    """The output is the actor's logits, then the critic's value."""

    actor: _Part
    critic: _Part

    def init(self, key: jax.Array) -> PyTree:
        return {x.name: x.init(own) for x, own in zip(self, jax.random.split(key), strict=True)}

    def apply(self, params: PyTree, x: jax.Array) -> tuple[jax.Array, Hidden]:
        (logits, actor), (value, critic) = (part.apply(params[part.name], x) for part in self)
        return jnp.concatenate([logits, value], -1), critic | actor


class _Optimizers(NamedTuple):
    """rejax steps the actor and the critic apart."""

    actor: optax.GradientTransformation
    critic: optax.GradientTransformation

    def init(self, params: PyTree) -> optax.OptState:
        return {name: tx.init(params[name]) for name, tx in self._asdict().items()}


@dataclasses.dataclass(frozen=True)
class RejaxPPO(Problem):
    """`examples` counts a level's steps. The metric is the mean return of evaluations along it."""

    examples: int
    batch_size: int
    width: int
    part: str | None = None

    metric = "return"
    vectorise_seeds = True
    gives_activations = False

    def __post_init__(self) -> None:
        size = _CARTS * _HORIZON
        if self.examples % (_EVALUATIONS * size) or size % self.batch_size:
            raise InputError(
                f"the examples must be a multiple of {_EVALUATIONS * size}, and the batch size "
                f"must divide {size}"
            )

    @functools.cached_property
    def _agent(self) -> Any:
        return rejax.PPO.create(
            env="CartPole-v1",
            agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (self.width, self.width)},
            num_envs=_CARTS,
            num_steps=_HORIZON,
            num_epochs=_EPOCHS,
            num_minibatches=_CARTS * _HORIZON // self.batch_size,
            total_timesteps=self.examples,
            eval_freq=self.examples // _EVALUATIONS,
            skip_initial_evaluation=True,
        )

    @property
    def network(self) -> Any:
        both = _Both(*(_Part(getattr(self._agent, name), name) for name in _PARTS))
        return getattr(both, self.part) if self.part else both

    @property
    def steps(self) -> int:
        return _EPOCHS * self.examples // self.batch_size

    def clipped(self, inner: optax.GradientTransformation) -> optax.GradientTransformation:
        return cbopt.chain(optax.clip(_CLIP), inner)

    def optimizer(self, build: Callable[..., Any], key: jax.Array) -> Any:
        parts = (dataclasses.replace(self, part=name) for name in _PARTS)
        return _Optimizers(*map(build, parts, jax.random.split(key)))

    def task(self, data: None, key: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        shift_key, level_key = jax.random.split(jax.random.fold_in(key, index))
        return (index > 0) * 2 * jax.random.normal(shift_key, (4,)), level_key

    def train(self, fit: Fit, learner: Learner, task: Any) -> tuple[Learner, jax.Array, jax.Array]:
        def returns(agent: Any, run: Any, key: jax.Array) -> jax.Array:
            return evaluate(agent.make_act(run), key, agent.env, agent.env_params, _EPISODES)[1]

        agent = self._agent.replace(env=_Shifted(self._agent.env, task[0]), eval_callback=returns)
        states = {
            f"{name}_ts": TrainState(
                0, getattr(agent, name).apply, learner.params[name], tx, learner.state[name]
            )
            for name, tx in fit.tx._asdict().items()
        }
        run, found = agent.train(train_state=agent.init_state(task[1]).replace(**states))
        ends = {name: getattr(run, f"{name}_ts") for name in _PARTS}
        params = {name: end.params for name, end in ends.items()}
        state = {name: end.opt_state for name, end in ends.items()}
        seen = agent.collect_trajectories(run)[1].obs
        return Learner(params, state), found.mean(), seen.reshape(-1, 4)
