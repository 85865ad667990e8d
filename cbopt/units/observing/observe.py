"""`observe`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from cbopt._core.paths import nearest
from cbopt.units.declare import Units
from cbopt.units.layout import Group, check_units, resolve
from cbopt.units.observing.marks import Mark, Marks, span_units
from cbopt.units.observing.operations import Context
from cbopt.units.observing.replay import replay
from cbopt.units.observing.taps import Mask, Tap, pool
from cbopt.units.program.tracing import Program, trace


def observe(
    fn: Callable[..., Any],
    units: Mapping[str, Units],
    has_aux: bool = False,
    *,
    where: Callable[..., Any] | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Makes `fn` also return the activation statistics of `units`, from the same forward pass.

    A group's activations are what its outgoing weights multiply: so they are taken after any
    norm, dropout and pooling. If the weights are used several times, the statistics are pooled.
    Changes that `fn` makes to the variables of NNX arguments are written back, but adding or
    setting their attributes, as `sow` and `eval()` do, is an error.

    A pass on `stop_gradient(params)`, like a target network's, does not count, and nor does one in
    a `while_loop`. The tangents of a `jax.jvp` inside `fn` pool with the activations, so for such a
    loss observe a plain pass. An expert's neurons count the tokens that it computes. To split the
    units themselves between devices, use a mesh under `jit` and not `shard_map`.

    Args:
        fn: a function whose first argument holds the parameters. It must be traceable, as for
            `jax.jit`; its other arguments may be anything.
        units: the result of `find_units`, or groups declared by hand.
        has_aux: whether `fn` returns a pair `(output, aux)`.
        where: takes the arguments of `fn`, and returns a mask of the examples that count, such as
            a padding mask of shape `(batch, time)`. It must match the leading axes of the
            activations, not counting those of the units. It may also return a dict with a mask,
            or None, for each group. Inside a `scan` over time, each step takes its own row of the
            mask, if its two lengths differ. Experts under `ragged_dot` take no mask.

    Returns:
        A function with the arguments of `fn` that returns `(output, stats)`, or
        `(output, (aux, stats))`: what `jax.value_and_grad(..., has_aux=True)` expects. `stats` maps
        each group's name to its `ActivationStats`.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> params = {"w1": jnp.array([[1.0, -1.0]]), "w2": jnp.ones((2, 1))}
        >>> def loss(p, x):
        ...     return jnp.mean(jax.nn.relu(x @ p["w1"]) @ p["w2"])
        >>> x = jnp.array([[1.0], [2.0]])
        >>> observed = cbopt.observe(loss, cbopt.find_units(loss, params, x))
        >>> (value, stats), grads = jax.value_and_grad(observed, has_aux=True)(params, x)
        >>> stats["w1"].abs_sum.tolist()
        [3.0, 0.0]
    """
    if not callable(fn):
        raise ValueError(
            "observe takes a function and then the units, as in observe(loss_fn, units); "
            f"got a {type(fn).__name__} first."
        )
    check_units(units)
    if where is not None and not callable(where):
        raise ValueError(
            "where must be a function that takes the arguments of the observed function and "
            "returns the mask, such as `lambda params, batch: batch['mask']`."
        )

    @functools.wraps(fn, updated=())
    def observed(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not args:
            raise ValueError("Pass the parameters to an observed function first, by position.")
        program = trace(fn, args, kwargs, abstract=False)
        leaves = {leaf.path: leaf.value for leaf in program.inputs if leaf.path is not None}
        groups = resolve(units, leaves)
        context = Context(_masks(where(*args, **kwargs) if where else None, groups))
        values, taps = tapped(program, groups, context)
        for name, group in groups.items():
            _check_tapped(group, taps[name], context.lost.get(name))
        stats = {name: pool(group, _masked(taps[name])) for name, group in groups.items()}
        output = program.finish(values)
        if not has_aux:
            return output, stats
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ValueError(
                "With has_aux=True the function must return a pair (output, aux), but it returned "
                f"a {type(output).__name__}. Return a pair, or leave has_aux out."
            )
        return output[0], (output[1], stats)

    return observed


def tapped(
    program: Program, groups: Mapping[str, Group], context: Context
) -> tuple[list[Any], dict[str, list[Tap]]]:
    """Runs `program`, and gives its outputs and each group's taps."""
    marks = _marks(
        groups, {leaf.path: leaf.value for leaf in program.inputs if leaf.path is not None}
    )
    result = replay(
        context,
        program.body,
        [leaf.value for leaf in program.inputs],
        [marks.get(leaf.path, {}) for leaf in program.inputs],
    )
    taps: dict[str, list[Tap]] = {name: [] for name in groups}
    for tap in result.taps:
        taps[str(tap.mark.group)].append(tap)
    return result.values, taps


def _marks(groups: Mapping[str, Group], leaves: Mapping[str, Any]) -> dict[str | None, Marks]:
    """The marks of each outgoing weight and each other matrix, by path."""
    marks: dict[str | None, Marks] = {
        path: {-1: Mark(None, np.ones((1,) * leaf.ndim, int))}
        for path, leaf in leaves.items()
        if sum(n > 1 for n in leaf.shape) > 1
    }
    spans = ((name, span) for name, group in groups.items() for span in group.outgoing)
    for origin, (name, span) in enumerate(spans):
        marks.setdefault(span.path, {})[origin] = Mark(name, span_units(span))
    return marks


def _masks(given: Any, groups: Mapping[str, Group]) -> dict[str | None, Mask]:
    masks = given if isinstance(given, Mapping) else dict.fromkeys(groups, given)
    if unknown := masks.keys() - groups.keys():
        name = min(map(str, unknown))
        raise ValueError(
            f"`where` returned a mask for {name!r}, which is no group. The nearest names are "
            f"{nearest(name, groups)}."
        )
    if missing := [name for name in groups if name not in masks]:
        raise ValueError(f"`where` returned no mask for {missing}. Give None where none is needed.")
    return {n: Mask(None if x is None else jnp.asarray(x).astype(bool)) for n, x in masks.items()}


def _masked(taps: list[Tap]) -> list[Tap]:
    """The taps that the mask fits, such as that of a recurrent layer's whole sequence."""
    fitting = [tap for tap in taps if not tap.misfit]
    if not fitting:
        raise ValueError(taps[0].misfit)
    return fitting


def _check_tapped(group: Group, taps: list[Tap], lost_at: str | None) -> None:
    if taps:
        return
    paths = ", ".join(sorted({span.path for span in group.outgoing}))
    if lost_at is None:
        cause = "the function does not take them from its first argument, or does not use them"
    elif lost_at in ("conv_general_dilated", "dot_general"):
        cause = f"`{lost_at}` does not sum them against data along the declared axis"
    else:
        cause = f"they were lost at `{lost_at}`, before any matrix product or convolution"
    raise ValueError(
        f"observe cannot see the activations of group {group.name!r}. It takes them where the "
        f"outgoing weights ({paths}) read them, but {cause}. Correct the group, or leave it out "
        "here and compute its statistics with cbopt.activation_stats."
    )
