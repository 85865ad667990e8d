"""What is kept for each group of units, and the two parts of a method that read it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import jax

from cbopt.units.layout import Group
from cbopt.units.stats import ActivationStats

Signals = dict[str, jax.Array]
Measure = Callable[[str], jax.Array]
"""Reads a signal, by its name, off the weights and gradients."""


class GroupState(NamedTuple):
    """One group's record. Its arrays have the group's stack shape, then one entry per unit.

    In the state, each has a row for every group of that shape.

    Attributes:
        age: steps since each unit was made.
        utility: each unit's utility.
        signals: the running averages and weight norms that the utility reads, by name.
        budget: the replacements owed, for each copy in the stack; `None` without a rate.
        replacements: the number of replacements so far, a scalar.
    """

    age: jax.Array
    utility: jax.Array
    signals: Signals
    budget: jax.Array | None
    replacements: jax.Array


class Rater(Protocol):
    """Keeps each unit's signals, and gives its utility. See `Tracker` for each method."""

    @property
    def needs_activations(self) -> bool: ...
    @property
    def reads_tensors(self) -> bool: ...
    def init(self, shape: tuple[int, ...], measure: Measure) -> Signals: ...
    def check(self, signals: Signals) -> None: ...
    def refresh(self, signals: Signals, measure: Measure) -> Signals: ...
    def forget(self, signals: Signals, units: jax.Array) -> Signals: ...
    def utility_of(self, signals: Signals) -> jax.Array: ...
    def is_known(self, signals: Signals) -> jax.Array | bool: ...
    def read(
        self,
        signals: Signals,
        stats: ActivationStats | None,
        measure: Measure,
        sampled: jax.Array | bool,
        existed: jax.Array,
    ) -> Signals: ...


class Chooser:
    """Says when a group has units to replace, and which."""

    def among(self, groups: Mapping[str, Group]) -> Self:
        """The chooser for a network with these groups."""
        return self

    def likeness(self, group: Group) -> Hashable:
        """Equal for groups that it treats alike, apart from what `for_member` sets."""
        return None

    def for_member(self, members: Sequence[Group], index: jax.Array) -> Self:
        """The chooser that treats the first of these groups as the one at `index`."""
        return self

    def initial_budget(self, group: Group) -> jax.Array | None:
        return None

    def takes_one(self, group: Group) -> bool:
        """Whether a round is certain to replace at most one unit of each copy in the stack."""
        return False

    def plan(
        self, group: Group, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        """The record, and whether a replacement is due. It runs at every step."""
        return record, jax.numpy.asarray(is_round)

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        """The record, and a mask of the units to replace. `known` marks those with a utility."""
        raise NotImplementedError
