"""The one pipeline that runs every nest of methods around an optimizer.

    gradient stages -> the optimizer's step -> update stages -> weight stages

A nest is a list of stages, outermost first. Its state stays nested, since that is the format of
checkpoints, and is taken apart into one state for each stage, and the optimizer's, for the step.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt import kernels
from cbopt._core import rounding, stepping, trees
from cbopt._core.leaves import Leaf
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.plasticity import callers, nesting, penalties, rehearsal
from cbopt.plasticity.gradients import Gradients
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.nesting import Link, Stage
from cbopt.plasticity.reset.frozen import Frozen
from cbopt.plasticity.shards import find_shards
from cbopt.plasticity.step import Step, Tensors


def wrap(
    inner: optax.GradientTransformation, method: Method
) -> optax.GradientTransformationExtraArgs:
    """The transformation that applies `method` around `inner`, and nests with all the others.

    Args:
        inner: any optax optimizer, or a nest of methods around one.
        method: an instance of a subclass of `Method`.

    Examples:
        >>> import cbopt, optax, typing, jax.numpy as jnp
        >>> class HalveState(typing.NamedTuple):
        ...     inner_state: optax.OptState
        >>> class Halve(cbopt.extend.Method):
        ...     state_type = HalveState
        ...     def init(self, params):
        ...         return HalveState(None)
        ...     def weights(self, step, state):
        ...         return step.move({path: w / 2 for path, w in step.weights.items()}), state
        >>> tx, params = cbopt.extend.wrap(optax.sgd(1.0), Halve()), jnp.array([5.0])
        >>> cbopt.step(tx, params, tx.init(params), jnp.ones(1))[0].tolist()
        [2.0]
    """
    inner = nesting.checked_inner(inner)
    nesting.enrol(method)
    return around(inner, method)


def around(inner: optax.GradientTransformation, stage: Stage) -> Any:
    nest = nest_of(inner) or Nest((), inner)
    nest = Nest((stage, *nest.stages), nest.optimizer)

    def update(updates: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return nest.advance(True, params, state, updates, extra)

    def tuned_step(params: PyTree, state: Any, grads: PyTree, **extra: Any) -> Any:
        return nest.advance(False, params, state, grads, extra)

    tx = stepping.transformation(nest.init, update, tuned_step)
    tx.update.cbopt_nest = (tx, nest)
    return tx


def nest_of(tx: optax.GradientTransformation) -> "Nest | None":
    """The nest that `tx` runs, unless something else has been wrapped around it."""
    owner, nest = getattr(tx.update, "cbopt_nest", (None, None))
    return nest if owner == (tx.init, tx.update) else None


class Nest:
    """Stages, outermost first, around an optimizer."""

    def __init__(self, stages: Sequence[Stage], optimizer: optax.GradientTransformation) -> None:
        self.stages, self.optimizer = tuple(stages), optimizer
        self.methods = [stage for stage in stages if isinstance(stage, Method)]
        self.edits = any(method._overrides("weights") for method in self.methods)
        self.followers = [*map(nesting.follower, stages), Follower(optimizer)]
        # Updates that are rescaled after cbopt's optimizer has rounded them are rounded again.
        earlier = (tx for stage in stages if isinstance(stage, Link) for tx in stage.before)
        self._rescales = any(map(nesting.rescales, stages)) or any(
            stepping.is_tuned(tx) and stepping.tuning_of(tx).is_stochastic for tx in earlier
        )
        self._frozen = Frozen(nesting.without_methods(stages, optimizer))

    def init(self, params: PyTree) -> optax.OptState:
        if trees.is_placeholder(params):
            outlines = [nesting.outline(stage, params) for stage in self.stages]
            return nesting.join(self.stages, [*outlines, self.optimizer.init(params)])
        states = [follower.tx.init(params) for follower in self.followers]
        nesting.check_hidden(self.stages, self.followers, states, params)
        frozen = self._frozen.paths(params) if self.edits else frozenset[str]()
        for stage, own in zip(self.stages, self.followers, strict=False):
            if isinstance(stage, Method):
                paths, change = stage._outlook(params, frozen)
                for follower, state in zip(self.followers, states, strict=True):
                    if paths and follower is not own:
                        follower.slots(state, params, paths, change)
        return nesting.join(self.stages, states)

    def advance(
        self, additive: bool, params: PyTree, state: Any, grads: PyTree, extra: Mapping[str, Any]
    ) -> tuple[PyTree, optax.OptState]:
        """The updates if `additive`, or else the new parameters; and the state."""
        if params is None and self.methods:
            raise ValueError(
                "This method reads the weights, so it needs them: call "
                "tx.update(grads, state, params). If your trainer does not pass them, use "
                "cbopt.keep_params(tx)."
            )
        if additive and self.edits and not rehearsal.current():
            self._refuse_spoilers(params)
        states = nesting.split(self.stages, state)
        tuning = stepping.tuning_of(self.optimizer)
        is_tuned = not additive and not self._rescales
        step = self._begin(params, grads, extra, is_tuned)
        steps, owing, extras = self._gradient_stages(step, states, Gradients(params, grads))
        step, reported = steps[-1], dict[str, jax.Array]()
        given = params, states[-1], owing.tree, owing.owed
        if is_tuned:
            tree, states[-1], reported = tuning.step(*given, **extras[-1])
        else:
            tree, states[-1] = tuning.update(*given, **extras[-1])
            tree = self._update_stages(step, states, tree, extras)
            if tuning.is_stochastic and self._rescales:
                tree = rounding.exact_updates(params, tree, states)
            tree = tree if additive else stepping.apply_updates(params, tree)
        slopes = owing.slopes(reported)
        for index, stage in enumerate(self.stages):
            if isinstance(stage, Method):
                states[index] = stage._after_step(steps[index], states[index], slopes)
        if any(method._overrides("penalty") for method in self.methods):
            # A loss that a line search hands back to the user would get the penalty twice.
            for index, follower in enumerate(self.followers):
                cached = follower.slots(states[index], params, (), "penalty")
                masks = {slot.index: True for slot in cached}
                states[index] = follower.restart(states[index], params, masks)
        if self.edits:
            step = dataclasses.replace(
                step,
                additive=additive,
                results=_results(step, tree),
                noise_count=rounding.clock(params, states) if tuning.is_stochastic else None,
            )
            tree = replace_leaves(tree, self._weight_stages(step, states))
        return tree, nesting.join(self.stages, states)

    def _refuse_spoilers(self, params: PyTree) -> None:
        editors = [method for method in self.methods if method._overrides("weights")]
        resets = any(method.resets for method in editors)
        shapes = {getattr(x, "shape", ()) for x in jax.tree.leaves(params) if resets}
        callers.refuse_spoilers(editors[0].name, params, shapes)

    def _begin(
        self, params: PyTree, grads: PyTree, extra: Mapping[str, Any], is_tuned: bool
    ) -> Step:
        if not self.methods:
            return Step({}, {}, extra, params, {}, frozenset())
        trees.check_paths(grads, params)
        old = leaves_by_path(params)
        shards = find_shards(old, extra.get("param_specs"))
        for method in self.methods:
            if not method._handles_blocks and any(shard.mesh_axes for shard in shards.values()):
                raise ValueError(
                    f"{method.name} needs whole tensors, but shard_map has split the parameters. "
                    "Use it under jax.jit, which shards them as well."
                )
        frozen = self._frozen.paths(params) if self.edits else frozenset[str]()
        groups = frozenset[str]().union(*(method._group_names() for method in self.methods))
        grads = _floats(grads, old)
        leaves = (Leaf(jnp.asarray(old[path]), jnp.asarray(x), {}) for path, x in grads.items())
        measures = (
            is_tuned and stepping.is_tuned(self.optimizer) and any(map(kernels.suits, leaves))
        )
        return Step(old, grads, extra, params, shards, frozen, groups, measures)

    def _gradient_stages(
        self, step: Step, states: list[Any], grads: Gradients
    ) -> tuple[list[Step], Gradients, list[Mapping[str, Any]]]:
        """The step as each stage and the optimizer get it, the gradients, and their keywords."""
        steps, extras = [step], [step.extra]
        keeps_keywords = bool(nesting.hidden_methods(states))
        for index, stage in enumerate(self.stages):
            extra = extras[-1]
            if isinstance(stage, Link):
                grads, states[index] = stage.enter(grads, states[index], extra)
                if stage.before and self.methods:
                    seen = _floats(grads.written_out(), step.old)
                    step = dataclasses.replace(step, grads=seen, scalings=grads.scalings())
            else:
                terms, states[index] = stage._terms(step, states[index])
                grads = grads.plus(terms, step.old, step.grads)
                if stage._overrides("penalty"):
                    penalty = functools.partial(stage.penalty, state=states[index])
                    extra = penalties.with_penalty(extra, penalty, step, terms)
                if not keeps_keywords:
                    own = (*stage.keywords, "param_specs")
                    extra = {name: value for name, value in extra.items() if name not in own}
            steps.append(step)
            extras.append(extra)
        return steps, grads, extras

    def _update_stages(
        self, step: Step, states: list[Any], updates: PyTree, extras: list[Mapping[str, Any]]
    ) -> PyTree:
        for index, stage in reversed(list(enumerate(self.stages))):
            if isinstance(stage, Link):
                updates, states[index] = stage.leave(
                    updates, states[index], step.params, extras[index]
                )
            elif stage._overrides("updates"):
                new, states[index] = stage.updates(step, _results(step, updates), states[index])
                updates = replace_leaves(updates, new)
        return updates

    def _weight_stages(self, step: Step, states: list[Any]) -> Tensors:
        unedited, directions = step.results, rehearsal.current()
        for index, stage in reversed(list(enumerate(self.stages))):
            if not isinstance(stage, Method) or not nesting.is_cast(stage, directions):
                continue
            followers, others = (x[:index] + x[index + 1 :] for x in (self.followers, states))
            step = dataclasses.replace(step, followers=followers, states=tuple(others))
            step, own = stage.weights(step, states[index])
            states[:] = [*step.states[:index], own, *step.states[index:]]
        if directions and directions.scene != "hold":
            edited = (path for path in unedited if step.results[path] is not unedited[path])
            directions.record({path: step.weight(path) for path in edited})
        return step.results


def _floats(tree: PyTree, weights: Tensors) -> Tensors:
    """The leaves of `tree` whose parameters are real floats, and not empty."""
    leaves = leaves_by_path(tree).items()
    return {path: leaf for path, leaf in leaves if trees.is_trainable(weights.get(path))}


def _results(step: Step, tree: PyTree) -> Tensors:
    # Only an update as wide as its weight can cancel it.
    with jax.numpy_dtype_promotion("standard"):
        return {
            path: jnp.asarray(result, jnp.result_type(result, step.old[path]))
            for path, result in _floats(tree, step.old).items()
            if path in step.grads
        }
