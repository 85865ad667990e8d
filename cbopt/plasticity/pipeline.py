"""The one pipeline that runs every nest of methods around an optimizer.

    gradient stages -> the optimizer's step -> update stages -> weight stages

A nest is a list of stages, outermost first. Its state stays nested, since that is the format of
checkpoints, and is taken apart into one state for each stage, and the optimizer's, for the step.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core import rounding, stepping, trees
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt.plasticity import callers, guards, nesting, penalties
from cbopt.plasticity.check import trial as trials
from cbopt.plasticity.gradients import Gradients
from cbopt.plasticity.method import Method, overrides
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.nesting import Chain, Stage
from cbopt.plasticity.reset.draft import Draft, Setting
from cbopt.plasticity.reset.frozen import Frozen, check_trained
from cbopt.plasticity.shards import find_shards
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.binding import bind, trained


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

    return stepping.transformation(nest.init, update, tuned_step, nest=nest)


def nest_of(tx: optax.GradientTransformation) -> "Nest | None":
    """The nest that `tx` runs, unless something else has been wrapped around it."""
    routes = stepping.routes_of(tx)
    return routes.nest if routes and routes.owner.init is tx.init else None


class Nest:
    """Stages, outermost first, around an optimizer."""

    def __init__(self, stages: Sequence[Stage], optimizer: optax.GradientTransformation) -> None:
        self.stages, self.optimizer = tuple(stages), optimizer
        self.methods = [stage for stage in stages if isinstance(stage, Method)]
        self.writers = {
            index: stage
            for index, stage in enumerate(stages)
            if isinstance(stage, Method) and overrides(stage, "weights")
        }
        self.followers = [*map(nesting.follower, stages), Follower(optimizer)]
        # Updates that are rescaled after cbopt's optimizer has rounded them are rounded again.
        earlier = (tx for stage in stages if isinstance(stage, Chain) for tx in stage.before)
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
        for writer, method in self.writers.items():
            frozen = self._frozen.paths(params)
            if method.replaces:
                check_trained(bind(method.replaces, params), frozen)
            paths, change = method.changes(params)
            for index, (follower, state) in enumerate(zip(self.followers, states, strict=True)):
                if index != writer and (changed := set(paths) - frozen):
                    follower.slots(state, params, changed, change)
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
        trial = trials.current()
        if additive and self.writers and not trial:
            self._refuse_spoilers(params)
        states = nesting.split(self.stages, state)
        nesting.check_anchors(self.stages, states, params)
        tuning = stepping.tuning_of(self.optimizer)
        step = self._begin(params, grads, extra)
        step, adjusted, extras = self._gradient_stages(step, states, Gradients(params, grads))
        given = params, states[-1], adjusted.tree, adjusted.pending
        if not additive and not self._rescales:
            tree, states[-1] = tuning.step(*given, **extras[-1])
        else:
            tree, states[-1] = tuning.update(*given, **extras[-1])
            tree = self._update_stages(step, states, tree, extras)
            if tuning.is_stochastic and self._rescales:
                tree = rounding.exact_updates(params, tree, states)
            tree = tree if additive else stepping.apply_updates(params, tree)
        if any(overrides(method, "penalty") for method in self.methods):
            # A loss that a line search hands back to the user would get the penalty twice.
            for index, follower in enumerate(self.followers):
                cached = follower.slots(states[index], params, (), "penalty")
                masks = {slot.index: True for slot in cached}
                states[index] = follower.restart(states[index], params, masks)
        if self.writers:
            time = rounding.clock(params, states) if tuning.is_stochastic else None
            bases = step.old if additive else {}
            setting = Setting(params, bases, step.shards, time, self.followers)
            draft = Draft(setting, _results(step, tree), tuple(states))
            step = dataclasses.replace(step, draft=draft)
            results, states[:] = (self._tried(step, trial) if trial else self._written(step)).arrays
            tree = replace_leaves(tree, results)
        return tree, nesting.join(self.stages, states)

    def _refuse_spoilers(self, params: PyTree) -> None:
        methods = [*self.writers.values()]
        resets = any(method.resets for method in methods)
        shapes = {getattr(x, "shape", ()) for x in jax.tree.leaves(params) if resets}
        callers.refuse_spoilers(methods[0].name, params, shapes)

    def _begin(self, params: PyTree, grads: PyTree, extra: Mapping[str, Any]) -> Step:
        if not self.methods:
            return Step({}, {}, extra, params, {})
        trees.check_paths(grads, params)
        old = leaves_by_path(params)
        shards = find_shards(old, extra.get("param_specs"))
        for method in self.methods:
            if not method.takes_blocks and any(shard.mesh_axes for shard in shards.values()):
                raise ValueError(
                    f"{method.name} needs whole tensors, but shard_map has split the parameters. "
                    "Use it under jax.jit, which shards them as well."
                )
        frozen = self._frozen.paths(params) if self.writers else frozenset[str]()
        names = {name for x in self.methods for network in x.replaces for name in network or ()}
        return Step(old, _floats(grads, old), extra, params, shards, frozen, frozenset(names))

    def _gradient_stages(
        self, step: Step, states: list[Any], grads: Gradients
    ) -> tuple[Step, Gradients, list[Mapping[str, Any]]]:
        """The step and the gradients as the optimizer gets them, and each stage's keywords."""
        extras = [step.extra]
        keeps_keywords = bool(nesting.hidden_methods(states))
        for index, stage in enumerate(self.stages):
            extra = extras[-1]
            if isinstance(stage, Chain):
                grads, states[index] = stage.enter(grads, states[index], extra)
                if stage.before and self.methods:
                    seen = _floats(grads.written_out(), step.old)
                    step = dataclasses.replace(step, grads=seen, scalings=grads.scalings())
            else:
                terms, states[index] = stage.gradient(step, states[index])
                grads = grads.plus(terms, step.old, step.grads)
                if overrides(stage, "penalty"):
                    penalty = functools.partial(stage.penalty, state=states[index])
                    extra = penalties.with_penalty(extra, penalty, step, terms)
                if not keeps_keywords:
                    own = (*stage.keywords, "param_specs")
                    extra = {name: value for name, value in extra.items() if name not in own}
            extras.append(extra)
        return step, grads, extras

    def _update_stages(
        self, step: Step, states: list[Any], updates: PyTree, extras: list[Mapping[str, Any]]
    ) -> PyTree:
        for index, stage in reversed(list(enumerate(self.stages))):
            if isinstance(stage, Chain):
                updates, states[index] = stage.leave(
                    updates, states[index], step.params, extras[index]
                )
            elif overrides(stage, "updates"):
                new, states[index] = stage.updates(step, _results(step, updates), states[index])
                updates = replace_leaves(updates, new)
        return updates

    def _written(self, step: Step) -> Step:
        """After every method's `weights`, innermost first."""
        writers = reversed(self.writers)
        for sleep, run in itertools.groupby(writers, lambda i: overrides(self.writers[i], "wakes")):
            indices = list(run)
            if sleep and len(indices) > 1:
                step = self._write_if_awake(step, indices)
            else:
                step = functools.reduce(self._write, indices, step)
        return step

    def _write_if_awake(self, step: Step, indices: list[int]) -> Step:
        def write(arrays: Any) -> Any:
            return functools.reduce(self._write, indices, step.with_arrays(arrays)).arrays

        flags = (self.writers[i].wakes(step, step.states[i]) for i in indices)
        awake = functools.reduce(jnp.logical_or, flags, jnp.zeros((), bool))
        return step.with_arrays(guards.when(awake, write, step.arrays))

    def _tried(self, step: Step, trial: trials.Trial) -> Step:
        """In `cbopt.check`, the methods that the trial is for act at once, and no others."""
        before, step = step.written.results, dataclasses.replace(step, forced=True)
        for index, method in reversed(self.writers.items()):
            if trial.acting == ("resets" if method.replaces and method.resets else "others"):
                groups = bind(method.replaces, step.shapes) if method.replaces else {}
                trial.groups.update(trained(groups, step.grads))
                step = self._write(step, index)
        after = step.written.results
        trial.record({path: step.weight(path) for path in after if after[path] is not before[path]})
        return step

    def _write(self, step: Step, index: int) -> Step:
        draft, state = step.written.with_state(index, None), step.states[index]
        draft = dataclasses.replace(draft, setting=dataclasses.replace(draft.setting, writer=index))
        step, state = self.writers[index].weights(dataclasses.replace(step, draft=draft), state)
        return dataclasses.replace(step, draft=step.written.with_state(index, state))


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
