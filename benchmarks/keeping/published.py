"""Online EWC, SI and replay as Hsu et al. (2018) state them, in a loop that uses none of cbopt."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

ADAM, DAMPING, FISHER_EXAMPLES = optax.adam(1e-3), 0.1, 1024
each = jax.tree.map


def cross_entropy(logits, params, batch):
    outputs = logits(params, batch)
    return optax.softmax_cross_entropy_with_integer_labels(outputs, batch["y"]).mean()


@functools.partial(jax.jit, static_argnums=0)
def _step(logits, params, state, path, anchor, importance, strength, batch):
    """A step on the loss plus strength·ΣΩ(θ − θ*)², and SI's sum, which leaves the penalty out."""
    grads = jax.grad(cross_entropy, 1)(logits, params, batch)
    pulled = each(
        lambda g, w, a, i: g + 2 * strength * i * (w - a), grads, params, anchor, importance
    )
    updates, state = ADAM.update(pulled, state)
    path = each(lambda total, g, u: total - g * u, path, grads, updates)
    return optax.apply_updates(params, updates), state, path


@functools.partial(jax.jit, static_argnums=0)
def _fisher(logits, params, examples):
    """From single examples, each with its predicted label."""

    def add(total, example):
        batch = each(lambda x: x[None], example)
        batch |= {"y": logits(params, batch).argmax(-1)}
        grads = jax.grad(cross_entropy, 1)(logits, params, batch)
        return each(lambda x, g: x + g**2 / len(examples["y"]), total, grads), None

    return jax.lax.scan(add, each(jnp.zeros_like, params), examples)[0]


def train(rule, setting, logits, params, tasks, batches, rng):
    """The weights after all tasks. `setting` is the penalty's strength, or the memory's size."""

    def some(examples, count):
        chosen = rng.permutation(max(count, len(examples["y"])))[:count] % len(examples["y"])
        return each(lambda x: x[chosen], examples)

    def joined(parts):
        return each(lambda *x: np.concatenate(x), *parts)

    state, importance, memory = ADAM.init(params), each(jnp.zeros_like, params), []
    strength = float(setting) if rule in ("ewc", "si") else 0.0
    for task in tasks:
        anchor, path = params, each(jnp.zeros_like, params)
        shown = joined([task, some(joined(memory), len(task["y"]))]) if memory else task
        for batch in batches(shown, rng):
            given = anchor, importance, strength, batch
            params, state, path = _step(logits, params, state, path, *given)
        if rule == "ewc":
            importance = each(
                jnp.add, importance, _fisher(logits, params, some(task, FISHER_EXAMPLES))
            )
        if rule == "si":
            own = each(lambda x, w, a: x / ((w - a) ** 2 + DAMPING), path, params, anchor)
            importance = each(jnp.add, importance, own)
        if rule == "replay":
            memory = [some(old, setting // (len(memory) + 1)) for old in (*memory, task)]
    return params
