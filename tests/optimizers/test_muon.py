"""Which parameters Muon takes, and how it reads them."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.contract import assert_close, random_like
from tests.optimizers.cases import run

SHAPES = {
    "scalar": (),
    "bias": (4,),
    "conv_bias": (4, 1, 1),
    "Embed": (9, 4),
    "head": (4, 3),
    "conv": (3, 3, 2, 4),
}
PARAMS = random_like({name: np.zeros(shape, np.float32) for name, shape in SHAPES.items()})


@pytest.mark.parametrize(
    ("adamw_paths", "expected"),
    [(None, {"head", "conv"}), ("head", {"Embed", "conv"}), ((), {"Embed", "head", "conv"})],
)
def test_routing(adamw_paths, expected):
    state = cbopt.muon(0.1, layout="out_in", adamw_paths=adamw_paths).init(PARAMS)
    assert {name for name, x in state.trace.items() if x is not None} == expected
    assert {name for name, x in state.nu.items() if x is None} == expected


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="'haed' matches no parameter"):
        cbopt.muon(0.1, adamw_paths="haed").init(PARAMS)


def test_the_other_parameters_get_adamw():
    gradients = [random_like(PARAMS, seed) for seed in range(3)]
    tx = cbopt.muon(0.1, weight_decay=0.2, adamw_learning_rate=lambda t: 0.01, adamw_b2=0.9)
    actual, _ = run(tx, PARAMS, gradients)
    expected, _ = run(optax.adamw(0.01, b2=0.9, weight_decay=0.2), PARAMS, gradients)
    for name in ("scalar", "bias", "conv_bias", "Embed"):
        assert_close(actual[name], expected[name])


def test_the_layouts_are_transposes():
    x = PARAMS["Embed"]
    flax, _ = run(cbopt.muon(0.1), x, [x])
    equinox, _ = run(cbopt.muon(0.1, layout="out_in"), x.T, [x.T])
    assert_close(flax, equinox.T)


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 5)])
def test_stacked_layers_step_as_separate_ones(shape):
    x = random_like(jnp.zeros(shape))
    stacked, _ = run(cbopt.muon(0.1, stack_axes=1), x, [x])
    assert_close(list(stacked), run(cbopt.muon(0.1), list(x), [list(x)])[0])
