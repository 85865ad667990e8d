"""The manual's statement of the rule, in numpy and float64, with explicit projections."""

import numpy as np


class Tensor:
    """A matrix of inputs × outputs."""

    def __init__(self, weights):
        self.weights, (n, m) = np.array(weights, float), weights.shape
        k = min(8, n // 2)
        self.scale = max(np.sqrt(np.mean(self.weights**2)), min(0.2, n**-0.5))
        self.basis = np.array([np.cos(np.pi * i * (np.arange(n) + 0.5) / n) for i in range(k)])
        self.basis = (
            self.basis.reshape(k, n) / np.linalg.norm(self.basis.reshape(k, n), axis=1)[:, None]
        )
        self.pull, self.strength = np.zeros((k, n)), np.zeros(k)
        self.rows, self.columns, self.trail = np.zeros(n), np.zeros(m), np.zeros((n, m))
        self.lead = np.zeros((k, m))
        self.log_rates, self.spreads = np.zeros(k + 1), np.zeros(k + 2)
        self.decay, self.growth, self.is_oversized = 0.1, 1.0, True

    def renew(self):
        found = []
        for pull, old in zip(self.pull, self.basis, strict=True):
            aim = pull / (np.linalg.norm(pull) or 1) + 1e-4 * old
            aim = aim - sum((aim @ other) * other for other in found)
            found.append(aim / np.linalg.norm(aim))
        found = np.reshape(found, self.basis.shape)
        turn = found @ self.basis.T
        self.lead = turn @ self.lead
        self.basis, self.pull, self.strength = found, turn @ self.pull, turn**2 @ self.strength

    def step(self, g, t, shared_rate, present, recent, lull, delay):
        """Returns the slope along the trail."""
        n, share = len(g), max(1 / 100, 3 / (t + 2))
        fading = np.clip(recent, 0.01, 1) ** 0.5
        projections = [np.outer(q, q) for q in self.basis]
        others = np.eye(n) - sum(projections)
        rows, columns = np.mean((others @ g) ** 2, 1), np.mean(g**2, 0)
        tops = np.mean((self.basis @ g) ** 2, 1)
        self.pull += share * (self.basis @ g @ g.T - self.pull)
        self.rows += share * (rows - self.rows)
        self.columns += share * (columns - self.columns)
        self.strength += share * (tops - self.strength)

        rates = shared_rate * np.exp(self.log_rates)
        floor = 1e-4 * self.rows.mean() + 1e-8 * self.strength.sum() / n
        by_row = rates[0] / np.sqrt(self.rows + floor)
        by_top = rates[1:] / np.sqrt(self.strength + floor)
        by_column = (self.columns / self.columns.mean() + 1e-4) ** -0.5
        left = others @ np.diag(by_row) @ others
        left = left + sum(x * p for x, p in zip(by_top, projections, strict=True))
        step = self.scale * self.growth * left @ g @ np.diag(by_column)
        along = self.basis @ step
        hold = fading * rates[0] ** 2 / 4 * self.weights
        step += rates[0] * self.decay * self.weights + hold
        size = (by_row**2 @ rows + by_top**2 @ tops) / n * (by_column**2 @ columns) / columns.sum()
        length = -fading * min(1, 0.05 / np.sqrt(size))

        slope = np.vdot(g, self.trail)
        slopes = [np.vdot(others @ g, self.trail), *np.diag(self.basis @ g @ self.lead.T)]
        slopes = np.array([*slopes, -np.vdot(g, self.weights)])
        self.spreads += max(1 / 1000, 3 / (t + 2)) * (slopes**2 - self.spreads)
        votes, speed = -slopes / np.sqrt(self.spreads + 1e-300), 1 / min(t, 100)
        self.log_rates += speed * (votes[:-1] - abs(votes[:-1]) * self.log_rates / 10)
        largest = np.array([0.05] + [0.05 * n**0.5] * len(projections))
        self.log_rates = np.fmin(self.log_rates, np.log(largest / shared_rate))
        if not self.is_oversized:
            self.decay = np.clip(self.decay * np.exp(votes[-1] / 100), 1e-5, 0.05)
        elif votes[-1] > 0:
            self.decay = min(self.decay * np.exp(speed), 0.05 / rates[0])
        else:
            self.decay, self.is_oversized = 0.01, False
        self.growth = max(1, self.growth * np.exp((-votes[-1] - 0.4) / 100))
        lost = max(1 / 1000, (1 - fading) * 3 / (t + 2))
        self.trail += length * (step + hold) * (g != 0) - lost * self.trail
        memory = np.fmin(np.fmax(0.05 / rates[1:], (1 + delay) ** 2), 1 / lost)
        self.lead += length * along - self.lead / memory[:, None]
        leap = min(present - recent, 1000**0.5) * (1 - 1 / recent) if present > recent > 1 else 0
        surge = 15 * leap * lull**2 * rates[0] ** 2 * self.weights
        self.weights += length * (step + surge) * (g != 0)
        return slope


def train(matrices, gradients, delay=0):
    """The weights after each list of gradients. A matrix of one row is a vector."""
    tensors = [Tensor(x) for x in matrices]
    rate, typical, spread = min(0.05, sum(x.size for x in matrices) ** -0.5), np.inf, 0.0
    first, recent, lull = rate, 0.0, 0.0
    for t, grads in enumerate(gradients, 1):
        grads, share = [np.array(g, float) for g in grads], max(1 / 1000, 3 / (t + 2))
        energy = sum(np.sum(g**2) for g in grads)
        typical = min(typical, 1000 * energy) if t <= 8 else typical
        tamed = min(energy, 1000 * typical)
        typical = tamed if t == 1 else typical + share * (tamed - typical)
        recent += max(1 / 100, 3 / (t + 2)) * (tamed / typical - recent)
        lull += (1 - np.clip(recent, 0.01, 1) ** 0.5 - lull) / 100
        slope, sizes = 0.0, (tamed / typical, recent, lull)
        for tensor, g in zip(tensors, grads, strict=True):
            if t <= 8 or t % 8 == 0:
                tensor.renew()
            slope += tensor.step(g * np.sqrt(tamed / energy / typical), t, rate, *sizes, delay)
        spread += share * (slope**2 - spread)
        vote = -slope / np.sqrt(spread + 1e-300)
        rate = min(
            0.05, rate * np.exp((vote + abs(vote) * np.log(first / rate) / 10) / min(t, 100))
        )
    return [tensor.weights for tensor in tensors]
