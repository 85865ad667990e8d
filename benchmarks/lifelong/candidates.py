"""The optimizers that are compared. Each is a `Build`, whose tuned numbers come by keyword."""

import functools
from unittest import mock

import optax

import cbopt
from cbopt.optimizers.lifelong import optimizer
from cbopt.optimizers.lifelong.rule import Constants


def _clipped(make):
    @functools.wraps(make)
    def build(problem, key, **numbers):
        return optax.with_extra_args_support(problem.clipped(make(**numbers)))

    return build


@_clipped
def adamw(rate, decay, b1):
    return optax.adamw(rate, b1=b1, weight_decay=decay)


@_clipped
def sgd(rate, decay):
    return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate))


@_clipped
def muon(rate, decay):
    return optax.contrib.muon(rate, weight_decay=decay, adam_weight_decay=decay)


@_clipped
def cocob():
    return optax.contrib.cocob()


@_clipped
def prodigy():
    return optax.contrib.prodigy()


@_clipped
def lifelong(delay=0):
    return cbopt.lifelong(delay=delay)


def with_continual_backprop(problem, key):
    return cbopt.continual_backprop(lifelong(problem, key), problem.network.units(), key=key)


def _without(part, mask=None, **constants):
    def make():
        return optimizer.with_constants(Constants(**constants), mask=mask)

    make.__name__ = f"without {part}"
    return _clipped(make)


def without_learning(problem, key):
    tx = cbopt.lifelong()

    def update(*args, **extra):
        with mock.patch.object(optimizer, "speed", lambda _, age: 0 * age):
            return tx.update(*args, **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


ADAMW, WITHOUT_MOMENTUM = "AdamW", "AdamW, b1=0"
# Each with its fixed numbers, and the decays that it may choose from.
TUNED = {
    ADAMW: (adamw, {"b1": 0.9}, (0.0, 0.1, 1.0)),
    WITHOUT_MOMENTUM: (adamw, {"b1": 0.0}, (0.0, 0.1, 1.0)),
    "SGD": (sgd, {}, (0.0, 0.001, 0.01, 0.1)),
    "Muon": (muon, {}, (0.0, 0.1, 1.0)),
}
UNTUNED = {"COCOB": cocob, "Prodigy": prodigy}
PARTS = [
    _without("directions", rank=0),
    without_learning,
    _without("growth of the scale", push=1e3),
    _without("weight decay", mask=False),
    _without("the hold", hold=0.0),
    _without("the surge", surge=0.0),
    _without("a largest step", largest=1.0),
    _without("a long memory", long=100.0),
    _without("a short memory", short=1000.0),
    _without("forgetting the start", youth=1.0),
]
