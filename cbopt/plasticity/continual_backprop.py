"""Continual backprop: a steady trickle of replacements, spent on the least useful mature units."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.validation import (
    DECAY,
    FRACTION,
    POSITIVE,
    check,
    check_flag,
    check_static_int,
    is_traced,
)
from cbopt.plasticity import utilities
from cbopt.plasticity.tracking import Tracker
from cbopt.plasticity.unit_resets import GroupState, replace_units
from cbopt.units.declare import Units
from cbopt.units.layout import Group, check_units

Rate: TypeAlias = optax.ScalarOrSchedule


def continual_backprop(
    inner: optax.GradientTransformation,
    units: Mapping[str, Units],
    *,
    key: jax.Array,
    replacement_rate: Rate | Mapping[str, Rate] = 1e-4,
    maturity_steps: ArrayLike = 100,
    utility_decay: ArrayLike = 0.99,
    utility: str | Callable[..., jax.Array] = "contribution",
    replace_every: int = 1,
    sample_every: int = 1,
    track_weights: bool = False,
    bias_correction: bool = True,
    moments: str = "typical",
    fresh: PyTree | None = None,
    max_replacements: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a network able to learn by replacing its least useful units as it trains.

    After each step of `inner`, every unit ages by one and its statistics enter running averages.
    Every `replace_every` steps a group's budget grows by rate × mature units × `replace_every`,
    and its whole part is spent on the mature units of lowest utility, the lower index on a tie.
    Their incoming weights are redrawn and their outgoing weights zeroed.

    `update` and `cbopt.step` take `activations=`: for each group, the statistics from
    `cbopt.observe` or `cbopt.activation_stats`, or an array with the units last.

    Warning:
        Put this last in an `optax.chain`. A transformation after it would scale or clip the
        resets along with the updates, and so corrupt them. Put such steps into `inner`.
        Under `pmap` or `shard_map`, `psum` the statistics so that all replicas choose alike.

    Args:
        inner: any optax optimizer.
        units: the groups of units, from `cbopt.find_units` or declared with `cbopt.Units`.
        key: the random key for fresh weights. Only `init` reads it.
        replacement_rate: the share of mature units replaced per step: a number, a schedule, or a
            mapping from each group's name to either. It may be traced.
        maturity_steps: the age from which a unit may be replaced. It may be traced.
        utility_decay: the decay of the running averages, per reading. It may be traced.
        utility: `"contribution"` is mean |activation| × Σ|outgoing weights|. `"gradient"` needs no
            activations. The others are `"zero_contribution"`, `"adaptable_contribution"`,
            `"feature_by_input"`, `"weight"`, `"adaptation"`, `"activation"`, `"random"` and
            `"centered"`, which scores every non-negative unit zero. A function names the
            signals it reads as its arguments: `lambda magnitude, outgoing: magnitude * outgoing`.
        replace_every: steps between rounds of replacement.
        sample_every: steps between readings of the statistics.
        track_weights: whether weight norms enter the average at every reading, as in the paper.
            That costs a pass over the weights. If false they are read when a replacement is due.
        bias_correction: whether averages are divided by 1 - decay^readings, so that young units
            are rated fairly.
        moments: what a reset does to the inner state. `"typical"` clears first moments and fills
            second moments with the mean over the group's other units. `"zero"` gives both their
            initial value, and `"keep"` leaves both.
        fresh: a parameter tree to copy fresh weights from. By default they are drawn uniformly
            with each tensor's mean and variance at `init`. `Axis(init=)` overrides either.
        max_replacements: the most replacements in one round, for each group and each copy in a
            stack. The excess carries over.

    Example:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.continual_backprop(
        ...     optax.sgd(0.1), units, key=jax.random.key(0), replacement_rate=0.5, maturity_steps=1
        ... )
        >>> grads, h = optax.tree.zeros_like(params), jnp.array([[1.0, 0.0, 2.0]])
        >>> params, _ = cbopt.step(tx, params, tx.init(params), grads, activations={"hidden": h})
        >>> params["w2"].ravel().tolist()  # the silent unit was replaced
        [1.0, 0.0, 1.0]

    Reference:
        Dohare et al., Loss of plasticity in deep continual learning, Nature 632, 2024.
    """
    check_units(units)
    check(POSITIVE, maturity_steps=maturity_steps)
    check(DECAY, utility_decay=utility_decay)
    check_flag(track_weights=track_weights, bias_correction=bias_correction)
    if max_replacements is not None:
        check_static_int(1, max_replacements=max_replacements)
    rates = _rates(replacement_rate, units)
    return replace_units(
        "continual_backprop",
        inner,
        units,
        _LeastUseful(rates, maturity_steps, replace_every, max_replacements),
        Tracker(utilities.parse(utility), utility_decay, track_weights, bias_correction),
        key=key,
        replace_every=replace_every,
        sample_every=sample_every,
        moments=moments,
        fresh=fresh,
    )


def _rates(given: Rate | Mapping[str, Rate], units: Mapping[str, Units]) -> dict[str, Rate]:
    if isinstance(given, Mapping) and set(given) != set(units):
        raise ValueError(
            f"replacement_rate must have one entry for each group, {sorted(units)}; got "
            f"{sorted(given)}. A rate of 0 spares a group."
        )
    rates = dict(given) if isinstance(given, Mapping) else dict.fromkeys(units, given)
    for name, rate in rates.items():
        label = f"replacement_rate[{name!r}]" if isinstance(given, Mapping) else "replacement_rate"
        check(FRACTION, **{label: rate(jnp.zeros((), jnp.int32)) if callable(rate) else rate})
    return rates


@dataclasses.dataclass(frozen=True)
class _LeastUseful:
    rates: Mapping[str, Rate]
    maturity_steps: ArrayLike
    replace_every: int
    cap: int | None

    def initial_budget(self, group: Group) -> jax.Array:
        return jnp.zeros(group.shape[:-1], jnp.float32)

    def takes_one(self, group: Group) -> bool:
        rate = self.rates[group.name]
        is_fixed = not callable(rate) and not is_traced(rate)
        return self.cap == 1 or (is_fixed and float(rate) * group.size * self.replace_every <= 1)

    def plan(
        self, name: str, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        assert record.budget is not None
        rate = self.rates[name]
        rate = jnp.asarray(rate(count) if callable(rate) else rate, jnp.float32)
        mature = jnp.sum(record.age >= self.maturity_steps, -1, jnp.float32)
        # A traced rate was not checked. One that is negative or NaN must not spoil the budget.
        earned = jnp.where(is_round & (rate > 0), rate * mature * self.replace_every, 0)
        budget = record.budget + earned
        return record._replace(budget=budget), is_round & jnp.any(budget >= 1)

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        assert record.budget is not None
        mature = record.age >= self.maturity_steps
        utility = jnp.where(jnp.isnan(record.utility), -jnp.inf, record.utility)
        order = jnp.lexsort((jnp.where(known, utility, jnp.inf), ~mature))
        spent = jnp.minimum(jnp.floor(record.budget), mature.sum(-1, jnp.float32))
        # A budget saved under other settings may be larger than this rate could earn.
        if cap := 1 if self.takes_one(group) else self.cap:
            spent = jnp.minimum(spent, cap)
        chosen = jnp.argsort(order) < spent[..., None]
        return record._replace(budget=record.budget - spent), chosen
