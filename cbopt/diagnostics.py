"""Measures of lost plasticity, after Dohare et al. (Nature 632, 2024). All work inside jit."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree, join, leaves_by_path
from cbopt._core.trees import trainable
from cbopt._core.validation import FRACTION, check
from cbopt.optimizers.lifelong.optimizer import LifelongState
from cbopt.optimizers.lifelong.summary import learnt_scalars
from cbopt.plasticity.need.outputs import listed, output_paths
from cbopt.plasticity.replacement.reporting import group_reports, unboxed
from cbopt.plasticity.summaries import method_scalars
from cbopt.units.binding import Networks
from cbopt.units.stats import DORMANT, ActivationStats, activation_stats

__all__ = [
    "dead_share",
    "dormant_share",
    "effective_rank",
    "output_layer",
    "stable_rank",
    "summary",
    "weight_magnitude",
]


def dead_share(activations: ActivationStats | jax.Array, threshold: float = 0.0) -> jax.Array:
    """The share of units that were exactly zero on every example. The paper uses 2,000.

    An array's entries that are not finite are left out. The share is NaN if no example was
    counted, or if statistics have summed such entries.

    Args:
        activations: statistics, or an array with the units last.
        threshold: the share of the examples on which such a unit may be nonzero. One of Dohare
            et al.'s figures takes 0.01.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> float(cbopt.diagnostics.dead_share(jnp.array([[0.0, 1.0], [0.0, 0.0]])))
        0.5
    """
    check(FRACTION, threshold=threshold)
    stats = _stats(activations)
    # The margin keeps 1 in 100 on the right side of 0.01, which float32 rounds down.
    return _share(stats.active <= threshold * stats.count * (1 + 1e-6), stats)


def dormant_share(
    activations: ActivationStats | jax.Array, threshold: float = DORMANT
) -> jax.Array:
    """The share of units whose mean |activation| is at most `threshold` times their layer's.

    This is the measure of Sokar et al. and of `cbopt.probe`, and works with any activation.
    `activations` are as for `dead_share`.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> float(cbopt.diagnostics.dormant_share(jax.nn.gelu(jnp.array([[-3.0, 1.0, 1.0, 2.0]]))))
        0.25
    """
    check(FRACTION, threshold=threshold)
    stats = _stats(activations)
    return _share(dormant_units(stats.abs_sum / jnp.maximum(stats.count, 1), threshold), stats)


def dormant_units(magnitude: jax.Array, threshold: float) -> jax.Array:
    """Which units are dormant, from their mean |activation| along the last axis."""
    return magnitude <= threshold * magnitude.mean(-1, keepdims=True)


def _stats(activations: ActivationStats | jax.Array) -> ActivationStats:
    if isinstance(activations, Mapping):
        raise ValueError(
            f"These are the activations of the groups {list(activations)}. Pass one group's, or "
            "all of them to cbopt.diagnostics.summary(activations=...)."
        )
    if isinstance(activations, ActivationStats):
        return activations
    return activation_stats(activations, where=jnp.isfinite(jnp.asarray(activations)))


def _share(flags: jax.Array, stats: ActivationStats) -> jax.Array:
    share = jnp.mean(flags, dtype=jnp.float32, where=stats.count > 0)
    return jnp.where(jnp.isfinite(stats.abs_sum).all(), share, jnp.nan)


def effective_rank(h: jax.Array) -> jax.Array:
    """exp(−Σ p ln p), where p are the singular values of `h` over their sum (Roy and Vetterli).

    Args:
        h: uncentred activations with the units last; the other axes count examples. Its rank is
            0 if it is all zero.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> round(float(cbopt.diagnostics.effective_rank(jnp.eye(3))), 3)
        3.0
    """
    return rank_of_spectrum(_spectrum(h))


def stable_rank(h: jax.Array) -> jax.Array:
    """The least number of singular values of `h` that make more than 99% of their sum.

    This is the paper's measure, not ‖h‖²_F / ‖h‖²₂. `h` is as for `effective_rank`.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> float(cbopt.diagnostics.stable_rank(jnp.diag(jnp.array([5.0, 5.0, 0.01]))))
        2.0
    """
    return _stable_rank(_spectrum(h))


def weight_magnitude(params: PyTree) -> jax.Array:
    """The mean |value| over all floating-point entries of `params`, biases included.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> float(cbopt.diagnostics.weight_magnitude([jnp.array([-1.0, 1.0]), jnp.array(4.0)]))
        2.0
    """
    weights = trainable(leaves_by_path(params)).values()
    if not weights:
        raise ValueError("params holds no floating-point array. Pass the model's parameters.")
    total = sum(jnp.abs(weight).sum(dtype=jnp.float32) for weight in weights)
    return jnp.asarray(total) / float(sum(weight.size for weight in weights))


def output_layer(params: PyTree, units: Networks | None = None) -> list[str]:
    """The paths of the tensors that `plastic` takes for the output layer.

    The result of `find_units` knows them. Otherwise it is a layer named `head`, `logits` or
    `classifier`, or the layer that reads the last of the declared units, or the one whose width no
    other layer reads. A model with an embedding table and no such layer is taken to have tied them.
    If the list is empty, `plastic` watches the smallest matrix and treats all layers as hidden,
    which gains less.

    Args:
        params: the parameters.
        units: those that `plastic` gets.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> cbopt.diagnostics.output_layer({"w1": jnp.ones((5, 8)), "w2": jnp.ones((8, 3))})
        ['w2']
    """
    return sorted(output_paths(params, listed(units)))


def summary(
    *,
    params: PyTree = None,
    activations: Mapping[str, ActivationStats | jax.Array] | None = None,
    state: PyTree = None,
) -> dict[str, jax.Array]:
    """Every measure that the arguments allow, as a flat dict of scalars for any logger.

    Args:
        params: gives `weight_magnitude`.
        activations: by group. Statistics give `<group>/dead_share` and `<group>/dormant_share`.
            An array with the units last also gives `<group>/effective_rank` and
            `<group>/stable_rank`, at the price of a singular value decomposition.
        state: an optimizer's state. Each method in it gives these, as `<method>/<name>`:

            - `plastic` and `rewind`, under `plastic/`: `evidence`, `alarm_steps`, `growth`,
              `damping`, `pull`, `hidden_pull`, `total_pull`, `total_hidden_pull`, `units_due`,
              `replacements` and `active`. Growth is at most 100 steps old.
            - Any that replaces units, under each group's name: `replacements`, `mean_age` and
              `mean_utility`.
            - `consolidate`: `tasks_ended`, `steps_in_task` and `firmness`, which is the strength
              less what has faded.
            - `lifelong`: `rate`, as a share of the weights' first scale and before any `factor`;
              `strong_rate`, along the strongest inputs; `decay`; each of these for each tensor, as
              `rate/<path>`; and `skipped_steps`.
            - `shrink_and_perturb`, `selective_reinit` and `normalize_and_project`: `steps_since`
              they last acted. `reset_layers`: `has_reset`, in the latest step.
            - `trac`: its `scale`. `average`: its `span` in steps. `accumulate`: the
              `micro_batches` that wait. `with_edits`: the scalars in its own state.
            - With their `params`: `l2_init`'s `distance` from its anchor, `regularize_spectrum`'s
              `largest_singular_value`, and `clip_weights`' `largest_weight`.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> stats = {"hidden": cbopt.activation_stats(jnp.eye(2))}
        >>> sorted(cbopt.diagnostics.summary(params=jnp.ones(2), activations=stats))
        ['hidden/dead_share', 'hidden/dormant_share', 'weight_magnitude']
    """
    if not isinstance(activations, Mapping | None):
        raise ValueError(
            f"activations must map group names to statistics or arrays, such as {{'hidden': h}}; "
            f"got a {type(activations).__name__}."
        )
    scalars = {} if params is None else {"weight_magnitude": weight_magnitude(params)}
    for name, h in (activations or {}).items():
        scalars[f"{name}/dead_share"] = dead_share(h)
        scalars[f"{name}/dormant_share"] = dormant_share(h)
        if not isinstance(h, ActivationStats):
            spectrum = _spectrum(h)
            scalars[f"{name}/effective_rank"] = rank_of_spectrum(spectrum)
            scalars[f"{name}/stable_rank"] = _stable_rank(spectrum)
    for name, group in group_reports(state).items():
        scalars[f"{name}/replacements"] = group.replacements.sum()
        scalars[f"{name}/mean_age"] = group.age.mean(dtype=jnp.float32)
        scalars[f"{name}/mean_utility"] = group.utility.mean()
    return scalars | _lifelong_summary(state) | method_scalars(state, params)


def _lifelong_summary(tree: PyTree) -> dict[str, jax.Array]:
    """If there are several optimizers, each name starts with the state's path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, LifelongState))
    found = {join(keys): node for keys, node in nodes if isinstance(node, LifelongState)}
    return {
        f"{path}/lifelong/{name}" if len(found) > 1 else f"lifelong/{name}": value
        for path, node in found.items()
        for name, value in learnt_scalars(unboxed(node)).items()
    }


def _spectrum(h: jax.Array) -> jax.Array:
    """The singular values, largest first, over their sum."""
    if isinstance(h, ActivationStats) or jnp.ndim(h) < 2:
        raise ValueError(
            "A rank needs the activations themselves, as an array of examples by units. "
            "Per-unit statistics do not determine it."
        )
    matrix = replicated(jnp.asarray(h, jnp.float32)).reshape(-1, h.shape[-1])
    values = jnp.linalg.svd(matrix, compute_uv=False)
    return values / jnp.where(values.sum() == 0, 1, values.sum())


def rank_of_spectrum(values: jax.Array) -> jax.Array:
    """The effective rank that the singular values along the last axis give."""
    total = values.sum(-1, keepdims=True)
    entropy = jax.scipy.special.entr(values / jnp.where(total == 0, 1, total)).sum(-1)
    return jnp.exp(entropy) * jnp.sign(total[..., 0])


def _stable_rank(spectrum: jax.Array) -> jax.Array:
    return (1 + jnp.sum(spectrum.cumsum() <= 0.99, dtype=jnp.float32)) * jnp.sign(spectrum[0])
