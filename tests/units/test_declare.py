"""`Axis`, `Units`, `resolve` and `activation_stats`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cbopt import Axis, Units, activation_stats
from cbopt.units.layout import resolve

A, B = Axis("a", 1), Axis("b", 0)
PARAMS = {
    "a": np.ones((3, 4)),
    "b": np.ones((8, 3)),
    "steps": np.ones(4, int),
    "empty": np.ones((0, 4)),
    "stacked": np.ones((2, 4, 3)),
}


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Axis(("a", "kernel"), 0), "keys joined by '/'"),
        (lambda: Axis("a", 0.0), "must be integers"),
        (lambda: Axis("a", 0, block=0), "block must be an integer of at least 1"),
        (lambda: Axis("a", 0, start=-1), "start must be"),
        (lambda: Axis("a", 0, start=2, stop=2), "stop must be an integer of at least 3"),
        (lambda: Axis("a", 0, init=0.0), "must be a function"),
        (lambda: Units([], [B]), "incoming is empty"),
        (lambda: Units([A], ["b"]), "outgoing must be a list of cbopt.Axis"),
        (lambda: Units([A], [B], size=0), "size must be"),
    ],
)
def test_bad_declarations(declare, message):
    with pytest.raises(ValueError, match=message):
        declare()


@pytest.mark.parametrize(
    ("units", "message"),
    [
        ({}, "non-empty mapping"),
        ({"a.b": Units([A], [B])}, "without dots"),
        ({"g": [A, B]}, "must be a cbopt.Units"),
        ({"g": Units([Axis("stack", 0)], [B])}, "nearest paths are 'stacked'"),
        ({"g": Units([Axis("a", 2)], [B])}, "no axis 2"),
        ({"g": Units([Axis("a", 1, stack=-1)], [B])}, "only once"),
        ({"g": Units([Axis("a", 1, stop=5)], [B])}, "no span"),
        ({"g": Units([Axis("a", 0)], [B])}, "no multiple"),
        ({"g": Units([Axis("steps", 0)], [B])}, "real floats"),
        ({"g": Units([Axis("empty", 1)], [B])}, "is empty"),
        ({"g": Units([Axis("stacked", 1, stack=0)], [B])}, "stack axes of the same lengths"),
        ({"g": Units([A], [Axis("a", -1)])}, "tied weights"),
    ],
)
def test_declarations_that_do_not_fit_the_parameters(units, message):
    with pytest.raises(ValueError, match=message):
        resolve(units, PARAMS)


def test_size_defaults_to_the_least_span():
    units = {"g": Units([A], [B]), "pairs": Units([Axis("a", -1, block=2)], [B])}
    groups = resolve(units, PARAMS)
    assert [(g.shape, g.outgoing[0].repeats) for g in groups.values()] == [((4,), 2), ((2,), 4)]


def test_statistics_with_blocks_a_stack_and_a_mask():
    rng = np.random.default_rng(0)
    h, mask = rng.integers(-2, 3, (12, 5, 2)), rng.random((1, 5, 2)) < 0.7
    expected = np.zeros((5, 2, 3))
    for (entry, example, copy), x in np.ndenumerate(h):
        if mask[0, example, copy]:
            expected[:, copy, entry // 2 % 3] += [1, x, abs(x), x * x, x != 0]
    stats = activation_stats(h, 0, mask, block=2, size=3, stack=(2,))
    np.testing.assert_array_equal(stats, expected)


def test_statistics_of_parts_add_up_and_carry_no_gradient():
    h = jnp.arange(12.0).reshape(4, 3) - 5
    parts = optax.tree.add(activation_stats(h[:1]), activation_stats(h[1:]))
    np.testing.assert_array_equal(parts, activation_stats(h))
    assert not jax.grad(lambda h: activation_stats(h).sum.sum())(h).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axis": 2}, "different axes"),
        ({"stack": (1,)}, "different axes"),
        ({"block": 3}, "no multiple"),
        ({"where": np.ones(4)}, "same rank"),
    ],
)
def test_bad_statistics_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        activation_stats(np.ones((4, 4)), **options)
