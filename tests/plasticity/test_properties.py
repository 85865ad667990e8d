"""What must hold for any wiring: blocks, repeats, spans, stacks, and groups that cross."""

import chex
import hypothesis
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import cbopt
from cbopt import Axis, Units
from tests.plasticity import reference
from tests.plasticity.networks import ROUTES, eager, noise_like, resets, stepper


@st.composite
def wirings(draw):
    """A chain of tensors. Each has an axis for the group before it and one for the group after."""
    sizes = draw(st.lists(st.integers(2, 5), min_size=1, max_size=2))
    stack = tuple(draw(st.lists(st.integers(1, 3), max_size=2)))
    shapes, axes = {"bystander": (3, 2)}, {}
    for index in range(len(sizes) + 1):
        order = draw(st.permutations(range(len(stack) + 2)))
        shape = dict(zip(order, (2, 2, *stack), strict=True))
        for axis, role, group in ((order[0], "outgoing", index - 1), (order[1], "incoming", index)):
            if 0 <= group < len(sizes):
                block, repeats, start, after = (draw(st.integers(n, 2)) for n in (1, 1, 0, 0))
                stop = start + block * repeats * sizes[group]
                shape[axis] = stop + after
                signed = axis - len(order) * draw(st.booleans())
                axes[group, role] = Axis(
                    f"w{index}", signed, block=block, start=start, stop=stop, stack=order[2:]
                )
        shapes[f"w{index}"] = tuple(shape[axis] for axis in sorted(shape))
    units = {}
    for group, size in enumerate(sizes):
        shapes[f"b{group}"] = (*stack, size)
        bias = Axis(f"b{group}", -1, stack=range(len(stack)))
        units[f"g{group}"] = Units(
            [axes[group, "incoming"]], [axes[group, "outgoing"]], [bias], size
        )
    return {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}, units, stack


def check(wiring, rate, maturity, every, cap):
    zeros, units, stack = wiring
    rng = np.random.default_rng(0)
    params, inner = noise_like(zeros, rng), optax.adam(0.01)
    options = {"maturity_steps": maturity, "replace_every": every, "max_replacements": cap}
    tx = eager(inner, units, replacement_rate=rate, utility_decay=0.0, **options)
    by_update, by_step, plain_step = *(stepper(tx, route) for route in ROUTES), stepper(inner)
    state = tx.init(params)
    ages = {name: np.zeros((*stack, group.size), int) for name, group in units.items()}
    owed = {name: np.zeros(stack) for name in units}
    for count in range(1, 13):
        grads = noise_like(zeros, rng)
        hidden = {name: rng.uniform(size=age.shape) for name, age in ages.items()}
        stats = {n: cbopt.activation_stats(h, stack=range(len(stack))) for n, h in hidden.items()}
        plain, plain_state = plain_step(params, state.inner_state, grads)
        other = by_update(params, state, grads, activations=stats)
        params, state = by_step(params, state, grads, activations=stats)
        chex.assert_trees_all_close(other, (params, state), atol=1e-6, rtol=1e-5)

        chosen = {name: np.asarray(mask) for name, mask in resets(state).items()}
        drawn, zeroed = reference.reset_entries(units, params, chosen)
        for path in params:
            new, reset = np.asarray(params[path]), drawn[path] | zeroed[path]
            assert not new[zeroed[path]].any()
            assert not np.asarray(other[0][path])[zeroed[path]].any()
            assert (new != plain[path])[drawn[path]].all()
            np.testing.assert_allclose(new[~reset], plain[path][~reset], atol=1e-6)
            expected_mu = np.where(reset, 0, plain_state[0].mu[path])
            np.testing.assert_allclose(state.inner_state[0].mu[path], expected_mu, atol=1e-7)

        for name, group in units.items():
            ages[name] += 1
            (outgoing,) = group.outgoing
            weights = np.abs(plain[outgoing.path])
            for copy in np.ndindex(stack):
                mature, expected = np.flatnonzero(ages[name][copy] >= maturity), []
                if count % every == 0:
                    owed[name][copy] += rate * len(mature) * every
                    score = hidden[name][copy] * [
                        weights[
                            reference.unit_entries(outgoing, weights.shape, group.size, copy, j)
                        ].sum()
                        for j in range(group.size)
                    ]
                    expected = sorted(mature, key=score.__getitem__)[: int(owed[name][copy])][:cap]
                    owed[name][copy] %= 1
                assert np.flatnonzero(chosen[name][copy]).tolist() == sorted(expected)
            ages[name][chosen[name]] = 0
            np.testing.assert_array_equal(state.groups[name].budget, owed[name])
    return sum(group.replacements for group in cbopt.report(state).values())


@pytest.mark.slow
def test_a_wiring_with_every_feature():
    """Spelled out, since the first examples that hypothesis draws are its simplest."""
    shapes = {"w0": (14, 2, 2), "w1": (2, 7, 9), "w2": (8, 2, 2), "b0": (2, 3), "b1": (2, 4)}
    first = Axis("w0", 0, block=2, start=1, stop=13, stack=(2,)), Axis("w1", 1, stop=6, stack=(0,))
    second = Axis("w1", -1, start=1, stack=(0,)), Axis("w2", 0, block=2, stack=(1,))
    units = {
        "g0": Units(*first, Axis("b0", 1, stack=(0,)), 3),
        "g1": Units(*second, Axis("b1", 1, stack=(0,)), 4),
    }
    zeros = {path: np.zeros(shape, np.float32) for path, shape in shapes.items()}
    assert check((zeros, units, (2,)), rate=3 / 16, maturity=2, every=2, cap=None) > 20


@pytest.mark.sweep
def test_random_wirings():
    @hypothesis.settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @hypothesis.given(
        wirings(),
        st.sampled_from([1 / 8, 3 / 16, 3 / 4]),
        st.integers(1, 4),
        st.integers(1, 3),
        st.sampled_from([None, 1, 2]),
    )
    def holds(wiring, rate, maturity, every, cap):
        check(wiring, rate, maturity, every, cap)

    holds()
