"""The whole rule of `lifelong`, for one matrix of inputs × outputs. A vector is a single row.

kernels/lifelong.cc does the same as `step`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt.optimizers.numerics import sqrt

TINY = 1e-30
"""Keeps 0 / 0 from being NaN. Gradients reach the rule with a typical norm of 1."""


class Constants(NamedTuple):
    """All that is fixed. Memories are in steps, and sizes are shares of a tensor's scale.

    Attributes:
        rank: the input directions that are tracked. Half as many learn images more slowly, and
            twice as many add little. They are renewed once in that many steps.
        short: the memory for the energy of rows, columns and directions, which must keep up with
            a change of task. Its inverse is the usual change of a log rate in one step, and the
            weight decay from which learning starts.
        long: the memory for what is typical, which must span the gaps between rare events, and
            for the trail, since noise shows at once and progress only later. No batch adds more
            than such a mean already holds. It also bounds how far rates and decays can fall.
        youth: a young mean looks back over one part in this many of its life, and so forgets the
            first gradients, which can be many orders larger than the rest.
        largest: of a rate, a decay and a step. Larger ones kill units when a task changes, and
            blow up on unscaled inputs.
        faint: energy below this share of its peers' is not raised to their level.
        hold: this times the rate is added to the decay, so that random steps alone settle at √2
            times the scale. Weights that wander further make units die when a task changes.
        least_scale: a tensor that starts at zero needs some scale. With less, biases lag behind the
            weights. With more, they wander until units die.
        push: a tensor's scale grows while the votes for larger weights average more than this.
            Noise and memorising stay below it, and an optimum that is far away does not.
        surge: how much the hold grows when the gradient leaps after a lull. The outputs are then
            sure and wrong. Steps alone mend that by silencing units, until in a long life all are
            dead.
    """

    rank: int = 8
    short: float = 100.0
    long: float = 1000.0
    youth: float = 3.0
    largest: float = 0.05
    faint: float = 1e-4
    hold: float = 0.25
    least_scale: float = 0.2
    push: float = 0.4
    surge: float = 15.0


class Now(NamedTuple):
    """What all tensors share in one step.

    Attributes:
        gain: brings the gradient to its typical norm. It is 0 if the step is skipped.
        renews: 1 if the directions are renewed.
        log_rate: that of the shared rate.
        factor: what every step is multiplied by.
        surge: what is added to `Constants.hold` in this step.
        speed: the change of a logarithm for each vote. It is 0 while they are held.
        kept: the share of the trail that stays.
        lead_kept: the least share of `Learnt.lead` that stays.
    """

    gain: jax.Array
    renews: jax.Array
    log_rate: jax.Array
    factor: jax.Array
    surge: jax.Array
    speed: jax.Array
    kept: jax.Array
    lead_kept: jax.Array


class Learnt(NamedTuple):
    """The small part of one matrix's state.

    Attributes:
        age: the number of steps in which it had a gradient.
        scale: the size that its rates were shares of at first.
        log_growth: how much that has grown.
        log_rates: over the shared rate. The first is for the rest, then one for each direction.
        spreads: the mean square of the slope that each rate votes by, and last the decay's.
        log_decay: that of the weight decay, if it has any.
        basis: directions × inputs, orthonormal. A vector has none of these last four.
        pull: the running mean of basis·g·gᵀ, which is a step of power iteration.
        strength: the running mean square of the gradient along each direction.
        lead: directions × outputs, the latest steps along them.
    """

    age: jax.Array
    scale: jax.Array
    log_growth: jax.Array
    log_rates: jax.Array
    spreads: jax.Array
    log_decay: jax.Array | None
    basis: jax.Array | None
    pull: jax.Array | None
    strength: jax.Array | None
    lead: jax.Array | None


class Tensor(NamedTuple):
    """One matrix's state: a fading sum of its steps, and mean squares by row and by column."""

    trail: jax.Array
    input_energy: jax.Array
    output_energy: jax.Array
    learnt: Learnt


def share(c: Constants, memory: float, age: jax.Array) -> jax.Array:
    """That of the `age`th value in a running mean."""
    return jnp.maximum(1 / memory, c.youth / (age + c.youth - 1))


def mean(c: Constants, memory: float, age: jax.Array, old: jax.Array, new: jax.Array) -> jax.Array:
    return old + share(c, memory, age.astype(old.dtype)) * (new - old)


