"""Normalize and project: hold each hidden matrix at its initial norm."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cbopt._core.matrices import Matrix, check_matrices
from cbopt._core.meshes import replicated
from cbopt._core.paths import PyTree
from cbopt._core.storage import widen
from cbopt._core.trees import Mask, selected
from cbopt._core.validation import check_count
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.methods.matrices import matrices_among
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.reset.fresh import state_key
from cbopt.plasticity.step import Step, Tensors


class NormalizeAndProjectState(NamedTuple):
    """The state of `normalize_and_project`.

    Attributes:
        phase: steps since the last projection.
        norms: by path, the initial norm of each matrix in the tensor.
        inner_state: the inner optimizer's state.
    """

    phase: jax.Array
    norms: dict[str, jax.Array]
    inner_state: optax.OptState


def normalize_and_project(
    inner: optax.GradientTransformation,
    *,
    every: int = 1,
    matrices: Mapping[str, Matrix] | None = None,
    mask: Mask | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After every `every`-th step of `inner`, sets W ← W·‖W₀‖ / ‖W‖ in each hidden layer.

    The model must do the normalizing, with a norm before each nonlinearity. Its output then
    ignores ‖W‖, but a growing ‖W‖ would shrink every later step. With that gone, the learning rate
    decays only if its schedule does. Biases, norm scales and matrices that start at zero are left
    alone.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        every: steps between projections.
        matrices: from `cbopt.find_matrices`. It says which layers are hidden, and tells the layers
            of a stack apart. A tree does not show its output layer, so this or `mask` is needed.
        mask: the parameters to act on, as for weight decay. Without `matrices`, it says which
            layers are hidden.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> params, grads = {"w": jnp.array([[5.0, 0.0]])}, {"w": jnp.array([[-1.0, -8.0]])}
        >>> tx = cbopt.normalize_and_project(optax.sgd(1.0), matrices={"w": cbopt.Matrix(0, 1)})
        >>> cbopt.step(tx, params, tx.init(params), grads)[0]["w"].tolist()
        [[3.0, 4.0]]

    Reference:
        Lyle et al., Normalization and effective learning rates in reinforcement learning, 2024.
    """
    check_count(1, every=every)
    if matrices is not None:
        check_matrices(matrices)
    elif mask is None:
        raise ValueError(
            "normalize_and_project must spare the output layer, and parameters alone do not show "
            "which that is. Pass matrices=cbopt.find_matrices(model_fn, params, x), or a mask "
            "that marks the hidden layers."
        )
    return wrap(inner, _Project(every, matrices, mask))


@dataclasses.dataclass(frozen=True)
class _Project(Method):
    every: int
    matrices: Mapping[str, Matrix] | None
    mask: Mask | None

    name = "normalize_and_project"
    state_type = NormalizeAndProjectState

    def init(self, params: PyTree) -> NormalizeAndProjectState:
        weights, hidden = selected(self.mask, params), self._hidden(params)
        if not hidden:
            raise ValueError(f"{self.name} found no hidden matrix. Check mask and matrices.")
        # Without `matrices`, the state goes by shapes and so does not depend on names.
        kept = hidden if self.matrices else matrices_among(self.name, None, params, self.mask)
        norms = {state_key(path): _norm(weights[path], matrix) for path, matrix in kept.items()}
        return NormalizeAndProjectState(jnp.zeros((), jnp.int32), norms, None)

    def propose(
        self, step: Step, state: NormalizeAndProjectState
    ) -> tuple[Edit, NormalizeAndProjectState]:
        def project(weights: Tensors) -> Tensors:
            projected = {}
            for path, matrix in self._hidden(step.params).items():
                if path in weights:
                    initial, norm = state.norms[state_key(path)], _norm(weights[path], matrix)
                    applies = (initial > 0) & (norm > 0) & jnp.isfinite(norm)
                    factor = jnp.where(applies, initial / jnp.where(applies, norm, 1), 1)
                    projected[path] = factor * widen(weights[path])
            return projected

        phase, due = step.tick(state.phase, self.every)
        return Edit(project, when=due), state._replace(phase=phase)

    def _hidden(self, params: PyTree) -> dict[str, Matrix]:
        found = matrices_among(self.name, self.matrices, params, self.mask)
        return {path: matrix for path, matrix in found.items() if matrix.role == "hidden"}

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        return self._hidden(params).keys(), "move"


def _norm(weight: jax.Array, matrix: Matrix) -> jax.Array:
    squares = jnp.sum(jnp.square(widen(weight)), matrix.inputs + matrix.outputs, keepdims=True)
    return jnp.sqrt(replicated(squares))
