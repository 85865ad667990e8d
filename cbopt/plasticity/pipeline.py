"""The one pipeline that runs every nest of methods around an optimizer.

    gradient stages -> the optimizer's step -> update stages -> edits

A nest is a list of stages, outermost first. Its state stays nested, since that is the format of
checkpoints, and is taken apart into one state for each stage, and the optimizer's, for the step.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core import rounding, stepping, trees
from cbopt._core.meshes import vary_like
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path, replace_leaves
from cbopt.plasticity import callers, conditionals, nesting, penalties, receipts
from cbopt.plasticity.check import trial as trials
from cbopt.plasticity.gradients import Gradients
from cbopt.plasticity.method import Method, overrides
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.nesting import Chain, Stage
from cbopt.plasticity.reset import broken
from cbopt.plasticity.reset.draft import Draft, Setting
from cbopt.plasticity.reset.frozen import Frozen, check_trained
from cbopt.plasticity.shards import find_shards
from cbopt.plasticity.step import Step, Tensors
from cbopt.plasticity.writers import Writers, is_large
from cbopt.units.binding import bind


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
        ...     def propose(self, step, state):
        ...         return cbopt.extend.Edit(optax.tree.scale(0.5, step.weights)), state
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
        self.writers = Writers.among(stages)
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
        for writer, method in self.writers.methods.items():
            frozen = self._frozen.paths(params)
            if method.replaces:
                check_trained(bind(method.replaces, params), frozen)
            paths, change = method.changes(params)
            for index, (follower, state) in enumerate(zip(self.followers, states, strict=True)):
                if index != writer and (changed := set(paths) - frozen):
                    follower.slots(state, params, changed, change)
        for index in self.writers.methods:
            if hasattr(states[index], "receipt"):
                states[index] = states[index]._replace(receipt=vary_like(receipts.blank(), params))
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
        given = nesting.split(self.stages, state)
        trial, states = trials.taken(given)
        step = self._begin(params, grads, extra)
        nesting.check_anchors(self.stages, states, step.old)
        step, adjusted, extras = self._gradient_stages(step, states, Gradients(params, grads))
        optimise = functools.partial(self._optimised, adjusted, extras)
        sleepers = len(self.writers.sleepers)
        if 0 < sleepers == len(self.writers.methods) and not (additive or trial) and is_large(step):
            tree, states = self._decided_first(step, states, grads, optimise)
        else:
            # What a sleeper reads of the old weights would be copied, were they overwritten.
            tree, states = optimise(step, states, additive, in_place=not sleepers)
            if self.writers.methods:
                drafted = self._drafted(step, tree, states, additive)
                step = (
                    self.writers.tried(drafted, trial) if trial else self.writers.written(drafted)
                )
                (before, _), (results, (*states,)) = drafted.arrays, step.arrays
                if additive and not trial:
                    edited = {path: x for path, x in results.items() if x is not before[path]}
                    methods = [*self.writers.methods.values()]
                    results = results | callers.guarded(edited, methods, params, extra)
                    if any(method.resets for method in methods):
                        broken.refuse_eagerly(step.old, edited)
                tree = replace_leaves(tree, results)
        return tree, nesting.join(self.stages, trials.returned(states, given))

    def between_steps(
        self, params: PyTree, state: Any, change: Callable[[Step], Step]
    ) -> tuple[PyTree, optax.OptState]:
        """The parameters and the state after a change that is no method's."""
        states, old = nesting.split(self.stages, state), leaves_by_path(params)
        if any(x.follow is not Method.follow for x in nesting.hidden_methods(states)):
            raise ValueError(
                "A method in tx keeps its units' ages, but a wrapper hides it, so they could not "
                "follow. Use cbopt.chain for optax.chain. With any other wrapper, pass the method "
                "itself and its own part of the state."
            )
        frozen, weights = self._frozen.paths(params), _floats(params, old)
        step = Step(old, optax.tree.zeros_like(weights), {}, params, find_shards(old), frozen)
        draft = change(self._drafted(step, params, states, additive=False)).written
        return replace_leaves(params, draft.results), nesting.join(self.stages, draft.states)

    def _decided_first(
        self, step: Step, states: list[Any], grads: PyTree, optimise: Callable[..., Any]
    ) -> Any:
        """The new parameters and states, where it is known before the optimizer who will write.

        A step that changes no weight is then the optimizer's own, in place, at the price of
        compiling it twice. Each has its own conditional: XLA copies what two branches both change.
        """

        def begun(carried: Any) -> tuple[Step, list[Any]]:
            old = step.old | carried[0]
            params = replace_leaves(step.params, old)
            return dataclasses.replace(step, old=old, params=params), [*carried[1]]

        def ended(tree: PyTree, states: Sequence[Any]) -> Any:
            leaves = leaves_by_path(tree)
            return {path: leaves[path] for path in weights}, tuple(states)

        def quietly(carried: Any) -> Any:
            return ended(*optimise(*begun(carried), False, in_place=True))

        def writing(carried: Any) -> Any:
            step, states = begun(carried)
            tree, states = optimise(step, states, False, in_place=False)
            step = self.writers.written(self._drafted(step, tree, states, False), is_prepared=True)
            return ended(replace_leaves(tree, step.written.results), step.written.states)

        def awake(outcome: Any) -> Any:
            step, states = begun(outcome[1])
            step, writes = self.writers.prepared(self._drafted(step, {}, states, False))
            writes = conditionals.anywhere(writes)
            return writes, conditionals.when(
                writes, writing, ended(step.params, step.written.states)
            )

        weights = {
            path: jnp.asarray(step.old[path])
            for path in leaf_paths(grads)
            if hasattr(step.old[path], "dtype")
        }
        wakes = self.writers.wake(self._drafted(step, {}, states, False))
        written, carried = conditionals.when(
            wakes, awake, (jnp.zeros((), bool), (weights, tuple(states)))
        )
        step, states = begun(conditionals.when(~written, quietly, carried))
        return step.params, states

    def _optimised(
        self,
        grads: Gradients,
        extras: list[Mapping[str, Any]],
        step: Step,
        old: Sequence[Any],
        additive: bool,
        in_place: bool,
    ) -> tuple[PyTree, list[Any]]:
        """The updates or new parameters, and the states, after the optimizer and the `updates`."""
        tuning, params, states = stepping.tuning_of(self.optimizer), step.params, [*old]
        given = params, states[-1], grads.tree, grads.pending
        if in_place and not additive and not self._rescales:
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
        return tree, states

    def _drafted(self, step: Step, tree: PyTree, states: Sequence[Any], additive: bool) -> Step:
        is_stochastic = stepping.tuning_of(self.optimizer).is_stochastic
        time = rounding.clock(step.params, states) if is_stochastic else None
        setting = Setting(
            step.params, step.old if additive else {}, step.shards, time, self.followers
        )
        return dataclasses.replace(step, draft=Draft(setting, _results(step, tree), tuple(states)))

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
        frozen = self._frozen.paths(params) if self.writers.methods else frozenset[str]()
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
                turn = dataclasses.replace(
                    step, findings=nesting.findings(self.stages, states, index)
                )
                terms, states[index] = stage.gradient(turn, states[index])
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
