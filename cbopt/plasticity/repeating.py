"""`repeat_reset`: carries the latest reset over to a tree that follows the parameters."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree, leaves_by_path, nearest, replace_leaves
from cbopt.plasticity.reporting import report
from cbopt.plasticity.shards import find_shards, put
from cbopt.plasticity.spans import entry_mask
from cbopt.units.declare import Units
from cbopt.units.layout import resolve

_INITIAL_BATCH_STATS = {"mean": 0, "var": 1}


def repeat_reset(tree: PyTree, params: PyTree, state: PyTree, units: Mapping[str, Units]) -> PyTree:
    """Repeats the latest step's replacements on a target network, an average or batch statistics.

    A leaf at the path of a parameter takes the replaced units' entries from `params`. Flax's
    batch statistics, the leaves `mean` and `var` beside a norm's scale or bias, return to 0 and
    1 for those units. The keys `params` and `batch_stats` in a path are ignored. All else is
    left alone.

    Args:
        tree: the tree to change. It may hold only some of the tensors.
        params: the parameters after the step.
        state: the optimizer's state after the step, or a tree that holds it.
        units: the units that the optimizer was given.

    Example:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = target = {"w1": jnp.ones((2, 3)), "w2": jnp.ones((3, 1))}
        >>> units = {"hidden": cbopt.Units([cbopt.Axis("w1", 1)], [cbopt.Axis("w2", 0)])}
        >>> tx = cbopt.redo(optax.sgd(0.1), units, key=jax.random.key(0), replace_every=1)
        >>> h = {"hidden": jnp.array([[1.0, 0.0, 2.0]])}
        >>> params, state = cbopt.step(tx, params, tx.init(params), params, activations=h)
        >>> cbopt.repeat_reset(target, params, state, units)["w2"].ravel().tolist()
        [1.0, 0.0, 1.0]
    """
    reports, groups = report(state), resolve(units, params)
    if missing := set(groups) - set(reports):
        raise ValueError(
            f"The state has no groups {sorted(missing)}, only {sorted(reports)}. Pass the state "
            "of the one optimizer that was given these units."
        )
    weights, leaves = leaves_by_path(params), leaves_by_path(tree)
    shards = find_shards(weights)
    paths = {_bare(path): path for path in leaves}
    changed: dict[str, jax.Array] = {}
    for name, group in groups.items():
        for span in group.spans:
            values = {_bare(span.path): weights[span.path]}
            if span in group.attached:
                layer = _bare(span.path).split("/")[:-1]
                values |= {"/".join([*layer, k]): v for k, v in _INITIAL_BATCH_STATS.items()}
            mask = entry_mask(span, reports[name].reset, shards[span.path])
            for path in (paths[bare] for bare in values if bare in paths):
                leaf = jnp.asarray(changed.get(path, leaves[path]))
                if leaf.shape != span.shape:
                    raise ValueError(
                        f"{path!r} has shape {leaf.shape}, but {span.path!r} has {span.shape}. "
                        "The tree must come from the same model as the parameters."
                    )
                changed[path] = put(mask, values[_bare(path)], leaf)
    if not changed:
        wanted = next(iter(groups.values())).incoming[0].path
        raise ValueError(
            f"No leaf of the tree belongs to these units. It has no {wanted!r}, for example; its "
            f"nearest paths are {nearest(wanted, leaves)}. Nest it as the parameters are nested."
        )
    return replace_leaves(tree, changed)


def _bare(path: str) -> str:
    return "/".join(part for part in path.split("/") if part not in ("params", "batch_stats"))
