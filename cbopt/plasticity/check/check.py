"""`check`: forces a reset in a user's pipeline, and follows it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
import optax

from cbopt._core.paths import PyTree
from cbopt.plasticity.check import trial
from cbopt.plasticity.check.dry_run import Arrays, DryRun, Point
from cbopt.units.declare import Units
from cbopt.units.layout import Group, Span
from cbopt.units.observing.marks import span_units

# By then Adam's bias correction no longer hides a missing second moment.
_WARM_UP_STEPS = 300
_FOLLOWED_STEPS = 12
_MOST_OVERSHOOT = 2.0
_OUTSIDE = "Use cbopt.chain for optax.chain, or move that into the method's inner optimizer."


def check(
    tx: optax.GradientTransformation,
    units: Mapping[str, Units] | None,
    loss_fn: Callable[..., Any],
    params: PyTree,
    /,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Tries a reset in your whole pipeline, and raises if anything spoils it.

    A method cannot see all that surrounds it, such as a wrapper of your own or a `stop_gradient`.
    This warms `tx` up, replaces every other unit, and follows the new ones for a few steps. It
    also makes every other method act once, soft resets included. Call it before training, outside
    `jit`. It costs some hundreds of optimizer steps and a few gradients, and changes none of its
    arguments.

    Args:
        tx: the transformation exactly as you train with it, with all its wrappers.
        units: the units that it was given, or `None`.
        loss_fn: called as `loss_fn(params, *args, **kwargs)`. It returns the loss, or a tuple that
            starts with it. Pass the loss itself, not the result of `cbopt.observe`.
        params: the parameters, or an Equinox or NNX model.
        *args: a batch like those in training.
        **kwargs: likewise, by keyword.

    Raises:
        ValueError: naming the group, the cause and the remedy, if the reset does not arrive
            intact, a frozen tensor changes, or the new unit cannot learn, is pulled back towards
            the old one, or overshoots.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> params = {"w1": jnp.linspace(-1, 1, 8).reshape(2, 4), "w2": jnp.ones((4, 1))}
        >>> loss = lambda p, x: jnp.mean((jnp.tanh(x @ p["w1"]) @ p["w2"] - 1) ** 2)
        >>> units = cbopt.find_units(loss, params, jnp.eye(2))
        >>> tx = cbopt.continual_backprop(optax.sgd(0.1), units, key=jax.random.key(0))
        >>> cbopt.check(cbopt.chain(tx, optax.scale(0.5)), units, loss, params, jnp.eye(2))
        >>> cbopt.check(optax.chain(tx, optax.scale(0.5)), units, loss, params, jnp.eye(2))
        Traceback (most recent call last):
        ValueError: Group 'w1': the reset of 'w1' does not arrive intact...
    """
    run = DryRun(tx, units, loss_fn, params, args, kwargs)
    run.step("resets", run.start, run.gradient)
    run.step("others", run.start, run.gradient)
    groups, softened = run.groups["resets"], run.groups["others"]
    if missing := set(units or ()) - {*groups, *softened}:
        raise ValueError(
            f"Group {min(missing)!r}: no method in this pipeline replaces its units. Check the "
            "transformation that you train with, and pass the units that it was given, or None."
        )
    _check_trained(run, softened | groups)
    # The units to be replaced get no gradient, as dead ones do.
    tried = _entries([(group, span) for group in groups.values() for span in group.spans])
    living = {path: np.where(tried.get(path, False), 0, x) for path, x in run.pattern.items()}
    warm = run.warm_up(living, _WARM_UP_STEPS)
    usual = list(_steps(run, run.start, run.pattern))
    moving = {
        path for steps in (usual, _steps(run, warm, run.pattern, 1)) for path in _moved(steps)
    }

    _check_arrival(run, "others", warm, living, moving, softened)
    if groups:
        reset = _check_arrival(run, "resets", warm, living, moving, groups)
        _check_gradient(run, reset, groups)
        _check_memory(run, warm, reset, groups)
        _check_steps(run, list(_steps(run, reset, run.pattern)), usual, groups)
    run.trace()


def _entries(spans: list[tuple[Group, Span]], others: bool = False) -> Arrays:
    """By path, masks of the entries of the replaced units, or of the `others`."""
    masks = dict[str, np.ndarray]()
    for group, span in spans:
        mask = np.append(False, trial.tried_units(group) != others)[span_units(span)]
        masks[span.path] = masks.get(span.path, False) | np.broadcast_to(mask, span.shape)
    return masks


def _steps(
    run: DryRun, point: Point, grads: Arrays, count: int = _FOLLOWED_STEPS
) -> Iterator[Arrays]:
    """The steps that the pipeline takes while no method changes weights."""
    for _ in range(count):
        point = run.step("none", point, grads)
        yield point.step


def _moved(steps: Any) -> set[str]:
    return {path for step in steps for path, change in step.items() if change.any()}


