"""What each field of a state means, which decides what it does when weights are rewritten."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
from typing import Literal, get_args

import jax
import numpy as np
import optax
from optax import contrib

from cbopt._core.blocks import Int8State
from cbopt.optimizers.adafactor import AdafactorState
from cbopt.optimizers.adagrad import AdaGradState
from cbopt.optimizers.adam import AdamState
from cbopt.optimizers.adan import AdanState
from cbopt.optimizers.lamb import LAMBState
from cbopt.optimizers.lbfgs import LBFGSState
from cbopt.optimizers.lifelong.optimizer import LifelongState
from cbopt.optimizers.lion import LionState
from cbopt.optimizers.muon import MuonState
from cbopt.optimizers.rmsprop import RMSpropState
from cbopt.optimizers.sgd import SGDState


class Role(enum.Enum):
    """The meaning of a state field. Users name the first eight by their values."""

    FIRST = "first_moment"
    SECOND = "second_moment"
    WEIGHTS = "weights"
    ANCHOR = "anchor"
    OFFSET = "offset"
    INITIAL = "initial"
    HISTORY = "history"
    SHARED = "shared"
    PACKED = "a SECOND of cbopt's own, whose float16 form is a code"
    FACTOR = "a PACKED with some axes of length 1; clearing it would blow up the step"
    OPTAX_FACTOR = "a FACTOR of optax's"
    OPTAX_ROW = "an OPTAX_FACTOR without the parameter's longest axis"
    OPTAX_COLUMN = "an OPTAX_FACTOR without its second longest axis"
    PER_AXIS = "a list with an OPTAX_FACTOR for each axis, as a vector"
    CLOCK = "independent of gradients and weights, as a step count for each entry is"
    DERIVED = "made from the weights by init; whether it is WEIGHTS or an ANCHOR does not show"
    CACHE = "a loss value, which any change to the weights or to the loss outdates"
    OPAQUE = "cannot be matched to the entries of a parameter"
    UNDOES = "would undo a reset, and is out of reach"
    UNKNOWN = "has to be probed"


RoleName = Literal[
    "first_moment", "second_moment", "weights", "anchor", "offset", "initial", "history", "shared"
]
_registered: dict[type, dict[str, Role]] = {}


def register_state(state_type: type, /, **roles: RoleName) -> None:
    """Tells cbopt what the fields of an optimizer's state mean.

    cbopt knows optax's states and its own, and recognises plain moments in others by how they
    respond to gradients. It refuses the rest until they are registered.

    Args:
        state_type: a NamedTuple or a dataclass that is a pytree.
        **roles: by field, what happens to the entries of a weight that is reset.
            `"first_moment"`: cleared. `"second_moment"`: takes the mean over the other units.
            `"weights"`: a copy from which the optimizer computes the next weights; it takes the
            new values, and also moves with every other change that a method makes.
            `"anchor"`: a point to measure from or pull towards; it takes the new values.
            `"offset"`: a distance travelled; cleared, even with `moments="keep"`.
            `"initial"`: takes what `init` gives. These six are trees like the parameters.
            `"history"`: starts again as a whole. `"shared"`: is left alone.

    Examples:
        >>> import cbopt, typing
        >>> class SignState(typing.NamedTuple):
        ...     step_sizes: dict
        >>> cbopt.extend.register_state(SignState, step_sizes="initial")
    """
    if dataclasses.is_dataclass(state_type):
        fields = tuple(field.name for field in dataclasses.fields(state_type))
    else:
        fields = getattr(state_type, "_fields", ())
    if not isinstance(state_type, type) or not fields:
        raise ValueError(
            f"register_state takes a NamedTuple class or a dataclass; got {state_type!r}."
        )
    for field, role in roles.items():
        if field not in fields:
            raise ValueError(f"{state_type.__name__} has no field {field!r}, only {fields}.")
        if role not in get_args(RoleName):
            raise ValueError(
                f"The role of {field!r} must be one of {get_args(RoleName)}; got {role!r}."
            )
    _registered[state_type] = {field: Role(role) for field, role in roles.items()}


def roles_of(state_type: type) -> Mapping[str, Role]:
    """The roles that are known, by field. The key `*` stands for all other fields."""
    roles: dict[str, Role] = {}
    for kind in reversed(state_type.__mro__):
        roles |= _known().get(kind, {}) | _registered.get(kind, {})
    return roles


def _roles(**fields: str) -> dict[str, Role]:
    return {name: Role[role.upper()] for role, names in fields.items() for name in names.split()}


_CBOPT = {
    AdaGradState: _roles(packed="sum_of_squares"),
    AdafactorState: _roles(factor="nu nu_row nu_col"),
    AdamState: _roles(first="mu", packed="nu nu_max"),
    AdanState: _roles(first="mu mu_diff previous_grad", packed="nu"),
    Int8State: _roles(shared="scales"),  # they go with their codes
    LAMBState: _roles(first="mu", packed="nu"),
    LBFGSState: _roles(shared="count", cache="value", history="*"),
    LifelongState: _roles(
        first="trail", factor="input_energy output_energy", shared="learnt shared"
    ),
    LionState: _roles(first="mu"),
    MuonState: _roles(first="mu trace", packed="nu"),
    RMSpropState: _roles(first="mu trace", packed="nu"),
    SGDState: _roles(first="trace"),
}

_ADAM = _roles(first="mu", second="nu nu_max")
_TORCH_ADAM = _roles(first="exp_avg grad_sum", second="exp_avg_sq", anchor="params0")
_LINESEARCH = _roles(cache="value", history="*")


@functools.cache
def _known() -> dict[type, dict[str, Role]]:
    return _CBOPT | {
        optax.EmaState: _roles(first="ema"),
        optax.FactoredState: _roles(optax_row="v_row", optax_column="v_col", optax_factor="v"),
        optax.InjectHyperparamsState: _roles(shared="hyperparams"),
        optax.InjectStatefulHyperparamsState: _roles(shared="hyperparams hyperparams_states"),
        optax.LookaheadState: _roles(undoes="*"),  # its slow weights are in the parameters
        optax.MultiStepsState: _roles(first="acc_grads", shared="skip_state"),
        optax.ScaleByAdaDeltaState: _roles(second="e_g e_x"),
        optax.ScaleByAdamState: _ADAM,
        optax.ScaleByAdanState: _roles(first="m v g", second="n"),
        optax.ScaleByAmsgradState: _ADAM,
        optax.ScaleByBacktrackingLinesearchState: _LINESEARCH,
        optax.ScaleByBeliefState: _ADAM,
        _state_of(optax.scale_by_distance_over_gradients()): _roles(anchor="init_params"),
        optax.ScaleByLBFGSState: _roles(history="*"),
        optax.ScaleByLionState: _ADAM,
        optax.ScaleByNovogradState: _roles(first="mu", shared="nu"),
        _state_of(optax.scale_by_optimistic_gradient()): _roles(first="previous_gradient"),
        optax.ScaleByRStdDevState: _ADAM,
        _state_of(optax.scale_by_stddev(bias_correction=True)): _ADAM,
        optax.ScaleByRmsState: _ADAM,
        _state_of(optax.scale_by_rms(bias_correction=True)): _ADAM,
        optax.ScaleByRpropState: _roles(initial="step_sizes prev_updates"),
        optax.ScaleByRssState: _roles(second="sum_of_squares"),
        optax.ScaleBySM3State: _roles(per_axis="mu", first="nu"),
        optax.ScaleByZoomLinesearchState: _LINESEARCH,
        optax.SnapshotState: _roles(shared="*"),
        optax.TraceState: _roles(first="trace"),
        contrib.COCOBState: _roles(
            weights="init_particles", initial="cumulative_gradients scale subgradients reward"
        ),
        contrib.DAdaptAdamWState: _TORCH_ADAM,
        contrib.DoGState: _roles(anchor="init_params"),
        contrib.DoWGState: _roles(anchor="init_params"),
        contrib.GaLoreState: _roles(
            opaque="*"
        ),  # its moments are in a subspace that mixes the units
        contrib.MadgradState: _roles(first="s", second="grad_sum_sq", weights="x0"),
        contrib.MechanicState: _roles(shared="r m v s", weights="x0"),
        contrib.MomoAdamState: _TORCH_ADAM,
        contrib.MomoState: _TORCH_ADAM,
        contrib.MuonState: _roles(first="mu", shared="ns_coeffs"),
        contrib.ProdigyState: _TORCH_ADAM,
        contrib.SAMState: _roles(weights="cache"),
        contrib.ScaleByAdemamixState: _roles(first="m1 m2", second="nu"),
        contrib.ScaleBySimplifiedAdEMAMixState: _roles(first="m", second="n"),
        contrib.ScheduleFreeState: _roles(weights="z"),
        contrib.SophiaState: _ADAM,
    }


def _state_of(tx: optax.GradientTransformation) -> type:
    """For the classes that optax does not export."""
    return type(jax.eval_shape(tx.init, np.zeros(1, np.float32)))
