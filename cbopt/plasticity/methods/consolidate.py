"""`consolidate`: holds the weights that mattered to earlier tasks near where they were."""

import dataclasses
import functools
from collections.abc import Collection, Iterable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core import rounding, trees
from cbopt._core.leaves import Scalar
from cbopt._core.meshes import vary_like
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.storage import scaled, widen
from cbopt._core.validation import FRACTION, NONNEGATIVE, check, check_choice, real
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.need.evidence import Evidence, after_reading, no_evidence
from cbopt.plasticity.need.findings import Protection
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step, Tensors

_CORRELATION = 0.2  # that is assumed of the gradients along a row or a column
# The slope that ends a task, in times its usual size; and a leap that needs less agreement.
_CHANGE, _LEAP, _SOME_AGREEMENT = 2.0, 5.0, 0.3
_SHORTEST_TASK = 50  # steps, so that one change ends one task
_SAME = 0.999  # the cosine above which a gradient's sizes only repeat those seen so far


class ConsolidateState(NamedTuple):
    """The state of `consolidate`. Its trees have `None` outside the mask.

    Attributes:
        anchor: the weights at the end of the last task.
        importance: each weight's, from the tasks that have ended.
        running: each weight's sum so far in this task.
        count: the steps so far.
        age: those in this task.
        task: the latest `task=`.
        is_told: 1 if there has been one, and otherwise 0.
        ended: the tasks that have ended.
        firmness: the strength, less what has faded.
        evidence: that of a change in the data.
        inner_state: the inner optimizer's state.
    """

    anchor: PyTree
    importance: PyTree
    running: PyTree
    count: jax.Array  # type: ignore[assignment]
    age: jax.Array
    task: jax.Array
    is_told: jax.Array
    ended: jax.Array
    firmness: jax.Array
    evidence: Evidence
    inner_state: optax.OptState


