"""A steady rate of replacements, spent on the least useful mature units."""

import collections
import dataclasses
import fnmatch
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from cbopt._core.validation import FRACTION, INT32_MAX, check, is_traced, real
from cbopt.plasticity.replacement.records import Chooser, GroupState
from cbopt.plasticity.replacement.typical import relative
from cbopt.units.declare import KINDS, Units
from cbopt.units.layout import Group

Rate: TypeAlias = optax.ScalarOrSchedule
Rates: TypeAlias = Rate | Mapping[str, Rate]
_LARGE_KINDS = ("head", "expert")
_SMALL_SHARE = 0.1
_LUMP = 2.0**-16
_GOLDEN = np.uint32(2_654_435_769)  # 2³² over the golden ratio


def check_rates(rates: Rates, groups: list[tuple[str, Units]]) -> None:
    given = rates if isinstance(rates, Mapping) else {"*": rates}
    for key, rate in given.items():
        label = f"replacement_rate[{key!r}]" if isinstance(rates, Mapping) else "replacement_rate"
        check(FRACTION, **{label: rate(jnp.zeros((), jnp.int32)) if callable(rate) else rate})
    covered = [[key for key in given if _covers(key, name, g.kind)] for name, g in groups]
    unused = set(given).difference(KINDS, *covered)
    if unused or not all(covered):
        raise ValueError(
            f"replacement_rate must have one entry for each group, {sorted(dict(groups))}, by its "
            f"name, its kind or a pattern such as '*'; got {sorted(map(str, given))}. A rate of 0 "
            "spares a group."
        )


def _covers(key: str, name: str, kind: str) -> bool:
    return key in (name, kind) or (isinstance(key, str) and fnmatch.fnmatchcase(name, key))


def _in_lumps(earned: jax.Array, count: jax.Array, replace_every: int) -> jax.Array:
    """An amount that a float32 budget would round away is paid as a `_LUMP` in its share of rounds.

    Multiples of the golden ratio spread those rounds evenly, without a counter of their own.
    """
    turn = (count // replace_every).astype(jnp.uint32) * _GOLDEN
    is_paid = turn.astype(jnp.float32) < earned * (2.0**32 / _LUMP)
    has_stopped = count >= INT32_MAX - 1
    return jnp.where((earned >= _LUMP) | has_stopped, earned, jnp.where(is_paid, _LUMP, 0))


@dataclasses.dataclass(frozen=True)
class LeastUseful(Chooser):
    """Spends a budget that grows at a steady rate.

    Attributes:
        spares_large: whether a head or an expert goes only if it is of little use.
        delays: a part of one replacement, held back for each copy of the groups that take turns.
    """

    rates: Rates
    maturity_steps: ArrayLike
    replace_every: int
    cap: int | None
    spares_large: bool = False
    delays: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def among(self, groups: Mapping[str, Group]) -> Self:
        # Equal groups would all lose a unit in one step. With heads, that wrecks a model.
        alike = collections.defaultdict(list)
        for group in groups.values():
            if group.kind in _LARGE_KINDS or any(span.block >= 8 for span in group.incoming):
                alike[group.size].append(group)
        delays: dict[str, np.ndarray] = {}
        for members in alike.values():
            copies = [math.prod(group.shape[:-1]) for group in members]
            turns = np.split(np.arange(sum(copies), dtype="f4") / sum(copies), np.cumsum(copies))
            delays |= {
                g.name: t.reshape(g.shape[:-1]) for g, t in zip(members, turns, strict=False)
            }
        return dataclasses.replace(self, delays=delays)

    def likeness(self, group: Group) -> Hashable:
        rate = self.rate(group)
        key = rate if isinstance(rate, float) else id(rate)
        return key, group.name in self.delays, self._is_spared(group)

    def for_member(self, members: Sequence[Group], index: jax.Array) -> Self:
        if members[0].name not in self.delays:
            return self
        delays = jnp.asarray(np.stack([self.delays[group.name] for group in members]))
        return dataclasses.replace(self, delays={members[0].name: delays[index]})

    def rate(self, group: Group) -> Rate:
        """The group's own entry, or else the last that covers it."""
        if not isinstance(self.rates, Mapping):
            return self.rates
        keys = [key for key in self.rates if _covers(key, group.name, group.kind)]
        return self.rates[group.name if group.name in keys else keys[-1]]

    def rate_at(self, group: Group, count: jax.Array) -> jax.Array:
        rate = self.rate(group)
        rate = jnp.asarray(rate(count) if callable(rate) else rate, jnp.float32)
        # A traced rate was not checked. One that is negative or NaN must not spoil the budget.
        return jnp.where(rate > 0, rate, 0)

    def mature(self, record: GroupState) -> jax.Array:
        if isinstance(self.maturity_steps, int) and self.maturity_steps < 2**31:
            return record.age >= self.maturity_steps
        return record.age.astype(jnp.float32) >= real(self.maturity_steps)

    def initial_budget(self, group: Group) -> jax.Array:
        return jnp.zeros(group.shape[:-1], jnp.float32)

    def takes_one(self, group: Group) -> bool:
        rate = self.rate(group)
        is_fixed = not callable(rate) and not is_traced(rate)
        return self.cap == 1 or (is_fixed and float(rate) * group.size * self.replace_every <= 1)

    def plan(
        self, group: Group, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        assert record.budget is not None
        mature = jnp.sum(self.mature(record), -1, jnp.float32)
        earned = self.rate_at(group, count) * mature * self.replace_every
        rate = self.rate(group)
        if not isinstance(rate, float) or rate * self.replace_every < _LUMP:
            earned = _in_lumps(earned, count, self.replace_every)
        record = record._replace(budget=record.budget + jnp.where(is_round, earned, 0))
        return record, is_round & jnp.any(self._available(group, record) >= 1)

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        assert record.budget is not None
        mature = self.mature(record)
        utility = jnp.where(jnp.isnan(record.utility), -jnp.inf, record.utility)
        order = jnp.lexsort((jnp.where(known, utility, jnp.inf), ~mature))
        owed = jnp.maximum(jnp.floor(self._available(group, record)), 0)
        spent = jnp.minimum(owed, mature.sum(-1, jnp.float32))
        # A budget saved under other settings may be larger than this rate could earn.
        if cap := 1 if self.takes_one(group) else self.cap:
            spent = jnp.minimum(spent, float(cap))
        chosen = jnp.argsort(order).astype(jnp.float32) < spent[..., None]
        if self._is_spared(group):
            score, known = relative(record.utility, known)
            chosen &= known & (score <= _SMALL_SHARE) & (record.utility != 0).any(-1, keepdims=True)
        # What cannot be spent now lapses, or it would still be spent after the rate has fallen.
        return record._replace(budget=record.budget - owed), chosen

    def _is_spared(self, group: Group) -> bool:
        """The least useful of a few heads may still be a large part of the layer."""
        named = self.rates if isinstance(self.rates, Mapping) else {}
        is_named = group.name in named or group.kind in named
        return self.spares_large and group.kind in _LARGE_KINDS and not is_named

    def _available(self, group: Group, record: GroupState) -> jax.Array:
        assert record.budget is not None
        return (
            record.budget - self.delays[group.name] if group.name in self.delays else record.budget
        )
