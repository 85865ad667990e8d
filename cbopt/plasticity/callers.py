"""The guard: refuses what surrounds a method, if that would spoil its edits.

Through `update` an edit travels as an update, and neither optax nor JAX tells a transformation
what becomes of it. Python's call stack does: optax's wrappers are on it while a step is traced,
and the whole traced program while it is compiled. This is the only file that reads it, and it can
only raise. It knows the names of optax's variables, which is why `pyproject.toml` caps optax.

Each guard that needs no call stack loses more:

- To check in the next step that an edit has arrived mistakes a decay of the weights for a rate.
- To raise through a host callback rules out export and the compilation cache.
- To raise from a C++ kernel stops no loop on an accelerator.
- To trace the pipeline ourselves takes the whole of it, which a trainer never hands to cbopt.
"""

import inspect
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence, Set
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive
from jax.interpreters import ad, batching, mlir

from cbopt._core import trees
from cbopt._core.paths import PyTree, leaf_paths, leaves_by_path
from cbopt.plasticity import arrivals
from cbopt.plasticity.method import Method
from cbopt.plasticity.step import Tensors
from cbopt.units.program import jaxprs

Variables = Mapping[str, Any]
_USE_CHAIN = (
    "Make that a part of the method's inner optimizer. Or use cbopt.chain, with the method itself "
    "as a member, and any wrapper such as apply_if_finite around the whole."
)
_sound = weakref.WeakSet[Any]()  # Programs that have passed, so that each is read only once.


def guarded(
    edited: Tensors, methods: Sequence[Method], params: PyTree, extra: Variables
) -> Tensors:
    """The same updates. What would spoil them is refused, now or when the program is compiled."""
    _refuse_wrappers(edited.keys(), methods, params, extra)
    return marked(edited, methods[-1].name)


def marked(updates: Tensors, method: str | None) -> Tensors:
    """With `None` for the method, what becomes of these copies does not count."""
    # For a single number, a mask would look like a rate.
    traced = {p: x for p, x in updates.items() if isinstance(x, jax.core.Tracer) and x.size != 1}
    return updates | {path: _mark.bind(x, method=method, runs=0) for path, x in traced.items()}


def _lowered(_: Any, update: Any, *, method: str | None, runs: int) -> list[Any]:
    """No operation at all, after a look at the program that is being compiled."""
    frames = itertools.dropwhile(lambda frame: _package(frame) == "cbopt", _frames())
    own = itertools.takewhile(lambda frame: _package(frame) == "jax", frames)
    held = (x for frame in own for x in frame.f_locals.values())
    programs = [jaxprs.unpack(x).jaxpr for x in held if isinstance(x, Jaxpr | ClosedJaxpr)]
    if not programs or programs[-1] in _sound:
        return [update]
    if (found := arrivals.spoilt(programs[-1])) and found.mark:
        name = found.mark.params["method"]
        how = "scales or clips" if found.factor is None else f"multiplies by {found.factor:g}"
        raise ValueError(
            f"This program {how} the updates of {name} before it applies them. They hold its "
            "changes to the weights, which would be spoilt. Apply them as they are, and make that "
            f"a part of the optimizer: cbopt.chain({name}(...), optax.scale(rate)). For a rate "
            "that your loop sets, use optax.inject_hyperparams(optax.scale) there. To skip a "
            "step, use jnp.where."
        )
    _sound.add(programs[-1])
    return [update]


def _batched(updates: Any, axes: Any, *, runs: int, **params: Any) -> tuple[jax.Array, int]:
    return _mark.bind(jnp.moveaxis(updates[0], axes[0], 0), runs=runs + 1, **params), 0


_mark = Primitive(arrivals.MARK)
_mark.def_impl(lambda update, **_: update)
_mark.def_abstract_eval(lambda update, **_: update)
mlir.register_lowering(_mark, _lowered)
batching.primitive_batchers[_mark] = _batched
ad.defjvp(_mark, lambda tangent, update, **_: tangent)


def _frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame = inspect.currentframe()
    while frame and (frame := frame.f_back):
        yield frame


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _refuse_wrappers(
    edited: Set[str], methods: Sequence[Method], params: PyTree, extra: Variables
) -> None:
    """Raises if the edits of these methods would not arrive as they are, if moments outside would
    miss their resets, or if one of their keywords was lost on the way."""
    name, has_units = methods[-1].name, any(method.replaces for method in methods)
    # Methods that need activations miss them by themselves, and the others do not mind.
    absent = {key for x in methods for key in x.keywords} - {"activations", *extra}
    for frame in (frame for frame in _frames() if _package(frame) == "optax"):
        wrapper, local = frame.f_code.co_qualname.partition(".")[0], dict(frame.f_locals)
        if wrapper == "lookahead":
            raise ValueError(
                f"optax's lookahead would take back part of what {name} does to the weights, from "
                "inside it as well. Leave it out. For smoother weights to predict with, use "
                f"cbopt.average({name}(...)) and cbopt.evaluation_params."
            )
        if wrapper in ("mechanize", "schedule_free"):
            raise ValueError(
                f"optax's {wrapper} would undo or rescale what {name} does to the weights. Make "
                f"it the inner optimizer: {name}({wrapper}(...), ...)."
            )
        if lost := absent & local.get("extra_args", {}).keys():
            raise ValueError(
                f"{min(lost)}= reaches optax.{wrapper}, but not the method inside it: something "
                "between them takes no keywords. Use cbopt.accumulate for optax.MultiSteps, and "
                "make a wrapper of your own an optax.GradientTransformationExtraArgs."
            )
        earlier, later = _members(wrapper, local)
        if not all(_passes_on(*member, local["params"], edited, has_units) for member in later):
            raise ValueError(
                f"What follows {name} in this optax.{wrapper} would scale or clip its changes to "
                f"the weights along with the updates. {_USE_CHAIN}"
            )
        resets = any(method.resets for method in methods)
        if resets and earlier and _keeps_moments(earlier, params, local["params"]):
            raise ValueError(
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


def _passes_on(update: Any, state: Any, params: PyTree, paths: Set[str], has_units: bool) -> bool:
    """Whether it hands on the updates at `paths` as they are, or else freezes their tensors.

    A unit that is reset in only some of its tensors is spoilt too.
    """
    given = jax.tree.map(lambda x: x if hasattr(x, "dtype") else None, params)
    try:
        trace = jax.make_jaxpr(lambda x: update(x, state, params)[0], return_shape=True)
        closed, updates = trace(given)
    except Exception:  # It needs more arguments, so it does something.
        return False
    sent = leaf_paths(given)
    found = dict(zip(leaf_paths(updates), arrivals.handed_on(closed, sent), strict=True))
    # A wrapper in between may have renamed the tensors. Then any of them may be the method's.
    watched = paths if paths <= set(sent) else sent
    return all(found.get(x) == {x} or not (found.get(x) or has_units) for x in watched)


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
