"""Rewind: go back towards the initial weights, but only on evidence that it is needed."""

import dataclasses
import functools
from collections.abc import Collection, Hashable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from cbopt import kernels
from cbopt._core import trees
from cbopt._core.leaves import Adjustment
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.storage import scaled, widen
from cbopt._core.validation import FRACTION, NONNEGATIVE, check, real
from cbopt.plasticity import rehearsal, stacking
from cbopt.plasticity.gradients import Slopes, Terms
from cbopt.plasticity.guards import when
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.shards import Shard, vary_like
from cbopt.plasticity.step import Step, Tensors

# The steps that each running average spans.
_TREND, _SPREAD, _ECHO, _LEVEL = 4, 1000, 2000, 10_000
_SETTLING_STEPS, _LARGEST_SCORE = 20, 10.0
_STALLED_BELOW, _STALLED_STEPS = 0.02, 64
# A pull is a pass over the weights, so smaller ones are saved up.
_LEAST_PULL = 0.002


class RewindState(NamedTuple):
    """The state of `rewind`. Vectors have an entry for each tensor, in the order of their paths.

    Attributes:
        anchor: a copy of the initial parameters, with `None` outside the mask.
        count: the steps so far that gave a reading.
        spread: the running root mean square of the slope h.
        trend: the running mean of h / spread.
        echo: the running mean of the pulls made on evidence.
        level: each tensor's usual |h|.
        stalled: how long each tensor has been far below that, from 0 to 1.
        owed: the share of the way back that each tensor has yet to go.
        inner_state: the inner optimizer's state.
    """

    anchor: PyTree
    count: jax.Array  # type: ignore[assignment]
    spread: jax.Array
    trend: jax.Array
    echo: jax.Array
    level: jax.Array
    stalled: jax.Array
    owed: jax.Array
    inner_state: optax.OptState


