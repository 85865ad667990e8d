"""`standardizer`: running means and spreads, for raw inputs and targets."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from cbopt._core.leaves import working_dtype
from cbopt._core.meshes import beside, replicated, vary_like
from cbopt._core.paths import PyTree, leaf_paths
from cbopt._core.validation import Range, check
from cbopt.plasticity import conditionals

_HORIZON = Range("at least 2", lambda rows: rows >= 2)
# A rare one-hot column scales to about 4, and must fit.
_LIMIT = Range("at least 5", lambda spreads: spreads >= 5)


class Columns(NamedTuple):
    """The statistics of one array. Each has the shape of a row.

    Attributes:
        seen: the number of values so far, up to the horizon.
        mean: their running mean.
        remainder: what rounding has left out of the mean, which would stall on a timestamp.
        std: their standard deviation.
        distance: their mean distance from the mean.
    """

    seen: jax.Array
    mean: jax.Array
    remainder: jax.Array
    std: jax.Array
    distance: jax.Array

    @property
    def varies(self) -> jax.Array:
        return (self.std > 0) & (self.distance > 0)

    @property
    def spread(self) -> jax.Array:
        # By its standard deviation alone, a value that is set once in 10,000 rows would be 100.
        sparseness = self.std / (2 * jnp.where(self.varies, self.distance, 1))
        return jnp.where(self.varies, self.std * jnp.maximum(sparseness, 1), _size(self.mean))


class Standardizer(NamedTuple):
    """What `standardizer` returns.

    Attributes:
        columns: a tree like the data, with the statistics of each array.
        horizon: as given to `standardizer`.
        limit: as given to `standardizer`.
    """

    columns: PyTree
    horizon: jax.Array
    limit: jax.Array

    @property
    def mean(self) -> PyTree:
        """What is subtracted from each column."""
        return jax.tree.map(lambda own: own.mean, self.columns, is_leaf=_is_columns)

    @property
    def spread(self) -> PyTree:
        """What each column is then divided by."""
        return jax.tree.map(lambda own: own.spread, self.columns, is_leaf=_is_columns)

    def update(self, x: PyTree) -> tuple[PyTree, "Standardizer"]:
        """Learns from any number of rows, and returns them scaled, and the new standardizer."""
        new = self._replace(columns=self._each(_learnt, x, self.horizon, self.limit))
        return new.apply(x), new

    def apply(self, x: PyTree) -> PyTree:
        """Scales `x`, and learns nothing. Floats keep their dtype, and others become float32."""
        return self._each(_scaled, x, self.limit)

    def invert(self, scaled: PyTree) -> PyTree:
        """Takes scaled values, such as predictions, back to the data's own units."""
        return self._each(_unscaled, scaled)

    def _each(self, function: Callable[..., Any], x: PyTree, *settings: jax.Array) -> PyTree:
        columns, wanted = jax.tree.flatten(self.columns, is_leaf=_is_columns)
        arrays, given = jax.tree.flatten(x)
        if given != wanted:  # type: ignore[operator]
            raise ValueError(f"This standardizer is for data like {wanted}; got {given}.")
        results = [
            function(own, _checked(path, array, own.mean.shape), *settings)
            for own, path, array in zip(columns, leaf_paths(x), arrays, strict=True)
        ]
        return jax.tree.unflatten(wanted, results)


def standardizer(
    x: PyTree, *, horizon: ArrayLike = 10_000, limit: ArrayLike = 10.0
) -> Standardizer:
    """Running means and spreads for each column of arrays like `x`. It has seen nothing yet.

    `x, scaler = scaler.update(x)` learns from some rows and scales them, `scaler.apply(x)` only
    scales, and `scaler.invert(x)` undoes that. It is a tree of arrays: carry it through `jit` and
    `scan`, and save it with the weights, which are of no use without it.

    The spread is the standard deviation, except in three cases. In a sparse column it is wider,
    so that a rare one-hot value scales to about 4. In a column that has never varied it is the
    size of the value, and at least 1. A value further than `limit` spreads from the mean is learnt
    and scaled as if it were that far. NaN and infinity are missing: they are not learnt, and
    scale to 0.

    Args:
        x: a tree of arrays, or of their shapes, with rows along the first axis. It gives the form
            alone. Later arrays may have any axes before those of a row, so for images,
            `x.reshape(-1, channels)` makes one column of each channel.
        horizon: the number of rows that it remembers. Up to then all count the same. From then on,
            old ones fade by a factor of about e in each further `horizon` rows.
        limit: the furthest that a scaled value can be from 0.

    Examples:
        >>> import cbopt, jax.numpy as jnp
        >>> x = jnp.array([[990.0, 7.0], [1010.0, 7.0]])
        >>> scaled, scaler = cbopt.standardizer(x).update(x)
        >>> scaled.tolist()
        [[-1.0, 0.0], [1.0, 0.0]]
        >>> scaler.invert(jnp.array([2.0, 0.0])).tolist()
        [1020.0, 7.0]
    """
    check(_HORIZON, horizon=horizon)
    check(_LIMIT, limit=limit)
    arrays, structure = jax.tree.flatten(x)
    if not arrays:
        raise ValueError("x holds no arrays. Give a batch like those that will be scaled.")
    columns = jax.tree.unflatten(structure, map(_empty, leaf_paths(x), arrays))
    scaler = Standardizer(columns, jnp.array(horizon, jnp.float32), jnp.array(limit, jnp.float32))
    return beside(x, vary_like(scaler, x))


def _is_columns(node: Any) -> bool:
    return isinstance(node, Columns)


