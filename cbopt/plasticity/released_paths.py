"""Pickled states name the modules of their classes, so those of every release must import."""

import importlib
import sys
import types

_METHODS = "cbopt.plasticity.methods"
_MOVED = {
    "clip_weights": {"ClipWeightsState": f"{_METHODS}.clip_weights"},
    "fresh": {"Spread": "cbopt.plasticity.reset.fresh"},
    "l2_init": {"L2InitState": f"{_METHODS}.l2_init"},
    "selective_reinit": {"SelectiveReinitState": f"{_METHODS}.selective_reinit"},
    "shrink_and_perturb": {"ShrinkAndPerturbState": f"{_METHODS}.shrink_and_perturb"},
    "unit_resets": {
        "GroupState": "cbopt.plasticity.selection.records",
        "UnitResetState": "cbopt.plasticity.replacement",
    },
}

for _name, _classes in _MOVED.items():
    _module = types.ModuleType(f"cbopt.plasticity.{_name}", __doc__)
    vars(_module).update({c: getattr(importlib.import_module(at), c) for c, at in _classes.items()})
    sys.modules[_module.__name__] = _module
