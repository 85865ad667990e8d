"""Continual backprop on a Flax NNX convolutional network with batch norm and dropout.

The task is to tell which channel of an image is brightest. The labels rotate every 100 steps.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import cbopt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=500)
steps = parser.parse_args().steps


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv = nnx.Conv(3, 16, (3, 3), use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.hidden = nnx.Linear(4 * 4 * 16, 64, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(64, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.avg_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.head(self.dropout(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


model = CNN(nnx.Rngs(0))
units = cbopt.find_units(CNN.__call__, model, jnp.ones((2, 8, 8, 3)))
print(units, end="\n\n")
tx = cbopt.continual_backprop(cbopt.adamw(3e-3), units, key=jax.random.key(1))
optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)


def loss_fn(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(model, optimizer, images, labels):
    # The batch statistics and the dropout stream advance just as they would without `observe`.
    grad_fn = nnx.value_and_grad(cbopt.observe(loss_fn, units), has_aux=True)
    (loss, stats), grads = grad_fn(model, images, labels)
    optimizer.update(model, grads, activations=stats)
    return loss


for step in range(1, steps + 1):
    images = jax.random.normal(jax.random.fold_in(jax.random.key(2), step), (32, 8, 8, 3))
    labels = (images.mean((1, 2)).argmax(-1) + (step - 1) // 100) % 3
    loss = train_step(model, optimizer, images, labels)
    if step % 100 == 0 or step == steps:
        replaced = sum(group.replacements for group in cbopt.report(optimizer).values())
        print(f"step {step:5}  loss {loss:.4f}  units replaced {replaced}")
