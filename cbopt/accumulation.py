"""`accumulate`: one optimizer step from several micro-batches."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt._core import trees
from cbopt._core.abstract import initial_state
from cbopt._core.leaves import working_dtype
from cbopt._core.meshes import vary_like, varying_axes
from cbopt._core.paths import PyTree, leaves_by_path, replace_leaves
from cbopt._core.validation import check_count
from cbopt.plasticity.moments.roles import register_state
from cbopt.plasticity.nesting import checked_inner
from cbopt.plasticity.replacement.readings import group_stats
from cbopt.plasticity.replacement.reporting import observed_groups
from cbopt.plasticity.reset.fresh import state_key
from cbopt.units.stats import ActivationStats


class AccumulateState(NamedTuple):
    """The state of `accumulate`.

    Attributes:
        sums: for each group of units whose activations a method reads, the fields of its
            `ActivationStats` as rows, summed over this step's micro-batches so far.
        inner_state: an `optax.MultiStepsState`, with the gradients so far and the state of `inner`.
    """

    sums: dict[str, jax.Array]
    inner_state: optax.MultiStepsState


register_state(AccumulateState, sums="shared")


def accumulate(
    inner: optax.GradientTransformation, steps: int | Callable[[jax.Array], jax.Array]
) -> optax.GradientTransformationExtraArgs:
    """Takes one step of `inner` for every `steps` micro-batches, as if they were one batch.

    `inner` gets the mean of their gradients, as under `optax.MultiSteps`, and the sum of their
    `activations=`, so that a unit which fires in any of them counts as alive. Other keywords, such
    as `task=`, are those of the last micro-batch. A gradient of `None` counts as zero, and in
    the last one it leaves its parameter alone. Between steps the updates are zero.

    Args:
        inner: any optax optimizer, or a nest of methods around one.
        steps: the micro-batches in a step, or a function from the step count to their number.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> tx, params = cbopt.accumulate(optax.sgd(1.0), steps=2), jnp.zeros(1)
        >>> state = tx.init(params)
        >>> for grad in (1.0, 3.0):
        ...     params, state = cbopt.step(tx, params, state, jnp.array([grad]))
        >>> params.tolist()
        [-2.0]
    """
    inner = checked_inner(inner)
    if not callable(steps):
        check_count(1, steps=steps)

    def multi_steps(whole: PyTree, grads: PyTree, dtype: Any, /, **extra: Any) -> optax.MultiSteps:
        """It sees only the floats, since it cannot carry a model's functions or a `None`."""

        def update(means: PyTree, state: Any, params: None) -> Any:
            return inner.update(replace_leaves(grads, leaves_by_path(means)), state, whole, **extra)

        tx = optax.GradientTransformation(lambda _: inner.init(whole), update)
        return optax.MultiSteps(tx, steps, accumulator_dtype=dtype)

    def init(params: PyTree) -> AccumulateState:
        if trees.is_placeholder(params):
            return AccumulateState(0, optax.MultiSteps(inner, steps).init(params))  # type: ignore[arg-type]
        floats = trees.mirror(params, _floats(params))
        state = multi_steps(params, None, working_dtype(floats)).init(floats)
        rows = len(ActivationStats._fields)
        sums = {
            state_key(name): vary_like(jnp.zeros((rows, *shape), jnp.float32), state)
            for name, shape in observed_groups(state).items()
        }
        return AccumulateState(sums, state)

    def update(
        updates: PyTree, state: AccumulateState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, AccumulateState]:
        if not isinstance(state, AccumulateState):
            raise ValueError(
                f"accumulate needs the state that its own init made, not a {type(state).__name__}. "
                "To go on from that one, use cbopt.adopt_state(tx, params, that_state)."
            )
        sums = dict(state.sums)
        # The method that reads them says what is wrong with any other activations.
        if isinstance(given := extra.get("activations"), Mapping):
            extra["activations"] = dict(given)
            for name in (name for name in given if state_key(name) in sums):
                key = state_key(name)
                batch = jnp.stack(group_stats(given[name], name, sums[key].shape[1:]))
                sums[key] += _shared(batch, sums[key])
                extra["activations"][name] = ActivationStats(*vary_like(sums[key], batch))
        means = state.inner_state.acc_grads
        floats = optax.tree.zeros_like(leaves_by_path(means)) | _floats(updates)
        stepper = multi_steps(params, updates, working_dtype(means), **extra)
        with jax.numpy_dtype_promotion("standard"):  # `MultiSteps` mixes dtypes.
            updates, inner_state = stepper.update(replace_leaves(means, floats), state.inner_state)
        # `MultiSteps` clears its means by a factor of zero, which a NaN would outlast.
        sums, means = jax.tree.map(
            lambda x: jnp.where(inner_state.mini_step == 0, 0, x), (sums, inner_state.acc_grads)
        )
        return updates, AccumulateState(sums, inner_state._replace(acc_grads=means))

    return optax.GradientTransformationExtraArgs(lambda params: initial_state(init, params), update)


def _floats(tree: PyTree) -> dict[str, jax.Array]:
    return trees.trainable(leaves_by_path(tree))


def _shared(batch: jax.Array, sums: jax.Array) -> jax.Array:
    """Replicas under `shard_map` share one state. It keeps their mean, which the method sums."""
    replicas = tuple(sorted(varying_axes(batch) - varying_axes(sums)))
    return jax.lax.pmean(batch, replicas) if replicas else batch
