"""The methods that the demo compares, written as `name` or `name:option=value,option=value`.

`name+lifelong` puts a method around `lifelong`, in place of the problem's optimizer.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optax

import cbopt
from cbopt.comparison.errors import InputError
from cbopt.suite.networks import Network
from cbopt.suite.problem import Problem
from cbopt.suite.training import OPTIMIZERS, Trainer

# Each wrapper, with values for the options that have no default.
_WRAPPERS: dict[str, tuple[Callable[..., Any] | None, dict[str, Any]]] = {
    "backprop": (None, {}),
    "weight_decay": (None, {"weight_decay": 0.01}),
    "adamw": (None, {"b1": 0.9}),
    "lifelong": (None, {}),
    "continual_backprop": (cbopt.continual_backprop, {}),
    "redo": (cbopt.redo, {}),
    "shrink_and_perturb": (
        cbopt.shrink_and_perturb,
        {"shrink": 0.999, "noise_std": 1e-3, "every": 10},
    ),
    "l2_init": (cbopt.l2_init, {"strength": 1e-3}),
    "selective_reinit": (cbopt.selective_reinit, {"threshold": 1e-5}),
    "clip_weights": (cbopt.clip_weights, {"kappa": 3.0}),
    "reset_layers": (cbopt.reset_layers, {"keep": 0.5, "moments": "restart"}),
    "snr": (cbopt.snr, {}),
    "trac": (cbopt.trac, {}),
    "normalize_and_project": (cbopt.normalize_and_project, {}),
    "regularize_spectrum": (cbopt.regularize_spectrum, {}),
    "rewind": (cbopt.rewind, {}),
    "plastic": (cbopt.plastic, {}),
    "fresh": (None, {}),
}
NAMES = tuple(_WRAPPERS)
_NOT_OPTIONS = {
    "axis_name",
    "inner",
    "units",
    "key",
    "fresh",
    "initial",
    "mask",
    "fan_in",
    "matrices",
    "at",
}


@dataclasses.dataclass(frozen=True)
class Method:
    """A wrapper and its options. Those that the inner optimizer takes go to it."""

    name: str
    optimizer: str
    options: tuple[tuple[str, Any], ...]

    def __call__(
        self, problem: Problem, key: jax.Array, **numbers: jax.Array
    ) -> optax.GradientTransformation:
        options, wrapper = dict(self.options) | numbers, _WRAPPERS[self.name][0]
        if self.optimizer == "lifelong":
            inner = cbopt.lifelong(delay=options.pop("delay"), factor=problem.schedule(1.0))
        else:
            rate = problem.schedule(options.pop("learning_rate"))
            own = {name: options.pop(name) for name in ("weight_decay", "b1") if name in options}
            inner = OPTIMIZERS[self.optimizer](rate, **own)
        inner = problem.clipped(inner)
        if wrapper is None:
            return inner
        if self.name == "reset_layers":
            options = {"every": problem.steps, "fresh": problem.network.init} | options
        takes = inspect.signature(wrapper).parameters
        if not problem.gives_activations and self.name == "continual_backprop":
            options = {"utility": "gradient"} | options
        if "matrices" in takes:
            options["matrices"] = _matrices(problem.network)
        units = problem.network.units()
        context = {name: x for name, x in {"units": units, "key": key}.items() if name in takes}
        return wrapper(inner, **context, **options)

    def trainer(self, problem: Problem, seeds: Sequence[int], **numbers: float) -> Trainer:
        """`numbers` override options without a new compilation."""
        return Trainer(problem, self, seeds, numbers, renews=self.name == "fresh")


def _matrices(network: Network) -> dict[str, cbopt.Matrix]:
    params = jax.eval_shape(network.init, jax.random.key(0))
    return cbopt.find_matrices(lambda *x: network.apply(*x)[0], params, network.example())


def parse(
    label: str, optimizer: str, learning_rate: float, weight_decay: float = 0.0, delay: int = 0
) -> Method:
    name, _, settings = label.partition(":")
    name, *around = name.split("+")
    if name not in _WRAPPERS:
        raise InputError(f"--methods: there is no {name!r}; choose from {', '.join(NAMES)}")
    wrapper, defaults = _WRAPPERS[name]
    if around and (around != ["lifelong"] or not wrapper):
        raise InputError(f"--methods {label}: only a cure goes around lifelong, as redo+lifelong")
    own = set(inspect.signature(wrapper).parameters) - _NOT_OPTIONS if wrapper else set()
    inner = {"learning_rate": learning_rate, "weight_decay": weight_decay}
    if "lifelong" in (name, *around):
        optimizer, inner = "lifelong", {"delay": delay}
    optimizer = "adam" if name == "adamw" else optimizer
    known = sorted(own | {*inner, *defaults})
    given = {}
    for setting in filter(None, settings.split(",")):
        option, _, text = setting.partition("=")
        if option not in known or not text:
            raise InputError(
                f"--methods {label}: expected option=value with one of {', '.join(known)}; "
                f"got {setting!r}"
            )
        given[option] = _value(text)
    if "fraction" in given:
        defaults = {}
    return Method(name, optimizer, tuple((inner | defaults | given).items()))


def _value(text: str) -> Any:
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)
