"""What each method saw and did, as scalars for a logger."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.storage import widen
from cbopt._core.trees import trainable
from cbopt.accumulation import AccumulateState
from cbopt.averaging import AverageState
from cbopt.plasticity.methods.clip_weights import ClipWeightsState
from cbopt.plasticity.methods.consolidate import ConsolidateState
from cbopt.plasticity.methods.l2_init import L2InitState
from cbopt.plasticity.methods.normalize_and_project import NormalizeAndProjectState
from cbopt.plasticity.methods.regularize_spectrum import RegularizeSpectrumState
from cbopt.plasticity.methods.reset_layers import ResetLayersState
from cbopt.plasticity.methods.rewind import RewindState
from cbopt.plasticity.methods.selective_reinit import SelectiveReinitState
from cbopt.plasticity.methods.shrink_and_perturb import ShrinkAndPerturbState
from cbopt.plasticity.methods.trac import TRACState
from cbopt.plasticity.replacement.reporting import states_in, unboxed
from cbopt.plasticity.replacement.state import ReplacementState
from cbopt.plasticity.reset.fresh import state_key
from cbopt.plasticity.step import Tensors
from cbopt.plasticity.with_edits import EditsState


def method_scalars(tree: PyTree, params: PyTree) -> Tensors:
    """Names start with the method's, and before that with the state's path if there are several."""
    weights, scalars = trainable(leaves_by_path(params)), Tensors()
    units = {id(node.inner_state): node for _, node, _ in states_in(tree, ReplacementState)}
    for kind, (method, read) in _READERS.items():
        found = [*states_in(tree, kind)]
        for path, node, _ in found:
            own = read(unboxed(node), weights)
            own |= _replacements(units.get(id(node))) if kind is RewindState else {}
            prefix = f"{path}/{method}" if path and len(found) > 1 else method
            scalars |= {f"{prefix}/{name}": value for name, value in own.items()}
    return scalars


def _plastic(state: RewindState, weights: Tensors) -> Tensors:
    return {
        "active": state.active,
        "evidence": state.slope.evidence,
        "alarm_steps": state.alarm_steps,
        "growth": state.growth,
        "damping": state.damping,
        "pull": state.pull[..., 0],
        "hidden_pull": state.pull[..., 1],
        "total_pull": state.total_pull[..., 0],
        "total_hidden_pull": state.total_pull[..., 1],
    }


def _replacements(state: ReplacementState | None) -> Tensors:
    groups = [x for x in unboxed(state.stacks if state else {}).values() if "pulled" in x.signals]
    due, zero = (x.signals["considered"] >= 1 for x in groups), jnp.zeros((), jnp.int32)
    return {
        "units_due": sum((x.sum(dtype=jnp.int32) for x in due), zero),
        "replacements": sum((x.replacements.sum(dtype=jnp.int32) for x in groups), zero),
    }


def _l2_init(state: L2InitState, weights: Tensors) -> Tensors:
    anchors = leaves_by_path(state.anchor)
    if not _are_among(anchors, weights):
        return {}
    return {"distance": optax.tree.norm([widen(weights[p]) - widen(x) for p, x in anchors.items()])}


def _spectrum(state: RegularizeSpectrumState, weights: Tensors) -> Tensors:
    weights = {state_key(path): x for path, x in weights.items()}
    if not _are_among(state.left, weights):
        return {}
    values = []
    for name, left in state.left.items():
        # Only along the axes of a stack do both vectors run.
        lengths = enumerate(zip(left.shape, state.right[name].shape, strict=True))
        summed = [axis for axis, pair in lengths if min(pair) == 1]
        values.append(jnp.abs(jnp.sum(weights[name] * left * state.right[name], summed)).max())
    return {"largest_singular_value": jnp.stack(values).max()}


def _clip_weights(state: ClipWeightsState, weights: Tensors) -> Tensors:
    sizes = [jnp.abs(widen(x)).max(initial=0) for x in weights.values()]
    return {"largest_weight": jnp.stack(sizes).max()} if sizes else {}


def _own(state: EditsState, weights: Tensors) -> Tensors:
    scalars = {p or "own": x for p, x in leaves_by_path(state.own).items() if jnp.ndim(x) == 0}
    kinds = {path: jnp.result_type(x) for path, x in scalars.items()}
    return {p: x for p, x in scalars.items() if not jnp.issubdtype(kinds[p], jax.dtypes.prng_key)}


def _are_among(paths: Collection[str], weights: Tensors) -> bool:
    return bool(paths) and all(path in weights for path in paths)


def _fields(**names: str) -> Callable[[Any, Tensors], Tensors]:
    return lambda state, _: {name: getattr(state, field) for name, field in names.items()}


_PHASE = _fields(steps_since="phase")
_READERS: dict[type, tuple[str, Callable[[Any, Tensors], Tensors]]] = {
    RewindState: ("plastic", _plastic),
    ConsolidateState: (
        "consolidate",
        _fields(tasks_ended="ended", steps_in_task="age", firmness="firmness"),
    ),
    ResetLayersState: ("reset_layers", _fields(has_reset="has_reset")),
    ShrinkAndPerturbState: ("shrink_and_perturb", _PHASE),
    SelectiveReinitState: ("selective_reinit", _PHASE),
    NormalizeAndProjectState: ("normalize_and_project", _PHASE),
    TRACState: ("trac", _fields(scale="scale")),
    L2InitState: ("l2_init", _l2_init),
    RegularizeSpectrumState: ("regularize_spectrum", _spectrum),
    ClipWeightsState: ("clip_weights", _clip_weights),
    EditsState: ("with_edits", _own),
    AverageState: ("average", _fields(span="span")),
    AccumulateState: ("accumulate", lambda x, _: {"micro_batches": x.inner_state.mini_step}),
}
