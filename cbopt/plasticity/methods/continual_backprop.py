"""Continual backprop: a steady trickle of replacements, spent on the least useful mature units."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.storage import widen
from cbopt._core.validation import DECAY, POSITIVE, check, check_count, check_flag, real
from cbopt.plasticity import conditionals
from cbopt.plasticity.check.trial import tried_units
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.moments.slots import Change, Moments
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.replacement import measuring, utilities
from cbopt.plasticity.replacement.budgets import LeastUseful, Rates, check_rates
from cbopt.plasticity.replacement.cohorts import packed
from cbopt.plasticity.replacement.method import Plan, Replacement
from cbopt.plasticity.replacement.records import GroupState, Measure
from cbopt.plasticity.replacement.replicas import AxisName
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.replacement.tracking import Tracker
from cbopt.plasticity.replacement.typical import relative
from cbopt.plasticity.reset import fresh as fresh_weights
from cbopt.plasticity.reset import noise
from cbopt.plasticity.spans import entry_mask
from cbopt.plasticity.step import Step, Tensors
from cbopt.units.binding import Networks, candidates
from cbopt.units.layout import Group


def continual_backprop(
    inner: optax.GradientTransformation,
    units: Networks,
    *,
    key: jax.Array,
    replacement_rate: Rates = 1e-4,
    maturity_steps: ArrayLike = 100,
    utility_decay: ArrayLike = 0.99,
    utility: str | Callable[..., jax.Array] = "variation",
    replace_every: int = 1,
    sample_every: int = 1,
    track_weights: bool = False,
    bias_correction: bool = True,
    moments: Moments = "typical",
    fresh: PyTree | None = None,
    max_replacements: int | None = None,
    initial: fresh_weights.Initial | None = None,
    soft: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Keeps a network able to learn by replacing its least useful units as it trains.

    After each step of `inner`, every unit ages by one and its statistics enter running averages.
    Every `replace_every` steps a group's budget grows by rate × mature units × `replace_every`,
    and its whole part is spent on the mature units of lowest utility, the lower index on a tie.
    The fraction carries over, and what cannot be spent lapses. Equal groups of heads or other
    large blocks take turns. The units' incoming weights are redrawn and their outgoing weights
    zeroed; where two groups cross, zero wins. A unit skips a reading that is not finite, and a
    group sits out a step in which one of its gradients is `None`.

    `update` and `cbopt.step` take `activations=`: for each group, the statistics from
    `cbopt.observe` or `cbopt.activation_stats`, or an array with the units last.

    A utility is a formula over these signals, where h is the unit's activation::

        mean, magnitude      the mean of h, and of |h|
        deviation            the root mean square of h less its running mean
        active               the share of examples on which h is not zero
        gradient             Σ|gradient| over the incoming weights
        outgoing_gradient    |Σ weight·gradient| over the outgoing weights
        incoming, outgoing   Σ|weight| over those weights; as a divisor, at least 1e-6
        noise                a uniform number, new in each round

    The named utilities are::

        variation                (deviation + magnitude / 1000) × outgoing
        contribution             magnitude × outgoing, which is Nature's equation 1
        zero_contribution        deviation × outgoing
        adaptable_contribution   deviation × outgoing / incoming
        feature_by_input         deviation / incoming
        weight, adaptation       outgoing; 1 / incoming
        activation, random       magnitude; noise
        gradient, outgoing_gradient   those signals
        response                 gradient / min(outgoing, its mean), over the group's mean
        centered                 (magnitude − |mean|) × outgoing / incoming

    `"centered"` scores every ReLU unit zero, so the lowest indices go again and again. It is here
    to reproduce burn_dragon, with `replace_every=64, sample_every=8, bias_correction=False,
    moments="zero", fresh=params`. Its `lr_coupling` is a rate from `schedules.lr_coupled`, with
    `power=` for `global_ratio` and also `group_scale=` for `target_group_ratio`.

    Nature's Algorithm 1 is `utility="contribution", track_weights=True, bias_correction=False,
    max_replacements=1`. The authors' code differs where two groups cross, may round the budget at
    random, and keeps the moments in PPO. Its deviation is a mean distance, which equals ours at
    batch size 1. Its transfer of a unit's mean to the next bias has no effect, and cbopt has none.

    Args:
        inner: any optax optimizer.
        units: the groups of units, from `cbopt.find_units` or declared with `cbopt.Units`. If one
            optimizer serves several networks, a list with the units of each.
        key: the random key for fresh weights. Only `init` reads it, and mixes in the signs of the
            weights, so that networks which share a key get draws of their own.
        replacement_rate: the share of mature units replaced per step: a number, a schedule, or a
            mapping to either from groups' names, kinds such as `"head"`, or patterns such as `"*"`.
            A name wins, and otherwise the last match. It may be traced. A head or an expert
            goes only if its utility is under a tenth of its group's mean, unless the mapping has
            an entry for its name or kind.
        maturity_steps: the age from which a unit may be replaced. It may be traced.
        utility_decay: the decay of the running averages, per reading. It may be traced.
        utility: a name from above, or a function that names the signals it reads as its arguments:
            `lambda magnitude, outgoing: magnitude * outgoing`. One that reads only weights,
            gradients or noise needs no activations.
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
            with each tensor's mean and variance at `init`, or with variance 1 / fan-in if it was
            far larger than that, as trained weights are. `Axis(init=)` overrides either. Incoming
            weights that began at zero get variance 1 / fan-in, and such a scale restarts at 1.
        max_replacements: the most replacements in one round, for each group and each copy in a
            stack. The excess lapses.
        initial: an initial parameter tree, or an initializer for the incoming weights, that gives
            fresh weights their mean and variance.
        soft: if given, no unit is replaced outright. In each round a mature unit moves the share
            rate × `replace_every` × min(1, 2·sigmoid(soft·(1 − u))) of the way to a reset, where
            u is its utility over its group's mean. Biases and moments stay. CPR, in
            LucMc/continual-learning, takes 16, with `replace_every=1000`, a rate of 1.5e-5 and
            `utility="gradient"`; it averages u itself, and restarts that average in each round.
        axis_name: under `pmap`, `vmap` or `shard_map`, the axis or axes that hold replicas of the
            network, over which the statistics are summed. `()` says that there are none. Under
            a named axis that may hold replicas, it must be given.

    Examples:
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
    networks = candidates(units)
    check(POSITIVE, maturity_steps=maturity_steps)
    check(DECAY, utility_decay=utility_decay)
    check_flag(track_weights=track_weights, bias_correction=bias_correction)
    if max_replacements is not None:
        check_count(1, max_replacements=max_replacements)
    check_rates(replacement_rate, [item for n in networks if n for item in n.items()])
    build: Callable[..., Replacement] = Replacement
    if soft is not None:
        check(POSITIVE, soft=soft)
        if max_replacements is not None:
            raise ValueError("Soft resets replace no unit outright: leave max_replacements out.")
        build = functools.partial(_SoftResets, sharpness=real(soft))
    formula = utilities.parse(utility)
    budget = (LeastUseful if soft is None else _EveryRound)(
        replacement_rate,
        maturity_steps,
        replace_every,
        max_replacements,
        spares_large="noise" not in formula.signals,  # a random number says nothing of use
    )
    method = build(
        label="continual_backprop",
        networks=networks,
        rater=Tracker(formula, utility_decay, track_weights, bias_correction, soft is not None),
        chooser=budget,
        key=key,
        replace_every=replace_every,
        sample_every=sample_every,
        moments=moments,
        fresh=fresh,
        initial=initial,
        axis_name=axis_name,
    )
    return wrap(inner, method)


class _EveryRound(LeastUseful):
    def plan(
        self, group: Group, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, jnp.asarray(is_round)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SoftResets(Replacement):
    chooser: LeastUseful
    sharpness: ArrayLike

    resets = None

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return super().changes(params)[0], "move"

    def edit(
        self, step: Step, state: ReplacementState, plan: Plan
    ) -> tuple[Edit, ReplacementState]:
        groups = plan.groups
        state = state._replace(stacks=packed(plan.cohorts, plan.records, state.stacks))
        due = {
            group.name: flags[index] if len(cohort.members) > 1 else flags
            for cohort, flags in zip(plan.cohorts, plan.due, strict=True)
            for index, group in enumerate(cohort.members)
        }

        def blend(weights: Tensors) -> Tensors:
            records, sources = state.groups, state.sources()
            _, *seeds = noise.split(state.seed, 1 + len(groups))
            moved: dict[str, jax.Array] = {}
            for (name, group), group_seed in zip(groups.items(), seeds, strict=True):
                measure = measuring.of_weights(group, weights.__getitem__, step.shards, group_seed)
                share = self._share(records[name], state.count - 1, group, measure)
                share = jnp.where(due[name], share, 0)
                if step.forced:
                    share = jnp.where(tried_units(group), 0.5, 0 * share)
                spans = group.incoming + group.outgoing
                for span, span_seed in zip(spans, noise.split(group_seed, len(spans)), strict=True):
                    shard = step.shards[span.path]
                    weight = moved.get(span.path, widen(weights[span.path]))
                    target = jnp.zeros_like(weight)
                    if span in group.incoming:
                        source = sources.get(fresh_weights.state_key(span.path))
                        drawn = fresh_weights.draw(span, True, source, span_seed, weight, shard)
                        target += drawn.astype(weight.dtype)
                    shares = entry_mask(span, share.astype(weight.dtype), shard)
                    moved[span.path] = weight + shares * (target - weight)
            return moved

        return Edit(blend, when=conditionals.any_of(due.values()), then=noise.reseeded), state

    def _share(
        self, record: GroupState, count: jax.Array, group: Group, measure: Measure
    ) -> jax.Array:
        signals = self.rater.refresh(record.signals, measure)
        score, known = relative(self.rater.utility_of(signals), self.rater.is_known(signals))
        if not self.rater.needs_activations:  # A group with no gradient at all is out of use.
            known &= (score != 0).any(-1, keepdims=True)
        most = jnp.minimum(self.chooser.rate_at(group, count) * self.replace_every, 1)
        share = most * jnp.minimum(1, 2 * jax.nn.sigmoid(self.sharpness * (1 - score)))
        return jnp.where(known & self.chooser.mature(record), share, 0)
