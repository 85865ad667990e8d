"""Finds the pairs of parts whose fields have the same names, but may not mean the same."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cbopt.adoption import arrays, meanings
from cbopt.adoption.meanings import OPTAX_ADAM
from cbopt.adoption.parts import Part, is_record

Moments = tuple[Any, Any]

# In a checkpoint, these types look like Adam's.
_LIKE_ADAM = {
    "optax.ScaleByBeliefState",
    "optax.ScaleByNovogradState",
    "optax.ScaleByRStdDevWithCountState",
}
# Adamax's nu is the largest recent |gradient|, so its |mu| stays below a small multiple of that.
_MOST_FOR_ADAMAX = 2.0
# Adam's mu²/nu is at most about 50 by default, and 1,000 without momentum. ADOPT's has no bound,
# since its mu is of gradients that have been normalised, and is therefore never tiny.
_MOST_FOR_ADAM, _LEAST_FOR_ADOPT = 2000.0, 0.01
# Yogi's nu is Adam's, but it starts here, and stays here for as long as the gradients are smaller.
_YOGIS_START = 1e-6


class Objection(NamedTuple):
    """Why a saved part may not suit a new one, and whether that is certain."""

    reason: str
    is_certain: bool


def objections(
    pairs: Sequence[tuple[Part, Part]],
    first_moments: Callable[[Sequence[Part]], Mapping[Part, Moments]],
) -> dict[tuple[Part, Part], Objection]:
    """`first_moments` tries the new parts out, where optax gives several rules one class."""
    found = {pair: _by_place(*pair) or _by_names(*pair) for pair in pairs}
    adams = [pair for pair in pairs if not found[pair] and _may_be_another_rule(*pair)]
    unsure = list(dict.fromkeys(new for _, new in adams if new.type_name == OPTAX_ADAM))
    tried = first_moments(unsure) if unsure else {}
    if untried := [part.path for part in unsure if part not in tried]:
        logging.getLogger("cbopt").warning(
            "adopt_state could not try tx out, and takes its members at %s for Adam. If they are "
            "Adamax or ADOPT, say in origins what they go on from.",
            untried,
        )
    for saved, new in adams:
        rule = (_rule([tried[new]]) or "Adamax") if new in tried else "Adam"
        found[saved, new] = _by_values(saved, rule) or _by_start(saved, new)
    return {pair: objection for pair, objection in found.items() if objection}


def _by_place(saved: Part, new: Part) -> Objection | None:
    sides = {meanings.is_after_rate(part) for part in (saved, new)}
    # A checkpoint may omit the members that keep nothing, and so seem to end early.
    has_stayed = saved.link and new.link and saved.link.position == new.link.position
    has_crossed = sides == {False, True} and (is_record(saved.node) or not has_stayed)
    if saved.tensors and new.tensors and (has_crossed or saved.is_normalised != new.is_normalised):
        return Objection(
            f"{saved.path!r} was kept at another point of the pipeline than {new.path!r} is, so it "
            "has other units, and maybe the other sign.",
            True,
        )
    return None


def _by_names(saved: Part, new: Part) -> Objection | None:
    has_maxima = saved.link and all("nu_max" in part.fields for part in (saved, new))
    if not is_record(saved.node) and (new.type_name in _LIKE_ADAM or has_maxima):
        return Objection(
            f"A checkpoint keeps no classes, and several optimizers have the fields of "
            f"{saved.path!r}, with other meanings.",
            False,
        )
    return None


def _may_be_another_rule(saved: Part, new: Part) -> bool:
    if OPTAX_ADAM not in (saved.type_name, new.type_name) or not saved.tensors & new.tensors:
        return False
    return not (saved.count and arrays.are_equal(saved.count.array, 0))


def _by_values(saved: Part, wanted: str) -> Objection | None:
    means, squares = (saved.fields.get(name, {}) for name in ("mu", "nu"))
    moments = [(x.array, squares[rest].array) for rest, x in means.items() if rest in squares]
    shared = "optax keeps Adam, Adamax and ADOPT in one class"
    if saved.type_name != OPTAX_ADAM:
        rule: str | None = "Adam"
    elif any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(moments)):
        return Objection(f"{shared}, and while {saved.path!r} is traced they look alike.", False)
    else:
        rule = _rule(sorted(moments, key=lambda pair: -pair[0].size))
    if rule is None:
        return Objection(f"{shared}, and the values at {saved.path!r} fit more than one.", False)
    if rule != wanted:
        return Objection(f"{saved.path!r} holds {rule}'s moments, and tx needs {wanted}'s.", True)
    return None


def _by_start(saved: Part, new: Part) -> Objection | None:
    if saved.type_name != OPTAX_ADAM or not saved.fields.get("nu"):
        return None
    old, own = (max(x.fields["nu"].values(), key=lambda x: x.array.size) for x in (saved, new))
    with jax.ensure_compile_time_eval():
        seems_yogis = bool(_is_mostly_yogis_start(old.array))
        if not seems_yogis or arrays.are_equal(_is_mostly_yogis_start(own.array), True):
            return None
    return Objection(f"{old.path!r} is mostly Yogi's initial value, which is no moment.", False)


@jax.jit
def _is_mostly_yogis_start(nu: jax.Array) -> jax.Array:
    return (jnp.abs(nu.astype(jnp.float32) / _YOGIS_START - 1) < 0.3).mean(dtype=jnp.float32) > 0.5


def _rule(moments: Iterable[Moments]) -> str | None:
    """The rule that has made these, or `None` if that could have been Adamax."""
    for mu, nu in moments:
        with jax.ensure_compile_time_eval():
            excludes_adam, excludes_adamax = _excluded(mu, nu)
        if excludes_adam or excludes_adamax:
            return "ADOPT" if excludes_adam else "Adam"
    return None


@jax.jit
def _excluded(mu: jax.Array, nu: jax.Array) -> tuple[jax.Array, jax.Array]:
    size, nu = jnp.abs(mu).astype(jnp.float32), jnp.abs(nu).astype(jnp.float32)
    is_normalised = (size**2 > _MOST_FOR_ADAM * nu) & (size > _LEAST_FOR_ADOPT)
    return is_normalised.any(), (size > _MOST_FOR_ADAMAX * nu).any()
