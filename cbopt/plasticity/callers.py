"""The guard: refuses those of optax's wrappers around a method that would spoil it.

optax tells a transformation nothing of what surrounds it, but while a step is traced the wrappers
are on Python's call stack. The guard can only raise, and knows the versions of optax that
`pyproject.toml` admits. `docs/architecture.md` says why it is not part of the compiled step.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from cbopt._core import trees
from cbopt._core.call_stack import optax_calls
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt.plasticity import nesting
from cbopt.plasticity.method import Method

Variables = Mapping[str, Any]
_USE_CHAIN = (
    "Use cbopt.chain in its place, with the same members, or make them the method's inner "
    "optimizer."
)


class SpoiltError(ValueError):
    """What surrounds a method would make its result wrong."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Question:
    """Stands in for a method's state, and asks its nest only to look at what surrounds it.

    No jitted function has seen it with this `update` before, so each on the way is traced again.
    """

    update: Callable[..., Any]


def ask_methods(
    tx: optax.GradientTransformation, params: PyTree, state: Any, grads: PyTree, extra: Variables
) -> None:
    """Raises what the methods in `tx` would, had no `jax.jit` around them kept an earlier trace."""
    if not nesting.editors_in(state):
        return

    def is_method(node: Any) -> bool:
        return nesting.is_method_state(type(node))

    def attempt() -> None:
        tx.update(grads, questions, params, **extra)

    questions = jax.tree.map(
        lambda node: Question(tx.update) if is_method(node) else node, state, is_leaf=is_method
    )
    try:
        jax.eval_shape(attempt)
    except SpoiltError:
        raise
    except Exception:  # A wrapper reads the state. If it is the step that fails, the step will say.
        return


def is_question(state: Any) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Question))
    return any(isinstance(node, Question) for node in nodes)


def refuse_spoilers(methods: Sequence[Method], params: PyTree, extra: Variables) -> None:
    """Raises if the edits of these methods would not arrive as they are, if moments outside would
    miss their resets, or if one of their keywords was lost on the way."""
    name, paths = methods[-1].name, leaves_by_path(params).keys()
    # Methods that need activations miss them by themselves, and the others do not mind.
    absent = {key for x in methods for key in x.keywords} - {"activations", *extra}
    for wrapper, local in optax_calls():
        if wrapper == "lookahead":
            raise SpoiltError(
                f"optax's lookahead would take back part of what {name} does to the weights, from "
                "inside it as well. Leave it out. For smoother weights to predict with, use "
                f"cbopt.average({name}(...)) and cbopt.evaluation_params."
            )
        if wrapper in ("mechanize", "schedule_free"):
            raise SpoiltError(
                f"optax's {wrapper} would undo or rescale what {name} does to the weights. Make "
                f"it the inner optimizer: {name}({wrapper}(...), ...)."
            )
        if lost := absent & local.get("extra_args", {}).keys():
            raise SpoiltError(
                f"{min(lost)}= reaches optax.{wrapper}, but not the method inside it: something "
                "between them takes no keywords. Use cbopt.accumulate for optax.MultiSteps, and "
                "make a wrapper of your own an optax.GradientTransformationExtraArgs."
            )
        earlier, later = _members(wrapper, local)
        if not all(_passes_on(*member, local["params"], set(paths)) for member in later):
            raise SpoiltError(
                f"What follows {name} in this optax.{wrapper} would scale or clip its changes to "
                f"the weights along with the updates. {_USE_CHAIN}"
            )
        resets = any(method.resets for method in methods)
        if resets and earlier and _keeps_moments(earlier, params, local["params"]):
            raise SpoiltError(
                f"What precedes {name} in this optax.{wrapper} keeps moments, which would miss "
                f"its resets. {_USE_CHAIN}"
            )


def _members(wrapper: str, local: Variables) -> tuple[list[Any], list[tuple[Any, Any]]]:
    """Of a chain, the states before the member that runs, and each update and state after it."""
    if wrapper == "chain" and {"update_fns", "state", "new_state"} <= local.keys():
        members = list(zip(local["update_fns"], local["state"], strict=True))
    elif wrapper == "named_chain" and {"transforms", "state", "new_state"} <= local.keys():
        members = [(tx.update, local["state"][name]) for name, tx in local["transforms"]]
    else:
        return [], []
    done = len(local["new_state"])
    return [state for _, state in members[:done]], members[done + 1 :]


def _passes_on(update: Any, state: Any, params: PyTree, paths: set[str]) -> bool:
    """Whether it returns the updates at `paths` untouched, as it does those that it masks out."""
    found = []

    def attempt(updates: PyTree) -> None:
        given, returned = map(leaves_by_path, (updates, update(updates, state, params)[0]))
        # A wrapper in between may have renamed the tensors. Then any of them may be the method's.
        watched = paths & given.keys() if paths <= leaves_by_path(params).keys() else given
        found.append(all(given[path] is returned[path] for path in watched))

    try:
        jax.eval_shape(attempt, jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params))
    except Exception:  # It needs more arguments, so it does something.
        return False
    return found[0]


def _keeps_moments(states: list[Any], own: PyTree, params: PyTree) -> bool:
    """Whether they hold an array like one of the tensors `own`, and not of another in `params`."""
    weights = leaves_by_path(own)
    shapes = {getattr(x, "shape", ()) for x in weights.values()} - {()}
    everything = leaves_by_path(params)
    others = everything.keys() - weights.keys() if weights.keys() <= everything.keys() else set()

    def is_of_another(path: str) -> bool:
        owners = [name for name in everything if path.endswith(f"/{name}")]
        return max(owners, key=len, default=None) in others

    return any(
        trees.is_trainable(x) and jnp.shape(x) in shapes and not is_of_another(path)
        for path, x in leaves_by_path(states).items()
    )