def consolidate(
    inner: optax.GradientTransformation,
    *,
    strength: ArrayLike = 1.0,
    importance: Literal["fisher", "path"] = "fisher",
    decay: ArrayLike = 0.95,
    mask: trees.Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Protects the weights that mattered to earlier tasks, and changes nothing in the first.

    A task ends when `update` or `cbopt.step` gets another integer as `task=`. Without that keyword
    it ends when the data change abruptly, which shows as a leap in ⟨g, θ⟩: the network is sure of
    wrong answers. Then the weights become the anchor θ*, and the importance Ω ← decay·Ω + ω, where
    ω is the task's own, scaled to a mean of 1. After each step u of `inner`::

        s = strength·Ω·‖u‖/‖θ‖
        θ ← θ + s/(1 + s)·(θ* − θ)
        θ ← θ + √s·Σ√s·(θ* − θ)/(5 + Σs),  with the sums along each axis of a matrix in turn

    The last line holds back weights that shift together, which a diagonal measure misses. The
    norms are each tensor's. So the loss's scale drops out, the pull follows the learning rate down
    to zero, and no strength is unstable. A change that was only inferred may have been some bad
    batches, so its pull fades once the present task has lasted longer than all before it.

    It does not help where classes arrive in turn and share an output layer: use `reservoir`. A
    weight that another method resets has no importance left, and `plastic` pulls what mattered
    back to θ*, not to its first value. The state holds three trees like the weights.

    Args:
        inner: any optax optimizer.
        strength: more keeps more, and learns less. It may be traced.
        importance: `"fisher"` is online EWC's measure, Σ g², from the batches' gradients.
            `"path"` is SI's, Σ −g·u over the squared distance travelled, plus the tensor's mean
            square. In both, each step's gradient is first scaled to one size. One gradient says
            little of a single weight, and the same one again says no more. So after n different
            ones, a share 1/n² of Σ g² is spread evenly over the tensor's weights that had any.
        decay: the share of the importance that outlasts each further task. It may be traced.
        mask: the parameters to act on, as for weight decay. The default is all.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx, params = cbopt.consolidate(optax.sgd(0.5), strength=30.0), jnp.zeros(2)
        >>> params, state = cbopt.step(tx, params, tx.init(params), jnp.array([-2.0, 0]), task=0)
        >>> params, state = cbopt.step(tx, params, state, jnp.array([1.0, 1.0]), task=1)
        >>> [round(x, 1) for x in params.tolist()]  # Only the first mattered to task 0.
        [1.0, -0.5]

    References:
        Kirkpatrick et al., Overcoming catastrophic forgetting in neural networks, PNAS 2017.
        Schwarz et al., Progress & compress, ICML 2018. Zenke, Poole and Ganguli, Continual
        learning through synaptic intelligence, ICML 2017.
    """
    check(NONNEGATIVE, strength=strength)
    check(FRACTION, decay=decay)
    check_choice(("fisher", "path"), importance=importance)
    return wrap(inner, _Consolidate(real(strength), importance == "path", real(decay), mask))


@dataclasses.dataclass(frozen=True)
class _Consolidate(Method):
    strength: Scalar
    is_path: bool
    decay: Scalar
    mask: trees.Mask | None

    name = "consolidate"
    state_type = ConsolidateState
    roles: ClassVar = {"anchor": "anchor", "importance": "offset", "running": "offset"}
    keywords = ("task",)

    def init(self, params: PyTree) -> ConsolidateState:
        weights = trees.selected(self.mask, params)
        anchor = trees.mirror(params, {path: jnp.copy(x) for path, x in weights.items()})
        sums = [jax.tree.map(lambda x: jnp.zeros_like(widen(x)), anchor) for _ in range(2)]
        counts = [jnp.zeros((), dtype) for dtype in ("i4", "i4", "i4", "i4", "i4", "f4")]
        records = vary_like([*counts, no_evidence()], params)
        return ConsolidateState._make([anchor, *sums, *records, None])

    def gradient(self, step: Step, state: ConsolidateState) -> tuple[Tensors, ConsolidateState]:
        grads = _gradients(step, leaves_by_path(state.anchor))
        if (task := step.extra.get("task")) is None:
            products = [g * jnp.asarray(step.old[path], g.dtype) for path, g in grads.items()]
            evidence = after_reading(state.evidence, _total(products), _total(map(abs, products)))
            ends = _has_changed(evidence) & (state.age >= _SHORTEST_TASK) & (state.is_told == 0)
            state = state._replace(evidence=evidence)
        else:
            task, is_told = vary_like((_as_task(task), jnp.ones_like(state.is_told)), state.task)
            ends = (task != state.task) & (state.age > 0)
            state = state._replace(task=task, is_told=is_told)
        state = step.when(ends, functools.partial(self._end_task, step), state)
        if not self.is_path:
            state = _added(state, _news(_of_one_size(grads), leaves_by_path(state.running)))
        count, age = map(optax.safe_increment, (state.count, state.age))
        earlier = (count - age).astype(jnp.float32) / age.astype(jnp.float32)
        firmness = self.strength * jnp.where(state.is_told, 1, jnp.minimum(earlier, 1))
        return {}, state._replace(count=count, age=age, firmness=firmness)

    def propose(self, step: Step, state: ConsolidateState) -> tuple[Edit, ConsolidateState]:
        anchors, importance = leaves_by_path(state.anchor), leaves_by_path(state.importance)
        new = {path: widen(x) for path, x in step.weights.items() if path in anchors}
        moves = {
            path: _step(widen(step.old[path]), x, widen(anchors[path])) for path, x in new.items()
        }
        if self.is_path:
            grads = _of_one_size(_gradients(step, anchors))
            state = _added(state, {path: -grads[path] * x for path, x in moves.items()})
        pulled = {}
        for path, weight in new.items():
            anchor = widen(anchors[path])
            size = _size_of_step(moves[path], jnp.asarray(step.old[path]))
            pace = _over(size, jnp.maximum(_size(weight), _size(anchor)))
            pull = scaled(state.firmness, pace) * importance[path]
            pulled[path] = jnp.where(pull > 0, weight + _way_back(anchor - weight, pull), weight)
        return Edit(pulled), state

    def findings(self, state: ConsolidateState) -> Protection:
        return Protection(state.anchor, state.importance, state.firmness)

    def _end_task(self, step: Step, state: ConsolidateState) -> ConsolidateState:
        anchors, own = leaves_by_path(state.anchor), leaves_by_path(state.running)
        weights = {path: jnp.asarray(step.old[path], x.dtype) for path, x in anchors.items()}
        for path, weight in weights.items() if self.is_path else ():
            distance = widen(weight) - widen(anchors[path])
            own[path] = _over(jnp.maximum(own[path], 0), distance**2 + _size(widen(weight)) ** 2)
        own = own if self.is_path else own | _evened({p: own[p] for p in own.keys() - step.frozen})
        importance = {
            path: scaled(self.decay, x) + _over(own[path], own[path].mean())
            for path, x in leaves_by_path(state.importance).items()
        }
        return state._replace(
            anchor=replace_leaves(state.anchor, weights),
            importance=replace_leaves(state.importance, importance),
            running=jax.tree.map(jnp.zeros_like, state.running),
            age=jnp.zeros_like(state.age),
            ended=optax.safe_increment(state.ended),
        )


def _has_changed(evidence: Evidence) -> jax.Array:
    """Where a task was learnt without error, the scale-blind view is large all along."""
    leaps = jnp.minimum(evidence.score[0], evidence.trend[0]) > _LEAP
    return (evidence.strength > _CHANGE) | (leaps & (evidence.trend[1] > _SOME_AGREEMENT))


def _step(old: jax.Array, new: jax.Array, anchor: jax.Array) -> jax.Array:
    """A reset puts a weight on its anchor, to rounding. That leap is no step of the optimizer's."""
    slack = 16 * jnp.finfo(new.dtype).eps * (jnp.abs(old) + jnp.abs(new))
    return jnp.where(jnp.abs(new - anchor) <= slack, 0, new - old)


def _size_of_step(move: jax.Array, old: jax.Array) -> jax.Array:
    """Its root mean square, before it was rounded at random to the spacing of narrow weights.

    Rounding turns small steps into rare large ones, with the same mean size but a far larger
    square. Each of these two estimates is at most the true square: the first is close for small
    steps, and the second for large ones.
    """
    if not rounding.is_narrow(old):
        return _size(move)
    sizes, spacing = jnp.abs(move), float(jnp.finfo(old.dtype).eps) * jnp.abs(widen(old))
    square = jnp.maximum(sizes.mean() ** 2, (sizes * (sizes - spacing)).mean())
    return jnp.sqrt(jax.lax.stop_gradient(square))


def _way_back(gap: jax.Array, pull: jax.Array) -> jax.Array:
    """The part of the gap to close. No step of this widens it."""
    change, root = pull / (1 + pull) * gap, jnp.sqrt(jax.lax.stop_gradient(pull))
    # A unit's inputs are mostly of one sign, so small shifts of its weights add up. A diagonal
    # measure cannot see that. All axes are treated alike, so no layout has to be known.
    for axis in (axis for axis, n in enumerate(gap.shape) if n > 1 and gap.ndim > 1):
        total, shift = (x.sum(axis, keepdims=True) for x in (pull, root * (gap - change)))
        change += root * shift * _CORRELATION / (1 + _CORRELATION * total)
    return change


def _as_task(task: Any) -> jax.Array:
    if not jnp.issubdtype(getattr(task, "dtype", type(task)), jnp.integer) or jnp.ndim(task):
        raise ValueError(f"task must be one integer for the whole batch; got {task!r}.")
    return jnp.asarray(task).astype(jnp.int32)


def _gradients(step: Step, paths: Collection[str]) -> Tensors:
    """Each in the dtype of its sums. A frozen tensor's says nothing of what was learnt."""
    return {
        path: jnp.asarray(g, widen(step.old[path]).dtype)
        for path, g in step.grads.items()
        if path in paths and path not in step.frozen
    }


def _total(arrays: Iterable[jax.Array]) -> jax.Array:
    return sum((x.sum().astype(jnp.float32) for x in arrays), jnp.float32(0))


def _of_one_size(grads: Tensors) -> Tensors:
    """So that no wild batch decides what is important. One that is not finite does not count."""
    size = _total(map(abs, grads.values())) / max(1.0, sum(g.size for g in grads.values()))
    return {path: _over(g, size.astype(g.dtype)) for path, g in grads.items()}


def _news(grads: Tensors, sums: Tensors) -> Tensors:
    """The squares, or zeros if the sums already have their pattern, as when a batch is repeated."""
    squares = {path: g**2 for path, g in grads.items()}
    held = {path: jax.lax.stop_gradient(sums[path]) for path in grads}
    overlap = _total(abs(g) * jnp.sqrt(held[path]) for path, g in grads.items())
    is_repeat = overlap**2 > _SAME**2 * _total(squares.values()) * _total(held.values())
    return {path: jnp.where(is_repeat, 0, x) for path, x in squares.items()}


def _evened(sums: Tensors) -> Tensors:
    """Each gradient has a mean size of 1, so the sums' mean root is about √n after n of them."""
    roots = _total(jnp.sqrt(jax.lax.stop_gradient(sums[path])) for path in sorted(sums))
    share = jnp.maximum(roots / max(1.0, sum(x.size for x in sums.values())), 1) ** -4
    means = {path: _over(x.sum(), (x > 0).sum(dtype=x.dtype)) for path, x in sums.items()}
    return {path: x + scaled(share, (x > 0) * means[path] - x) for path, x in sums.items()}


def _added(state: ConsolidateState, terms: Tensors) -> ConsolidateState:
    running = leaves_by_path(state.running)
    sums = {path: running[path] + jnp.where(jnp.isfinite(x), x, 0) for path, x in terms.items()}
    return state._replace(running=replace_leaves(state.running, sums))


def _size(x: jax.Array) -> jax.Array:
    return jax.lax.stop_gradient(jnp.sqrt(jnp.mean(x**2)))


def _over(x: jax.Array, size: jax.Array) -> jax.Array:
    """x / size, or 0 where there is no size to go by."""
    return jnp.where(size > 0, x / jnp.where(size > 0, size, 1), 0)
