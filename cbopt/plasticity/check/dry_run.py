"""Drives a user's pipeline for `check`, whatever the model's library and the wrappers."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core import stepping, trees
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.plasticity.check import trial as trials
from cbopt.plasticity.nesting import checked_inner, methods_in
from cbopt.plasticity.replacement.reporting import observed_groups
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.units.declare import Units
from cbopt.units.layout import Group
from cbopt.units.observing.observe import observe
from cbopt.units.program.nnx_state import is_node
from cbopt.units.program.parameters import parameters

Arrays = dict[str, np.ndarray]
_MOST_MICRO_STEPS = 1024


class Point(NamedTuple):
    """A point of the run, the updates that led there, and the weights that were meant."""

    params: PyTree
    state: optax.OptState
    step: Arrays
    intended: dict[str, jax.Array]


class DryRun:
    """A pipeline and its loss.

    Attributes:
        start: the point before the first step.
        groups: by who was acting, the groups of units that they changed.
        gradient: the loss's gradient there.
        pattern: a gradient with random signs, and the real one's size in each tensor.
    """

    def __init__(
        self,
        tx: optax.GradientTransformation,
        units: Mapping[str, Units] | None,
        loss_fn: Callable[..., Any],
        model: PyTree,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        if not callable(loss_fn):
            raise ValueError(
                "The order is check(tx, units, loss_fn, params, *batch); got a "
                f"{type(loss_fn).__name__} for loss_fn."
            )
        self._tx = checked_inner(tx, "tx")
        params, merge = parameters(model)

        def loss(params: PyTree) -> jax.Array:
            # Copies, since the loss may advance a random stream or update statistics in them.
            own_args, own_kwargs = jax.tree.map(_copied, (args, kwargs), is_leaf=is_node)
            result = loss_fn(merge(params), *own_args, **own_kwargs)
            value = result[0] if isinstance(result, tuple) else result
            if getattr(value, "shape", None) != ():
                raise ValueError(
                    "loss_fn must return one number, or a tuple that starts with it; got "
                    f"{jax.tree.map(jnp.shape, value)}. Pass the loss, not the model."
                )
            return value

        self.groups: dict[trials.Acting, dict[str, Group]] = {}
        self._advance = jax.jit(self._tried, static_argnums=0)
        self.start = Point(params, self._tx.init(params), {}, {})
        self._value_and_grad = jax.jit(jax.value_and_grad(loss))
        value, self._grads = self._value_and_grad(params)
        self._extra = {"value": value, "value_fn": loss}
        if units and _needs_activations(self.start.state):
            self._extra["activations"] = jax.jit(observe(loss, units))(params)[1]
        self.gradient = _arrays(self._grads)
        sizes = {path: np.sqrt(np.mean(np.square(x))) for path, x in self.gradient.items()}
        if not np.isfinite([*sizes.values()]).all() or not any(sizes.values()):
            raise ValueError(
                "The gradient of loss_fn is zero or not finite, so there is nothing to follow. "
                "Pass a batch like those in training."
            )
        rng, least = np.random.default_rng(0), min(filter(None, sizes.values()))
        self.pattern = {
            path: (sizes[path] or least) * rng.choice(np.array([-1, 1], "f4"), x.shape)
            for path, x in self.gradient.items()
        }

    def weights(self, point: Point) -> Arrays:
        return _arrays(point.params)

    def loss_at(self, point: Point, changes: Arrays) -> tuple[float, Arrays]:
        """The loss and its gradient, with these tensors changed."""
        value, grads = self._value_and_grad(_filled(point.params, changes))
        return float(value), _arrays(grads)

    def step(self, acting: trials.Acting, point: Point, grads: Arrays) -> Point:
        params, state, updates, notes = self._step(acting, *point[:2], _filled(self._grads, grads))
        intended = {path: weight for path, (is_noted, weight) in notes.items() if is_noted}
        return Point(params, state, _arrays(updates), intended)

    def trace(self) -> None:
        """Raises what a real step would."""
        extra = self._extra | {"grad": self._grads}
        jax.eval_shape(
            lambda *args: self._tx.update(*args, **extra), self._grads, *self.start[1::-1]
        )

    def warm_up(self, grads: Arrays, steps: int) -> Point:
        """Fills the moments. The gradient's sign alternates, so that the weights stay put."""
        signed = [_filled(self._grads, {p: s * x for p, x in grads.items()}) for s in (1, -1)]
        params, state = self.start[:2]
        for index in range(steps):
            params, state = self._step("none", params, state, signed[index % 2])[:2]
        return Point(params, state, {}, {})

    def _step(
        self, acting: trials.Acting, params: PyTree, state: optax.OptState, grads: PyTree
    ) -> tuple[Any, ...]:
        """One step of the optimizer, however many micro-steps that takes."""
        for _ in range(_MOST_MICRO_STEPS):
            params, state, *rest = self._advance(acting, params, state, grads)
            if _has_stepped(state):
                break
        return params, state, *rest

    def _tried(
        self, acting: trials.Acting, params: PyTree, state: optax.OptState, grads: PyTree
    ) -> tuple[Any, ...]:
        trial = trials.Trial(acting, self.groups.setdefault(acting, {}))
        if acting != "none":
            trial.prepare(trees.trainable(leaves_by_path(params)))
        state = trials.directed(state, trial)
        updates, state = self._tx.update(grads, state, params, grad=grads, **self._extra)
        state = trials.directed(state, None)
        return stepping.apply_updates(params, updates), state, updates, trial.notes()


def _copied(leaf: Any) -> Any:
    return copy.deepcopy(leaf) if is_node(leaf) else leaf


def _needs_activations(state: optax.OptState) -> bool:
    others = (x for x in methods_in(state) if x.state_type is not ReplacementState)
    return bool(observed_groups(state)) or any("activations" in x.keywords for x in others)


def _has_stepped(state: optax.OptState) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.MultiStepsState))
    return all(node.mini_step == 0 for node in nodes if isinstance(node, optax.MultiStepsState))


def _arrays(tree: PyTree) -> Arrays:
    return {
        p: np.asarray(x, np.promote_types(x.dtype, np.float32))
        for p, x in leaves_by_path(tree).items()
        if trees.is_trainable(x)
    }


def _filled(tree: PyTree, arrays: Arrays) -> PyTree:
    """`tree` with these values, in its own dtypes and places."""
    old = leaves_by_path(tree)
    places = {path: old[path].sharding if old[path].committed else None for path in arrays}
    new = {p: jax.device_put(x.astype(old[p].dtype), places[p]) for p, x in arrays.items()}
    return replace_leaves(tree, new)
