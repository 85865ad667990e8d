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
from cbopt._core.validation import FRACTION, INT32_MAX, NONNEGATIVE, check, real
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.gradients import Terms
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.need.evidence import Evidence, after_reading, no_evidence
from cbopt.plasticity.need.findings import Collapse, Protection
from cbopt.plasticity.need.outputs import output_paths
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.receipts import Receipt
from cbopt.plasticity.step import Step, Tensors
from cbopt.plasticity.writers import Sleeper
from cbopt.units.declare import Units

Active: TypeAlias = ArrayLike | Callable[[jax.Array], ArrayLike]

# The hidden layers' growth beyond which the output layer goes back, and they themselves do.
_ILL, _OVERGROWN = 2.0, 3.0
# The evidence that raises an alarm. An optimizer's own swings on steady data stay below the first.
_ALARM, _ALARM_IF_ILL = 3.0, 1.0
# A change in the data swings the slope one way. A critic's moving targets swing it both ways, and
# pulling then does harm. So a swing the other way raises the bar, by a multiple and for some steps.
_DOUBT, _DOUBT_STEPS = 3.0, 1000
_MOST_STEPS = 30.0
_RECENT = 2000  # steps
# A pull is a pass over the weights, so smaller ones are saved up.
_LEAST_PULL = 0.002


class Actions(NamedTuple):
    """What `rewind` found and did. Pairs are for the output layer and for the hidden ones.

    Attributes:
        active: 1 if it acted on its findings in the latest step, and otherwise 0.
        alarm_steps: the steps so far with an alarm.
        damping: the latest factor of the gradient.
        swing: the largest recent evidence with the other sign, fading.
        growth: the hidden layers' size over their first, at the latest alarm or pull.
        pull: the share of the way back in the latest step.
        total_pull: the sum of those shares.
        since_pull: the steps since an alarm last led to a pull.
        since_collapse: the steps since `plastic` last found a layer in need of new units. It is
            0 while that finding stands.
        echo: the running mean of those pulls.
        owed: the share of the echo that is saved up.
    """

    active: jax.Array
    alarm_steps: jax.Array
    damping: jax.Array
    swing: jax.Array
    growth: jax.Array
    pull: jax.Array
    total_pull: jax.Array
    since_pull: jax.Array
    since_collapse: jax.Array
    echo: jax.Array
    owed: jax.Array

    @property
    def has_pulled(self) -> jax.Array:
        """Whether the data have changed of late under a network that is ill."""
        return self.since_pull < _RECENT

    @property
    def moves(self) -> jax.Array:
        """Whether weights go back in this step."""
        return (self.active > 0) & (self.pull.max() > 0)

    @property
    def recent_pull(self) -> jax.Array:
        """The sum of the shares of the way back, of late."""
        return self.echo * _RECENT

    def without_echo(self, is_switched_on: jax.Array) -> "Actions":
        """The pulls that it only considered while it was inactive must not be repeated."""
        echo, owed = (jnp.where(is_switched_on, 0, x) for x in (self.echo, self.owed))
        return self._replace(echo=echo, owed=owed)


class RewindState(NamedTuple):
    """The state of `rewind`.

    Attributes:
        anchor: a copy of the initial parameters, with `None` outside the mask.
        count: the steps so far.
        evidence: the running averages that raise an alarm.
        actions: what came of it.
        receipt: what shows whether its updates arrive.
        inner_state: the inner optimizer's state.
    """

    anchor: PyTree
    count: jax.Array  # type: ignore[assignment]
    evidence: Evidence
    actions: Actions
    receipt: Receipt | None
    inner_state: optax.OptState