def rewind(
    inner: optax.GradientTransformation,
    *,
    rate: ArrayLike = 0.1,
    threshold: ArrayLike = 1.5,
    stall_rate: ArrayLike = 0.01,
    mask: trees.Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Moves the weights back towards θ₀, those at `init`, when the gradients show a need.

    The slope h = ⟨g, θ − θ₀⟩ is positive if going back would lower the loss. On steady data it
    hovers about zero. When the data change, what was learnt is wrong, and h leaps. With z the slope
    over its running root mean square, within ±10, and m the running mean of z before this step::

        r = rate·clip(min(m, z) − threshold, 0, 1)
        θ ← θ + (r + echo)·(θ₀ − θ)

    So one odd batch does nothing, and the pull ends once it no longer helps. The echo, a running
    mean of r over 2,000 steps, repeats each pull slowly. While m > 1 and z > 1, `inner` gets g / z,
    since such gradients kill units and swell Adam's second moments.

    A saturated layer, such as that of a policy which has become certain, gives no such evidence.
    So a tensor whose own |h| stays under 2% of its usual size for 64 steps goes back at
    `stall_rate`, until its gradient returns. One that gets no gradient at all is not stalled.

    It keeps a copy of the weights, and does not depend on the loss's scale. Where another method
    resets a weight, the fresh value becomes its θ₀.

    Warning:
        A run of corrupt batches looks like a new task, and undoes much of what was learnt.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        rate: the largest share of the way back in one step. It may be traced.
        threshold: how many times its usual size the slope must be. It may be traced.
        stall_rate: the share of the way back in each step of a stalled tensor. It may be traced.
        mask: the parameters to act on, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx = cbopt.rewind(optax.sgd(0.0))
        >>> params, state = jnp.array([1.0]), tx.init(jnp.array([0.0]))
        >>> for slope in [0.1, -0.1] * 15 + [5.0, 5.0]:
        ...     params, state = cbopt.step(tx, params, state, jnp.array([slope]))
        >>> round(params.item(), 1)
        0.9
    """
    check(FRACTION, rate=rate, stall_rate=stall_rate)
    check(NONNEGATIVE, threshold=threshold)
    return wrap(inner, _Rewind(real(rate), real(threshold), real(stall_rate), mask))


@dataclasses.dataclass(frozen=True)
class _Rewind(Method):
    rate: ArrayLike
    threshold: ArrayLike
    stall_rate: ArrayLike
    mask: trees.Mask | None

    name = "rewind"
    state_type = RewindState
    roles: ClassVar = {"anchor": "anchor"}
    _handles_blocks = True

    def init(self, params: PyTree) -> RewindState:
        copies = {path: jnp.copy(x) for path, x in trees.selected(self.mask, params).items()}
        # orbax cannot save an empty array.
        shapes = [()] * 3 + [(max(1, len(copies)),)] * 3
        records = [jnp.zeros((), jnp.int32), *(jnp.zeros(s, jnp.float32) for s in shapes)]
        return RewindState(trees.mirror(params, copies), *vary_like(records, params), None)  # type: ignore[call-arg]

    def _terms(self, step: Step, state: RewindState) -> tuple[Terms, RewindState]:
        anchors = _anchors(state)
        if not anchors:
            return {}, state
        # Only damping needs the slopes this early. If it is out of the question, and the
        # optimizer's own pass will find them, the weights are not read a second time.
        is_wanted = state.trend > 1
        slopes = _slopes(step, anchors, is_wanted, {})
        read, damping = self._read_if_usable(state, slopes)
        terms = {
            path: Adjustment(damping, anchor=anchor if step.measures else None)
            for path, anchor in anchors.items()
            if path in step.grads
        }
        return terms, state if step.measures else read

    def _after_step(self, step: Step, state: RewindState, slopes: Slopes) -> RewindState:
        if not step.measures or not _anchors(state):
            return state
        anchors = _anchors(state)
        known = {p: x[1] for p, x in slopes.items() if x[0] is anchors.get(p)}
        found = _slopes(step, anchors, True, known)
        return self._read_if_usable(state, found)[0]

    def _read_if_usable(
        self, state: RewindState, slopes: jax.Array
    ) -> tuple[RewindState, jax.Array]:
        """A step without a usable gradient says nothing, and must not spoil the averages."""
        records = state._replace(anchor=None)
        is_usable = jnp.isfinite(slopes.sum()) & jnp.any(slopes != 0)
        read, damping = optax.tree.where(is_usable, self._read(records, slopes), (records, 1))
        return read._replace(anchor=state.anchor), damping

    def _read(self, state: RewindState, slopes: jax.Array) -> tuple[RewindState, jax.Array]:
        """The state after one reading, and the factor for the gradient."""
        count = optax.safe_increment(state.count)
        is_settled = (count > _SETTLING_STEPS) & (state.spread > 0)
        ratio = jnp.where(is_settled, slopes.sum() / state.spread, 0)
        score = jnp.clip(ratio, -_LARGEST_SCORE, _LARGEST_SCORE)
        pull = self.rate * jnp.clip(jnp.minimum(state.trend, score) - self.threshold, 0, 1)
        echo = state.echo + (pull - state.echo) / _ECHO

        share = 1 / jnp.minimum(count, _SPREAD).astype(jnp.float32)
        reading = jnp.where(is_settled, score * state.spread, slopes.sum())
        spread = jnp.hypot(jnp.sqrt(1 - share) * state.spread, jnp.sqrt(share) * reading)

        sizes = jnp.abs(slopes)
        level = state.level + (sizes - state.level) / jnp.minimum(count, _LEVEL).astype(jnp.float32)
        longer = jnp.minimum(state.stalled + 1 / _STALLED_STEPS, 1)
        stalled = jnp.where(sizes < _STALLED_BELOW * level, longer, state.stalled / 2)
        stalled = jnp.where(sizes > 0, stalled, state.stalled)
        # It sets in gently, so a network that has merely converged gets its gradient back cheaply.
        nudge = jnp.where(sizes > 0, self.stall_rate * stalled**8, 0)
        # Going back shrinks h too. Unless the level falls faster, a stall would never end.
        level *= (1 - nudge) ** 3

        new = state._replace(
            count=count,
            spread=spread,
            trend=state.trend + (score - state.trend) / _TREND,
            echo=echo,
            level=level,
            stalled=stalled,
            owed=state.owed + (1 - state.owed) * jnp.minimum(pull + echo + nudge, 1),
        )
        return new, jnp.where((state.trend > 1) & (ratio > 1), 1 / ratio, 1)

    def weights(self, step: Step, state: RewindState) -> tuple[Step, RewindState]:
        def pull(step: Step, owed: jax.Array) -> tuple[Step, jax.Array]:
            weights = {path: widen(weight) for path, weight in step.weights.items()}
            indices = functools.partial(stacking.indices, len(owed))
            shares = stacking.unstack(owed, when(due, lambda _: indices(), indices()))
            moved = {
                path: weights[path]
                + scaled(shares[index].reshape(()), widen(anchor) - weights[path])
                for index, (path, anchor) in enumerate(_anchors(state).items())
                if path in weights
            }
            return step.move(moved), jnp.zeros_like(owed)

        owed = jnp.full_like(state.owed, 0.5) if rehearsal.current() else state.owed
        due = owed.max() >= _LEAST_PULL
        step, owed = step.when(due, pull, owed)
        return step, state._replace(owed=owed)

    def _outlook(self, params: PyTree, frozen: frozenset[str]) -> tuple[Collection[str], Change]:
        return trees.selected(self.mask, params).keys() - frozen, "move"


def _anchors(state: RewindState) -> Tensors:
    return dict(sorted(leaves_by_path(state.anchor).items()))


def _slopes(step: Step, anchors: Tensors, is_wanted: ArrayLike, known: Tensors) -> jax.Array:
    """Each tensor's slope, as a vector. Only those that are not `known` are measured."""

    def operands(path: str) -> tuple[jax.Array, ...]:
        return jnp.asarray(step.old[path]), jnp.asarray(step.factored_grad(path)[0]), anchors[path]

    def likeness(path: str) -> Hashable:
        # Unlike a reset, this copy is made at every step.
        is_tiny = anchors[path].size <= stacking.MOST_ENTRIES // 8
        is_stacked = is_tiny and stacking.is_whole(anchors[path], step.shards[path])
        return stacking.signature(operands(path)) if is_stacked else path

    def slope(shard: Shard, weight: jax.Array, grad: jax.Array, anchor: jax.Array) -> jax.Array:
        if step.measures:
            return kernels.slope(weight, grad, anchor, is_wanted).astype(jnp.float32)
        distance = widen(weight) - widen(anchor)
        total = shard.whole_sum(grad.astype(distance.dtype) * distance, ())
        return total.reshape(()).astype(jnp.float32)

    known = known | {path: jnp.zeros(()) for path in anchors if path not in step.grads}
    order, parts = list(known), [slope.astype(jnp.float32)[None] for slope in known.values()]
    for paths in stacking.sorts((path for path in anchors if path not in known), likeness):
        each = stacking.over(functools.partial(slope, step.shards[paths[0]]), len(paths))
        found = each(*stacking.stack([*map(operands, paths)])).reshape(-1)
        if step.scalings:
            found *= jnp.stack([jnp.float32(step.factored_grad(path)[1]) for path in paths])
        order, parts = order + paths, [*parts, found]
    return jnp.concatenate(parts)[np.argsort(order)]
