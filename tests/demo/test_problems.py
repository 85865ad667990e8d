import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from cbopt.suite import cartpole, vision
from cbopt.suite.dqn import DQN
from cbopt.suite.networks import ConvNet, Transformer
from cbopt.suite.regression import SlowBits
from cbopt.suite.vision import PermutedOnce

KEY = jax.random.key(0)


def test_one_slow_bit_flips_between_tasks():
    problem = SlowBits(200, 1, 5, "one", "paper")
    x, _ = jax.vmap(lambda index: problem.task(None, KEY, index))(jnp.arange(20))
    assert (x[:, :, :15] == x[:, :1, :15]).all()
    assert np.abs(np.diff(x[:, 0, :15], axis=0)).sum(1).tolist() == [1] * 19
    assert x[:, :, 15:].mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(("target", "needed"), [("paper", (14, 15)), ("code", (14, 17))])
def test_a_target_unit_fires_when_enough_bits_match_its_signs(target, needed):
    signs = np.asarray(jax.random.rademacher(KEY, (23, 100)))
    x = np.random.default_rng(0).integers(0, 2, (500, 20))
    matches = ((2 * x - 1)[:, :, None] == signs[:20]).sum(1)
    # In the paper the bias is a 21st input that is always on, and 15 of the 21 must match.
    # In the authors' code a unit with a negative bias needs two more.
    fires = matches >= np.where(signs[20] > 0, *needed)
    found = SlowBits(500, 1, 5, "one", target).targets(KEY, jnp.asarray(x, jnp.float32))
    np.testing.assert_array_equal(found, fires @ signs[21] + signs[22, 0])


def test_a_task_permutes_the_pixels_of_distinct_images():
    data = (jnp.arange(50.0)[:, None] * 100 + jnp.arange(12), jnp.arange(50))
    (x, y), (other, _) = (PermutedOnce(30, 1, 4, 12, 50).task(data, KEY, index) for index in (0, 1))
    assert len(set(y.tolist())) == 30
    np.testing.assert_array_equal(np.sort(x, 1), data[0][y])
    assert (x % 100 == x[0] % 100).all()
    assert (x[0] % 100 != other[0] % 100).any()


IMAGES = (jnp.arange(9000.0)[:, None] * 100 + jnp.arange(64), jnp.arange(9000) % 10)


def image_tasks(kind, *indices):
    """For each task: which images it shows, which pixels in which order, and its labels."""
    for index in indices:
        x, y, *rest = map(np.asarray, kind(4000, 1, 4, 64, 10).task(IMAGES, KEY, index))
        yield (x[:, 0] // 100).astype(int), x[0] % 100, y, *rest


def test_random_labels_keep_the_images_and_change_their_labels():
    first, second = (
        dict(zip(images, y, strict=True)) for images, _, y in image_tasks(vision.RandomLabels, 0, 1)
    )
    assert first.keys() == second.keys() and 120 < len(first) <= 128
    assert np.mean([first[image] == second[image] for image in first]) < 0.25


def test_shuffled_classes_rename_whole_classes():
    first, second = (
        set(zip(images % 10, y, strict=True))
        for images, _, y in image_tasks(vision.ShuffledClasses, 0, 1)
    )
    assert len(first) == len({name for _, name in first}) == 10 and first != second


def test_related_tasks_differ_by_one_swap():
    (_, before, _), (_, after, _) = image_tasks(vision.Related, 6, 7)
    assert sorted(after) == list(range(64)) and (before != after).sum() == 2


def test_a_warm_start_grows_cleaner_and_never_trains_on_held_out_images():
    (few, _, noisy, _, _), (many, _, clean, held_out, _) = image_tasks(vision.WarmStart, 0, 4)
    assert len(set(few)) == 200 < len(set(many)) and not set(many) & set(held_out[:, 0] // 100)
    assert np.mean(noisy != few % 10) == pytest.approx(0.45, abs=0.06)
    np.testing.assert_array_equal(clean, many % 10)


@pytest.mark.slow
def test_the_convolution_is_that_of_lax():
    params = ConvNet(8, 3).init(KEY)
    x = jax.random.normal(KEY, (2, 8, 8, 1))
    _, hidden = ConvNet(8, 3).apply(params, x.reshape(2, 64))
    for index, stride in enumerate((2, 1)):
        kernel, layout = params[index]["kernel"], ("NHWC", "HWIO", "NHWC")
        x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", None, None, layout)
        x = jax.nn.relu(x)
        np.testing.assert_allclose(hidden[f"conv{index}"], x, atol=1e-5)


def test_the_transformer_does_not_see_ahead():
    network = Transformer(5, 4, 4)
    logits, _ = jax.jit(network.apply)(network.init(KEY), jnp.array([[0, 1, 2, 3], [0, 1, 4, 3]]))
    assert np.isclose(logits[0], logits[1]).all(-1).tolist() == [True, True, False, False]


def test_cartpole_follows_newtons_laws():
    state = np.array([0.1, -0.5, 0.15, 0.8])
    sin, cos = np.sin(state[2]), np.cos(state[2])
    # Lagrange's equations for a cart of 1 kg and a uniform rod of 0.1 kg and 1 m, pushed by 10 N.
    inertia = [[1.1, 0.05 * cos], [0.05 * cos, 0.1 / 3]]
    push, turn = np.linalg.solve(inertia, [10 + 0.05 * state[3] ** 2 * sin, 0.05 * 9.8 * sin])
    after, fell = cartpole.move(jnp.asarray(state), jnp.array(True))
    np.testing.assert_allclose(after, state + 0.02 * np.array([-0.5, push, 0.8, turn]), rtol=1e-5)
    assert not fell and cartpole.move(jnp.array([0, 0, 0.21, 0.0]), jnp.array(True))[1]


def test_a_paddle_that_stays_catches_only_the_middle_ball():
    problem = DQN(8, 1, 4)
    params = optax.tree.zeros_like(problem.network.init(KEY))
    params[-1]["bias"] = jnp.array([0.0, 1.0, 0.0])
    _, _, reward, _ = problem.play(params, jnp.arange(25), jnp.array([2, 3]), jnp.ones((4, 2)))
    assert reward.tolist() == [[0, 0], [0, 0], [0, 0], [1, -1]]
