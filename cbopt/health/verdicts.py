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
    "rank_kept": Sign(0.5, "the rank of {layer} has fallen to {value:.0%} of the earlier", True),
    "weight_growth": Sign(7.0, "the weights of {layer} have grown {value:.1f} times"),
}
_LEAST_FIT = 0.6


class Verdict(NamedTuple):
    is_losing: bool
    text: str


def worst(layers: Layers, key: str, falls: bool = False) -> tuple[float, str] | None:
    values = [(measures[key], name) for name, measures in layers.items() if key in measures]
    # Weights that began at zero have grown without bound, which says nothing.
    return (min if falls else max)((x for x in values if math.isfinite(x[0])), default=None)


def judge(layers: Layers, refit: Mapping[str, float]) -> Verdict:
    if broken := [
        name for name, found in layers.items() if not math.isfinite(found["weight_size"])
    ]:
        text = f"The weights of {broken[0]} are not finite. Training has diverged: lower its rate."
        return Verdict(True, text)
    signs = []
    for key, sign in SIGNS.items():
        found = worst(layers, key, sign.falls)
        if found and (found[0] < sign.limit if sign.falls else found[0] > sign.limit):
            signs.append(sign.wording.format(value=found[0], layer=found[1]))
    direct = ""
    if refit:
        own, fresh = (1 - refit[key] for key in ("unfitted", "unfitted_fresh"))
        direct = f"it fits {own:.0%} of new random targets, and a fresh network {fresh:.0%}"
        signs += [direct] * (own < _LEAST_FIT * fresh)
    if signs:
        return Verdict(
            True,
            f"This network is probably losing plasticity: {'; '.join(signs)}. Try a lower learning "
            "rate, or cbopt.plastic around the optimizer from the start of training.",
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
        f"weights, and these are within the usual range; a mild loss would not show.{hint}",
    )