def rewind(
    inner: optax.GradientTransformation,
    *,
    rate: ArrayLike = 0.1,
    threshold: ArrayLike = 1.5,
    mask: trees.Mask | None = None,
    active: Active = True,
) -> optax.GradientTransformationExtraArgs:
    """Moves weights back towards θ₀, those at `init`, when the data change under a grown network.

    The output layer's slope h = ⟨g, θ − θ₀⟩ is positive if going back would lower the loss. On
    steady data it hovers about zero. When the data change, the network is sure of wrong answers,
    and h leaps. The evidence e is how many times its usual size h is, now and in the last few
    steps. One odd batch gives none, and nor does the scale of the loss. While e > 3, or e > 1 after
    a recent pull, `inner` gets about g / √e, since such gradients kill units and swell Adam's
    second moments. Then::

        r = rate·clip(e − threshold − 3·max(swing − 1, 0), 0, 1)
        θ ← θ + (r + echo)·(θ₀ − θ)

    That holds for the output layer once the hidden layers have grown to twice their first size,
    and for those layers while they are over three times that size. The echo, a running mean of r
    over 2,000 steps, repeats each pull slowly. The swing is how far h has gone the other way, in
    its usual sizes, and fades over 1,000 steps.

    No weight goes back by more than 30 times the step that `inner` has just given it, nor at all
    without a gradient. If the tree does not show which layer is the output, all count as hidden.
    Where another method resets a weight, the fresh value becomes its θ₀.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        rate: the largest share of the way back in one step. It may be traced.
        threshold: how many times its usual size the slope must be. It may be traced.
        mask: the parameters to act on, as for weight decay. The default is all.
        active: if false, it changes nothing, and `cbopt.diagnostics.summary` says what it would
            have done. It may be traced, or a function of the step count.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx = cbopt.rewind(optax.sgd(0.01))
        >>> params, state = jnp.full((1, 1), 5.0), tx.init(jnp.zeros((1, 1)))
        >>> for slope in [0.1, -0.1] * 15 + [5.0] * 8:  # noise, and then a change
        ...     params, state = cbopt.step(tx, params, state, jnp.full((1, 1), slope))
        >>> int(cbopt.diagnostics.summary(state=state)["plastic/alarm_steps"]) > 0
        True
    """
    check(FRACTION, rate=rate)
    check(NONNEGATIVE, threshold=threshold)
    return wrap(inner, Rewind(real(rate), real(threshold), mask, active))


@dataclasses.dataclass(frozen=True)
class Rewind(Sleeper):
    rate: ArrayLike = 0.1
    threshold: ArrayLike = 1.5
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
        copies = {path: jnp.copy(x) for path, x in trees.selected(self.mask, params).items()}
        count = jnp.zeros((), jnp.int32)
        actions = Actions(
            active=self._is_active(count).astype(jnp.int32),
            alarm_steps=jnp.zeros((), jnp.int32),
            **{n: jnp.full((), INT32_MAX, jnp.int32) for n in ("since_pull", "since_collapse")},
            **{name: jnp.ones((), jnp.float32) for name in ("damping", "growth")},
            **{name: jnp.zeros(2, jnp.float32) for name in ("pull", "total_pull")},
            **{name: jnp.zeros((), jnp.float32) for name in ("swing", "echo", "owed")},
        )
        records = vary_like((count, no_evidence(), actions), params)
        return RewindState(trees.mirror(params, copies), *records, None, None)  # type: ignore[call-arg]

    def gradient(self, step: Step, state: RewindState) -> tuple[Terms, RewindState]:
        anchors = leaves_by_path(state.anchor)
        watched = self._outputs(step, anchors) or _stand_in(step, anchors)
        sums = (_slope(step, p, anchors[p]) for p in sorted(watched) if p in step.grads)
        evidence = after_reading(state.evidence, *sum(sums, jnp.zeros(2, jnp.float32)))
        active = vary_like(self._is_active(state.count), state.actions.active)
        old = state.actions.without_echo(active & (state.actions.active == 0))
        is_alarm = evidence.strength > jnp.where(old.has_pulled, _ALARM_IF_ILL, _ALARM)
        actions = old._replace(
            active=active.astype(old.active.dtype),
            alarm_steps=jnp.where(is_alarm, optax.safe_increment(old.alarm_steps), old.alarm_steps),
            damping=jax.lax.rsqrt(jnp.where(is_alarm, evidence.score[0], 1)),
            swing=jnp.maximum(old.swing * (1 - 1 / _DOUBT_STEPS), -evidence.trend[0]),
            pull=jnp.zeros_like(old.pull),
            since_pull=optax.safe_increment(old.since_pull),
            since_collapse=_since_collapse(old.since_collapse, step.findings.get(-1)),
            echo=old.echo * (1 - 1 / _RECENT),
            owed=old.owed + old.echo,
        )
        damped = Adjustment(jnp.where(actions.active, actions.damping, 1))
        terms = {path: damped for path in anchors if path in step.grads}
        count = optax.safe_increment(state.count)
        return terms, state._replace(count=count, evidence=evidence, actions=actions)

    def wakes(self, step: Step, state: RewindState) -> jax.Array:
        return (self._asked(state) > 0) | (state.actions.owed >= _LEAST_PULL)

    def prepare(self, step: Step, state: RewindState) -> tuple[jax.Array, RewindState]:
        anchors, asked = leaves_by_path(state.anchor), self._asked(state)
        outputs = self._outputs(step, anchors)

        def decide(old: Actions) -> Actions:
            growth = _growth(step, {p: x for p, x in anchors.items() if p not in outputs})
            is_ill = (growth > _ILL) | (old.since_collapse < _RECENT)
            allowed = jnp.stack([is_ill & bool(outputs), growth > _OVERGROWN])
            shares = jnp.where(allowed, jnp.minimum(asked + old.owed, 1), 0)
            has_pulled = (asked > 0) & is_ill
            return old._replace(
                growth=vary_like(growth, old.growth),
                pull=shares,
                total_pull=old.total_pull + shares,
                since_pull=jnp.where(has_pulled, 0, old.since_pull),
                echo=old.echo + jnp.where(has_pulled, asked / _RECENT, 0),
                owed=jnp.zeros_like(old.owed),
            )

        actions = step.when(self.wakes(step, state), decide, state.actions)
        return actions.moves, state._replace(actions=actions)

    def propose(self, step: Step, state: RewindState) -> tuple[Edit, RewindState]:
        anchors, actions = leaves_by_path(state.anchor), state.actions
        outputs = self._outputs(step, anchors)
        head, hidden = jnp.full_like(actions.pull, 0.5) if step.forced else actions.pull

        def back(path: str, weight: jax.Array) -> jax.Array:
            goal = anchors[path]
            for finding in step.findings.values():
                goal = finding.limit(path, goal) if isinstance(finding, Protection) else goal
            return _back(step, path, weight, goal, head if path in outputs else hidden)

        def pulled(weights: Tensors) -> Tensors:
            return {path: back(path, x) for path, x in weights.items() if path in anchors}

        return Edit(pulled, when=actions.moves), state

    def findings(self, state: RewindState) -> Actions:
        return state.actions

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return trees.selected(self.mask, params).keys(), "move"

    def _asked(self, state: RewindState) -> jax.Array:
        bar = self.threshold + _DOUBT * jnp.maximum(state.actions.swing - 1, 0)
        return scaled(self.rate, jnp.clip(state.evidence.strength - bar, 0, 1))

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


