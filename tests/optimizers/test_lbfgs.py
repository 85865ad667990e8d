"""L-BFGS: its direction, its line search, and its behaviour past convergence."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import cbopt
from tests.optimizers.cases import run


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def minimise(loss, params, steps, evaluate=None, **keywords):
    tx = cbopt.lbfgs()

    def body(carry, _):
        params, state = carry
        if evaluate is None:
            value, grad = jax.value_and_grad(loss)(params, **keywords)
        else:
            value, grad = evaluate(params, state=state)
        extra = dict(keywords, value=value, grad=grad, value_fn=loss, unknown=None)
        return cbopt.step(tx, params, state, grad, **extra), value

    return jax.lax.scan(body, (params, tx.init(params)), length=steps)


@pytest.mark.parametrize("x64", [False, True])
def test_converges_and_stays(x64):
    with jax.enable_x64(x64):
        (x, state), losses = minimise(
            rosenbrock, jnp.zeros(6), 300, optax.value_and_grad_from_state(rosenbrock)
        )
        np.testing.assert_allclose(x, 1, atol=1e-7 if x64 else 1e-4)
        assert np.all(np.diff(losses) <= 0)
        chex.assert_tree_all_finite(state)


def test_half_parameters_with_a_float32_loss_and_its_keywords():
    def loss(x, target):
        return jnp.sum((x.astype(jnp.float32) - target) ** 2)

    (x, _), _ = minimise(loss, jnp.zeros(2, jnp.bfloat16), 20, target=jnp.array([3.0, -1.5]))
    assert x.dtype == jnp.bfloat16 and x.tolist() == [3, -1.5]


def test_stays_at_a_minimum():
    (x, state), _ = minimise(rosenbrock, jnp.ones(3), 3)
    assert x.tolist() == [1, 1, 1]
    chex.assert_tree_all_finite(state)


def test_direction_is_that_of_the_dense_bfgs_matrix():
    rng = np.random.default_rng(0)
    hessian, x = np.diag(rng.uniform(1, 5, 4)), rng.normal(size=4)
    points, gradients = [], []
    for _ in range(8):
        points.append(x)
        gradients.append(hessian @ x)
        pairs = list(zip(np.diff(points, axis=0), np.diff(gradients, axis=0), strict=True))[-3:]
        if pairs:
            s, y = pairs[-1]
            inverse = np.eye(4) * (y @ s) / (y @ y)
        else:
            inverse = np.eye(4) * min(1, 1 / np.abs(gradients[0]).sum())
        for s, y in pairs:
            v = np.eye(4) - np.outer(y, s) / (y @ s)
            inverse = v.T @ inverse @ v + np.outer(s, s) / (y @ s)
        x = x - 0.3 * inverse @ gradients[-1]
    with jax.enable_x64(True):
        actual, _ = run(cbopt.lbfgs(0.3, memory_size=3, linesearch=False), points[0], gradients)
    np.testing.assert_allclose(actual, x, rtol=1e-9)


def test_a_none_gradient_freezes_its_leaf():
    params = [jnp.ones(2), jnp.ones(2)]
    tx = cbopt.lbfgs(0.5, linesearch=False)
    moved, state = run(tx, params, [params])
    new, _ = cbopt.step(tx, moved, state, [None, moved[1]])
    assert np.array_equal(new[0], moved[0]) and np.all(new[1] < moved[1])


def test_the_line_search_asks_for_the_loss():
    tx, x = cbopt.lbfgs(), jnp.ones(2)
    with pytest.raises(ValueError, match="pass value= and value_fn="):
        tx.update(x, tx.init(x), x)


SCALES = jnp.array([1.0, 3.0, 0.2, 7.0])


def quartic(x):
    return jnp.sum(0.1 * x**4 + SCALES * x**2)


def one_update(**options):
    tx, x = cbopt.lbfgs(0.05, linesearch=False, **options), jnp.ones(4)
    return cbopt.step(tx, x, tx.init(x), jax.grad(quartic)(x), value=quartic(x), value_fn=quartic)[
        0
    ]


def test_the_inner_loop_is_single_iterations_until_a_limit_stops_it():
    tx, path = cbopt.lbfgs(0.05, linesearch=False), [jnp.ones(4)]
    step, state = jax.jit(lambda x, s: cbopt.step(tx, x, s, jax.grad(quartic)(x))), tx.init(path[0])
    for _ in range(8):
        x, state = step(path[-1], state)
        path.append(x)
    steepest = float(jnp.abs(jax.grad(quartic)(path[5])).max())
    for options, iterations in (
        ({"max_iter": 8}, 8),
        ({"max_iter": 8, "max_eval": 4}, 3),  # the caller's evaluation is the first
        ({"max_iter": 8, "tolerance_grad": 1.001 * steepest}, 5),
        ({"max_iter": 8, "tolerance_change": 0.5}, 1),
        ({"max_iter": 8, "tolerance_grad": 100.0}, 0),
    ):
        np.testing.assert_allclose(one_update(**options), path[iterations], rtol=1e-4)


def test_one_update_with_many_iterations_and_a_line_search_converges():
    tx, x = cbopt.lbfgs(max_iter=200, max_eval=1000), jnp.zeros(4)
    value, grad = jax.value_and_grad(rosenbrock)(x)
    x, _ = cbopt.step(tx, x, tx.init(x), grad, value=value, value_fn=rosenbrock)
    np.testing.assert_allclose(x, 1, atol=1e-3)
