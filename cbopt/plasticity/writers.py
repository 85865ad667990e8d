"""The methods of a nest that change weights, and how a step avoids those that mostly sleep.

XLA writes out whatever passes through a conditional, and copies a weight that is read after the
optimizer has overwritten it. So as few tensors as possible meet the sleepers' conditional.
"""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from cbopt.plasticity import guards, stacking
from cbopt.plasticity.check.trial import Trial
from cbopt.plasticity.method import Method, overrides
from cbopt.plasticity.nesting import Stage
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.binding import bind, trained


@dataclasses.dataclass(frozen=True)
class Writers:
    """Such methods by their index in the nest, innermost first."""

    methods: dict[int, Method]

    @classmethod
    def among(cls, stages: Sequence[Stage]) -> "Writers":
        inside_out = reversed(list(enumerate(stages)))
        return cls(
            {i: x for i, x in inside_out if isinstance(x, Method) and overrides(x, "weights")}
        )

    @property
    def sleep(self) -> list[bool]:
        return [overrides(method, "wakes") for method in self.methods.values()]

    def wake(self, step: Step) -> jax.Array:
        return guards.any_of(x.wakes(step, step.states[i]) for i, x in self.methods.items())

    def prepared(self, step: Step) -> tuple[Step, jax.Array]:
        """After every method's `prepare`, and whether any has weights to change."""
        results, flags = step.written.results, []
        step = _with_results(step, {})
        for index, method in self.methods.items():
            flag, state = method.prepare(_turn(step, index, method), step.states[index])
            step = _with_state(step, index, state)
            flags.append(flag)
        return _with_results(step, results), guards.any_of(flags)

    def written(self, step: Step, is_prepared: bool = False) -> Step:
        """After every method's turn."""
        for sleep, run in itertools.groupby(
            self.methods.items(), lambda x: overrides(x[1], "wakes")
        ):
            part = Writers(dict(run))
            step = part._written_if_awake(step, is_prepared) if sleep else part._in_turns(step)
        return step

    def tried(self, step: Step, trial: Trial) -> Step:
        """In `cbopt.check`, the methods that the trial is for act at once, and no others."""
        before, step = step.written.results, dataclasses.replace(step, forced=True)
        for index, method in self.methods.items():
            if trial.acting == ("resets" if method.replaces and method.resets else "others"):
                groups = bind(method.replaces, step.shapes) if method.replaces else {}
                trial.groups.update(trained(groups, step.grads))
                step = Writers({index: method})._in_turns(step)
        after = step.written.results
        trial.record({path: step.weight(path) for path in after if after[path] is not before[path]})
        return step

    def _in_turns(self, step: Step) -> Step:
        return self._changed(self.prepared(step)[0])

    def _changed(self, step: Step) -> Step:
        for index, method in self.methods.items():
            step, state = method.weights(_turn(step, index, method), step.states[index])
            step = _with_state(step, index, state)
        return step

    def _written_if_awake(self, step: Step, is_prepared: bool) -> Step:
        """Tensors that only entrywise methods change stay outside the conditional."""
        entrywise = Writers({i: x for i, x in self.methods.items() if x.is_entrywise})
        held = self._held(step)
        results = step.written.results
        step = _with_results(step, {path: x for path, x in results.items() if path in held})
        if is_prepared:
            step = self._changed(step)
        else:
            step = step.with_arrays(
                guards.when(
                    self.wake(step),
                    lambda x: self._in_turns(step.with_arrays(x)).arrays,
                    step.arrays,
                )
            )
        inside, rest = step.written.results, {p: x for p, x in results.items() if p not in held}
        step = entrywise._changed(dataclasses.replace(_with_results(step, rest), selects=True))
        return dataclasses.replace(
            _with_results(step, inside | step.written.results), selects=False
        )

    def _held(self, step: Step) -> Collection[str]:
        others = [method for method in self.methods.values() if not method.is_entrywise]
        if not is_large(step) or not all(method.replaces for method in others):
            return step.written.results.keys()
        groups = (group for x in others for group in bind(x.replaces, step.shapes).values())
        return {span.path for group in groups for span in group.spans}


def is_large(step: Step) -> bool:
    """Whether a pass over the weights costs enough to be worth a longer program."""
    sizes = (jnp.size(step.old[path]) for path in step.grads)
    return any(not isinstance(size, int) or size > stacking.MOST_ENTRIES for size in sizes)


def _with_results(step: Step, results: Tensors) -> Step:
    return step.with_arrays((results, step.states))


def _with_state(step: Step, index: int, state: object) -> Step:
    return dataclasses.replace(step, draft=step.written.with_state(index, state))


def _turn(step: Step, index: int, method: Method) -> Step:
    draft = step.written.with_state(index, None)
    setting = dataclasses.replace(draft.setting, writer=index, may_reset=bool(method.resets))
    return dataclasses.replace(step, draft=dataclasses.replace(draft, setting=setting))
