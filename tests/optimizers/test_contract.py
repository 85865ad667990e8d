"""Every optimizer keeps the contract of tests/contract.py."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import cbopt
from tests import contract
from tests.optimizers.cases import ALL, layer


def loss(params):
    return sum(jnp.sum(jnp.square(x - 1)) for x in jax.tree.leaves(params))


CASES = {name: (make(0.01), {"unknown": 1}) for name, make in ALL.items()}
CASES["by_path"] = (cbopt.by_path({"*": cbopt.adafactor(), "*bias": optax.adam(0.01)}), {})
FOR_EQUINOX = CASES | {"muon": (cbopt.muon(0.01, layout="out_in"), {})}
# The rules share one driver, and the others do without it.
KINDS = ("adamw", "lbfgs", "lifelong", "by_path")


def each_kind(cases):
    """One rule runs in every test, and the other kinds among the slow ones."""
    marks = dict.fromkeys(KINDS, pytest.mark.slow) | {"adamw": ()}
    return pytest.mark.parametrize(
        ("tx", "extra"),
        [pytest.param(*x, id=n, marks=marks.get(n, pytest.mark.sweep)) for n, x in cases.items()],
    )


@each_kind(CASES)
@pytest.mark.parametrize("check", contract.CHECKS)
def test_contract(check, tx, extra):
    check(tx, layer(), **extra)


@pytest.mark.slow
@pytest.mark.parametrize(("tx", "extra"), CASES.values(), ids=CASES)
def test_each_state_is_a_carry(tx, extra):
    contract.check_scan_carry(tx, layer(), **extra)


@pytest.mark.slow
@pytest.mark.parametrize(
    "check", [contract.check_scan_carry, contract.check_checkpoint, contract.check_export]
)
def test_line_search(check):
    check(cbopt.lbfgs(), layer(), value=1e3, value_fn=loss, unknown=1)


@each_kind(CASES)
def test_nnx(tx, extra):
    contract.check_nnx(tx, nnx.Linear(4, 6, rngs=nnx.Rngs(0)), **extra)


@each_kind(FOR_EQUINOX)
def test_equinox(tx, extra):
    contract.check_equinox(tx, eqx.nn.MLP(4, 2, 6, 0, key=jax.random.key(0)), **extra)
