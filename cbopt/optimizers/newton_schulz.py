"""Orthogonalising matrices by a quintic iteration, for Muon."""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from cbopt._core.leaves import Scalar
from cbopt._core.matrices import Matrix
from cbopt._core.meshes import has_one_device
from cbopt.optimizers.numerics import sqrt

Quintic = tuple[Scalar, Scalar, Scalar]

# From Amsel et al., The Polar Express, 2025: the best quintic for each step, given singular values
# in [0.001, 1]. The last one repeats.
_POLAR_TABLE = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
POLAR_MARGIN = 1.01
"""Rounding must not carry a singular value beyond the range that a step was fitted to."""
POLAR_EXPRESS: tuple[Quintic, ...] = (
    *(
        (a / POLAR_MARGIN, b / POLAR_MARGIN**3, c / POLAR_MARGIN**5)
        for a, b, c in _POLAR_TABLE[:-1]
    ),
    _POLAR_TABLE[-1],
)

# A batch saves launches and compile time, which matters only while its matrices are small.
_MOST_BATCH_ENTRIES = 1 << 20


@dataclasses.dataclass(frozen=True)
class Iteration:
    """X ← X / (margin·‖X‖), and then X ← aX + (bA + cA²)X with A = XXᵀ, `steps` times.

    Each step takes the next of `quintics`, and the last one repeats.
    """

    quintics: tuple[Quintic, ...]
    steps: int | jax.Array
    margin: float
    eps: Scalar
    precision: str | None

    def __call__(self, x: jax.Array) -> jax.Array:
        """For matrices on the last two axes, no taller than they are wide."""
        norms = sqrt(jnp.sum(jnp.square(x), (-2, -1), keepdims=True))
        x = x / (self.margin * jnp.maximum(norms, self.eps))
        rows, columns = x.shape[-2:]
        if (
            not isinstance(self.steps, int)
            or self.precision != "highest"
            or 2 * columns <= 3 * rows
        ):
            return self._plainly(x)
        quintics = [self.quintics[min(i, len(self.quintics) - 1)] for i in range(self.steps)]
        # Rounding gives A negative eigenvalues, which grow. Forming it anew keeps them small.
        starts = [0, *range(2, self.steps, 3), self.steps]
        for start, stop in itertools.pairwise(starts):
            x = self._on_the_gram_matrix(x, quintics[start:stop])
        return x

    def _plainly(self, x: jax.Array) -> jax.Array:
        times = functools.partial(jnp.matmul, precision=self.precision)
        table = jnp.asarray(self.quintics, x.dtype)

        def iterate(index: jax.Array, x: jax.Array) -> jax.Array:
            (a, b, c), gram = table[jnp.minimum(index, len(table) - 1)], times(x, x.mT)
            return a * x + times(b * gram + c * times(gram, gram), x)

        return jax.lax.fori_loop(0, self.steps, iterate, x)

    def _on_the_gram_matrix(self, x: jax.Array, quintics: list[Quintic]) -> jax.Array:
        """The same steps, with two products of X's size in all (Dao-AILab's Gram Newton-Schulz)."""
        times = functools.partial(jnp.matmul, precision=self.precision)
        gram, total = times(x, x.mT), None
        identity = jnp.broadcast_to(jnp.eye(x.shape[-2], dtype=x.dtype), gram.shape)
        for a, b, c in quintics:
            factor = a * identity + b * gram + c * times(gram, gram)
            total = factor if total is None else times(factor, total)
            gram = times(factor, times(gram, factor))  # XLA drops the last one
        return x if total is None else times(total, x)


def orthogonalised(
    iteration: Iteration, tensors: Mapping[str, jax.Array], matrices: Mapping[str, Matrix]
) -> dict[str, jax.Array]:
    """Each tensor after `iteration` on its matrices. Small ones of one shape go together."""
    results = {}
    alike: dict[tuple[tuple[int, ...], jnp.dtype], dict[str, _Flat]] = collections.defaultdict(dict)
    for path, tensor in tensors.items():
        sharding = jax.typeof(tensor).sharding
        if not sharding.mesh.explicit_axes:
            flat = _Flat(tensor, matrices[path])
            alike[flat.stack.shape[-2:], tensor.dtype][path] = flat
            continue

        def alone(x: jax.Array, matrix: Matrix = matrices[path]) -> jax.Array:
            flat = _Flat(x, matrix)
            return flat.restored(iteration(flat.stack))

        # The products contract sharded axes, which an Explicit mesh leaves us to resolve.
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            results[path] = jax.sharding.auto_axes(
                alone, axes=sharding.mesh.explicit_axes, out_sharding=sharding.spec
            )(tensor)
    for (sides, _), members in alike.items():
        for batch in _batches(members):
            stacks = [members[path].stack for path in batch]
            if len(batch) > 1:
                stacks = [stack.reshape(-1, *sides) for stack in stacks]
                ends = np.cumsum([len(stack) for stack in stacks])
                parts = jnp.split(iteration(jnp.concatenate(stacks)), ends[:-1])
            else:
                parts = [iteration(stacks[0])]
            results |= {p: members[p].restored(x) for p, x in zip(batch, parts, strict=True)}
    return results


class _Flat:
    """A tensor as a stack of wide matrices, since the Gram matrix is cheaper on the short side."""

    def __init__(self, tensor: jax.Array, matrix: Matrix) -> None:
        def length(side: tuple[int, ...]) -> int:
            return math.prod(tensor.shape[axis] for axis in side)

        rows, columns = sorted(sorted((matrix.inputs, matrix.outputs)), key=length)
        self._order = (*matrix.stack, *rows, *columns)
        ordered = tensor.transpose(self._order)
        self._shape = ordered.shape
        self.stack = ordered.reshape(
            *self._shape[: len(matrix.stack)], *map(length, (rows, columns))
        )

    def restored(self, stack: jax.Array) -> jax.Array:
        return stack.reshape(self._shape).transpose(np.argsort(self._order))


def _batches(members: Mapping[str, _Flat]) -> Iterator[list[str]]:
    batch, entries = list[str](), 0
    most = _MOST_BATCH_ENTRIES if has_one_device() else 0  # A batch has one sharding for all.
    for path, flat in members.items():
        if batch and entries + flat.stack.size > most:
            yield batch
            batch, entries = [], 0
        batch.append(path)
        entries += flat.stack.size
    yield batch
