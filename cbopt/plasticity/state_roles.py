"""What each field of an optimizer's state is, which decides what a reset does to it."""

import enum


class Role(enum.Enum):
    """The meaning of a state field."""

    FIRST = "A running sum of gradients. Cleared."
    SECOND = "A running sum of squares that divides the step. Made typical."
    FACTOR = "A SECOND with some axes of length 1. Never cleared: that would blow up the step."
    OPTAX_ROW = "A FACTOR without the parameter's longest axis."
    OPTAX_COLUMN = "A FACTOR without its second longest axis."
    PER_AXIS = "A list with a FACTOR for each axis, as a vector."
    ANCHOR = "A copy of the parameters. It would undo the reset, so it always follows."
    FRESH = "Any other leaf shaped like its parameter. Takes the value that `init` gives."
    HISTORY = "Describes the path so far, which a reset breaks. Starts again as a whole."
    SHARED = "Belongs to no parameter. Left alone."
    REFUSED = "Cannot be mended."


def _moments(first: str = "", second: str = "", anchor: str = "") -> dict[str, Role]:
    named = ((first, Role.FIRST), (second, Role.SECOND), (anchor, Role.ANCHOR))
    return {field: role for fields, role in named for field in fields.split()}


_ADAM = _moments("mu", "nu nu_max")
_TORCH_ADAM = _moments("exp_avg grad_sum", "exp_avg_sq", "params0")

# By the name of the state's type, then by field; "*" is every field. Names, since optax keeps
# some of these types private. A field that is not here is FRESH if it is shaped like a parameter.
ROLES: dict[str, dict[str, Role]] = {
    # cbopt
    "AdaGradState": _moments(second="sum_of_squares"),
    "AdafactorState": dict.fromkeys(("nu", "nu_row", "nu_col"), Role.FACTOR),
    "AdamState": _ADAM,
    "AdanState": _moments("mu mu_diff previous_grad", "nu"),
    "L2InitState": _moments(anchor="anchor"),
    "LAMBState": _ADAM,
    "LBFGSState": {"count": Role.SHARED, "*": Role.HISTORY},
    "LionState": _ADAM,
    "MuonState": {**_moments("mu trace", "nu"), "ns_coeffs": Role.SHARED},  # also optax's
    "RMSpropState": _moments("mu trace", "nu"),
    "SGDState": _moments("trace"),
    # optax
    "EmaState": _moments("ema"),
    "FactoredState": {"v_row": Role.OPTAX_ROW, "v_col": Role.OPTAX_COLUMN, "v": Role.FACTOR},
    "InjectHyperparamsState": {"hyperparams": Role.SHARED},
    "InjectStatefulHyperparamsState": {
        "hyperparams": Role.SHARED,
        "hyperparams_states": Role.SHARED,
    },
    "LookaheadState": {"*": Role.REFUSED},  # its slow weights are in the parameters
    "ScaleByAdaDeltaState": _moments(second="e_g e_x"),
    "ScaleByAdamState": _ADAM,
    "ScaleByAdanState": _moments("m v g", "n"),
    "ScaleByAmsgradState": _ADAM,
    "ScaleByBacktrackingLinesearchState": {"*": Role.HISTORY},
    "ScaleByBeliefState": _ADAM,
    "ScaleByDistanceOverGradientsState": _moments(anchor="init_params"),
    "ScaleByLBFGSState": {"*": Role.HISTORY},
    "ScaleByLionState": _ADAM,
    "ScaleByRStdDevState": _ADAM,
    "ScaleByRStdDevWithCountState": _ADAM,
    "ScaleByRmsState": _ADAM,
    "ScaleByRmsWithCountState": _ADAM,
    "ScaleByRssState": _moments(second="sum_of_squares"),
    "ScaleBySM3State": {"mu": Role.PER_AXIS, "nu": Role.FIRST},
    "ScaleByZoomLinesearchState": {"*": Role.HISTORY},
    "SnapshotState": {"*": Role.SHARED},
    "TraceState": _moments("trace"),
    # optax.contrib
    "COCOBState": _moments(anchor="init_particles"),
    "DAdaptAdamWState": _TORCH_ADAM,
    "DoGState": _moments(anchor="init_params"),
    "DoWGState": _moments(anchor="init_params"),
    "GaLoreState": {"*": Role.REFUSED},  # its moments are in a subspace that mixes the units
    "MadgradState": _moments("s", "grad_sum_sq", "x0"),
    "MechanicState": {**dict.fromkeys("rmvs", Role.SHARED), "x0": Role.ANCHOR},
    "MomoAdamState": _TORCH_ADAM,
    "ProdigyState": _TORCH_ADAM,
    "SAMState": _moments(anchor="cache"),
    "ScaleByAdemamixState": _moments("m1 m2", "nu"),
    "ScaleBySimplifiedAdEMAMixState": _moments("m", "n"),
    "ScheduleFreeState": _moments(anchor="z"),
    "SophiaState": _ADAM,
}
