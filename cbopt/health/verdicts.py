"""From a probe's measures to a verdict. `benchmarks/verdicts.py` counts its hits and misses."""

import math
from collections.abc import Mapping
from typing import NamedTuple

Layers = Mapping[str, Mapping[str, float]]


class Sign(NamedTuple):
    """A measure is a sign in the worst layer if it is above `limit`, or below if it `falls`."""

    limit: float
    wording: str
    falls: bool = False


SIGNS = {
    "dormant": Sign(0.6, "{value:.0%} of the units of {layer} are dormant"),
    "saturated": Sign(0.25, "{value:.0%} of the units of {layer} are saturated"),
    # Healthy wide layers lose half to three quarters of their first rank, as they learn features.
    "rank_kept": Sign(0.2, "the rank of {layer} has fallen to {value:.0%} of the earlier", True),
    "weight_growth": Sign(7.0, "the weights of {layer} have grown {value:.1f} times"),
}
_LEAST_FIT = 0.6
# A network first learns its mean output, and its ranks dip. It is young up to this growth.
_YOUNG = 2.0
_MOST_NONFINITE = 0.5
# On few inputs that hardly vary, the measures describe one point, and no longer the network.
FEW_FEATURES, _LEAST_VARIATION = 12, 0.25


class Verdict(NamedTuple):
    is_losing: bool
    text: str
    can_tell: bool = True


def worst(layers: Layers, key: str, falls: bool = False) -> tuple[float, str] | None:
    values = [(_value(found, key), name) for name, found in layers.items() if key in found]
    # A rank that began at zero gives no ratio.
    return (min if falls else max)((x for x in values if math.isfinite(x[0])), default=None)


def _value(measures: Mapping[str, float], key: str) -> float:
    """Growth counts only from a layer's usual size on, since heads and others may start far below.

    That is the size of torch's and Equinox's initial weights, the smallest in common use.
    """
    if key != "weight_growth":
        return measures[key]
    return min(measures[key], measures["weight_size"] * math.sqrt(3 * measures["fan_in"]))


def judge(layers: Layers, refit: Mapping[str, float]) -> Verdict:
    sizes = {name: found.get("weight_size", 0.0) for name, found in layers.items()}
    if broken := [name for name, size in sizes.items() if not math.isfinite(size)]:
        text = f"The weights of {broken[0]} are not finite. Training has diverged: lower its rate."
        return Verdict(True, text)
    share, name = worst(layers, "nonfinite") or (0.0, "")
    if not share:
        return _by_signs(layers, refit)
    gaps = f"{100 * share:.3g}% of the values of {name} are not finite"
    if share > _MOST_NONFINITE:
        return Verdict(True, f"{gaps}. Unless the inputs hold NaN, training has diverged.")
    rest = _by_signs(layers, refit)
    return rest._replace(text=f"{gaps}, and were left out: check the inputs. {rest.text}")


def _by_signs(layers: Layers, refit: Mapping[str, float]) -> Verdict:
    variation, _ = worst(layers, "variation") or (1.0, "")
    dead, _ = worst(layers, "dead") or (0.0, "")
    if variation < _LEAST_VARIATION and dead < 1:  # Nothing passes a layer that is wholly dead.
        text = (
            f"The probe cannot tell. These inputs are few and nearly alike ({variation:.0%} of "
            "their size varies), as an on-policy agent's often are, and on such inputs its verdict "
            "is no better than chance. Go by the return, or by the loss on new tasks."
        )
        return Verdict(False, text, can_tell=False)
    signs, usual = [], "these are within the usual range"
    growth, _ = worst(layers, "weight_growth") or (0.0, "")
    for key, sign in SIGNS.items():
        found = worst(layers, key, sign.falls)
        if found and (found[0] < sign.limit if sign.falls else found[0] > sign.limit):
            wording = sign.wording.format(value=found[0], layer=found[1])
            if key == "rank_kept" and growth <= _YOUNG:
                usual = f"while {wording}, ranks often dip this early in training"
            else:
                signs.append(wording)
    direct = ""
    if refit:
        own, fresh = (1 - refit[key] for key in ("unfitted", "unfitted_fresh"))
        direct = f"it fits {own:.0%} of new random targets, and a fresh network {fresh:.0%}"
        signs += [direct] * (own < _LEAST_FIT * fresh)
        if math.isnan(own + fresh):
            direct = "the outputs were not finite, so it gave no result"
    if signs:
        test = f" In the test, {direct}." if direct and direct not in signs else ""
        return Verdict(
            True,
            f"This network is probably losing plasticity: {'; '.join(signs)}. Try a lower learning "
            f"rate, or cbopt.plastic around the optimizer.{test}",
        )
    has_earlier = any("weight_growth" in measures for measures in layers.values())
    hint = "" if has_earlier else " Give probe earlier=start_params to see what has changed."
    hint = (
        f"{hint} Give probe fresh=new_params for a direct test."
        if not direct
        else f"{hint} In the test, {direct}."
    )
    return Verdict(
        False,
        "No clear sign of lost plasticity. Healthy networks also have dormant units and growing "
        f"weights, and {usual}; a mild loss would not show.{hint}",
    )
