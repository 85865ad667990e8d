"""Rewind: go back towards the initial weights, but only on evidence that it is needed."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import trees
from cbopt._core.leaves import Adjustment
from cbopt._core.meshes import vary_like
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.storage import scaled, widen
from cbopt._core.validation import FRACTION, NONNEGATIVE, check, real
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.gradients import Terms
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.need.findings import Protection, Pull
from cbopt.plasticity.need.growth import before_growth, growth_since, total
from cbopt.plasticity.need.outputs import output_paths
from cbopt.plasticity.need.slope import ROUND, Slope
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step, Tensors
from cbopt.plasticity.writers import Sleeper
from cbopt.units.declare import Units

Active: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]

RATE, THRESHOLD = 0.2, 1.5
# The hidden layers' growth beyond which the output layer goes back, and they themselves do.
# A network can lose most of its units before it has doubled.
_GROWN, _OVERGROWN = 1.5, 3.0
_MOST_STEPS = 30.0


class RewindState(NamedTuple):
    """The state of `rewind`. Pairs are for the output layer and for the hidden ones.

    Attributes:
        anchor: where the weights go back to, with `None` outside the mask.
        count: the steps so far.
        slope: the running averages that raise an alarm.
        active: 1 if it acted on its findings in the latest step, and otherwise 0.
        alarm_steps: the steps so far with an alarm.
        damping: the latest factor of the gradient.
        first_growth: how far the hidden layers had grown before `init`.
        growth: how far they have grown in all, as measured every 100 steps and at each alarm.
        pull: the shares of the way back in the latest step.
        total_pull: the sums of those shares.
        inner_state: the inner optimizer's state.
    """

    anchor: PyTree
    count: jax.Array  # type: ignore[assignment]
    slope: Slope
    active: jax.Array
    alarm_steps: jax.Array
    damping: jax.Array
    first_growth: jax.Array
    growth: jax.Array
    pull: jax.Array
    total_pull: jax.Array
    inner_state: optax.OptState


def rewind(
    inner: optax.GradientTransformation,
    *,
    rate: ArrayLike = RATE,
    threshold: ArrayLike = THRESHOLD,
    mask: trees.Mask | None = None,
    active: Active = True,
) -> optax.GradientTransformationExtraArgs:
    """Moves weights back towards θ₀, those at `init`, when the data change under a grown network.

    The output layer's slope h = ⟨g, θ − θ₀⟩ is positive if going back would lower the loss. On
    steady data it hovers about zero. When the data change, the network is sure of wrong answers,
    and h leaps. From the 101st step on, with means that fade over the given number of steps::

        z = clip(h / √mean₁₀₀(h²), −4, 4)
        swing = max(0.999·swing, −mean₄(z))
        e = min(z, mean₄(z)) / max(swing, 1)

    While the evidence e is over `threshold`, `inner` gets g·(max(threshold, 1) / e)², if that is
    less, since such gradients kill units and swell Adam's second moments. After its step::

        θ ← θ + rate·min(e − threshold, 1)·(θ₀ − θ)

    That holds for the output layer once the hidden layers have grown to 1.5 times their first norm,
    and for those layers while they are over three times that norm. No weight goes back by more than
    30 times the step that `inner` has just given it, nor at all without a gradient. Where another
    method resets a weight, the fresh value becomes its θ₀.

    If `init` gets trained weights, growth counts from the size that He's initializer gives, and the
    output layer's θ₀ is scaled down to that size. Trained weights are told from large fresh ones
    by norm layers whose scales are no longer equal, or by rows and columns whose norms vary over
    twice as much as chance would have it.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        rate: the largest share of the way back in one step. It may be traced.
        threshold: the evidence that raises an alarm. It may be traced.
        mask: the parameters to act on, as for weight decay. The default is all.
        active: if false, it changes nothing, and `cbopt.diagnostics.summary` says what it would
            have done. It may be traced, or a function of the step count.

    Examples:
        >>> import cbopt, jax, jax.numpy as jnp, optax
        >>> tx = cbopt.rewind(optax.sgd(0.01))
        >>> params, state = jnp.full((1, 1), 5.0), tx.init(jnp.zeros((1, 1)))
        >>> step = jax.jit(lambda *given: cbopt.step(tx, *given))
        >>> for slope in [0.1, -0.1] * 55 + [5.0] * 8:  # noise, and then a change
        ...     params, state = step(params, state, jnp.full((1, 1), slope))
        >>> int(cbopt.diagnostics.summary(state=state)["plastic/alarm_steps"]) > 0
        True
    """
    check(FRACTION, rate=rate)
    check(NONNEGATIVE, threshold=threshold)
    return wrap(inner, Rewind(real(rate), real(threshold), mask, active))


@dataclasses.dataclass(frozen=True)
class Rewind(Sleeper):
    rate: ArrayLike = RATE
    threshold: ArrayLike = THRESHOLD
    mask: trees.Mask | None = None
    active: Active = True
    networks: Sequence[Mapping[str, Units] | None] = ()
    # The output layers, for each structure of parameters that it has met.
    _known: dict[Any, set[str]] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    name = "rewind"
    state_type = RewindState
    roles: ClassVar = {"anchor": "anchor"}
    takes_blocks = True
    is_entrywise = True

    def __post_init__(self) -> None:
        if not callable(self.active):
            _as_flag(self.active)

    def init(self, params: PyTree) -> RewindState:
        outputs = output_paths(params, self.networks)
        anchors, growth = before_growth(params, trees.selected(self.mask, params), outputs)
        count, alarm_steps = (jnp.zeros((), jnp.int32) for _ in range(2))
        active = self._is_active(count).astype(jnp.int32)
        records = count, Slope.unread(), active, alarm_steps, jnp.ones((), jnp.float32)
        pulls = (jnp.zeros(2, jnp.float32) for _ in range(2))
        varied = vary_like((*records, growth, jnp.copy(growth), *pulls), params)
        return RewindState._make([trees.mirror(params, anchors), *varied, None])

    def gradient(self, step: Step, state: RewindState) -> tuple[Terms, RewindState]:
        anchors = leaves_by_path(state.anchor)
        watched = self._outputs(step, anchors) or _stand_in(step, anchors)
        slopes = (_slope(step, p, anchors[p]) for p in sorted(watched) if p in step.grads)
        slope = state.slope.after(sum(slopes, jnp.float32(0)))
        is_active = vary_like(self._is_active(state.count), state.active)
        evidence, threshold = slope.evidence, jnp.asarray(self.threshold, jnp.float32)
        is_alarm, alarms = evidence > threshold, state.alarm_steps
        # Gradually, since a few large batches in a row can just pass the threshold by chance.
        damping = jnp.where(is_alarm, jnp.maximum(threshold, 1) / jnp.maximum(evidence, 1), 1) ** 2
        state = state._replace(
            count=optax.safe_increment(state.count),
            slope=slope,
            active=is_active.astype(jnp.int32),
            alarm_steps=jnp.where(is_alarm, optax.safe_increment(alarms), alarms),
            damping=damping,
            pull=jnp.zeros_like(state.pull),
        )
        damped = Adjustment(jnp.where(is_active, state.damping, 1))
        return {path: damped for path in anchors if path in step.grads}, state

    def wakes(self, step: Step, state: RewindState) -> jax.Array:
        # Growth takes a pass over the weights, so it is measured only now and then.
        return (state.slope.evidence > self.threshold) | (state.count % ROUND == 0)

    def prepare(self, step: Step, state: RewindState) -> tuple[jax.Array, RewindState]:
        anchors = leaves_by_path(state.anchor)
        outputs = self._outputs(step, anchors)
        hidden = {path: x for path, x in anchors.items() if path not in outputs}

        def measured(old: jax.Array) -> jax.Array:
            return vary_like(state.first_growth * growth_since(step, hidden), old)

        growth = step.when(self.wakes(step, state), measured, state.growth)
        share = scaled(self.rate, jnp.clip(state.slope.evidence - self.threshold, 0, 1))
        limits = jnp.array([_GROWN if outputs else math.inf, _OVERGROWN], jnp.float32)
        pull = jnp.where(growth > limits, share, 0)
        state = state._replace(growth=growth, pull=pull, total_pull=state.total_pull + pull)
        return self.findings(state).moves, state

    def propose(self, step: Step, state: RewindState) -> tuple[Edit, RewindState]:
        anchors = leaves_by_path(state.anchor)
        outputs = self._outputs(step, anchors)
        head, hidden = jnp.full_like(state.pull, 0.5) if step.forced else state.pull

        def back(path: str, weight: jax.Array) -> jax.Array:
            goal = anchors[path]
            for finding in step.findings.values():
                goal = finding.limit(path, goal) if isinstance(finding, Protection) else goal
            return _back(step, path, weight, goal, head if path in outputs else hidden)

        def pulled(weights: Tensors) -> Tensors:
            return {path: back(path, x) for path, x in weights.items() if path in anchors}

        return Edit(pulled, when=self.findings(state).moves), state

    def findings(self, state: RewindState) -> Pull:
        return Pull(state.pull.max(), state.active > 0)

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return trees.selected(self.mask, params).keys(), "move"

    def _is_active(self, count: jax.Array) -> jax.Array:
        return _as_flag(self.active(count) if callable(self.active) else self.active)

    def _outputs(self, step: Step, anchors: Tensors) -> set[str]:
        whole = {p: x for p, x in step.shapes.items() if trees.is_trainable(step.old[p])}
        if (key := tuple(whole.items())) not in self._known:
            self._known[key] = output_paths(replace_leaves(step.params, whole), self.networks)
        return self._known[key] & anchors.keys()


def _as_flag(active: Any) -> jax.Array:
    if not isinstance(active, int | float) and getattr(active, "shape", None) != ():
        raise ValueError(
            "active must be True, False, one traced flag, or a function from the step count to "
            f"such a flag; got {active!r}."
        )
    return jnp.array(active, bool)


def _stand_in(step: Step, anchors: Tensors) -> list[str]:
    """What to watch for an unknown output: the smallest matrix, since a change shows in each."""
    shapes = {p: step.shards[p].whole_shape for p in sorted(anchors) if p not in step.frozen}
    matrices = [path for path, shape in shapes.items() if len(shape) > 1]
    return [min(matrices, key=lambda path: math.prod(shapes[path]))] if matrices else list(shapes)


def _slope(step: Step, path: str, anchor: jax.Array) -> jax.Array:
    grad, factor = step.factored_grad(path)
    distance = widen(step.old[path]) - widen(anchor)
    slope = total(step, path, jnp.asarray(grad, distance.dtype) * distance)
    return jax.lax.stop_gradient(scaled(factor, slope))


def _back(
    step: Step, path: str, weight: jax.Array, anchor: jax.Array, share: jax.Array
) -> jax.Array:
    """The new weights. What the optimizer does not train stays where it is."""
    weight = widen(weight)
    most = _MOST_STEPS * jnp.abs(weight - widen(step.old[path]))
    change = jnp.clip(scaled(share, widen(anchor) - weight), -most, most)
    return jnp.where((step.factored_grad(path)[0] != 0) & (share > 0), weight + change, weight)
