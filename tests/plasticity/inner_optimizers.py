"""Every optimizer that optax or cbopt exports, and optax's ways of nesting them."""

import inspect
import re

import optax

import cbopt

LR = 0.01
_ADAM = optax.adam(LR)
_LABELS = {"w0": "a", "b0": "b", "w1": "b", "b1": "a"}
# Parts of optimizers, and wrappers, which need arguments of their own.
_NOT_OPTIMIZERS = re.compile(
    r"_.*|scale.*|.*clip.*|add_.*|apply_.*|centralize|.*chain|conditionally_.*|differentially_.*|"
    r"ema|flatten|freeze|identity|inject_.*|keep_.*|lookahead|masked|measure_.*|mechanize|"
    r"multi_transform|normalize.*|partition|reduce_on_plateau|sam|schedule_free|selective_.*|"
    r"set_to_zero|snapshot|split_.*|stateless.*|trace|with_.*|zero_nans|dpsgd"
)


def _exported(module):
    for name, function in inspect.getmembers(module, inspect.isfunction):
        signature = inspect.signature(function)
        is_optimizer = "learning_rate" in signature.parameters or "Transformation" in str(
            signature.return_annotation
        )
        if is_optimizer and not _NOT_OPTIMIZERS.fullmatch(name):
            values = {"learning_rate": LR, "key": 0}
            options = {k: v for k, v in values.items() if k in signature.parameters}
            yield f"{module.__name__}.{name}", lambda f=function, o=options: f(**o)


_CBOPT = "sgd adagrad adam adamw adan rmsprop lion lamb adafactor muon lbfgs"
OPTIMIZERS = {
    **dict(_exported(optax)),
    **dict(_exported(optax.contrib)),
    **{f"cbopt.{name}": lambda name=name: getattr(cbopt, name)(LR) for name in _CBOPT.split()},
    "cbopt.lifelong": cbopt.lifelong,
    "cbopt.sgd, momentum": lambda: cbopt.sgd(LR, 0.9),
    "cbopt.adam, amsgrad": lambda: cbopt.adam(LR, amsgrad=True),
    "cbopt.rmsprop, centered": lambda: cbopt.rmsprop(LR, momentum=0.9, centered=True),
    "cbopt.by_path": lambda: cbopt.by_path({"*": cbopt.adam(LR), "b*": optax.sgd(LR, 0.9)}),
    "cbopt.l2_init": lambda: cbopt.l2_init(_ADAM, strength=0.1),
    "optax.adafactor, factored": lambda: optax.adafactor(
        LR, min_dim_size_to_factor=0, momentum=0.9
    ),
    "optax.rmsprop, centered": lambda: optax.rmsprop(LR, centered=True, bias_correction=True),
    "optax.chain": lambda: optax.chain(optax.clip(1.0), optax.chain(_ADAM, optax.ema(0.5))),
    "optax.named_chain": lambda: optax.named_chain(("w0", optax.zero_nans()), ("adam", _ADAM)),
    "optax.partition": lambda: optax.partition({"a": _ADAM, "b": optax.sgd(LR, 0.9)}, _LABELS),
    "optax.masked": lambda: optax.masked(_ADAM, {k: v == "a" for k, v in _LABELS.items()}),
    "optax.inject_hyperparams": lambda: optax.inject_hyperparams(optax.adam)(LR),
    "optax.apply_if_finite": lambda: optax.apply_if_finite(_ADAM, 3),
    "optax.MultiSteps": lambda: optax.MultiSteps(_ADAM, 3),
    "optax.flatten": lambda: optax.flatten(_ADAM),
    "optax.lookahead": lambda: optax.lookahead(_ADAM, 2, 0.5),
    "optax.contrib.dpsgd": lambda: optax.contrib.dpsgd(LR, 1.0, 0.0, key=0, momentum=0.9),
    "optax.contrib.mechanize": lambda: optax.contrib.mechanize(_ADAM, weight_decay=0.0),
    "optax.contrib.sam": lambda: optax.contrib.sam(_ADAM, optax.sgd(LR)),
    "optax.contrib.schedule_free": lambda: optax.contrib.schedule_free(optax.adam(LR, b1=0), LR),
}
REFUSED = ("optax.contrib.galore", "optax.flatten", "optax.lookahead")