def _check_arrival(
    run: DryRun,
    acting: trial.Acting,
    start: Point,
    grads: Arrays,
    moving: set[str],
    groups: Mapping[str, Group],
) -> Point:
    end = run.step(acting, start, grads)
    old, new = run.weights(start), run.weights(end)
    owners = {span.path: name for name, g in [*groups.items()][::-1] for span in g.spans}
    for path in sorted(end.intended.keys() & new.keys(), key=lambda p: (owners.get(p, ""), p)):
        what = f"Group {owners[path]!r}: the reset" if path in owners else "A method's change"
        intended = np.asarray(end.intended[path], float)
        rounding = 4 * float(jax.numpy.finfo(end.intended[path].dtype).eps)
        error = np.abs(new[path] - intended) - rounding * (np.abs(old[path]) + np.abs(intended))
        if not np.isfinite(intended).all():
            raise ValueError(
                f"{what} of {path!r} gives weights that are not finite. Check that the loss and "
                "its gradient are, and the optimizer's settings."
            )
        if not (error <= 0).all():
            raise ValueError(
                f"{what} of {path!r} does not arrive intact; it is off by {error.max():.2g}. "
                f"Something after the method scales, clips or adds to its updates. {_OUTSIDE}"
            )
        if moving and path not in moving and (new[path] != old[path]).any():
            raise ValueError(
                f"{what} of {path!r} alters a tensor that the optimizer keeps frozen, so it could "
                "never recover. Train that tensor, or leave it out with units.without(...) or mask."
            )
    return end


def _check_trained(run: DryRun, groups: Mapping[str, Group]) -> None:
    """A tensor is frozen if the loss depends on it, and yet it gets no gradient."""
    owners = {s.path: name for name, g in groups.items() for s in g.incoming + g.outgoing}
    if not (idle := [path for path in owners if not run.gradient[path].any()]):
        return
    # At other weights, since a layer that starts at zero hides the gradient of those before it.
    start, rng = run.weights(run.start), np.random.default_rng(0)
    moved = {p: x + (x.std() or 1) / 10 * rng.normal(size=x.shape) for p, x in start.items()}
    value, grads = run.loss_at(run.start, moved)
    for path in (path for path in idle if not grads[path].any()):
        if run.loss_at(run.start, moved | {path: 0 * start[path]})[0] != value:
            raise ValueError(
                f"Group {owners[path]!r} resets {path!r}, but the loss gives it no gradient, as "
                "under stop_gradient, so a new unit could never learn. Train that tensor, or drop "
                f"the group: units.without({owners[path]!r})."
            )


def _check_gradient(run: DryRun, reset: Point, groups: Mapping[str, Group]) -> None:
    weights, grads = run.weights(reset), run.loss_at(reset, {})[1]
    # A ReLU unit may be silent on this batch by chance. With the opposite signs it is not.
    incoming = _entries([(g, span) for g in groups.values() for span in g.incoming])
    flipped = {path: np.where(m, -weights[path], weights[path]) for path, m in incoming.items()}
    other = run.loss_at(reset, flipped)[1]
    for name, group in groups.items():
        spans = [(group, span) for span in group.outgoing]
        new, peers = _entries(spans), _entries(spans, others=True)
        if _size(grads, peers) > 0 and _size(grads, new) == _size(other, new) == 0:
            raise ValueError(
                f"Group {name!r}: a new unit cannot learn, because its outgoing weights get no "
                "gradient while they are zero. If they are squared or rounded, drop the group. If "
                "a scale of the unit starts at zero, declare it with cbopt.Axis(multiplies=True)."
            )


def _check_memory(run: DryRun, warm: Point, reset: Point, groups: Mapping[str, Group]) -> None:
    """Without a gradient, only a memory of the old unit moves the new one's zeros towards it."""
    idle = {path: np.zeros_like(x) for path, x in run.pattern.items()}
    steps, old = list(_steps(run, reset, idle, 3)), run.weights(warm)
    for name, group in groups.items():
        masks = _entries([(group, span) for span in group.outgoing]).items()
        before = np.concatenate([old[path][mask] for path, mask in masks])
        drift = np.concatenate([np.sum([s[path] for s in steps], 0)[mask] for path, mask in masks])
        towards = (drift * before)[before != 0] > 0
        if towards.size and towards.mean() >= 0.9:
            raise ValueError(
                f"Group {name!r}: a new unit is pulled back towards the old one. Something outside "
                "the method, or a penalty that cbopt cannot see, remembers the weights. For a "
                "pull towards the initial weights, use cbopt.l2_init, whose copy follows a reset. "
                f"For an optimizer that keeps a copy: {_OUTSIDE}"
            )


def _check_steps(
    run: DryRun, steps: list[Arrays], usual: list[Arrays], groups: Mapping[str, Group]
) -> None:
    """Given gradients of one size, new units step like their peers, or like a new optimizer."""
    for name, group in groups.items():
        for span in group.incoming + group.outgoing:
            new = _entries([(group, span)])
            tried = _entries([(g, s) for g in groups.values() for s in g.spans if s.path in new])
            own = max(_size(step, new) for step in steps)
            peers = max(_size(step, {span.path: ~tried[span.path]}) for step in steps)
            limit = max(peers, *(_size(step, new) for step in usual))
            if not own >= 1e-3 * peers:
                raise ValueError(
                    f"Group {name!r}: a new unit cannot learn, because the optimizer does not move "
                    f"its entries of {span.path!r}. Say what the optimizer's state means with "
                    "cbopt.extend.register_state, or drop the group."
                )
            if own > _MOST_OVERSHOOT * limit > 0:
                raise ValueError(
                    f"Group {name!r}: a new unit overshoots, with steps {own / limit:.1f} times "
                    f"the usual ones in {span.path!r}, because it inherits too small a second "
                    "moment. Use moments='typical', and make the optimizer that keeps it the "
                    "method's inner one, or a member of cbopt.chain."
                )


def _size(arrays: Arrays, masks: Arrays) -> float:
    """The root mean square of the marked entries."""
    entries = np.concatenate([arrays[path][mask] for path, mask in masks.items()]).astype(float)
    return float(np.sqrt(np.mean(entries**2))) if entries.size else 0.0
