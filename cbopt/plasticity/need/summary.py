"""What `plastic`, `rewind` and `consolidate` saw and did, as scalars for a logger."""

import jax
import jax.numpy as jnp

from cbopt._core.paths import PyTree
from cbopt.plasticity.methods.consolidate import ConsolidateState
from cbopt.plasticity.methods.rewind import RewindState
from cbopt.plasticity.replacement.reporting import states_in, unboxed
from cbopt.plasticity.replacement.state import ReplacementState


def plastic_summary(tree: PyTree) -> dict[str, jax.Array]:
    """Names start with `plastic/`, and before that with the state's path if there are several."""
    around = {id(node.inner_state): node for _, node, _ in states_in(tree, ReplacementState)}
    found = {
        path: _scalars(node, around.get(id(node))) for path, node, _ in states_in(tree, RewindState)
    }
    return _named("plastic", found)


def consolidate_summary(tree: PyTree) -> dict[str, jax.Array]:
    """Likewise, under `consolidate/`."""
    found = {
        path: unboxed({"tasks_ended": x.ended, "steps_in_task": x.age, "firmness": x.firmness})
        for path, x, _ in states_in(tree, ConsolidateState)
    }
    return _named("consolidate", found)


def _named(method: str, found: dict[str, dict[str, jax.Array]]) -> dict[str, jax.Array]:
    return {
        f"{path}/{method}/{name}" if path and len(found) > 1 else f"{method}/{name}": value
        for path, scalars in found.items()
        for name, value in scalars.items()
    }


def _scalars(state: RewindState, units: ReplacementState | None) -> dict[str, jax.Array]:
    evidence, actions = unboxed((state.evidence, state.actions))
    groups = [g for g in (unboxed(units.stacks) if units else {}).values() if "due" in g.signals]
    zero = jnp.zeros((), jnp.int32)
    return {
        "active": actions.active.astype(jnp.int32),
        "evidence": evidence.strength,
        "alarm_steps": actions.alarm_steps,
        "growth": actions.growth,
        "damping": actions.damping,
        "pull": actions.pull[..., 0],
        "hidden_pull": actions.pull[..., 1],
        "total_pull": actions.total_pull[..., 0],
        "total_hidden_pull": actions.total_pull[..., 1],
        "units_due": sum((g.signals["due"].sum().astype(jnp.int32) for g in groups), zero),
        "replacements": sum((g.replacements.sum(dtype=jnp.int32) for g in groups), zero),
    }
