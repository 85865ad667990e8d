"""The stages of a nest: how their states lie inside each other, and what may hide where."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path
from cbopt._core.validation import check_choice
from cbopt.plasticity.gradients import Gradients
from cbopt.plasticity.method import Method, overrides
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.moments.roles import register_state

Members = tuple[optax.GradientTransformationExtraArgs, ...]
ChainState = tuple[tuple[optax.OptState, ...], tuple[optax.OptState, ...]]


@dataclasses.dataclass(frozen=True)
class Chain:
    """The members of a `cbopt.chain` that stand before and after the rest of the nest."""

    before: Members
    after: Members

    def enter(
        self, grads: Gradients, state: ChainState, extra: Mapping[str, Any]
    ) -> tuple[Gradients, ChainState]:
        before = list(state[0])
        for index, member in enumerate(self.before):
            grads, before[index] = grads.through(member, before[index], extra)
        return grads, (tuple(before), state[1])

    def leave(
        self, updates: PyTree, state: ChainState, params: PyTree, extra: Mapping[str, Any]
    ) -> tuple[PyTree, ChainState]:
        updates, after = _chained(self.after).update(updates, state[1], params, **extra)
        return updates, (state[0], after)


def _chained(members: Members) -> optax.GradientTransformationExtraArgs:
    if members:
        return optax.chain(*members)
    return optax.GradientTransformationExtraArgs(lambda _: (), lambda x, *_, **extra: (x, ()))


Stage = Method | Chain
_method_of: dict[type, type[Method]] = {}


def checked_inner(inner: Any, label: str = "inner") -> optax.GradientTransformationExtraArgs:
    """`inner`, taking extra arguments."""
    if isinstance(inner, optax.MultiSteps):  # it takes them, but its type does not say so
        return optax.GradientTransformationExtraArgs(inner.init, inner.update)
    if not (callable(getattr(inner, "init", None)) and callable(getattr(inner, "update", None))):
        raise ValueError(
            f"{label} must be an optax transformation, such as cbopt.adam(1e-3); got {inner!r}."
        )
    return optax.with_extra_args_support(inner)


def enrol(method: Method) -> None:
    """Makes the method's state known by its type, so that it is found inside any wrapper."""
    if not isinstance(method, Method):
        raise ValueError(f"method must be an instance of a cbopt.extend.Method; got {method!r}.")
    fields = getattr(getattr(method, "state_type", None), "_fields", ())
    if "inner_state" not in fields:
        raise ValueError(
            f"{method.name}.state_type must be a NamedTuple with a field named inner_state."
        )
    if hasattr(method, "weights"):
        raise ValueError(
            f"{method.name} has a stage `weights`, which would never run. Rename it to `propose`, "
            "and return a cbopt.extend.Edit in place of the step."
        )
    check_choice((None, "entries", "units"), resets=method.resets)
    shared: dict[str, Any] = {field: "shared" for field in fields if field != "inner_state"}
    register_state(method.state_type, **shared | dict(method.roles))
    _method_of[method.state_type] = type(method)


def is_method_state(state_type: type | None) -> bool:
    return _owner(state_type) is not None


def _owner(state_type: type | None) -> type[Method] | None:
    kinds = getattr(state_type, "__mro__", ())
    return next((_method_of[kind] for kind in kinds if kind in _method_of), None)


def findings(stages: Sequence[Stage], states: Sequence[Any], reader: int) -> dict[int, Any]:
    """`Step.findings` for the stage at the index `reader`."""
    others = ((i, x) for i, x in enumerate(stages) if isinstance(x, Method) and i != reader)
    return {i - reader: x.findings(states[i]) for i, x in others if overrides(x, "findings")}


def follower(stage: Stage) -> Follower:
    if isinstance(stage, Chain):
        return Follower(optax.chain(_chained(stage.before), _chained(stage.after)))
    # All of a method's fields have a role, so nothing ever runs this update.
    follow = stage.follow if overrides(stage, "follow") else None
    return Follower(optax.GradientTransformation(stage.init, None), True, follow)


