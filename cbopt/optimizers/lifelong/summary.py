"""What `lifelong` has learnt, as scalars for a logger."""

import jax
import jax.numpy as jnp

from cbopt.optimizers.lifelong.optimizer import LifelongState


def learnt_scalars(state: LifelongState) -> dict[str, jax.Array]:
    """A mean over directions, copies or tensors is a geometric one."""
    logs: dict[str, dict[str, jax.Array]] = {"rate": {}, "strong_rate": {}, "decay": {}}
    for path, own in state.learnt.items():
        rates = state.shared.log_rate + own.log_rates + own.log_growth[..., None]
        logs["rate"][path] = rates[..., 0].mean()
        if own.basis is not None:
            logs["strong_rate"][path] = rates[..., 1:].mean()
        if own.log_decay is not None:
            logs["decay"][path] = own.log_decay.mean()
    scalars = {"skipped_steps": state.shared.skipped}
    for name, by_path in logs.items():
        if by_path:
            scalars[name] = jnp.exp(jnp.stack(list(by_path.values())).mean())
        scalars |= {f"{name}/{path}": jnp.exp(x) for path, x in by_path.items() if path}
    return scalars
