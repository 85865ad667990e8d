"""Carries out resets of units, and keeps whole update tensors out of their conditional.

XLA writes out whatever passes through a `cond`. An update that it would have fused with its
gradient and with `apply_updates` then costs several times as much, which shows in plain SGD on
small batches. Where a step replaces at most one slice along an axis, only that slice passes
through, and a mask puts it in place outside. `reset` still decides every value.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt.plasticity import conditionals
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.reset.draft import Resets
from cbopt.plasticity.reset.units import Chosen
from cbopt.plasticity.shards import put
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.layout import Group, Span


class UnitEdit(NamedTuple):
    """An edit of whole units, whose choice shares its conditional, since both are rare.

    Attributes:
        when: whether any group is due. Under `vmap`, `choose` may also run if none is.
        choose: from the step and the `records`, gives each group's chosen units, each tensor's
            resets, and the new records.
        records: what a choice changes of the method's state.
        state: gives that state from the records.
        groups: the groups that may have a turn.
        takes_one: whether a group is certain to lose at most one unit of each copy in its stack.
        moments: what a reset does to them.
    """

    when: jax.Array
    choose: Callable[[Step, Any], tuple[Mapping[str, Chosen], Resets, Any]]
    records: Any
    state: Callable[[Any], Any]
    groups: Mapping[str, Group]
    takes_one: Callable[[Group], bool]
    moments: Moments


def reset(step: Step, resets: Resets, moments: Moments, keep: ArrayLike | None = None) -> Step:
    """The step after these resets, which all states have followed."""
    step = step.with_arrays(step.written.reset(resets, moments, keep).arrays)
    return step.with_arrays(step.written.followed(step, resets, keep).arrays)


def applied(step: Step, edit: UnitEdit) -> tuple[Step, Any]:
    """The step after the edit, and the state of the method that proposed it."""
    groups, moments = edit.groups, edit.moments
    results, states = step.arrays
    sliced = _sliced(step, groups, edit.takes_one, moments)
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

    def replace(carried: Any) -> Any:
        whole, _, states, records = carried
        chosen, resets, records = edit.choose(step.with_arrays((results | whole, states)), records)
        blanked = step.with_arrays((results | blanks | whole, states))
        new, states = reset(blanked, resets, moments).arrays
        slices = cut(new, {name: chosen[name].mask for name, _ in sliced})
        return {path: new[path] for path in whole}, slices, states, records

    nobody = {name: jnp.zeros(groups[name].shape, bool) for name, _ in sliced}
    carried = {path: results[path] for path in paths}, cut(blanks, nobody), states, edit.records
    whole, slices, states, records = conditionals.when(edit.when, replace, carried)
    results = results | whole
    for (_, span), (mask, values) in zip(sliced, slices, strict=True):
        results[span.path] = put(mask, values, results[span.path])
    return step.with_arrays((results, states)), edit.state(records)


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
