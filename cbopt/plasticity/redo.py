"""ReDo: now and then, replace every unit that is far less active than its neighbours."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.paths import PyTree
from cbopt._core.validation import DECAY, check
from cbopt.plasticity import utilities
from cbopt.plasticity.tracking import Tracker
from cbopt.plasticity.unit_resets import GroupState, replace_units
from cbopt.units.declare import Units
from cbopt.units.layout import Group


def redo(
    inner: optax.GradientTransformation,
    units: Mapping[str, Units],
    *,
    key: jax.Array,
    threshold: ArrayLike = 0.1,
    replace_every: int = 1000,
    utility: str | Callable[..., jax.Array] = "activation",
    utility_decay: ArrayLike = 0.0,
    moments: str = "typical",
    fresh: PyTree | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Recycles dormant units.

    Every `replace_every` steps, each unit i with uᵢ / (meanₖ uₖ + 1e-9) ≤ `threshold` is replaced,
    where u is the utility. It takes `activations=`, resets units and must come last in a chain,
    all as `continual_backprop` does.

    Args:
        inner: any optax optimizer.
        units: the groups of units.
        key: the random key for fresh weights.
        threshold: the share of its group's mean utility at which a unit is dormant.
        replace_every: steps between rounds.
        utility: `"activation"` is the mean |activation|. `"gradient"`, the magnitude of the
            incoming weights' gradient, needs no activations (ReGraMa). Any utility of
            `continual_backprop` will do.
        utility_decay: 0 rates units on the latest batch alone, as the paper does. With small
            batches, average over more of them.
        moments: as in `continual_backprop`.
        fresh: as in `continual_backprop`.

    Example:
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
    check(DECAY, threshold=threshold, utility_decay=utility_decay)
    return replace_units(
        "redo",
        inner,
        units,
        _Dormant(threshold),
        Tracker(utilities.parse(utility), utility_decay, track_weights=False, bias_correction=True),
        key=key,
        replace_every=replace_every,
        sample_every=1,
        moments=moments,
        fresh=fresh,
    )


@dataclasses.dataclass(frozen=True)
class _Dormant:
    threshold: ArrayLike

    def initial_budget(self, group: Group) -> None:
        return None

    def takes_one(self, group: Group) -> bool:
        return False

    def plan(
        self, name: str, record: GroupState, count: jax.Array, is_round: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        return record, jnp.asarray(is_round)

    def choose(
        self, group: Group, record: GroupState, known: jax.Array | bool
    ) -> tuple[GroupState, jax.Array]:
        known = jnp.broadcast_to(known, record.utility.shape)
        mean = jnp.mean(record.utility, -1, keepdims=True, where=known)
        return record, known & (record.utility / (mean + 1e-9) <= self.threshold)
