"""The pole on a cart of Barto, Sutton and Anderson (1983)."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

_GRAVITY, _CART_MASS, _POLE_MASS, _HALF_LENGTH, _FORCE, _SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
_TRACK, _ANGLE = 2.4, 12 * jnp.pi / 180


class Rollout(NamedTuple):
    """Arrays over steps, then carts. `after` is what the action led to, even if the pole fell."""

    seen: jax.Array
    action: jax.Array
    after: jax.Array
    fell: jax.Array


def start(key: jax.Array, *shape: int) -> jax.Array:
    """States: the position, its rate, the pole's angle, and its rate."""
    return jax.random.uniform(key, (*shape, 4), minval=-0.05, maxval=0.05)


def move(state: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The state after a push to the right or the left, and whether the episode is lost."""
    _, speed, angle, spin = jnp.moveaxis(state, -1, 0)
    mass, moment = _CART_MASS + _POLE_MASS, _POLE_MASS * _HALF_LENGTH
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    push = (jnp.where(right, _FORCE, -_FORCE) + moment * spin**2 * sin) / mass
    turn = (_GRAVITY * sin - cos * push) / (_HALF_LENGTH * 4 / 3 - moment * cos**2 / mass)
    state += _SECONDS * jnp.stack([speed, push - moment * turn * cos / mass, spin, turn], -1)
    return state, (jnp.abs(state[..., 0]) > _TRACK) | (jnp.abs(state[..., 2]) > _ANGLE)


def roll_out(
    policy: Callable[[jax.Array, jax.Array], jax.Array],
    shift: jax.Array,
    noise: jax.Array,
    starts: jax.Array,
) -> Rollout:
    """Follows `policy(state + shift, noise)`. A cart whose pole falls goes on from `starts`."""

    def act(state: jax.Array, drawn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, Rollout]:
        action = policy(state + shift, drawn[0])
        after, fell = move(state, action)
        record = Rollout(state + shift, action, after + shift, fell)
        return jnp.where(fell[:, None], drawn[1], after), record

    return jax.lax.scan(act, starts[-1], (noise, starts))[1]
