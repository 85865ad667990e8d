"""`adopt_state`: the one way from any earlier state to a new transformation's."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import optax

from cbopt._core.paths import PyTree, leaf_paths, nearest, replace_leaves
from cbopt.adoption import (
    counts,
    leaf_lists,
    lifelong,
    losses,
    meanings,
    memories,
    packing,
    pairing,
    trials,
    vetting,
)
from cbopt.adoption.carrying import Carrier
from cbopt.adoption.handover import Handover, handover
from cbopt.adoption.ledger import Ledger, Report
from cbopt.adoption.origins import Origin, Origins
from cbopt.adoption.parts import Entry, Part, below, parts_of
from cbopt.plasticity.moments.followers import Follower
from cbopt.plasticity.moments.roles import Role
from cbopt.replay import Reservoir


def adopt_state(
    tx: optax.GradientTransformation | Reservoir,
    params: PyTree,
    saved: Any,
    *,
    origins: Mapping[str, Origin] | None = None,
    drop: Sequence[str] = (),
    report: Callable[[Report], Any] | None = None,
) -> Any:
    """`tx.init(params)`, filled with all in `saved` that means the same to `tx`.

    Use it to open a state of an earlier release, to add or change a method in a running job, to go
    on with a model that has been edited, or to change the optimizer's format. What `tx` has anew
    starts afresh, and its schedules go on from the saved count. What `tx` or `params` state, such
    as an injected rate, wins over the saved value. What has no place, or may mean something else,
    is refused, and the error gives the argument that settles it. Add that to any that you pass.

    What happens after each change:

    - A new release: the state arrives whole. Fields that no rule reads any more are left out with
      a warning, as are the activations of an unfinished step that 0.3 kept under `MultiSteps`.
      Groups that `find_units` did not find then start afresh.
    - A new method, wrapper or momentum starts afresh. Mechanic and schedule-free are added only
      on request.
    - An unfrozen group starts afresh, at the present rate of its schedule. cbopt's optimizers have
      one count for both, so with a schedule their second moments start as a new tensor's do. Under
      `optax.inject_hyperparams` they start from zero, with full bias correction.
    - Groups that are split or joined keep each tensor's moments. Those that have taken different
      numbers of steps cannot be joined.
    - With another utility, or another method that replaces units, units keep their ages and are
      rated anew. So are groups of a width along which rows have moved.
    - In another format, or between optax's and cbopt's Adam, Lion, RMSprop or SGD, moments are
      rounded. AMSGrad's maximum starts again from the second moment.
    - From Adam to `lifelong`, the count and the methods go on, and the moments are left out with a
      warning. In `lifelong`, a tensor that has changed starts afresh at the shared rate.
    - New entries of a tensor get no momentum, and the median second moment of their peers. Sums
      such as AdaGrad's start at their initial value, and the history of L-BFGS starts again.
    - A smaller reservoir keeps a random part of the examples, and a larger one repeats them. Do
      not restore one straight into another capacity: orbax refuses, and flax keeps the old one.

    It asks for `origins` if a tensor has shrunk, looks like a renumbered layer, or has grown along
    an axis that may hold several blocks. It also asks if it cannot prove that saved moments are
    Adam's, since optax keeps Adam, Adamax and ADOPT in one class. It cannot see rows that were only
    reordered. Some other changes leave no trace either, so start the optimizer afresh after them:

    - From ADOPT to Adam, or from a checkpoint of AdaBelief, ACProp or centered RMSprop to Adam.
    - To another `b2`, while bias correction still matters.
    - To a pipeline in which a member without a state, such as a clip, resizes the gradients.
    - To other weights, under an optimizer that keeps its own sequence, as schedule-free does.

    Read a file of `eqx.tree_serialise_leaves` with one `np.load` for each leaf. For NNX, pass
    `nnx.as_pure(nnx.state(model, nnx.Param))` as `params`, and put the result in place with
    `nnx.update(optimizer.opt_state, nnx.state(state))`.

    Args:
        tx: any optax transformation. Or an empty `reservoir`, to go on with another capacity.
        params: the parameters to go on with; `None` for a reservoir.
        saved: a state that is live, read by `load_pickle`, or restored without a target by orbax
            or `flax.serialization`; a `TrainState` or `nnx.Optimizer`; or a list of its leaves,
            in order, which must be from the same optimizer and groups of units.
        origins: by path in `params`, where a tensor or a whole layer comes from: its saved path,
            `None` if it is new, `{axis: rows}` with the saved index of each row and -1 for a new
            one, or a pair of a path and such a dict. Other tensors keep their paths, and may grow
            at the end of their axes. A key `"state/<path>"` says the same of a member of `tx`.
        drop: the paths in `saved` to give up, as the refusal names them.
        report: a function, such as `print`. It gets a named tuple of the paths that were
            `carried`, `converted`, started `afresh` and `dropped`.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> params, old = {"w": jnp.ones(2)}, optax.adamw(1e-3)
        >>> _, saved = old.update({"w": jnp.array([2.5, -5.0])}, old.init(params), params)
        >>> tx = cbopt.l2_init(cbopt.adamw(1e-3, state_dtype=jnp.bfloat16), strength=0.1)
        >>> origins = {"w": {0: [1, -1, 0]}}
        >>> state = cbopt.adopt_state(tx, {"w": jnp.ones(3)}, saved, origins=origins, report=print)
        carried: 'inner_state/count'
        converted: 'inner_state/mu/w', 'inner_state/nu/w'
        afresh: 'anchor/w'
        dropped: none
        >>> state.inner_state.mu["w"].tolist()
        [-0.5, 0.0, 0.25]
    """
    if isinstance(tx, Reservoir):
        if params is not None or origins or drop or report:
            raise ValueError("For a reservoir, the whole call is adopt_state(empty, None, saved).")
        return memories.adopted(tx, saved)
    if not callable(getattr(tx, "init", None)):
        raise ValueError(
            f"tx must be an optax transformation, not a {type(tx).__name__}. The order is "
            "adopt_state(tx, params, saved)."
        )
    drop = [drop] if isinstance(drop, str) else list(drop)
    target, saved = tx.init(params), _optimizers_own(saved)
    # A list takes its names from `tx`, so it has to be from the same optimizer.
    is_list = leaf_lists.is_leaf_list(saved)
    saved = packing.unpacked(leaf_lists.named(saved, target) if is_list else saved, target)
    by_name = packing.unpacked(target)

    new = parts_of(by_name)
    told = Origins.of(origins, params, new)
    new = [*meanings.with_units(told.in_new(new))]
    whole = parts_of(saved, functools.partial(meanings.is_known, new=new))
    offered = _understood(whole, new, told, is_list)
    ledger = Ledger()
    old, heirs = lifelong.take_over(_without(offered, drop, whole), new, ledger)

    first_moments = functools.partial(trials.first_moments, tx, params)
    sources, reasons = pairing.paired(
        old, new, told, lambda pairs: {} if is_list else vetting.objections(pairs, first_moments)
    )
    handovers = [handover(part, each, told, ledger) for part, each in sources.items()]
    told.refuse_doubts(_saved_shapes(handovers, told), _tensors(new) - _tensors(offered))
    losses.note_unplaced(old, handovers, reasons, told.shapes, ledger)

    count = counts.of_run(old, sources)
    may_have_schedule = functools.partial(trials.may_have_schedule, tx, params)
    takers = dict.fromkeys(counts.takers(new, sources, may_have_schedule), count) if count else {}
    losses.note_clocks(old, handovers, takers.values(), ledger)
    ledger.refuse_losses(drop)
    if not drop:
        meant = {x for x in new if x.path in told.members or (x in takers and not x.tensors)}
        losses.refuse_gaps([part for part in new if part not in meant | heirs], sources)

    carrier = Carrier(ledger, told, old, _prober(tx, params, target))
    for each in handovers:
        carrier.carry(each)
    for part, own in takers.items():
        carrier.go_on(part, own, is_new=part not in sources)
    ledger.warn()
    if report:
        report(ledger.report(_entries(whole), _entries(new)))
    assert ledger.arrays.keys() <= set(leaf_paths(by_name))
    return packing.packed(replace_leaves(by_name, ledger.arrays), target)


def _optimizers_own(saved: Any) -> Any:
    """That of a TrainState or an nnx.Optimizer. Their other fields stay with the trainer."""
    names = set(saved) if isinstance(saved, Mapping) else getattr(saved, "__dict__", {}).keys()
    if {"opt_state", "step"} <= names:
        return saved["opt_state"] if isinstance(saved, Mapping) else saved.opt_state
    return saved


def _understood(
    saved: Sequence[Part], new: Sequence[Part], origins: Origins, is_list: bool
) -> list[Part]:
    """The saved parts, with their tensors, their types and their units."""
    successors = {path: part for part in new for path in origins.members.get(part.path, ())}
    parts = origins.in_saved(saved, new)
    return [*meanings.with_units([meanings.identified(x, new, successors, is_list) for x in parts])]


def _without(parts: Sequence[Part], drop: Sequence[str], whole: Sequence[Part]) -> list[Part]:
    def folders(entry: Entry) -> set[str]:
        keys = entry.path.split("/")
        return {below(*keys[:end]) for end in range(1, len(keys) + 1)}

    dropped = set(drop)
    if unknown := dropped.difference(*map(folders, _entries(whole))):
        path = next(path for path in drop if path in unknown)
        raise ValueError(
            f"drop names {path!r}, but saved has nothing there. Its nearest paths are "
            f"{nearest(str(path), [entry.path for entry in _entries(whole)])}."
        )

    def kept(part: Part) -> Part:
        rest = part.with_fields(
            {
                name: {r: x for r, x in field.items() if dropped.isdisjoint(folders(x))}
                for name, field in part.fields.items()
            }
        )
        if rest.is_clock and not part.is_clock:  # It no longer says how old any moments are.
            return dataclasses.replace(rest, kind=None, type_name="count")
        return rest

    return [part for part in map(kept, parts) if part.fields]


def _saved_shapes(handovers: Sequence[Handover], origins: Origins) -> dict[str, tuple[int, ...]]:
    return {
        place.tensor: fields[name][rest].array.shape
        for new, _, fields in handovers
        for name, places in new.fields.items()
        for rest, place in places.items()
        if place.tensor is not None and place.array.shape == origins.shapes[place.tensor]
        if rest in fields.get(name, {}) and name != "groups"
    }


def _prober(
    tx: optax.GradientTransformation, params: PyTree, state: optax.OptState
) -> Callable[[str], Role | None]:
    @functools.cache
    def roles() -> dict[str, Role]:
        slots = Follower(tx).slots(state, params, leaf_paths(params), "typical")
        paths = leaf_paths(state)
        return {paths[slot.index]: slot.role for slot in slots}

    return lambda path: roles().get(path)


def _entries(parts: Sequence[Part]) -> list[Entry]:
    return [entry for part in parts for entry in part.entries]


def _tensors(parts: Sequence[Part]) -> set[str]:
    return set().union(*(part.tensors for part in parts))
