"""Continual backprop in float64 numpy, one unit at a time. It shares no code with cbopt."""

import math

import numpy as np


def unit_entries(axis, shape, size, copy, unit):
    """A mask of one unit's entries, straight from the definition of `Axis`."""
    mask = np.zeros(shape, bool)
    stop = shape[axis.axis] if axis.stop is None else axis.stop
    for position in range(axis.start, stop):
        if (position - axis.start) // axis.block % size == unit:
            index = [slice(None)] * len(shape)
            index[axis.axis] = position
            for stack_axis, member in zip(axis.stack, copy, strict=True):
                index[stack_axis] = member
            mask[tuple(index)] = True
    return mask


def reset_entries(units, params, chosen):
    """By path, masks of the entries that are redrawn and of those that are zeroed."""
    drawn = {path: np.zeros(np.shape(x), bool) for path, x in params.items()}
    zeroed = {path: np.zeros(np.shape(x), bool) for path, x in params.items()}
    for name, group in units.items():
        mask = np.asarray(chosen[name])
        for *copy, unit in np.argwhere(mask):
            for axes, into in ((group.incoming + group.attached, drawn), (group.outgoing, zeroed)):
                for axis in axes:
                    into[axis.path] |= unit_entries(
                        axis, into[axis.path].shape, mask.shape[-1], copy, unit
                    )
    return {path: drawn[path] & ~zeroed[path] for path in params}, zeroed


class AdamW:
    def __init__(self, params, eps=1e-8, weight_decay=0.0):
        self.eps, self.weight_decay, self.t = eps, weight_decay, 0
        self.m = {path: np.zeros(x.shape) for path, x in params.items()}
        self.v = {path: np.zeros(x.shape) for path, x in params.items()}

    def step(self, params, grads, lr):
        self.t += 1
        for path, g in grads.items():
            self.m[path] = 0.9 * self.m[path] + 0.1 * g
            self.v[path] = 0.999 * self.v[path] + 0.001 * g**2
            m, v = self.m[path] / (1 - 0.9**self.t), self.v[path] / (1 - 0.999**self.t)
            params[path] = (1 - lr * self.weight_decay) * params[path] - lr * m / (
                v**0.5 + self.eps
            )


def instant_utility(utility, magnitude, deviation, gradient, incoming, outgoing):
    return {
        "contribution": magnitude * outgoing,
        "zero_contribution": deviation * outgoing,
        "adaptable_contribution": deviation * outgoing / incoming,
        "feature_by_input": deviation / incoming,
        "weight": outgoing,
        "adaptation": 1 / incoming,
        "activation": magnitude,
        "gradient": gradient,
    }[utility]


class Chain:
    """Continual backprop over Adam for layers w0, b0, w1, b1, ..., with kernels as (in, out)."""

    def __init__(self, params, fresh, *, rate, maturity, decay, utility, track_weights, moments):
        self.params = {path: np.array(x, float) for path, x in params.items()}
        self.adam, self.fresh = AdamW(self.params), fresh
        self.rate, self.maturity, self.decay = rate, maturity, decay
        self.utility, self.track_weights, self.moments = utility, track_weights, moments
        sizes = [len(params[f"b{layer}"]) for layer in range(len(params) // 2 - 1)]
        self.budget = [0.0] * len(sizes)
        self.age = [np.zeros(size, int) for size in sizes]
        # Rows: mean, magnitude, deviation, gradient, utility.
        self.averages = [np.zeros((5, size)) for size in sizes]

    def step(self, grads, hidden, lr):
        self.adam.step(self.params, grads, lr)
        chosen = [self._choose(layer, h, grads) for layer, h in enumerate(hidden)]
        for layer, units in enumerate(chosen):
            for path in (f"w{layer}", f"b{layer}"):
                self._reset(path, -1, units, np.asarray(self.fresh[path])[..., units])
        for layer, units in enumerate(chosen):
            self._reset(f"w{layer + 1}", 0, units, 0.0)
        return chosen

    def _choose(self, layer, h, grads):
        age, averages, decay = self.age[layer], self.averages[layer], self.decay
        age += 1
        correction = 1 - decay**age
        norms = np.abs(self.params[f"w{layer}"]).sum(0), np.abs(self.params[f"w{layer + 1}"]).sum(1)
        averages[0] = decay * averages[0] + (1 - decay) * h.mean(0)
        deviation = np.sqrt(((h - averages[0] / correction) ** 2).mean(0))
        now = [np.abs(h).mean(0), deviation, np.abs(grads[f"w{layer}"]).sum(0)]
        now.append(instant_utility(self.utility, *now, *norms))
        averages[1:] = decay * averages[1:] + (1 - decay) * np.array(now)
        if self.track_weights:
            score = averages[4] / correction
        else:
            score = instant_utility(self.utility, *(averages[1:4] / correction), *norms)
        mature = [unit for unit in range(len(age)) if age[unit] >= self.maturity]
        self.budget[layer] += self.rate * len(mature)
        units = sorted(mature, key=lambda unit: score[unit])[: math.floor(self.budget[layer])]
        self.budget[layer] -= len(units)
        age[units], averages[:, units] = 0, 0
        return sorted(units)

    def _reset(self, path, axis, units, value):
        index = (..., units) if axis == -1 else units
        self.params[path][index] = value
        m, v = self.adam.m[path], self.adam.v[path]
        if self.moments != "keep":
            m[index] = 0
            others = np.delete(v, units, axis).mean(axis, keepdims=True)
            v[index] = others if self.moments == "typical" else 0
