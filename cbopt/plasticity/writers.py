"""The methods of a nest that change weights, and how a step avoids those that mostly sleep.

XLA writes out whatever passes through a conditional, and copies a weight that is read after the
optimizer has overwritten it. So as few tensors as possible meet the sleepers' conditional.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from cbopt.plasticity import conditionals, edits, nesting, stacking
from cbopt.plasticity.check.trial import Trial
from cbopt.plasticity.method import Method, overrides
from cbopt.plasticity.nesting import Stage
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.binding import bind, trained


class Sleeper(Method):
    """A method that edits nothing in most steps. Neighbours of this kind share one conditional.

    Attributes:
        is_entrywise: whether `propose` keeps its state, and moves each entry by a formula of its
            own. It may then get the tensors in several calls, and is fused with the update.
    """

    is_entrywise: ClassVar[bool] = False

    def wakes(self, step: Step, state: Any) -> jax.Array:
        """False if `prepare` and `propose` would change nothing, unless a method inside it does.

        It may be asked before the optimizer has run.
        """
        raise NotImplementedError

    def prepare(self, step: Step, state: Any) -> tuple[jax.Array, Any]:
        """Whether there may be an edit, and the state after the work that needs no new weights."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Writers:
    """The stages of a nest, and by their index, innermost first, those that are to write."""

    stages: Sequence[Stage]
    methods: dict[int, Method]

    @classmethod
    def among(cls, stages: Sequence[Stage]) -> "Writers":
        inside_out = reversed(list(enumerate(stages)))
        methods = {i: x for i, x in inside_out if isinstance(x, Method) and overrides(x, "propose")}
        return cls(stages, methods)

    @property
    def sleepers(self) -> dict[int, Sleeper]:
        return {index: x for index, x in self.methods.items() if isinstance(x, Sleeper)}

    def wake(self, step: Step) -> jax.Array:
        states = step.written.states
        return conditionals.any_of(x.wakes(step, states[i]) for i, x in self.sleepers.items())

    def prepared(self, step: Step) -> tuple[Step, jax.Array]:
        """After every sleeper's `prepare`, and whether any may have weights to change."""
        results, flags = step.written.results, []
        step = _with_results(step, {})
        for index, method in self.sleepers.items():
            flag, state = method.prepare(self._turn(step, index), step.written.states[index])
            step = _with_state(step, index, state)
            flags.append(flag)
        return _with_results(step, results), conditionals.any_of(flags)

    def written(self, step: Step, is_prepared: bool = False) -> Step:
        """After every method's turn."""
        for sleep, run in itertools.groupby(self.methods, self.sleepers.__contains__):
            part = self._only([*run])
            step = part._written_if_awake(step, is_prepared) if sleep else part._edited(step)
        return step

    def tried(self, step: Step, trial: Trial) -> Step:
        """In `cbopt.check`, the methods that the trial is for act at once, and no others."""
        before, step = step.written.results, dataclasses.replace(step, forced=True)
        for index, method in self.methods.items():
            if trial.acting == ("resets" if method.replaces and method.resets else "others"):
                groups = bind(method.replaces, step.shapes) if method.replaces else {}
                trial.groups.update(trained(groups, step.grads))
                step = self._only([index])._woken(step)
        after = step.written.results
        trial.record({path: step.weight(path) for path in after if after[path] is not before[path]})
        return step

    def _only(self, indices: Collection[int]) -> "Writers":
        return Writers(self.stages, {index: self.methods[index] for index in indices})

    def _turn(self, step: Step, index: int) -> Step:
        """The step as the method at `index` gets it."""
        findings = nesting.findings(self.stages, step.written.states, index)
        draft, may_reset = step.written.with_state(index, None), bool(self.methods[index].resets)
        setting = dataclasses.replace(draft.setting, writer=index, may_reset=may_reset)
        draft = dataclasses.replace(draft, setting=setting)
        return dataclasses.replace(step, draft=draft, findings=findings)

    def _woken(self, step: Step) -> Step:
        return self._edited(self.prepared(step)[0])

    def _edited(self, step: Step, is_fused: bool = False) -> Step:
        for index, method in self.methods.items():
            turn = self._turn(step, index)
            edit, state = method.propose(turn, step.written.states[index])
            step, state = edits.applied(turn, edit, state, is_fused)
            step = _with_state(step, index, state)
        return step

    def _written_if_awake(self, step: Step, is_prepared: bool) -> Step:
        """Tensors that only entrywise methods change stay outside the conditional."""
        held, results = self._held(step), step.written.results
        step = _with_results(step, {path: x for path, x in results.items() if path in held})

        def woken(arrays: Any) -> Any:
            return self._woken(step.with_arrays(arrays)).arrays

        if is_prepared:
            step = self._edited(step)
        else:
            step = step.with_arrays(conditionals.when(self.wake(step), woken, step.arrays))
        inside, rest = step.written.results, {p: x for p, x in results.items() if p not in held}
        entrywise = self._only([index for index, x in self.sleepers.items() if x.is_entrywise])
        step = entrywise._edited(_with_results(step, rest), is_fused=True)
        return _with_results(step, inside | step.written.results)

    def _held(self, step: Step) -> Collection[str]:
        others = [method for method in self.sleepers.values() if not method.is_entrywise]
        if not is_large(step) or not all(method.replaces for method in others):
            return step.written.results.keys()
        groups = (group for x in others for group in bind(x.replaces, step.shapes).values())
        return {span.path for group in groups for span in group.spans}


def is_large(step: Step) -> bool:
    """Whether a pass over the weights costs enough to be worth a longer program."""
    sizes = (jnp.size(step.old[path]) for path in step.grads)
    return any(not isinstance(size, int) or size > stacking.MOST_ENTRIES for size in sizes)


def _with_results(step: Step, results: Tensors) -> Step:
    return step.with_arrays((results, step.written.states))


def _with_state(step: Step, index: int, state: object) -> Step:
    return dataclasses.replace(step, draft=step.written.with_state(index, state))