def _size(value: jax.Array) -> jax.Array:
    """The spread to assume where none has been seen."""
    return jnp.maximum(jnp.abs(value), 1)


def _in_spreads(difference: jax.Array, spread: jax.Array, limit: jax.Array) -> jax.Array:
    limit = limit.astype(spread.dtype)
    return jnp.clip(difference / spread, -limit, limit)


@jax.jit
def _scaled(columns: Columns, x: jax.Array, limit: jax.Array) -> jax.Array:
    wide = x.astype(columns.mean.dtype)
    mean, spread = _like(wide, columns.mean), _like(wide, columns.spread)
    scaled = jnp.where(jnp.isfinite(wide), _in_spreads(wide - mean, spread, limit), 0)
    return scaled.astype(x.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.float32)


@jax.jit
def _unscaled(columns: Columns, x: jax.Array) -> jax.Array:
    return x.astype(columns.mean.dtype) * _like(x, columns.spread) + _like(x, columns.mean)


def _like(x: jax.Array, row: jax.Array) -> jax.Array:
    return jax.lax.broadcast_to_rank(row, x.ndim)


@jax.jit
def _learnt(old: Columns, x: jax.Array, horizon: jax.Array, limit: jax.Array) -> Columns:
    """All is worked out in spreads from a centre, so no square overflows in any units."""
    dtype = old.mean.dtype
    x = jax.lax.stop_gradient(x).astype(dtype)
    is_present, axes = jnp.isfinite(x), tuple(range(x.ndim - old.mean.ndim))

    def total(values: jax.Array) -> jax.Array:
        return replicated(jnp.where(is_present, values.astype(dtype), 0).sum(axes))

    count = total(is_present)
    is_first = (old.seen <= 1) & (count > 0)
    is_new = is_first | (~old.varies & (total(x != _like(x, old.mean)) > 0))
    guess = functools.partial(_guessed, old, x, is_first, is_new)
    centre, spread = conditionals.when(is_new, guess, (old.mean, old.spread))
    before = jnp.where(old.seen > 0, _in_spreads(old.mean - centre, spread, limit), 0)
    values = _in_spreads(x - _like(x, centre), _like(x, spread), limit)

    seen = jnp.minimum(old.seen + count, horizon.astype(dtype))
    share = jnp.minimum(count / jnp.maximum(seen, 1), 1)

    def blend(kept: jax.Array, values: jax.Array) -> jax.Array:
        return (1 - share) * kept + share * total(values) / jnp.maximum(count, 1)

    after = blend(before + old.remainder / spread, values)
    moved, distances = jnp.abs(after - before), jnp.abs(values - _like(x, after))
    std = spread * jnp.sqrt(blend((old.std / spread) ** 2 + moved**2, distances**2))
    distance = spread * blend(jnp.maximum(old.distance / spread, moved), distances)
    mean = centre + spread * after
    new = Columns(seen, mean, spread * after - (mean - centre), std, distance)
    return conditionals.choose(count > 0, new, old)


def _guessed(
    old: Columns,
    x: jax.Array,
    is_first: jax.Array,
    is_new: jax.Array,
    known: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """A centre and a spread by which to tell outliers, for columns that have not varied before."""
    rows = replicated(x).reshape(-1, *old.mean.shape)
    rows = jnp.concatenate([rows, jnp.where(old.seen > 0, old.mean, jnp.nan)[None]])
    rows = jnp.where(jnp.isfinite(rows), rows, jnp.nan)
    # Of just two values, a third vote for 0 trusts the smaller.
    vote = jnp.where(jnp.isfinite(rows).sum(0) == 2, jnp.zeros_like(old.mean), jnp.nan)
    rows = jnp.concatenate([rows, vote[None]])
    centre = jnp.where(is_first, jnp.nanmedian(rows, 0), known[0])
    distances = jnp.abs(rows - centre[None])
    usual = jnp.nanquantile(jnp.where(distances > 0, distances, jnp.nan), 0.9, 0, method="lower")
    spread = jnp.where((distances > 0).sum(0) > 1, usual, _size(centre))
    return centre, jnp.where(is_new, spread, known[1])


def _check_numbers(path: str, x: Any) -> None:
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    if not hasattr(x, "dtype") or not any(jnp.issubdtype(x.dtype, kind) for kind in kinds):
        raise ValueError(
            f"A standardizer takes arrays of real numbers, and {path or 'x'!r} is "
            f"{getattr(x, 'dtype', type(x).__name__)}. Convert it, or leave it out."
        )


def _empty(path: str, x: Any) -> Columns:
    _check_numbers(path, x)
    if not x.shape:
        raise ValueError(f"{path or 'x'!r} is a single number, but needs rows along a first axis.")
    dtype = working_dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    return Columns(*(jnp.zeros(x.shape[1:], dtype) for _ in Columns._fields))


def _checked(path: str, x: Any, row: tuple[int, ...]) -> jax.Array:
    x = jnp.asarray(x) if isinstance(x, int | float) else x
    _check_numbers(path, x)
    if x.shape[max(x.ndim - len(row), 0) :] != row:
        raise ValueError(
            f"This standardizer's rows of {path or 'x'!r} have the shape {row}, and {x.shape} does "
            "not end in that. Reshape it, or make the standardizer from a batch like this one."
        )
    # JAX would wrap numpy's 64-bit integers, such as times in milliseconds, around to 32 bits.
    is_narrowed = x.dtype.kind in "iu" and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype
    return x.astype("float32") if is_narrowed else x
