"""Streams of 14 × 14 images, and a small network, as arguments for `cbopt.compare`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbopt
from cbopt.suite import images

SIDE, BATCH, HELD_OUT = 14, 32, 2000


def network(widths, key):
    """He's normal weights, and biases of zero."""
    draw, keys = jax.nn.initializers.he_normal(), jax.random.split(key, len(widths))
    return {
        f"layer{i}": {"kernel": draw(keys[i], shape), "bias": jnp.zeros(shape[1])}
        for i, shape in enumerate(itertools.pairwise(widths))
    }


def logits(params, x):
    for i in range(len(params)):
        x = jax.nn.relu(x) if i else x
        x = x @ params[f"layer{i}"]["kernel"] + params[f"layer{i}"]["bias"]
    return x


def loss(params, batch):
    outputs = logits(params, batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["y"]).mean()


def accuracy(params, batch):
    return 100 * jnp.mean(logits(params, batch["x"]).argmax(-1) == batch["y"])


def task_of(batch):
    return {"task": batch["task"][0]}


class Images:
    """The last 2,000 training images are held out."""

    def __init__(self, folder, width):
        x, y = images.load(folder, side=SIDE)
        self.train, self.test = (x[:-HELD_OUT], y[:-HELD_OUT]), (x[-HELD_OUT:], y[-HELD_OUT:])
        self.widths = SIDE**2, width, width, int(y.max()) + 1
        params, example = self.init(jax.random.key(0)), x[:1]
        self.units = cbopt.find_units(logits, params, example)
        self.matrices = cbopt.find_matrices(logits, params, example)

    def init(self, key):
        return network(self.widths, key)

    def permutations(self, tasks, steps):
        def look(seed, task, x, y):
            return x[:, np.random.default_rng([seed, task]).permutation(SIDE**2)], y

        return self._stream(look, range(tasks), steps)

    def seasons(self, years, steps):
        """Plain images, shifted ones, dim ones and upturned ones."""

        def look(seed, task, x, y):
            x = x.reshape(-1, SIDE, SIDE)
            x = (x, np.roll(x, 2, 2), 0.4 * x + 0.3, x[:, ::-1])[task]
            return x.reshape(len(x), -1), y

        return self._stream(look, [0, 1, 2, 3] * years, steps)

    def classes(self, steps):
        """Pairs of classes, in an order that depends on the seed."""

        def look(seed, task, x, y):
            chosen = np.random.default_rng(seed).permutation(self.widths[-1])[y] // 2 == task
            return x[chosen], y[chosen]

        return self._stream(look, range(self.widths[-1] // 2), steps)

    def _stream(self, look, order, steps):
        def stream(seed):
            rng = np.random.default_rng(seed)
            for task in order:
                chosen = rng.integers(len(self.train[0]), size=steps * BATCH)
                x, y = look(seed, task, *(part[chosen] for part in self.train))
                for i in rng.permuted(np.arange(steps * BATCH) % len(x)).reshape(steps, BATCH):
                    yield {"x": x[i], "y": y[i], "task": np.full(BATCH, task)}

        def held_out(seed):
            sets = {f"task {task}": look(seed, task, *self.test) for task in sorted(set(order))}
            size = min(len(x) for x, _ in sets.values()) // 100 * 100  # One program serves all.
            return {name: {"x": x[:size], "y": y[:size]} for name, (x, y) in sets.items()}

        ends = {f"task {task}": (place + 1) * steps for place, task in enumerate(order)}
        model = {"init": self.init, "loss": loss, "score": accuracy, "higher_is_better": True}
        return model | {"stream": stream, "held_out": held_out, "ends": ends, "every": steps}
