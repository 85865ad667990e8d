"""100 steps in float64 against torch.optim, on random shapes and hyperparameters."""

import jax
import numpy as np
import pytest

import cbopt
from tests.optimizers.cases import run
from tests.optimizers.test_rules import Problem

pytestmark = pytest.mark.peers


def adam(name, amsgrad):
    return lambda p: (
        getattr(cbopt, name.lower())(
            p.rate, p.b1, p.b2, p.eps, weight_decay=p.decay, amsgrad=amsgrad
        ),
        name,
        {"betas": (p.b1, p.b2), "eps": p.eps, "amsgrad": amsgrad},
    )


def alike(name, options):
    """A case whose arguments have the same names in both libraries."""
    return lambda p: (
        getattr(cbopt, name.lower())(p.rate, weight_decay=p.decay, **options(p)),
        name,
        options(p),
    )


CASES = {
    "sgd": alike("SGD", lambda p: {}),
    "dampening": alike("SGD", lambda p: {"momentum": p.b1, "dampening": 1 - p.b2}),
    "nesterov": alike("SGD", lambda p: {"momentum": p.b1, "nesterov": True}),
    "adagrad": alike(
        "Adagrad", lambda p: {"eps": p.eps, "lr_decay": p.b1, "initial_accumulator_value": p.b2}
    ),
    "adam": adam("Adam", False),
    "adam-amsgrad": adam("Adam", True),
    "adamw": adam("AdamW", False),
    "adamw-amsgrad": adam("AdamW", True),
    "rmsprop": alike("RMSprop", lambda p: {}),
    "rmsprop-centered": lambda p: (
        cbopt.rmsprop(p.rate, p.b2, p.eps, momentum=p.b1, centered=True, weight_decay=p.decay),
        "RMSprop",
        {"alpha": p.b2, "eps": p.eps, "momentum": p.b1, "centered": True},
    ),
    "adafactor": lambda p: (
        cbopt.adafactor(
            10 * p.rate, decay_rate=-p.b1, clip_threshold=1 / p.b2, weight_decay=p.decay
        ),
        "Adafactor",
        {"lr": 10 * p.rate, "beta2_decay": -p.b1, "d": 1 / p.b2},
    ),
}


def in_torch(p, name, options):
    import torch

    param = torch.tensor(p.param)
    optimizer = getattr(torch.optim, name)(
        [param], **{"lr": p.rate, "weight_decay": p.decay, **options}
    )
    for grad in p.gradients:
        param.grad = torch.tensor(grad)
        optimizer.step()
    return param.numpy()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_torch_agrees(case, seed):
    p = Problem(seed, rank=seed % 4)
    ours, name, options = case(p)
    p.assert_reaches(ours, in_torch(p, name, options))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scaling", ["original", "match_rms_adamw"])
def test_muon(scaling, seed):
    p = Problem(seed, rank=2)
    expected = in_torch(p, "Muon", {"momentum": p.b1, "adjust_lr_fn": scaling})
    tx = cbopt.muon(p.rate, momentum=p.b1, weight_decay=p.decay, scaling=scaling, layout="out_in")
    with jax.enable_x64(True):
        actual = np.asarray(run(tx, p.param, p.gradients)[0])
    # torch iterates in bfloat16, which keeps two to three digits of each step.
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected - p.param)


@pytest.mark.parametrize("max_iter", [None, 20])
@pytest.mark.parametrize("seed", range(4))
def test_lbfgs(seed, max_iter):
    import torch

    rng = np.random.default_rng(seed)
    start, scales = rng.normal(size=(5, 3)), rng.uniform(0.1, 3, (5, 3))
    rate, memory = rng.uniform(0.02, 0.08), int(rng.integers(1, 8))

    def loss(x, scales):
        return (0.1 * x**4 + scales * x**2).sum()

    theirs = torch.tensor(start, requires_grad=True)
    single = {"max_iter": 1, "tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS([theirs], rate, history_size=memory, **{} if max_iter else single)

    def closure():
        optimizer.zero_grad()
        (value := loss(theirs, torch.tensor(scales))).backward()
        return value

    def step(x, state):
        extra = {"value": loss(x, scales), "value_fn": lambda x: loss(x, scales)}
        return cbopt.step(tx, x, state, jax.grad(loss)(x, scales), **extra)

    tx = cbopt.lbfgs(rate, memory_size=memory, linesearch=False, max_iter=max_iter)
    with jax.enable_x64(True):
        step, ours, state = jax.jit(step), start, tx.init(start)
        for _ in range(100 // (max_iter or 1)):
            optimizer.step(closure)
            ours, state = step(ours, state)
    np.testing.assert_allclose(ours, theirs.detach(), rtol=1e-9, atol=1e-9)
