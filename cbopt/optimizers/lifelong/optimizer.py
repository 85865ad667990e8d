"""`lifelong` over a whole tree: the size of a typical gradient, and the rate that all share."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt import kernels
from cbopt._core import meshes, stepping, trees, validation
from cbopt._core.leaves import Adjustment, Leaf, Scalar, working_dtype
from cbopt._core.matrices import Matrix, check_matrices
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.rounding import Dither, is_narrow
from cbopt._core.tree_reading import read_tree
from cbopt.optimizers.formats import Rounding
from cbopt.optimizers.lifelong import rule
from cbopt.optimizers.lifelong.layout import Layout, layouts, new_tensor, step_tensor
from cbopt.optimizers.lifelong.rule import Constants, Learnt, Now, Tensor
from cbopt.optimizers.rule import stored
from cbopt.optimizers.states import check_is, misfit


class Shared(NamedTuple):
    """What `lifelong` has learnt about the whole tree.

    Attributes:
        age: the number of steps with a finite gradient that was not all zero.
        skipped: the number of steps with a gradient that was not finite.
        energy: the running mean of the gradient's squared norm.
        recent: the same over a short memory, as a share of `energy`.
        lull: a short mean of how far the gradient's norm has been below a typical one.
        log_rate: that of the rate that all tensors share.
        spread: the mean square of the slope that this rate votes by.
        own_log_rate: `log_rate` when the user's factor was last 1.
    """

    age: jax.Array
    skipped: jax.Array
    energy: jax.Array
    recent: jax.Array
    lull: jax.Array
    log_rate: jax.Array
    spread: jax.Array
    own_log_rate: jax.Array


class LifelongState(NamedTuple):
    """The state of `lifelong`.

    Attributes:
        count: the number of steps taken.
        trail: a fading sum of the past steps, like the parameters.
        input_energy: by path, a running mean square of the gradient for each input.
        output_energy: the same for each output.
        learnt: by path, the tensor's rates, its decay and its strongest input directions.
        shared: what belongs to the whole tree.
    """

    count: jax.Array  # type: ignore[assignment]
    trail: PyTree
    input_energy: dict[str, jax.Array]
    output_energy: dict[str, jax.Array]
    learnt: dict[str, Learnt]
    shared: Shared


def lifelong(
    *,
    delay: Scalar = 0,
    factor: optax.ScalarOrSchedule = 1.0,
    matrices: Mapping[str, Matrix] | None = None,
    mask: trees.Mask | None = None,
    rounding: Rounding | None = None,
) -> optax.GradientTransformationExtraArgs:
    """An optimizer with no learning rate, for a network that learns from a stream.

    Each matrix tracks the eight strongest directions of its inputs, and divides its gradient by
    the usual size along each of them, in each row and in each column. It learns its rates and its
    weight decay as it goes, from whether the latest gradient says that its past steps went too
    far. There is no momentum.

    The loss's scale does not matter. A weight whose gradient is zero does not move, and a step
    whose gradient is not finite is skipped and counted. `diagnostics.summary(state=state)` shows
    what was learnt.

    Args:
        delay: how many steps late the labels come, if the model must predict that far ahead of
            what it has learnt. It then chases fewer swings that are over by that time.
        factor: a number or a schedule that multiplies every step. Use it to anneal or, at 0, to
            freeze. While it is not 1 the rates and decays are held, except that the shared rate
            may still move in the factor's direction. The rates would grow to undo a scaling that
            is chained after the optimizer.
        matrices: the result of `cbopt.find_matrices`. By default each tensor's input side is read
            from the types, names and shapes in the tree. What is not a matrix is scaled entry by
            entry.
        mask: where weight decay applies: a tree of bools, or a function that gives one. By
            default it applies to all but the scales of norms.
        rounding: of narrow parameters. The default, `"stochastic"`, has no bias. `"nearest"` is
            what torch and optax do, and loses small changes.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp
        >>> tx, params = cbopt.lifelong(), jnp.zeros(2)
        >>> gradient = jax.grad(lambda w: jnp.sum((w - jnp.array([3.0, -1.0])) ** 2))
        >>> step = lambda _, run: cbopt.step(tx, *run, gradient(run[0]))
        >>> params, state = jax.lax.fori_loop(0, 2000, step, (params, tx.init(params)))
        >>> [round(x, 1) for x in params.tolist()]
        [3.0, -1.0]

    Reference:
        The whitening is that of SOAP (Vyas et al., 2024) on one side, cut to a low rank, with the
        row and column scales of Adafactor (Shazeer and Stern, 2018). The rates are learnt as in
        IDBD (Sutton, 1992) and MetaOptimize (Sharifnassab et al., 2024).
    """
    validation.check(validation.NONNEGATIVE, delay=delay)
    validation.check_schedule(validation.NONNEGATIVE, factor=factor)
    validation.check_choice((None, "nearest", "stochastic"), rounding=rounding)
    if matrices is not None:
        check_matrices(matrices)
    return with_constants(Constants(), delay, factor, matrices, mask, rounding != "nearest")


def with_constants(
    c: Constants,
    delay: Scalar = 0,
    factor: optax.ScalarOrSchedule = 1.0,
    matrices: Mapping[str, Matrix] | None = None,
    mask: trees.Mask | None = None,
    is_stochastic: bool = True,
) -> optax.GradientTransformationExtraArgs:
    """`lifelong` with other constants, to measure what each part earns."""

    def init(params: PyTree) -> LifelongState:
        if trees.is_placeholder(params):
            return LifelongState(0, params, 0, 0, 0, 0)  # type: ignore[arg-type]
        moving, found = trees.trainable(leaves_by_path(params)), layouts(params, matrices)
        decayed = trees.masked_paths(mask, params, moving)
        if mask is None:
            # Biases must decay too, or in a long life they drift down until their units are dead.
            decayed -= {path for path, x in read_tree(params).items() if x.vector == "scale"}
        tensors = {p: new_tensor(c, found[p], p in decayed, x) for p, x in moving.items()}
        first = _first_log_rate(c, found)
        counters = (jnp.zeros((), jnp.int32) for _ in range(2))
        numbers = (jnp.array(x, working_dtype(moving)) for x in (0, 0, 0, first, 0, first))
        shared = Shared(*counters, *numbers)
        return _joined(jnp.zeros((), jnp.int32), trees.mirror(params, moving), tensors, shared)

    def advance(
        additive: bool, params: PyTree, state: Any, grads: PyTree, changes: Any, /, **_: Any
    ) -> tuple[PyTree, LifelongState]:
        if params is None:
            raise ValueError(
                "lifelong reads the parameters: call update(grads, state, params). If your "
                "trainer does not pass them, use cbopt.keep_params(tx)."
            )
        found = layouts(params, matrices)
        tensors = _by_path(state, found)
        meshes.refuse_blocks("lifelong", params, state.count)
        count, leaves = optax.safe_increment(state.count), {}
        for path, (param, grad) in trees.pair(grads, params).items():
            dither = Dither.of(count, path) if is_stochastic and is_narrow(param) else None
            leaves[path] = Leaf(param, grad, {}, changes.get(path, Adjustment()), dither)
        scheduled = factor(state.count) if callable(factor) else factor
        validation.check(validation.NONNEGATIVE, **{"factor(count)": scheduled})
        scheduled = jnp.asarray(scheduled, state.shared.energy.dtype)

        shared, now = _begin(c, state.shared, leaves, scheduled, delay)
        numbers, results, slope = jnp.stack(now), {}, jnp.zeros_like(now.gain)
        for path, leaf in leaves.items():
            results[path], tensors[path], own = _step_leaf(
                c, found[path], additive, numbers, leaf, tensors[path]
            )
            slope += own.astype(slope.dtype)
        shared = _finish(c, shared, now.gain > 0, scheduled, slope, _first_log_rate(c, found))

        state = _joined(count, state.trail, tensors, shared)
        if additive:
            return trees.as_updates(grads, params, results), state
        return replace_leaves(params, results), state

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree | None = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        del extra  # A chain hands every keyword to each of its members.
        return advance(True, params, state, updates, {})

    step, adjusted_update = (functools.partial(advance, additive) for additive in (False, True))
    return stepping.optimizer(init, update, stepping.Tuning(step, adjusted_update, is_stochastic))


def _first_log_rate(c: Constants, found: Mapping[str, Layout]) -> float:
    """The whole first step is as long as one weight, so a large or trained model starts gently.

    Beyond a million weights that would be slower than the usual rates for fine-tuning.
    """
    weights = sum(math.prod(layout.shape) for layout in found.values())
    return math.log(min(c.largest, max(1 / c.long, max(weights, 1) ** -0.5)))


def speed(c: Constants, age: jax.Array) -> jax.Array:
    """Of the learning of rates. The first votes count for more, since nothing else is known."""
    return 1 / jnp.clip(age, 1, c.short)


def _begin(
    c: Constants, old: Shared, leaves: Mapping[str, Leaf], factor: jax.Array, delay: Scalar
) -> tuple[Shared, Now]:
    """Measures the gradient against a typical one. A wild one is cut back, and NaN is skipped."""
    dtype, age = old.energy.dtype, optax.safe_increment(old.age)
    squares = (kernels.squared_norm(x.param, x.grad, x.adjustment) for x in leaves.values())
    energy = sum((x.astype(dtype) for x in squares), jnp.zeros((), dtype))
    skipped = jnp.where(jnp.isfinite(energy), old.skipped, optax.safe_increment(old.skipped))
    is_used = jnp.isfinite(energy) & (energy > 0)
    energy = jnp.where(is_used, energy, 1)

    # The first batches had nothing to be measured against, so the next ones judge them too.
    is_early = age <= c.rank
    known = jnp.where(is_early, jnp.minimum(old.energy, c.long * energy), old.energy)
    tamed = jnp.where(age > 1, jnp.minimum(energy, c.long * known), energy)
    typical = rule.mean(c, c.long, age, known, tamed)
    gain = jnp.where(is_used, jnp.sqrt(tamed / typical) / jnp.sqrt(energy), 0)

    # Gradients that fade make steps that fade, or else rare events would lose their weight. What
    # fades in youth was a bad start, as from unscaled inputs, and the trail forgets that too.
    recent, steps = rule.mean(c, c.short, age, old.recent, tamed / typical), age.astype(dtype)
    fading = jnp.sqrt(jnp.clip(recent, 1 / c.short, 1))
    kept = 1 - jnp.maximum(1 / c.long, (1 - fading) * rule.share(c, c.long, steps))
    renews = (is_early | (age % max(c.rank, 1) == 0)).astype(dtype)
    learning = jnp.where(factor == 1, speed(c, steps), 0)
    # With late labels, a swing must last many times the delay to be worth following.
    lead_kept = 1 - (1 + jnp.asarray(delay, dtype)) ** -2
    # A gradient that leaps after a lull shrinks the weights. Noise has no lulls, and does not.
    lull = old.lull + (1 - fading - old.lull) / c.short
    leap = jnp.clip(tamed / typical - recent, 0, c.long**0.5) * (1 - 1 / jnp.maximum(recent, 1))
    surge = c.surge * leap * lull**2
    now = Now(gain, renews, old.log_rate, factor * fading, surge, learning, kept, lead_kept)
    new = old._replace(age=age, energy=typical, recent=recent, lull=lull)
    return optax.tree.where(is_used, new, old)._replace(skipped=skipped), now


def _finish(
    c: Constants, old: Shared, is_used: jax.Array, factor: jax.Array, slope: jax.Array, first: float
) -> Shared:
    """All tensors vote together on the shared rate, which never moves against the user's factor."""
    vote, spread = rule.vote(c, jnp.maximum(old.age, 1), slope, old.spread)
    vote -= rule.leak(c, vote, old.log_rate - first)
    change = jnp.minimum(factor, 1) * speed(c, old.age.astype(vote.dtype)) * vote
    lowest = jnp.where(factor > 1, old.own_log_rate, first - math.log(c.long))
    highest = jnp.where(factor < 1, old.own_log_rate, math.log(c.largest))
    log_rate = jnp.clip(old.log_rate + change, lowest, highest)
    own_log_rate = jnp.where(factor == 1, log_rate, old.own_log_rate)
    new = old._replace(log_rate=log_rate, spread=spread, own_log_rate=own_log_rate)
    return optax.tree.where(is_used, new, old)


