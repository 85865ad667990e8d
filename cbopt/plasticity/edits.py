"""`Edit`: a change to the weights, as data; and the one function that carries it out."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core.paths import nearest
from cbopt._core.validation import check_choice
from cbopt.plasticity import conditionals
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.reset import slices
from cbopt.plasticity.reset.rewriting import Reset
from cbopt.plasticity.reset.slices import UnitEdit
from cbopt.plasticity.shards import put
from cbopt.plasticity.step import Step, Tensors

ByPath = Mapping[str, ArrayLike] | Callable[[Tensors], Mapping[str, ArrayLike]]


@dataclasses.dataclass(frozen=True)
class Edit:
    """A change to the weights that a method proposes.

    `values` and `afresh` are dicts by path, or functions from the new weights to such dicts. A
    function runs only in the steps that make the edit, also under `vmap`.

    Attributes:
        values: the new values. Tensors that it leaves out stay as they are.
        when: whether to make the edit in this step. It may be traced.
        afresh: `False` only moves the weights, and moments and anchors stay. With `True` they start
            afresh, and all moments, anchors and ages follow. With a mask for each tensor of
            `values` the marked entries do so, and the others keep their old values.
        moments: what starting afresh does to the optimizer's moments, as in `cbopt.reset_layers`.
        keep: the share of the old weights that is left in values which start afresh, if any.
        then: what becomes of the method's state in a step that makes the edit.

    Examples:
        See `cbopt.extend.with_edits`.
    """

    values: ByPath
    _: dataclasses.KW_ONLY
    when: jax.Array | bool = True
    afresh: bool | ByPath = False
    moments: Moments = "typical"
    keep: ArrayLike | None = None
    then: Callable[[Any], Any] = lambda state: state

    def __post_init__(self) -> None:
        check_choice(("typical", "zero", "keep", "restart"), moments=self.moments)
        if jnp.shape(self.when) or jnp.result_type(self.when) != jnp.bool_:
            raise ValueError(
                f"An edit's when must be one flag; got {self.when!r}. To choose entries, use "
                "jnp.where in its values, or a mask in afresh."
            )


Proposal = Edit | UnitEdit | None


def applied(step: Step, edit: Proposal, state: Any, is_fused: bool = False) -> tuple[Step, Any]:
    """The step after the edit, with all other states brought along; and the proposer's state.

    If it `is_fused`, a select takes the place of the conditional.
    """
    if edit is None:
        return step, state
    if isinstance(edit, UnitEdit):
        return slices.applied(step, edit)
    if not isinstance(edit, Edit):
        raise ValueError(
            "propose must return a cbopt.extend.Edit or None, and then the state; got a "
            f"{type(edit).__name__} first."
        )
    if edit.when is True or step.forced:
        return _made(step, edit), edit.then(state)

    def changed(old: Any) -> Any:
        new = _made(step.with_arrays(old[0]), edit).arrays, edit.then(old[1])
        return conditionals.choose(edit.when, new, old)

    guard = conditionals.selected if is_fused else conditionals.when
    arrays, state = guard(edit.when, changed, (step.arrays, state))
    return step.with_arrays(arrays), state


def _made(step: Step, edit: Edit) -> Step:
    def by_path(given: ByPath) -> Mapping[str, Any]:
        return given(step.weights) if callable(given) else given

    values = by_path(edit.values)
    _check_values(step, values)
    if edit.afresh is False:
        return step.with_arrays(step.written.moved(values).arrays)
    if not step.written.setting.may_reset:
        raise ValueError(
            "A method whose edits start weights afresh must say so, or init cannot refuse a "
            "pipeline that would miss its resets. Pass resets=True to with_edits. In a Method, set "
            'resets = "units" if it renews whole units, and otherwise resets = "entries".'
        )
    masks = dict.fromkeys(values, True) if edit.afresh is True else by_path(edit.afresh)
    if unpaired := masks.keys() ^ values.keys():
        raise ValueError(
            f"An edit's afresh and values must name the same tensors, but only one has "
            f"{min(unpaired)!r}."
        )
    resets = {path: [_as_reset(masks[path], x, step.old[path])] for path, x in values.items()}
    return slices.reset(step, resets, edit.moments, edit.keep) if resets else step


def _check_values(step: Step, paths: Collection[str]) -> None:
    known = step.written.results.keys() - step.frozen
    if unknown := set(paths) - known:
        raise ValueError(
            f"A method can change only the tensors in step.weights, and {min(unknown)!r} is "
            f"not among them. The nearest are {nearest(min(unknown), known)}."
        )


def _as_reset(mask: ArrayLike, values: ArrayLike, like: jax.Array) -> Reset:
    if mask is True:
        return Reset.of(jnp.ones((1,) * like.ndim, bool), values)
    return Reset.of(put(mask, True, jnp.zeros_like(like, bool)), values)
