"""`Step.when` for resets of units. It keeps whole update tensors out of the conditional.

XLA writes out whatever passes through a `cond`. An update that it would have fused with its
gradient and with `apply_updates` then costs several times as much, which shows in plain SGD on
small batches. Where a step replaces at most one slice along an axis, only that slice passes
through, and a mask puts it in place outside. `Step.reset` still decides every value.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from cbopt.plasticity import guards
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.reset.rewriting import Reset
from cbopt.plasticity.reset.units import Chosen
from cbopt.plasticity.shards import put
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.step import State, Step, Tensors
from cbopt.units.layout import Group, Span

Choice = tuple[Mapping[str, Chosen], Mapping[str, list[Reset]], State]
"""Each group's chosen units, each tensor's resets, and the method's state."""


def reset_when(
    step: Step,
    due: jax.Array,
    choose: Callable[[Step, State], Choice[State]],
    state: State,
    groups: Mapping[str, Group],
    takes_one: Callable[[Group], bool],
    moments: Moments,
) -> tuple[Step, State]:
    """If `due`, makes the resets that `choose` gives. Under `vmap` it may run when not due."""
    results, states = step.arrays
    sliced = _sliced(step, groups, takes_one, moments)
    blanks = {span.path: jnp.zeros_like(results[span.path]) for _, span in sliced}
    paths = {span.path for group in groups.values() for span in group.spans} - blanks.keys()

    def cut(tensors: Tensors, chosen: Mapping[str, jax.Array]) -> list[Any]:
        """For each of `sliced`, a mask of one slice, and the values of that slice."""
        slices = []
        for name, span in sliced:
            shard = step.shards[span.path]
            mask = entry_mask(span, chosen[name], shard)
            slices.append((mask, shard.sum(put(~mask, 0, tensors[span.path]), (span.axis,))))
        return slices

    def reset(carried: Any) -> Any:
        whole, _, states, state = carried
        chosen, resets, state = choose(step.with_arrays((results | whole, states)), state)
        blanked = step.with_arrays((results | blanks | whole, states))
        new, states = blanked.reset(resets, moments).arrays
        slices = cut(new, {name: chosen[name].mask for name, _ in sliced})
        return {path: new[path] for path in whole}, slices, states, state

    nobody = {name: jnp.zeros(groups[name].shape, bool) for name, _ in sliced}
    carried = {path: results[path] for path in paths}, cut(blanks, nobody), states, state
    whole, slices, states, state = guards.when(due, reset, carried)
    results = results | whole
    for (_, span), (mask, values) in zip(sliced, slices, strict=True):
        results[span.path] = put(mask, values, results[span.path])
    return step.with_arrays((results, states)), state


def _sliced(
    step: Step, groups: Mapping[str, Group], takes_one: Callable[[Group], bool], moments: Moments
) -> list[tuple[str, Span]]:
    """The spans, each with its group's name, of which only one slice has to pass."""
    if not step.written.setting.bases:
        return []
    spans = [(name, span) for name, group in groups.items() for span in group.spans]
    wide = {s.path for n, s in spans if s.block * s.repeats > 1 or not takes_one(groups[n])}
    # An update made from state that is then mended has to be written out in any case.
    found = step.written.slots({span.path for _, span in spans}, moments)
    followed = {slot.path for _, _, slots in found for slot in slots}
    return [(name, span) for name, span in spans if span.path not in wide | followed]
