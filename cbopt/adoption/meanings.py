"""What the fields of each type of state mean. A value goes only to a field with its meaning.

A type that has no row here goes on as itself, and as nothing else. To let a new optimizer take or
give values, add its row to `MEANINGS`, with the same words wherever the quantity is the same.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from cbopt.adoption.parts import Part
from cbopt.adoption.releases import LAYOUTS, Layout
from cbopt.plasticity.moments.roles import Role, roles_of

OPTAX_ADAM = "optax.ScaleByAdamState"
LIFELONG, ADAMS_SQUARE = "cbopt.LifelongState", "Adam's mean square"
NOISE = "optax.AddNoiseState"  # Its count is that of a schedule, by which the noise fades.

_COUNT = {"count": "count"}
_ADAM = _COUNT | {"mu": "Adam's mean", "nu": ADAMS_SQUARE}
_RMSPROP = {"mu": "RMSprop's mean", "nu": "RMSprop's mean square"}
_INJECTED = _COUNT | {"hyperparams": "injected values"}
MEANINGS: dict[str, dict[str, str]] = {
    OPTAX_ADAM: _ADAM,
    "optax.ScaleByAmsgradState": _ADAM | {"nu_max": "largest corrected mean square"},
    "cbopt.AdamState": _ADAM | {"nu_max": "largest mean square"},
    "cbopt.LAMBState": _ADAM,
    "optax.ScaleByLionState": _COUNT | {"mu": "Lion's mean"},
    "cbopt.LionState": _COUNT | {"mu": "Lion's mean"},
    "optax.TraceState": {"trace": "momentum"},
    "cbopt.SGDState": _COUNT | {"trace": "momentum"},
    "optax.ScaleByRmsState": {"nu": _RMSPROP["nu"]},
    "optax.ScaleByRStdDevState": _RMSPROP,
    "cbopt.RMSpropState": _COUNT | _RMSPROP | {"trace": "RMSprop's momentum"},
    "optax.InjectHyperparamsState": _INJECTED,
    "optax.InjectStatefulHyperparamsState": _INJECTED,
    "cbopt.KeepParamsState": {"params": "the parameters"},
}

# What the new transformation or the parameters state, so that the saved value is out of date.
_STATED = {
    "injected values",
    "the parameters",
    "optax.MuonState.ns_coeffs",
    "optax.PerElementMeanAndVarianceEMAState.ema_decay",
    "optax.ScheduleFreeState.b1",
}
# Second moments that only grow. A new entry has had no gradient, so its own is what `init` gives.
_SUMS = {
    "cbopt.AdaGradState.sum_of_squares",
    "optax.MadgradState.grad_sum_sq",
    "optax.ScaleByRssState.sum_of_squares",
    "optax.ScaleBySM3State.mu",
}
_SQUARES = {
    *(Role.SECOND, Role.PACKED, Role.FACTOR),
    *(Role.OPTAX_FACTOR, Role.OPTAX_ROW, Role.OPTAX_COLUMN, Role.PER_AXIS),
}
# The fields of the parts that hand on updates in other units. Only names survive a checkpoint.
_NORMALISERS = {"nu", "nu_row", "v_row", "n", "e_g", "exp_avg_sq", "sum_of_squares", "grad_sum_sq"}
_NORMALISERS |= {"input_energy", "projector", "diff_params_memory", "step_sizes"}


def meaning(part: Part, field: str) -> str:
    if field == "count":
        return field
    return MEANINGS.get(part.type_name, {}).get(field, f"{part.type_name}.{field}")


def kept_by(part: Part) -> set[str]:
    """One part may go on from another if they have any of these in common."""
    if part.type_name in MEANINGS:
        return {meaning(part, name) for name in part.names - {"count"}} or {"count"}
    return {"count" if part.is_clock else part.type_name}


def is_stated(part: Part, field: str) -> bool:
    return meaning(part, field) in _STATED


def role(part: Part, field: str) -> Role | None:
    # `lifelong` keeps an age for each tensor, so a new one needs no mean squares from its peers.
    roles = roles_of(part.kind) if part.kind and part.type_name != LIFELONG else {}
    return roles.get(field, roles.get("*"))


def is_square(role: Role | None) -> bool:
    return role in _SQUARES


def is_sum(part: Part, field: str) -> bool:
    return meaning(part, field) in _SUMS


def with_units(parts: Sequence[Part]) -> Iterator[Part]:
    """The parts, each knowing whether one before it normalises its tensors' updates."""
    normalised: set[str] = set()
    for part in parts:
        # SAM's adversary takes steps of its own, which the other parts never see.
        is_adversary = "adv_state" in part.path.split("/")
        is_normalised = is_adversary or not normalised.isdisjoint(part.tensors)
        yield dataclasses.replace(part, is_normalised=is_normalised and not part.is_method)
        if part.fields.keys() & _NORMALISERS and not is_adversary:
            normalised |= part.tensors
        if part.names == {"rng_key"}:  # Differential privacy clips each example's gradient.
            normalised.update(*(other.tensors for other in parts))


def is_after_rate(part: Part) -> bool | None:
    """For a running sum or mean of whatever it is given. `None` for all else, or if unknown."""
    if part.type_name == "cbopt.SGDState":
        return False
    is_filter = part.type_name in ("optax.TraceState", "optax.EmaState")
    return part.link.is_after_rate if is_filter and part.link else None


def earlier_layout(saved: Part, new: Part) -> Layout | None:
    """The layout in which a release saved this part, unless it is today's."""
    for layout in (layout for layout in LAYOUTS if layout.state_type is new.kind):
        old = set(layout.fields) - {"inner_state"}
        if (old - new.names) | (old & new.fields.keys()) <= saved.names <= old:
            return layout
    return None


def is_known(saved: Part, new: Sequence[Part]) -> bool:
    """Whether a dict has the fields of a type of state."""
    return bool(_rows_like(saved)) or any(_has_fields_of(saved, part) for part in new)


def identified(
    saved: Part, new: Sequence[Part], successors: Mapping[str, Part], is_same_run: bool
) -> Part:
    """`saved` with a type, if a checkpoint has lost that and its fields' names suggest one.

    `successors` are the user's word on which new part goes on from which saved path.
    """
    if saved.kind is not None:
        return saved
    told = successors.get(saved.path)
    like = told if told and _has_fields_of(saved, told) else None
    like = like or max(
        (part for part in new if _has_fields_of(saved, part)),
        key=lambda part: (len(part.tensors & saved.tensors), part.path == saved.path),
        default=None,
    )
    rows = _rows_like(saved)
    if like and (like is told or is_same_run or not rows or like.type_name not in MEANINGS):
        return dataclasses.replace(saved, kind=like.kind, type_name=like.type_name)
    # Each of optax's optimizers is a chain, and cbopt's need none.
    package = "optax." if saved.link else "cbopt."
    name = max(rows, key=lambda name: name.startswith(package), default=saved.type_name)
    return dataclasses.replace(saved, type_name=name)


def _rows_like(saved: Part) -> list[str]:
    return [name for name, row in MEANINGS.items() if row.keys() == saved.names]


def _has_fields_of(saved: Part, new: Part) -> bool:
    if new.kind is None and saved.labels != new.labels:
        return False
    return new.fields.keys() <= saved.names <= new.names or earlier_layout(saved, new) is not None