def _since_collapse(steps: jax.Array, around: Any) -> jax.Array:
    """Where units keep dying, new ones hold the growth down, and it would show no illness."""
    if not isinstance(around, Collapse):
        return optax.safe_increment(steps)
    return jnp.where(around.stands, 0, optax.safe_increment(jnp.maximum(steps, 1)))


def _stand_in(step: Step, anchors: Tensors) -> list[str]:
    """What to watch for an unknown output: the smallest matrix, since a change shows in each."""
    shapes = {p: step.shards[p].whole_shape for p in sorted(anchors) if p not in step.frozen}
    matrices = [path for path, shape in shapes.items() if len(shape) > 1]
    return [min(matrices, key=lambda path: math.prod(shapes[path]))] if matrices else list(shapes)


def _total(step: Step, path: str, x: jax.Array) -> jax.Array:
    return step.shards[path].whole_sum(x, ()).reshape(()).astype(jnp.float32)


def _slope(step: Step, path: str, anchor: jax.Array) -> jax.Array:
    """Σ g·(θ − θ₀) and Σ|g·(θ − θ₀)|."""
    grad, factor = step.factored_grad(path)
    weight, anchor = widen(step.old[path]), widen(anchor)
    grad = jnp.asarray(grad, weight.dtype)
    # The difference is taken both ways round, since XLA would write out what two sums share.
    terms = grad * (weight - anchor), jnp.abs(grad * (anchor - weight))
    sums = jnp.stack([_total(step, path, x) for x in terms])
    return jax.lax.stop_gradient(scaled(factor, sums))


def _growth(step: Step, anchors: Tensors) -> jax.Array:
    """The geometric mean of the matrices' norms over their first, so that no single one decides.

    A layer that began tiny must grow, so the first norm is at least an orthogonal matrix's.
    """
    logs = []
    for path, anchor in anchors.items():
        shape = step.shards[path].whole_shape
        if len(shape) > 1 and path in step.grads and path not in step.frozen:
            now, first = (_total(step, path, widen(x) ** 2) for x in (step.old[path], anchor))
            first = jnp.maximum(first, min(max(shape), math.prod(shape) // max(shape)))
            logs.append(jnp.log(jnp.maximum(now / first, 1)) / 2)
    return jax.lax.stop_gradient(jnp.exp(jnp.stack(logs or [jnp.float32(0)]).mean()))


def _back(
    step: Step, path: str, weight: jax.Array, anchor: jax.Array, share: jax.Array
) -> jax.Array:
    """The new weights. What the optimizer does not train stays where it is."""
    weight = widen(weight)
    most = _MOST_STEPS * jnp.abs(weight - widen(step.old[path]))
    change = jnp.clip(scaled(share, widen(anchor) - weight), -most, most)
    return jnp.where((step.factored_grad(path)[0] != 0) & (share > 0), weight + change, weight)
