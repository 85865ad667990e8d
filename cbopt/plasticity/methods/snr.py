"""Self-normalized resets: replace a unit once it has been silent for improbably long."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.validation import DECAY, check, real
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.replacement.method import Replacement
from cbopt.plasticity.replacement.records import Chooser, GroupState, Measure, Signals
from cbopt.plasticity.replacement.replicas import AxisName
from cbopt.plasticity.reset.fresh import Initial
from cbopt.units.binding import Networks, candidates
from cbopt.units.layout import Group
from cbopt.units.stats import ActivationStats

_FIRST_GAP = 8000.0  # examples. At the default threshold that is the authors' first wait of 20,000.
_LEAST_EXAMPLES = 100
_LEAST_STEPS = 6  # Without it, a unit that nearly always fires would go after two silent steps.
_SIGNALS = ("examples", "gap", "silence")


def snr(
    inner: optax.GradientTransformation,
    units: Networks,
    *,
    key: jax.Array,
    threshold: ArrayLike = 0.08,
    moments: Moments = "typical",
    fresh: PyTree | None = None,
    initial: Initial | None = None,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Replaces a unit when its present silence is unlikely, given its own earlier silences.

    A unit is silent in a step if it is zero on the whole batch, so this needs an activation such
    as ReLU. With a its silent steps in a row, n the examples in them, and μ the mean length of its
    earlier silences::

        when a silence ends:  μ ← 0.9μ + 0.1a   (the first sets μ to its length)
        p = (1 − 1/μ)^(a − 1), or exp(−n / 8,000) in the first silence
        replace the unit if n > 100, a > 6 and p ≤ threshold

    It takes `activations=` and resets units as `continual_backprop` does. `report` gives that
    probability as the utility.

    Args:
        inner: any optax optimizer.
        units: the groups of units.
        key: the random key for fresh weights.
        threshold: the probability at which a unit counts as dead. It may be traced.
        moments: as in `continual_backprop`.
        fresh: as in `continual_backprop`.
        initial: as in `continual_backprop`.
        axis_name: as in `continual_backprop`.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.ones((2, 2)), "w2": jnp.ones((2, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.snr(optax.sgd(0.0), units, key=jax.random.key(0))
        >>> step = jax.jit(lambda p, s, h: cbopt.step(tx, p, s, p, activations={"hidden": h}))
        >>> state = tx.init(params)
        >>> for second in [0.0, 1.0] + [0.0] * 7:
        ...     params, state = step(params, state, jnp.array([[1.0, second]] * 16))
        >>> params["w2"].ravel().tolist()
        [1.0, 0.0]

    Reference:
        Farias and Jozefiak, Self-normalized resets for plasticity in continual learning, 2024.
        This is the form with a geometric law for the silences, which needs no task boundaries.
    """
    check(DECAY, threshold=threshold)
    method = Replacement(
        label="snr",
        networks=candidates(units),
        rater=_Silences(),
        chooser=_Unlikely(real(threshold)),
        key=key,
        moments=moments,
        fresh=fresh,
        initial=initial,
        axis_name=axis_name,
    )
    return wrap(inner, method)


class _Silences:
    """`silence` is the present one's length in steps, and `examples` its length in examples.

    `gap` is the mean length in steps of the earlier ones, or 0.
    """

    reads_tensors = False
    needs_activations = True

    def init(self, shape: tuple[int, ...], measure: Measure) -> Signals:
        return {name: jnp.zeros(shape, jnp.float32) for name in _SIGNALS}

    def check(self, signals: Signals) -> None:
        if set(signals) != set(_SIGNALS):
            raise ValueError(
                "This state is another method's, or an earlier release's. Carry it over with "
                "cbopt.adopt_state(tx, params, state)."
            )

    def refresh(self, signals: Signals, measure: Measure) -> Signals:
        return signals

    def forget(self, signals: Signals, units: jax.Array) -> Signals:
        return {name: jnp.where(units, 0, signal) for name, signal in signals.items()}

    def is_known(self, signals: Signals) -> bool:
        return True

    def utility_of(self, signals: Signals) -> jax.Array:
        gap = jnp.maximum(signals["gap"], 1)
        by_history = (1 - 1 / gap) ** jnp.maximum(signals["silence"] - 1, 0)
        return jnp.where(signals["gap"] > 0, by_history, jnp.exp(-signals["examples"] / _FIRST_GAP))

    def read(
        self,
        signals: Signals,
        stats: ActivationStats | None,
        measure: Measure,
        sampled: jax.Array | bool,
        existed: jax.Array,
    ) -> Signals:
        assert stats is not None
        examples, gap, silence = (signals[name] for name in _SIGNALS)
        counts, fired = existed & (stats.count > 0), stats.active > 0
        mean = jnp.where(gap > 0, 0.9 * gap + 0.1 * silence, silence)
        return {
            "examples": jnp.where(counts, jnp.where(fired, 0, examples + stats.count), examples),
            "gap": jnp.where(counts & fired & (silence > 0), mean, gap),
            "silence": jnp.where(counts, jnp.where(fired, 0, silence + 1), silence),
        }


@dataclasses.dataclass(frozen=True)
class _Unlikely(Chooser):
    threshold: ArrayLike

    def plan(
        self, group: Group, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, self.choose(group, record, True)[1].any()

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        signals = record.signals
        is_long = (signals["silence"] > _LEAST_STEPS) & (signals["examples"] > _LEAST_EXAMPLES)
        return record, known & is_long & (record.utility <= self.threshold)
