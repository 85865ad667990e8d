"""Any nest of methods around Adam, in float64 numpy. It shares no code with cbopt.

Nothing here is random: units are copied from a fixed tree, and the model that `selective_reinit`
draws from is constant. The network is layers w0, b0, w1, b1, ..., with kernels as (in, out).
"""

import math

import numpy as np

from tests.plasticity.reference import AdamW


class Nest:
    """`names` are outermost first."""

    def __init__(self, names, start, params, fresh, lr):
        self.names, self.start, self.fresh, self.lr = names, start, fresh, lr
        self.w = {path: np.array(x, float) for path, x in params.items()}
        self.anchor = {path: np.array(x, float) for path, x in start.items()}
        self.adam = AdamW(self.w)
        self.sizes = [len(params[f"b{layer}"]) for layer in range(len(params) // 2 - 1)]
        self.age = [np.zeros(size, int) for size in self.sizes]
        self.budget, self.replacements = [0.0] * len(self.sizes), [0] * len(self.sizes)

    def step(self, grads, hidden):
        self.grads, self.hidden = grads, [np.abs(h).mean(0) for h in hidden]
        if "l2_init" in self.names:
            grads = {p: g + 0.5 * (self.w[p] - self.anchor[p]) for p, g in grads.items()}
        self.adam.step(self.w, grads, self.lr)
        for age in self.age:
            age += 1
        for name in reversed(self.names):
            getattr(self, name)()

    def l2_init(self):
        pass

    def continual_backprop(self):
        chosen = []
        for layer, (age, score) in enumerate(zip(self.age, self.hidden, strict=True)):
            mature = np.flatnonzero(age >= 2)
            self.budget[layer] += len(mature) / 8
            chosen.append(sorted(mature, key=score.__getitem__)[: math.floor(self.budget[layer])])
            self.budget[layer] %= 1
        self._replace(chosen)

    def redo(self):
        if self.adam.t % 3 == 0:
            scores = [(h / h[age > 0].mean(), age) if (age > 0).any() else (h, age)
                      for h, age in zip(self.hidden, self.age, strict=True)]  # fmt: skip
            self._replace([np.flatnonzero((score <= 0.6) & (age > 0)) for score, age in scores])

    def shrink_and_perturb(self):
        if self.adam.t % 2 == 0:
            self.w = {path: 0.9 * x for path, x in self.w.items()}

    def clip_weights(self):
        self.w = {path: np.clip(x, -0.5, 0.5) for path, x in self.w.items()}

    def normalize_and_project(self):
        self.w["w1"] *= np.linalg.norm(self.start["w1"]) / (np.linalg.norm(self.w["w1"]) or np.inf)

    def selective_reinit(self):
        if self.adam.t % 4 == 0:
            score = np.abs(self.w["w2"] * self.grads["w2"])
            mask = score <= 0.3 * score.mean()
            self._write("w2", mask, self.start["w2"], self.adam.v["w2"][~mask].mean())

    def reset_layers(self):
        if self.adam.t % 5 == 0:
            for path in ("w0", "b0"):
                everything = np.ones(self.w[path].shape, bool)
                self._write(path, everything, self.fresh[path], self.adam.v[path])
            self.age[0][:] = 0

    def _replace(self, chosen):
        writes = [(f"{kind}{i}", -1, units) for i, units in enumerate(chosen) for kind in "wb"]
        for path, axis, units in writes + [(f"w{i + 1}", 0, u) for i, u in enumerate(chosen)]:
            mask = np.zeros(self.w[path].shape, bool)
            np.moveaxis(mask, axis, 0)[list(units)] = True
            others = np.delete(self.adam.v[path], np.array(units, int), axis)
            typical = others.mean(axis, keepdims=True) if others.size else self.adam.v[path]
            self._write(path, mask, self.fresh[path] if axis else 0.0, typical)
        for layer, units in enumerate(chosen):
            self.age[layer][list(units)] = 0
            self.replacements[layer] += len(units)

    def _write(self, path, mask, value, second_moment):
        self.w[path] = np.where(mask, value, self.w[path])
        self.anchor[path] = np.where(mask, value, self.anchor[path])
        self.adam.m[path] = np.where(mask, 0, self.adam.m[path])
        self.adam.v[path] = np.where(mask, second_moment, self.adam.v[path])
