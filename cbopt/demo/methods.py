"""The methods that the demo compares, written as `name` or `name:option=value,option=value`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

import cbopt
from cbopt.demo import DemoError

# Each wrapper, with values for the options that have no default.
_WRAPPERS: dict[str, tuple[Callable[..., Any] | None, dict[str, Any]]] = {
    "backprop": (None, {}),
    "weight_decay": (None, {"weight_decay": 0.01}),
    "continual_backprop": (cbopt.continual_backprop, {}),
    "redo": (cbopt.redo, {}),
    "shrink_and_perturb": (
        cbopt.shrink_and_perturb,
        {"shrink": 0.999, "noise_std": 1e-3, "every": 10},
    ),
    "l2_init": (cbopt.l2_init, {"strength": 1e-3}),
    "selective_reinit": (cbopt.selective_reinit, {"threshold": 1e-5}),
    "clip_weights": (cbopt.clip_weights, {"kappa": 3.0}),
}
NAMES = tuple(_WRAPPERS)
# With no weight decay, AdamW is Adam.
OPTIMIZERS: dict[str, Callable[..., Any]] = {"sgd": cbopt.sgd, "adam": cbopt.adamw}
_NOT_OPTIONS = {"inner", "units", "key", "fresh", "mask", "fan_in"}


@dataclasses.dataclass(frozen=True)
class Method:
    """A wrapper and its options. `learning_rate` and `weight_decay` go to the inner optimizer."""

    label: str
    wrapper: Callable[..., Any] | None
    optimizer: str
    options: Mapping[str, Any]

    def build(
        self, units: Mapping[str, cbopt.Units], key: jax.Array
    ) -> optax.GradientTransformation:
        options = dict(self.options)
        learning_rate, decay = options.pop("learning_rate"), options.pop("weight_decay", 0.0)
        inner = OPTIMIZERS[self.optimizer](learning_rate, weight_decay=decay)
        if self.wrapper is None:
            return inner
        takes = inspect.signature(self.wrapper).parameters
        context = {name: x for name, x in {"units": units, "key": key}.items() if name in takes}
        return self.wrapper(inner, **context, **options)


def parse(label: str, optimizer: str, learning_rate: float) -> Method:
    name, _, settings = label.partition(":")
    if name not in _WRAPPERS:
        raise DemoError(f"--methods: there is no {name!r}; choose from {', '.join(NAMES)}")
    wrapper, defaults = _WRAPPERS[name]
    own = set(inspect.signature(wrapper).parameters) - _NOT_OPTIONS if wrapper else set()
    known = sorted(own | {"learning_rate", "weight_decay"})
    given = {}
    for setting in filter(None, settings.split(",")):
        option, _, text = setting.partition("=")
        if option not in known or not text:
            raise DemoError(
                f"--methods {label}: expected option=value with one of {', '.join(known)}; "
                f"got {setting!r}"
            )
        given[option] = _value(text)
    if "fraction" in given:
        defaults = {}
    return Method(label, wrapper, optimizer, {"learning_rate": learning_rate, **defaults, **given})


def _value(text: str) -> Any:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)
