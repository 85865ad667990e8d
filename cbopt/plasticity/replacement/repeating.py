"""`repeat_reset`: carries the latest reset over to a tree that follows the parameters."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, leaves_by_path, nearest, replace_leaves
from cbopt.plasticity.methods.reset_layers import ResetLayersState
from cbopt.plasticity.replacement.reporting import group_reports, report, states_in, unboxed
from cbopt.plasticity.reset.fresh import state_key
from cbopt.plasticity.shards import find_shards, put
from cbopt.plasticity.spans import entry_mask
from cbopt.units.binding import Networks, bind, candidates

_INITIAL_BATCH_STATS = {"mean": 0, "var": 1}


def repeat_reset(tree: PyTree, params: PyTree, state: PyTree, units: Networks | None) -> PyTree:
    """Repeats the latest step's replacements on a target network, an average or batch statistics.

    A leaf at the path of a parameter takes the replaced units' entries from `params`. Flax's
    batch statistics, the leaves `mean` and `var` beside a norm's scale or bias, return to 0 and
    1 for those units; a norm with neither is not found. The keys `params` and `batch_stats` in a
    path are ignored. The tensors that `reset_layers` has just reset are copied whole. All else is
    left alone, the single weights that `selective_reinit` redraws included.

    Do not use it on a slowly moving average of a network in which many units go at once, as under
    `redo`. The average's other weights still rely on the old units, and its error grows.

    Args:
        tree: the tree to change. It may hold only some of the tensors.
        params: the parameters after the step.
        state: the optimizer's state after the step, or a tree that holds it.
        units: the units that the optimizer was given; `None` for `reset_layers` alone.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = target = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.redo(optax.sgd(0.1), units, key=jax.random.key(0), replace_every=1)
        >>> h = {"hidden": jnp.array([[1.0, 0.0, 2.0]])}
        >>> params, state = cbopt.step(tx, params, tx.init(params), params, activations=h)
        >>> cbopt.repeat_reset(target, params, state, units)["w2"].ravel().tolist()
        [1.0, 0.0, 1.0]
    """
    weights, leaves = leaves_by_path(params), leaves_by_path(tree)
    paths = {_bare(path): path for path in leaves}
    repeats = [*_of_units(params, state, units), *_of_layers(params, state)]
    changed: dict[str, jax.Array] = {}
    for source, mask, is_attached in repeats:
        values = {_bare(source): weights[source]}
        if is_attached:
            layer = _bare(source).split("/")[:-1]
            values |= {"/".join([*layer, k]): v for k, v in _INITIAL_BATCH_STATS.items()}
        for path in (paths[bare] for bare in values if bare in paths):
            leaf = jnp.asarray(changed.get(path, leaves[path]))
            if leaf.shape != weights[source].shape:
                raise ValueError(
                    f"{path!r} has shape {leaf.shape}, but {source!r} has {weights[source].shape}. "
                    "The tree must come from the same model as the parameters."
                )
            changed[path] = put(mask, values[_bare(path)], leaf)
    if not repeats:
        raise ValueError("The state holds no method that resets units or layers of these params.")
    if not changed:
        wanted = repeats[0][0]
        raise ValueError(
            f"No leaf of the tree belongs to these units. It has no {wanted!r}, for example; its "
            f"nearest paths are {nearest(wanted, leaves)}. Nest it as the parameters are nested."
        )
    return replace_leaves(tree, changed)


Repeat = tuple[str, jax.Array, bool]
"""A parameter, a mask of its reset entries, and whether batch statistics may stand beside it."""


def _of_units(params: PyTree, state: PyTree, units: Networks | None) -> Iterator[Repeat]:
    if units is None:
        if group_reports(state):
            raise ValueError("This optimizer replaces units, so repeat_reset needs them too.")
        return
    reports, shards = report(state), find_shards(leaves_by_path(params))
    groups = bind(candidates(units), params)
    if missing := set(groups) - set(reports):
        raise ValueError(
            f"The state has no groups {sorted(missing)}, only {sorted(reports)}. Pass the state "
            "of the one optimizer that was given these units."
        )
    for name, group in groups.items():
        for span in group.spans:
            mask = entry_mask(span, reports[name].reset, shards[span.path])
            yield span.path, mask, span in group.attached


def _of_layers(params: PyTree, state: PyTree) -> Iterator[Repeat]:
    for _, node, stepped in states_in(state, ResetLayersState):
        for path, weight in leaves_by_path(params).items():
            if state_key(path) in node.fresh:
                yield path, stepped & (unboxed(node.has_reset) > 0), weight.ndim == 1


def _bare(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("params", "batch_stats"))