def vote(
    c: Constants, age: jax.Array, slope: jax.Array, spread: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Against the loss's slope along a logarithm, and about 1 in size. Also the new `spread`."""
    spread = mean(c, c.long, age, spread, slope**2)
    return -slope / sqrt(spread + TINY), spread


def leak(c: Constants, votes: jax.Array, excess: jax.Array) -> jax.Array:
    """Pulls a log rate back by its `excess`. Votes are short-sighted, and would let it fall."""
    return jnp.abs(votes) * excess * c.short / c.long


def step(
    c: Constants, now: Now, weights: jax.Array, grad: jax.Array, old: Tensor
) -> tuple[jax.Array, Tensor, jax.Array]:
    """The update, the new state, and the loss's slope along the trail."""
    own, (inputs, _) = old.learnt, weights.shape
    moves, age = (grad != 0) & (now.gain > 0), optax.safe_increment(own.age)
    grad = jnp.where(moves, now.gain * grad, 0)
    basis, pull, strength, lead = _directions(c, now, own, grad)

    # The gradient's part along each strong input direction, and the rest.
    top = _product(basis, grad)
    rest = grad - _product(basis.T, top)
    rest_slope = (rest * old.trail).sum()
    tops, rows, columns = (top**2).mean(1), (rest**2).mean(1), (grad**2).mean(0)
    pull, strength, input_energy, output_energy = (
        mean(c, c.short, age, *pair)
        for pair in zip(
            (pull, strength, old.input_energy, old.output_energy),
            (_product(top, grad.T), tops, rows, columns),
            strict=True,
        )
    )

    # Each part, row and column is divided by its usual size, and takes its rate.
    rates = jnp.exp(now.log_rate + own.log_rates)
    floor = c.faint * (input_energy.mean() + c.faint * strength.sum() / inputs) + TINY
    by_row = rates[0] / jnp.sqrt(input_energy + floor)
    by_top = rates[1:] / jnp.sqrt(strength + floor)
    by_column = 1 / jnp.sqrt(output_energy / (output_energy.mean() + TINY) + c.faint)
    rest, top_step = rest * by_row[:, None], by_top[:, None] * top
    by_output = own.scale * jnp.exp(own.log_growth) * by_column[None]
    direction = (rest + _product(basis.T, top_step - _product(basis, rest))) * by_output

    # No step is larger than `largest`, if the gradient is the product of a row and a column.
    size = ((by_row**2 * rows).sum() + (by_top**2 * tops).sum()) / inputs
    size *= (by_column**2 * columns).sum() / (columns.sum() + TINY)
    length = -now.factor / jnp.maximum(sqrt(size) / c.largest, 1)

    # The hold goes with the square of the rate, and so counts twice in the trail. The surge does
    # not count, or its success would raise the rates just when they are dangerous.
    decay = hold = surge = jnp.zeros_like(length)
    if own.log_decay is not None:
        decay = rates[0] * jnp.exp(own.log_decay)
        hold, surge = c.hold * now.factor * rates[0] ** 2, now.surge * rates[0] ** 2
    update = jnp.where(moves, length * (direction + (decay + hold + surge) * weights), 0)
    trail = now.kept * old.trail + update + jnp.where(moves, length * (hold - surge) * weights, 0)

    # Where the loss rises along past steps, they went too far. Along a strong input, a step at the
    # largest rate takes effect at once. Smaller ones need longer, and are judged for longer.
    slopes = rest_slope[None], (top * lead).sum(1), -(grad * weights).sum()[None]
    lasting = jnp.minimum(jnp.maximum(1 - rates[1:] / c.largest, now.lead_kept), now.kept)
    lead = lasting[:, None] * lead + length * top_step * by_output
    votes, spreads = vote(c, age, jnp.concatenate(slopes), own.spreads)
    log_rates = own.log_rates + now.speed * (votes[:-1] - leak(c, votes[:-1], own.log_rates))
    # A step along one direction is spread over all inputs.
    largest = jnp.full_like(rates, c.largest * inputs**0.5).at[0].set(c.largest)
    log_rates = jnp.minimum(log_rates, jnp.log(largest) - now.log_rate)

    # The first steps say little about the right size of the weights, so they get no extra say.
    slow = jnp.minimum(now.speed, 1 / c.short)
    log_growth = jnp.maximum(own.log_growth - slow * (votes[-1] + c.push), 0)
    log_decay = own.log_decay
    if log_decay is not None:
        # Outputs that start far too large, as from unscaled inputs, would take a life to cancel.
        # So a decay starts at twice the largest, and grows until the first vote against it.
        grown = jnp.minimum(log_decay + now.speed, jnp.log(c.largest / rates[0]))
        early = jnp.where(votes[-1] > 0, grown, -jnp.log(c.short))
        bounds = -jnp.log(c.short * c.long), jnp.log(c.largest)
        later = jnp.clip(log_decay + slow * votes[-1], *bounds)
        log_decay = jnp.where(log_decay > jnp.log(1.5 * c.largest), early, later)

    directions = (None,) * 4 if own.basis is None else (basis, pull, strength, lead)
    learnt = Learnt(age, own.scale, log_growth, log_rates, spreads, log_decay, *directions)
    new = Tensor(trail, input_energy, output_energy, learnt)
    return update, optax.tree.where(moves.any(), new, old), (grad * old.trail).sum()


def _directions(c: Constants, now: Now, own: Learnt, grad: jax.Array) -> tuple[jax.Array, ...]:
    """The last four of `own`, turned towards the strongest inputs when that is due."""
    if own.basis is None:
        return grad.T[:0], grad.T[:0], grad[0, :0], grad[:0]

    def renewed(
        basis: jax.Array, pull: jax.Array, strength: jax.Array, lead: jax.Array
    ) -> tuple[jax.Array, ...]:
        # The old directions fill in where the gradients so far span too few.
        aim = pull / sqrt((pull**2).sum(1, keepdims=True) + TINY) + c.faint * basis
        q, r = jnp.linalg.qr(aim.T)
        new = jnp.where(jnp.diag(r)[:, None] < 0, -q.T, q.T)
        turn = _product(new, basis.T)
        return new, _product(turn, pull), _product(turn**2, strength), _product(turn, lead)

    return jax.lax.cond(now.renews > 0, renewed, lambda *same: same, *own[-4:])


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    # The rest can be a thousandth of the gradient, which a GPU's default precision would lose.
    return jnp.matmul(a, b, precision="highest")