def without_methods(
    stages: Sequence[Stage], optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    for chain in reversed([stage for stage in stages if isinstance(stage, Chain)]):
        optimizer = optax.chain(*chain.before, optimizer, *chain.after)
    return optimizer


def rescales(stage: Stage) -> bool:
    """Whether the stage acts on the optimizer's updates."""
    return bool(stage.after) if isinstance(stage, Chain) else overrides(stage, "updates")


def outline(stage: Stage, placeholder: PyTree) -> Any:
    """A state with `placeholder` in each field that mirrors the parameters."""
    if isinstance(stage, Chain):
        return follower(stage).tx.init(placeholder)
    mirrors = {field for field, role in stage.roles.items() if role not in ("shared", "history")}
    return stage.state_type(*(placeholder if f in mirrors else 0 for f in stage.state_type._fields))


def split(stages: Sequence[Stage], state: Any) -> list[Any]:
    """Each stage's own state, and then the optimizer's."""
    states: list[Any] = []
    for stage in stages:
        if isinstance(stage, Chain):
            middle, members = len(stage.before), len(stage.before) + 1 + len(stage.after)
            if not isinstance(state, tuple | list) or len(state) != members:
                raise ValueError(
                    f"This chain has {members} members, and needs the tuple of states that its "
                    f"init made, not this {type(state).__name__}."
                )
            states.append((tuple(state[:middle]), tuple(state[middle + 1 :])))
            state = state[middle]
            continue
        if not isinstance(state, stage.state_type):
            raise ValueError(
                "This method needs the state that its own init made, not a "
                f"{type(state).__name__}. To go on from another state, or from a checkpoint, use "
                "cbopt.adopt_state(tx, params, that_state)."
            )
        states.append(state._replace(inner_state=None))
        state = state.inner_state
    return [*states, state]


def check_anchors(
    stages: Sequence[Stage], states: Sequence[Any], weights: Mapping[str, Any]
) -> None:
    """Raises if the model has grown since a method copied its weights."""
    for stage, state in zip(stages, states, strict=False):
        if not isinstance(stage, Method):
            continue
        for field in (field for field, role in stage.roles.items() if role == "anchor"):
            for path, copy in leaves_by_path(getattr(state, field)).items():
                if path in weights and np.shape(copy) != np.shape(weights[path]):
                    raise ValueError(
                        f"{stage.name}'s state is for a {path!r} of shape {np.shape(copy)}, but "
                        f"it has {np.shape(weights[path])}. If the model has grown, carry the "
                        "state over with cbopt.adopt_state(tx, params, state)."
                    )


def join(stages: Sequence[Stage], states: Sequence[Any]) -> optax.OptState:
    state = states[-1]
    for stage, own in zip(reversed(stages), reversed(states[:-1]), strict=True):
        is_chain = isinstance(stage, Chain)
        state = (*own[0], state, *own[1]) if is_chain else own._replace(inner_state=state)
    return state


def hidden_methods(states: Sequence[Any]) -> list[type[Method]]:
    """The methods inside wrappers that are not cbopt's, from the states that `split` gives."""
    own = [state for state in states if _owner(type(state)) and state.inner_state is None]
    return methods_in([state for state in states if not any(state is x for x in own)])


def methods_in(tree: PyTree) -> list[type[Method]]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: is_method_state(type(node)))
    return [
        method
        for node in nodes
        if (owner := _owner(type(node)))
        for method in (owner, *methods_in(node.inner_state))
    ]


def editors_in(tree: PyTree) -> list[type[Method]]:
    """Those of `methods_in` that change weights."""
    return [method for method in methods_in(tree) if method.propose is not Method.propose]


def check_hidden(
    stages: Sequence[Stage], followers: Sequence[Follower], states: Sequence[Any], params: PyTree
) -> None:
    """Raises if a method that the nest cannot see changes weights in a way that it must see."""
    inside = editors_in(states[-1])
    for stage, owner, state in zip(stages, followers, states, strict=False):
        is_chain = isinstance(stage, Chain)
        if (is_chain and editors_in(state)) or (inside and rescales(stage)):
            raise ValueError(
                "A method that changes weights is inside a wrapper that is not cbopt's, such as "
                "optax.chain or optax.MultiSteps, and what comes after it would rescale those "
                "changes. Move that wrapper to the outside, or inside the method. Members that are "
                "masked to different tensors go in an optax.chain."
            )
        resets = {method.resets for method in inside} - {None}
        keeps_ages = isinstance(stage, Method) and stage.replaces and "units" in resets
        if keeps_ages or (resets and owner.slots(state, params, leaf_paths(params), "typical")):
            name = stage.name if isinstance(stage, Method) else "The chain's first members"
            raise ValueError(
                f"{name} must follow the resets of a method inside it, but a wrapper that is not "
                "cbopt's stands between them, so the old weights would be remembered. Use "
                "cbopt.chain for optax.chain; put accumulate, apply_if_finite and the like around "
                "both; or swap the two, so that the method that resets is the outer one."
            )