def _step_leaf(
    c: Constants, layout: Layout, additive: bool, now: jax.Array, leaf: Leaf, old: Tensor
) -> tuple[jax.Array, Tensor, jax.Array]:
    dtype = old.trail.dtype
    operands = now, leaf.param, leaf.adjustment.of(leaf.param, leaf.grad)
    is_direct = not additive and leaf.param.dtype == dtype
    has_kernel = dtype == jnp.float32 and kernels.has_kernels()
    result, new, slope = step_tensor(
        c, layout, not is_direct, has_kernel, *(x.astype(dtype) for x in operands), old
    )
    return result if is_direct else stored(leaf, result, {}, additive).result, new, slope


def _joined(
    count: jax.Array, like: PyTree, tensors: Mapping[str, Tensor], shared: Shared
) -> LifelongState:
    trail, by_input, by_output, learnt = (
        {path: getattr(x, name) for path, x in tensors.items()} for name in Tensor._fields
    )
    return LifelongState(count, replace_leaves(like, trail), by_input, by_output, learnt, shared)


def _by_path(state: Any, found: Mapping[str, Layout]) -> dict[str, Tensor]:
    """Each tensor's state, if all of it fits the parameters."""
    check_is(LifelongState, state)
    fields = leaves_by_path(state.trail), state.input_energy, state.output_energy, state.learnt
    tensors = {path: Tensor(*(field[path] for field in fields)) for path in state.learnt}
    for path, layout in found.items():
        expected = [layout.without(axes) for axes in ((), layout.outputs, layout.inputs)]
        if (shapes := [x.shape for x in tensors.get(path, ())[:3]]) != expected:
            raise misfit(path, expected, shapes)
    return tensors
