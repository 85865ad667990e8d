"""100 steps in float64, against optax and against the published rules written out in numpy."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cbopt
from tests.contract import ROUTES
from tests.optimizers.cases import run

STEPS = 100
examples = settings(max_examples=3, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)


class Problem:
    """A random parameter, gradients and hyperparameters."""

    def __init__(self, seed, rank=None):
        rng = np.random.default_rng(seed)
        self.param = rng.normal(size=rng.integers(2, 7, rng.integers(4) if rank is None else rank))
        self.gradients = [rng.normal(size=self.param.shape) for _ in range(STEPS)]
        self.rate, self.decay, self.eps = 10 ** rng.uniform([-3, -3, -8], [-1, -1, -3])
        self.b1, self.b2, self.b3 = rng.uniform(0.5, 0.999, 3)

    def assert_reaches(self, tx, expected, tolerance=1e-9):
        for route in ROUTES.values():
            with jax.enable_x64(True):
                actual, _ = run(tx, self.param, self.gradients, route)
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


SAME_IN_OPTAX = {
    "sgd": lambda p: (cbopt.sgd(p.rate), optax.sgd(p.rate)),
    "nesterov": lambda p: (cbopt.sgd(p.rate, p.b1, True), optax.sgd(p.rate, p.b1, True)),
    "adam": lambda p: [m.adam(p.rate, p.b1, p.b2, p.eps) for m in (cbopt, optax)],
    "adamw": lambda p: [
        m.adamw(lambda t: p.rate * 0.99 ** t.astype(float), p.b1, p.b2, p.eps, weight_decay=p.decay)
        for m in (cbopt, optax)
    ],
    "lion": lambda p: [m.lion(p.rate, p.b1, p.b2, weight_decay=p.decay) for m in (cbopt, optax)],
    "lamb": lambda p: [
        m.lamb(p.rate, p.b1, p.b2, p.eps, weight_decay=p.decay) for m in (cbopt, optax)
    ],
    "rmsprop": lambda p: (
        cbopt.rmsprop(p.rate, p.b2, p.eps, momentum=p.b1, centered=True),
        optax.rmsprop(p.rate, p.b2, p.eps, eps_in_sqrt=False, momentum=p.b1, centered=True),
    ),
}


@pytest.mark.parametrize("pair", SAME_IN_OPTAX.values(), ids=SAME_IN_OPTAX)
@settings(examples, max_examples=2)
@given(seeds)
def test_optax_agrees(pair, seed):
    p = Problem(seed)
    ours, theirs = pair(p)
    with jax.enable_x64(True):
        p.assert_reaches(ours, run(theirs, p.param, p.gradients)[0])


@examples
@given(seeds)
def test_optax_agrees_on_adafactor_for_a_matrix(seed):
    p = Problem(seed, rank=2)
    with jax.enable_x64(True):
        expected, _ = run(optax.adafactor(p.rate, min_dim_size_to_factor=0), p.param, p.gradients)
    # optax computes the decay of the factors in float32.
    p.assert_reaches(cbopt.adafactor(p.rate, relative_step=False), expected, tolerance=1e-6)


@pytest.mark.parametrize("no_prox", [False, True])
@examples
@given(seeds)
def test_adan(no_prox, seed):
    p = Problem(seed)
    x, m, d, n, previous = p.param, 0, 0, 0, p.gradients[0]
    for t, g in enumerate(p.gradients, 1):
        m = p.b1 * m + (1 - p.b1) * g
        d = p.b2 * d + (1 - p.b2) * (g - previous)
        n = p.b3 * n + (1 - p.b3) * (g + p.b2 * (g - previous)) ** 2
        u = (m / (1 - p.b1**t) + p.b2 * d / (1 - p.b2**t)) / (np.sqrt(n / (1 - p.b3**t)) + p.eps)
        shrink = p.rate * p.decay
        x = (1 - shrink) * x - p.rate * u if no_prox else (x - p.rate * u) / (1 + shrink)
        previous = g
    p.assert_reaches(
        cbopt.adan(p.rate, p.b1, p.b2, p.b3, p.eps, weight_decay=p.decay, no_prox=no_prox), x
    )


@examples
@given(seeds)
def test_lion(seed):
    p = Problem(seed)
    x, m = p.param, 0
    for g in p.gradients:
        x = (1 - p.rate * p.decay) * x - p.rate * np.sign(p.b1 * m + (1 - p.b1) * g)
        m = p.b2 * m + (1 - p.b2) * g
    p.assert_reaches(cbopt.lion(p.rate, p.b1, p.b2, weight_decay=p.decay), x)


@examples
@given(seeds)
def test_lamb(seed):
    p = Problem(seed)
    x, m, v = p.param, 0, 0
    for t, g in enumerate(p.gradients, 1):
        m, v = p.b1 * m + (1 - p.b1) * g, p.b2 * v + (1 - p.b2) * g**2
        u = m / (1 - p.b1**t) / (np.sqrt(v / (1 - p.b2**t)) + p.eps) + p.decay * x
        x = x - p.rate * np.linalg.norm(x) / np.linalg.norm(u) * u
    p.assert_reaches(cbopt.lamb(p.rate, p.b1, p.b2, p.eps, weight_decay=p.decay), x)


@examples
@given(seeds)
def test_cautious_adamw_with_amsgrad(seed):
    p = Problem(seed)
    x, m, v, highest = p.param, 0, 0, 0
    for t, g in enumerate(p.gradients, 1):
        m, v = p.b1 * m + (1 - p.b1) * g, p.b2 * v + (1 - p.b2) * g**2
        highest = np.maximum(highest, v)
        u = m / (1 - p.b1**t) / (np.sqrt(highest / (1 - p.b2**t)) + p.eps)
        x = x - p.rate * (u + p.decay * ((x >= 0) == (m >= 0)) * x)
    p.assert_reaches(
        cbopt.adamw(p.rate, p.b1, p.b2, p.eps, weight_decay=p.decay, amsgrad=True, cautious=True), x
    )


@examples
@given(seeds)
def test_adagrad(seed):
    p = Problem(seed)
    x, total = p.param, p.b1
    for taken, g in enumerate(p.gradients):
        g = g + p.decay * x
        total = total + g**2
        x = x - p.rate / (1 + taken * p.b2) * g / (np.sqrt(total) + p.eps)
    p.assert_reaches(
        cbopt.adagrad(
            p.rate, eps=p.eps, lr_decay=p.b2, initial_accumulator_value=p.b1, weight_decay=p.decay
        ),
        x,
    )


@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
@pytest.mark.parametrize(("layout", "rank"), [("in_out", 2), ("in_out", 4), ("out_in", 3)])
@settings(examples, max_examples=2)
@given(seeds)
def test_muon(scaling, layout, rank, seed):
    p = Problem(seed, rank)
    x, buffer = p.param, None
    outputs = x.shape[-1 if layout == "in_out" else 0]
    inputs = x.size // outputs
    k = (
        np.sqrt(max(1, outputs / inputs))
        if scaling == "original"
        else 0.2 * np.sqrt(max(inputs, outputs))
    )
    for g in p.gradients:
        buffer = g if buffer is None else p.b1 * buffer + p.b2 * g
        matrix = (g + p.b1 * buffer).reshape((-1, outputs) if layout == "in_out" else (outputs, -1))
        # Newton-Schulz keeps the singular vectors, and maps each singular value by its quintic.
        left, s, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        x = (1 - p.rate * p.decay) * x - p.rate * k * (left * s @ right).reshape(x.shape)
    p.assert_reaches(
        cbopt.muon(
            p.rate,
            momentum=p.b1,
            dampening=1 - p.b2,
            weight_decay=p.decay,
            scaling=scaling,
            layout=layout,
        ),
        x,
    )
