"""The memory is a uniform sample, and replays uniformly from it."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import cbopt
from tests import contract
from tests.marks import few

KEY = jax.random.key(0)


def numbered(ids):
    return {"id": ids, "pair": (jnp.stack([ids, -ids], -1).astype(jnp.float32),)}


def run(key, stream, capacity, replayed=None):
    memory = cbopt.reservoir(numbered(stream[0]), capacity=capacity, key=key)
    return jax.lax.scan(lambda m, ids: m.mix(numbered(ids), replayed)[::-1], memory, stream)


def over_seeds(seeds, *arguments, **options):
    return jax.jit(jax.vmap(lambda k: run(k, *arguments, **options)))(jax.random.split(KEY, seeds))


@pytest.mark.parametrize(("capacity", "size"), few([(10, 4), (3, 20)]))
def test_every_example_is_equally_likely_to_be_kept_and_replayed(capacity, size):
    memory, mixed = over_seeds(4000, jnp.arange(1, 41).reshape(-1, size), capacity, 1)
    kept, replayed = np.asarray(memory.examples["id"]), np.asarray(mixed["id"][:, :, -1])
    assert kept.min() > 0 < replayed.min() and (np.diff(np.sort(kept)) > 0).all()
    assert stats.chisquare(np.bincount(kept.ravel())[1:]).pvalue > 1e-3
    old = np.bincount(replayed[:, -1], minlength=41)[1 : 41 - size]
    assert stats.chisquare(old).pvalue > 1e-3
    # Only where the last batch has taken every slot is there nothing old to replay.
    np.testing.assert_array_equal(replayed[:, -1] > 40 - size, kept.min(1) > 40 - size)
    for batch in (memory.examples, mixed):
        chex.assert_trees_all_equal(batch, numbered(batch["id"]))


@pytest.mark.parametrize("seen", few([2**32 - 2**16, 2**31 - 2**16, 2**33]))
def test_the_chance_stays_right_beyond_32_bits(seen):
    capacity, count = 2**22, 2**14
    memory = cbopt.reservoir(jnp.ones(1, bool), capacity=capacity, key=KEY)
    memory = memory._replace(seen=jnp.asarray(np.array(divmod(seen, 2**32), np.uint32)))
    batches = jnp.ones((8, count), bool)
    memory, _ = jax.lax.scan(lambda m, x: (m.mix(x, 0)[1], None), memory, batches)
    total = seen + batches.size
    assert memory.seen.tolist() == list(divmod(total, 2**32))
    share = batches.size / total
    assert stats.binomtest(int(memory.examples.sum()), capacity, share).pvalue > 1e-3


@pytest.mark.sweep
def test_a_tiny_chance_is_not_rounded_up():
    """Of 2²⁴ examples, a float32 uniform would admit about two here, and the rule 2⁻¹⁶."""
    memory = cbopt.reservoir(jnp.ones(1, bool), capacity=1, key=KEY)
    memory = memory._replace(seen=jnp.array([2**8, 0], jnp.uint32))
    step = lambda memory, _: (memory.mix(jnp.ones(2**8, bool), 0)[1], None)  # noqa: E731
    assert not jax.lax.scan(step, memory, length=2**16)[0].examples.any()


@pytest.mark.parametrize("x64", few([True, False]))
def test_the_batch_comes_first_and_the_shapes_never_change(x64):
    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        stream = jnp.arange(1, 13, dtype=jnp.int32).reshape(4, 3)
        _, mixed = run(KEY, stream, 100)
    np.testing.assert_array_equal(mixed["id"][:, :3], stream)
    assert set(mixed["id"][0, 3:].tolist()) <= {1, 2, 3}
    assert (mixed["id"][1:, 3:] < stream[1:, :1]).all() and mixed["id"].shape == (4, 6)


def test_a_donated_memory_is_not_copied():
    batch = {"x": jnp.ones((8, 16)), "y": jnp.ones(8, jnp.uint8), "key": jax.random.split(KEY, 8)}

    def temporary_bytes(capacity):
        memory = cbopt.reservoir(batch, capacity=capacity, key=KEY)
        step = jax.jit(lambda memory, batch: memory.mix(batch), donate_argnums=0)
        program = step.lower(memory, batch).compile()
        assert program.memory_analysis().alias_size_in_bytes >= 73 * capacity
        assert not [
            x for x in program.as_text().splitlines() if " copy(" in x and f"[{capacity}" in x
        ]
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(100_003) < 20_000


def test_an_empty_batch_gets_old_examples_if_there_are_any():
    none, mix = numbered(jnp.arange(0)), jax.jit(lambda memory, batch: memory.mix(batch, 50))
    empty = cbopt.reservoir(none, capacity=5, key=KEY)
    filled = jax.jit(lambda: empty.mix(numbered(jnp.arange(1, 4)))[1])()
    mixed, after = mix(filled, none)
    assert len(mixed["id"]) == 50 and set(mixed["id"].tolist()) == {1, 2, 3}
    chex.assert_trees_all_equal(after[:2], filled[:2])
    assert jax.eval_shape(empty.mix, none)[0]["id"].shape == (0,)
    with pytest.raises(ValueError, match="nothing to replay"):
        empty.mix(none, 50)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="nothing to replay"):
        jax.block_until_ready(mix(empty, none))


def test_it_resumes_bit_for_bit():
    mix = jax.jit(lambda memory: memory.mix(numbered(jnp.arange(7))))
    _, memory = mix(cbopt.reservoir(numbered(jnp.arange(3)), capacity=5, key=KEY))
    chex.assert_trees_all_equal(mix(contract.round_trip(memory)), mix(memory))


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        ({"x": np.ones((2, 4), "f4")}, r"'x' are float32 of shape \(3,\); got float32 of shape"),
        ({"x": np.ones((2, 3), "i4")}, "got int32"),
        ({"z": np.ones((2, 3))}, "for batches like"),
        ({"x": np.ones((2, 3)), "y": np.ones(3)}, "equally many"),
        ({"x": np.ones((2, 3)), "task": 1}, "'task' is 1"),
        ({"x": np.array(["a"])}, "array of numbers"),
    ],
)
def test_another_form_is_refused(batch, words):
    memory = cbopt.reservoir({"x": jax.ShapeDtypeStruct((2, 3), "f4")}, capacity=4, key=KEY)
    with pytest.raises(ValueError, match=words):
        memory.mix(batch)


@pytest.mark.parametrize(
    ("capacity", "words"), [(0, "at least 1"), (2.0, "integer"), (2**31, "at most"), (2**30, "GB")]
)
def test_a_capacity_that_cannot_be_is_refused(capacity, words):
    with pytest.raises(ValueError, match=words):
        cbopt.reservoir(np.ones((1, 10**5)), capacity=capacity, key=KEY)
