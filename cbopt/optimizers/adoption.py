"""`adopt_state`: going on from a run of optax's Adam, or in another format."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cbopt._core.blocks import Blocks, Int8State
from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt.optimizers import formats, states
from cbopt.optimizers.adam import AdamState


def adopt_state(
    tx: optax.GradientTransformation, params: PyTree, saved: optax.OptState
) -> optax.OptState:
    """`tx.init(params)`, with the step count and the moments of a saved Adam or AdamW.

    The moments are rounded to the format of `tx`, and its schedules go on from the count. All else
    in `tx`, such as a method around its optimizer, starts afresh.

    Args:
        tx: `cbopt.adam` or `cbopt.adamw`, alone or inside chains, methods and wrappers.
        params: the parameters of the run.
        saved: the state of `optax.adam`, `optax.adamw` or their cbopt namesakes, alone or beside
            counters, such as a chain's. The dicts and lists that orbax restores without a target
            will do for optax's.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> params, old = jnp.ones(2), optax.adamw(1e-3)
        >>> _, saved = old.update(jnp.array([2.5, -5.0]), old.init(params), params)
        >>> state = cbopt.adopt_state(cbopt.adamw(1e-3, state_dtype=jnp.bfloat16), params, saved)
        >>> int(state.count), state.mu.tolist()
        (1, [0.25, -0.5])
    """
    target = tx.init(params)
    source, own = _only_adam(saved, "saved", _is_adam), _only_adam(target, "tx", _is_own_adam)
    for path, leaf in leaves_by_path(jax.tree.map(_unless_adam, saved, is_leaf=_is_adam)).items():
        if np.size(leaf) > 1:
            raise ValueError(
                f"saved also holds {path!r}, which would be lost. Pass Adam's part of it alone, "
                "and put the rest into the new state yourself."
            )
    count, moments = _moments(source)
    fields = states.split(own)
    if moments.get("nu_max") and not fields["nu_max"]:
        raise ValueError("saved has AMSGrad's maxima, which would be lost. Set amsgrad=True.")
    for name, field in fields.items():
        values = moments.get(name) or moments["nu"]  # The largest so far is at least the latest.
        for path, like in field.items():
            array = like.codes if isinstance(like, Blocks) else like
            if path not in values or values[path].shape != array.shape:
                raise ValueError(
                    f"saved has no {name} of shape {array.shape} for the parameter {path!r}; its "
                    f"nearest paths are {nearest(path, values)}. Pass the run's own parameters."
                )
            new = formats.write(name, values[path], like)
            field[path] = jax.tree.map(_placed_like, new, like)
    if unknown := sorted(moments["nu"].keys() - leaves_by_path(params).keys()):
        raise ValueError(
            f"saved has moments for {unknown[0]!r}, which would be lost: params has no such leaf. "
            "Pass the run's own parameters, or take that leaf out of saved."
        )
    adopted = states.join(own, _placed_like(count, states.plain(own).count), fields)
    target = jax.tree.map(lambda x: adopted if x is own else x, target, is_leaf=_is_own_adam)
    return _with_schedules_at(count, target)


def _with_schedules_at(count: Any, state: optax.OptState) -> optax.OptState:
    def has_clock(node: Any) -> bool:
        # Each of optax's states for a schedule is a count and nothing else.
        is_injected = isinstance(node, optax.InjectStatefulHyperparamsState)
        return is_injected or getattr(node, "_fields", None) == ("count",)

    def advanced(node: Any) -> Any:
        if not has_clock(node):
            return node
        others = _with_schedules_at(count, tuple(node)[1:])
        return node._make((_placed_like(count, node.count), *others))

    return jax.tree.map(advanced, state, is_leaf=has_clock)


def _is_own_adam(node: Any) -> bool:
    return isinstance(node, AdamState | Int8State) and isinstance(states.plain(node), AdamState)


def _is_adam(node: Any) -> bool:
    is_raw = isinstance(node, Mapping) and set(node) == set(optax.ScaleByAdamState._fields)
    return is_raw or isinstance(node, optax.ScaleByAdamState) or _is_own_adam(node)


def _unless_adam(node: Any) -> Any:
    return None if _is_adam(node) else node


def _only_adam(tree: PyTree, label: str, is_adam: Any) -> Any:
    found = [node for node in jax.tree.leaves(tree, is_leaf=is_adam) if is_adam(node)]
    if len(found) != 1:
        whose = "cbopt.adam or cbopt.adamw" if label == "tx" else "Adam or AdamW"
        raise ValueError(
            f"{label} must hold one {whose}, but it has {len(found)}. The order is "
            "adopt_state(tx, params, saved); adopt each group of a partition on its own."
        )
    return found[0]


def _moments(source: Any) -> tuple[Any, dict[str, dict[str, jax.Array]]]:
    if _is_own_adam(source):
        fields = states.split(source).items()
        moments = {name: {p: formats.read(name, x) for p, x in f.items()} for name, f in fields}
        return states.plain(source).count, moments
    source = source if isinstance(source, Mapping) else source._asdict()
    trees = {name: jax.tree.map(jnp.asarray, source[name]) for name in ("mu", "nu")}
    return source["count"], {name: leaves_by_path(tree) for name, tree in trees.items()}


def _placed_like(values: Any, like: jax.Array) -> jax.Array:
    # A copy, so that donating the new state does not delete the saved one.
    values = jnp.array(values, like.dtype)
    is_placed = not isinstance(like, jax.core.Tracer) and like.committed
    return jax.device_put(values, like.sharding) if is_placed else values
