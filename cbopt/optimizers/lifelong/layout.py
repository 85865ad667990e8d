"""Between a tensor as the model holds it, and the matrices that the rule steps."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbopt import kernels
from cbopt._core.leaves import working_dtype
from cbopt._core.matrices import Matrix, Shape, resolve_matrices, resolve_matrix
from cbopt._core.meshes import is_split, replicated
from cbopt._core.paths import PyTree, leaves_by_path
from cbopt._core.tree_reading import read_tree
from cbopt._core.trees import is_trainable
from cbopt.optimizers.lifelong import rule
from cbopt.optimizers.lifelong.rule import Constants, Learnt, Now, Tensor


class Layout(NamedTuple):
    """A tensor's shape, and its axes by their job. A vector has only outputs."""

    shape: Shape
    stack: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, path: str, shape: Shape, matrix: Matrix | None) -> "Layout":
        if matrix is None:
            return cls(shape, (), (), tuple(range(len(shape))))
        own = resolve_matrix(path, matrix, shape)
        # Whitening a table's rows would mix those that were read with those that were not.
        sides = (own.outputs, own.inputs) if own.role == "embedding" else (own.inputs, own.outputs)
        return cls(shape, *(tuple(sorted(axes)) for axes in (own.stack, *sides)))

    def length(self, axes: tuple[int, ...]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def without(self, axes: tuple[int, ...]) -> Shape:
        return tuple(1 if axis in axes else n for axis, n in enumerate(self.shape))

    @property
    def copies(self) -> Shape:
        return (self.length(self.stack),) if self.stack else ()

    @property
    def has_outputs_first(self) -> bool:
        """So no transpose is needed. A single output is one long row, which vectorises."""
        return self.length(self.outputs) == 1 or self.outputs[-1:] < self.inputs[-1:]

    @property
    def _sides(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        sides = self.inputs, self.outputs
        return (sides[1], sides[0]) if self.has_outputs_first else sides

    def flat(self, x: jax.Array, *sides: int) -> jax.Array:
        """Its copies, if any, and then the matrix or these `sides`."""
        x = x.transpose(sum(self._sides, self.stack))
        return x.reshape(*self.copies, *(sides or map(self.length, self._sides)))

    def restored(self, flat: jax.Array, shape: Shape) -> jax.Array:
        order = sum(self._sides, self.stack)
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def layouts(params: PyTree, matrices: Mapping[str, Matrix] | None) -> dict[str, Layout]:
    """For each trainable tensor. One that is misread learns more slowly, but still learns."""
    leaves = leaves_by_path(params)
    shapes = {path: np.shape(x) for path, x in leaves.items() if is_trainable(x)}
    if matrices is None:
        known = {path: shown.matrix for path, shown in read_tree(params).items()}
    else:
        known = dict(resolve_matrices(matrices, {path: np.shape(x) for path, x in leaves.items()}))
    return {path: Layout.of(path, shape, known.get(path)) for path, shape in shapes.items()}


def new_tensor(c: Constants, layout: Layout, decays: bool, param: jax.Array) -> Tensor:
    param, inputs = param.astype(working_dtype(param)), layout.length(layout.inputs)
    rank = min(c.rank, inputs // 2)
    size = jnp.sqrt((param**2).mean(layout.inputs + layout.outputs))
    size = replicated(size).reshape(layout.copies)

    def full(value: float | jax.Array, *shape: int) -> jax.Array:
        return jnp.full(layout.copies + shape, value, param.dtype)

    # Cosines are orthonormal and touch every input, so no key is needed.
    waves = jnp.cos(jnp.outer(jnp.arange(rank) * jnp.pi / inputs, jnp.arange(inputs) + 0.5))
    waves /= jnp.linalg.norm(waves, axis=1, keepdims=True)
    outputs = layout.length(layout.outputs)
    directions = (
        full(waves, rank, inputs),
        full(0, rank, inputs),
        full(0, rank),
        full(0, rank, outputs),
    )
    learnt = Learnt(
        jnp.zeros(layout.copies, jnp.int32),
        jnp.maximum(size, min(c.least_scale, inputs**-0.5)),
        full(0),
        full(0, 1 + rank),
        full(0, 2 + rank),
        full(math.log(2 * c.largest)) if decays else None,
        *(x if rank else None for x in directions),
    )
    # Derived from the parameter, so that each inherits its sharding.
    by_input, by_output = (param.sum(x, keepdims=True) for x in (layout.outputs, layout.inputs))
    zeros = jnp.zeros_like
    return Tensor(zeros(param), zeros(by_input), zeros(by_output), learnt)


# Jitted, so that tensors of one shape share a trace and an eager loop compiles once.
@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def step_tensor(
    c: Constants,
    layout: Layout,
    additive: bool,
    has_kernel: bool,
    now: jax.Array,
    param: jax.Array,
    grad: jax.Array,
    old: Tensor,
) -> tuple[jax.Array, Tensor, jax.Array]:
    """`rule.step` for each copy. It gives the update if `additive`, and else the new parameter."""

    def portable(now: jax.Array, param: jax.Array, grad: jax.Array, old: Tensor) -> PyTree:
        turned = jnp.transpose if layout.has_outputs_first else jnp.asarray
        old = old._replace(trail=turned(old.trail))
        update, new, slope = rule.step(c, Now(*now), turned(param), turned(grad), old)
        result = turned(update) if additive else param + turned(update)
        return result, new._replace(trail=turned(new.trail)), slope

    def each_copy(now: jax.Array, param: jax.Array, grad: jax.Array, old: Tensor) -> PyTree:
        one = portable
        if has_kernel:
            one = kernels.lifelong_step(portable, c._asdict(), layout.has_outputs_first, additive)
        by_input, by_output = (layout.flat(x, -1) for x in old[1:3])
        flat = Tensor(layout.flat(old.trail), by_input, by_output, old.learnt)
        over = jax.vmap(one, (None, 0, 0, 0)) if layout.stack else one
        result, new, slopes = over(now, layout.flat(param), layout.flat(grad), flat)
        trail, by_input, by_output = map(layout.restored, new[:3], map(jnp.shape, old[:3]))
        new = Tensor(trail, by_input, by_output, new.learnt)
        return layout.restored(result, layout.shape), new, slopes.sum()

    split = [x for x in jax.tree.leaves((param, grad, old)) if is_split(x)]
    if not split:
        return each_copy(now, param, grad, old)
    # The products contract sharded axes, which an Explicit mesh leaves us to resolve.
    mesh = jax.typeof(split[0]).sharding.mesh
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, (param, old))
    with jax.sharding.use_abstract_mesh(mesh):
        resolved = jax.sharding.auto_axes(
            each_copy, axes=mesh.explicit_axes, out_sharding=(*specs, jax.P())
        )
        return resolved(now, param, grad, old)
