"""ReDo: now and then, replace every unit that is far less active than its neighbours."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.validation import DECAY, check, check_flag, real
from cbopt.plasticity.moments.slots import Moments
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.replacement import utilities
from cbopt.plasticity.replacement.method import Replacement
from cbopt.plasticity.replacement.records import Chooser, GroupState
from cbopt.plasticity.replacement.replicas import AxisName
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.replacement.tracking import Tracker
from cbopt.plasticity.replacement.typical import relative
from cbopt.plasticity.reset.fresh import Initial
from cbopt.units.binding import Networks, candidates
from cbopt.units.layout import Group


def redo(
    inner: optax.GradientTransformation,
    units: Networks,
    *,
    key: jax.Array,
    threshold: ArrayLike = 0.1,
    replace_every: int = 1000,
    utility: str | Callable[..., jax.Array] = "activation",
    utility_decay: ArrayLike | None = None,
    moments: Moments = "typical",
    fresh: PyTree | None = None,
    initial: Initial | None = None,
    sample_every: int = 1,
    robust: bool = True,
    axis_name: AxisName = None,
) -> optax.GradientTransformationExtraArgs:
    """Recycles dormant units.

    Every `replace_every` steps, each unit i with uᵢ / meanₖ uₖ ≤ `threshold` is replaced,
    where u is the utility. It takes `activations=` and resets units as `continual_backprop` does.

    Args:
        inner: any optax optimizer.
        units: the groups of units.
        key: the random key for fresh weights.
        threshold: the share of its group's mean utility at which a unit is dormant. The default
            of timoklein/redo is 0.025, and that of the authors' Dopamine is 0.
        replace_every: steps between rounds.
        utility: `"activation"` is the mean |activation|. `"gradient"`, the magnitude of the
            incoming weights' gradient, needs no activations (ReGraMa). Any utility of
            `continual_backprop` will do.
        utility_decay: by default units are rated on all steps since the last round, which is right
            at any batch size. A number is the decay of a running average instead, and 0 takes the
            latest batch alone, as the paper does.
        moments: as in `continual_backprop`.
        fresh: as in `continual_backprop`.
        initial: as in `continual_backprop`.
        sample_every: steps between readings of the utility.
        robust: whether the mean leaves out the top 1/32 of the units if they are ten times all the
            rest, a batch with five times the usual readings raises all units alike, and a group
            that gets no gradient at all is spared by utilities from gradients. False is the
            paper's rule.
        axis_name: as in `continual_backprop`.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.redo(optax.sgd(0.1), units, key=jax.random.key(0), replace_every=1)
        >>> grads, h = optax.tree.zeros_like(params), jnp.array([[0.01, 0.0, 2.0]])
        >>> params, _ = cbopt.step(tx, params, tx.init(params), grads, activations={"hidden": h})
        >>> params["w2"].ravel().tolist()
        [0.0, 0.0, 1.0]

    Reference:
        Sokar et al., The dormant neuron phenomenon in deep reinforcement learning, ICML 2023.
    """
    decay = 0.0 if utility_decay is None else utility_decay
    check(DECAY, threshold=threshold, utility_decay=decay)
    check_flag(robust=robust)
    rater = Tracker(utilities.parse(utility), decay, False, True, damps_spikes=robust)
    method = (_RatedByRound if utility_decay is None else Replacement)(
        label="redo",
        networks=candidates(units),
        rater=rater,
        chooser=_Dormant(real(threshold), robust, spares_idle=not rater.needs_activations),
        key=key,
        replace_every=replace_every,
        sample_every=sample_every,
        moments=moments,
        fresh=fresh,
        initial=initial,
        axis_name=axis_name,
    )
    return wrap(inner, method)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RatedByRound(Replacement):
    rater: Tracker

    def rater_at(self, state: ReplacementState) -> Tracker:
        """A decay of 1 − 1/n at a round's nth reading makes the average their plain mean."""
        earlier = (state.replace_phase - 1) % self.replace_every // self.sample_every
        return dataclasses.replace(self.rater, decay=1 - 1 / (earlier.astype(jnp.float32) + 1))


@dataclasses.dataclass(frozen=True)
class _Dormant(Chooser):
    threshold: ArrayLike
    robust: bool = True
    spares_idle: bool = True

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        score, known = relative(record.utility, known)
        if not self.robust:
            score = record.utility / (
                jnp.mean(record.utility, -1, keepdims=True, where=known) + 1e-9
            )
        elif self.spares_idle:  # It may be another task's head, or frozen by stop_gradient.
            known &= (record.utility != 0).any(-1, keepdims=True)
        return record, known & (score <= self.threshold)
