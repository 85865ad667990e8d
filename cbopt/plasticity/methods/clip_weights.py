"""Weight clipping: keep each layer's weights within a multiple of their initial range."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.matrices import Matrix, check_matrices, resolve_matrices
from cbopt._core.paths import PyTree, folder, leaves_by_path, nearest
from cbopt._core.tree_reading import Doubt, Shown, read_tree, refuse_unread
from cbopt._core.trees import Mask, is_trainable, selected
from cbopt._core.validation import POSITIVE, check, check_choice, check_static_int, real
from cbopt.plasticity.edits import Edit
from cbopt.plasticity.method import Method
from cbopt.plasticity.moments.slots import Change
from cbopt.plasticity.pipeline import wrap
from cbopt.plasticity.step import Step

Shapes = Mapping[str, tuple[int, ...]]


class ClipWeightsState(NamedTuple):
    """The state of `clip_weights`.

    Attributes:
        inner_state: the inner optimizer's state.
    """

    inner_state: optax.OptState


def clip_weights(
    inner: optax.GradientTransformation,
    *,
    kappa: ArrayLike,
    output_axis: int | None = None,
    fan_in: Mapping[str, int] | None = None,
    mask: Mask | None = None,
    matrices: Mapping[str, Matrix] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After each step of `inner`, clips the weights to ±kappa / √fan_in.

    A bias takes the bound of the weight beside it. Embeddings and norms are not clipped.
    Without `matrices`, the weights and their fan-ins are read off the tree, by Equinox's layer
    types and by names, and `init` refuses a tensor that leaves doubt.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        kappa: the bound, in units of torch's and Equinox's initial range. He's uniform
            initialisation reaches √6 ≈ 2.4, He's normal one 3.2, and flax's default 2.3.
            It may be traced.
        output_axis: -1 or 0, to read each weight as that axis against all its others.
        fan_in: fan-ins by path. These tensors are clipped, whatever they are.
        mask: the parameters to act on, as for weight decay. The default is all.
        matrices: from `cbopt.find_matrices`. It says which tensors are weights, and their fan-ins,
            in any layout.

    Examples:
        >>> import cbopt, jax.numpy as jnp, optax
        >>> params = {"kernel": jnp.zeros((4, 2)), "bias": jnp.array([-3.0, 0.25])}
        >>> tx = cbopt.clip_weights(optax.sgd(0.0), kappa=1.0)
        >>> params, _ = cbopt.step(tx, params, tx.init(params), params)
        >>> params["bias"].tolist()
        [-0.5, 0.25]

    Reference:
        Elsayed et al., Weight clipping for deep continual and reinforcement learning, RLC 2024.
    """
    check(POSITIVE, kappa=kappa)
    check_choice((None, -1, 0), output_axis=output_axis)
    given = dict(fan_in or {})
    check_static_int(1, **{f"fan_in[{path!r}]": value for path, value in given.items()})
    if matrices is not None:
        check_matrices(matrices)
    return wrap(inner, _ClipWeights(real(kappa), output_axis, given, mask, matrices))


@dataclasses.dataclass(frozen=True)
class _ClipWeights(Method):
    kappa: ArrayLike
    output_axis: int | None
    given: Mapping[str, int]
    mask: Mask | None
    matrices: Mapping[str, Matrix] | None

    name = "clip_weights"
    state_type = ClipWeightsState
    takes_blocks = True

    def init(self, params: PyTree) -> ClipWeightsState:
        return ClipWeightsState(None)

    def propose(self, step: Step, state: ClipWeightsState) -> tuple[Edit, ClipWeightsState]:
        shapes = {p: x.shape for p, x in step.shapes.items() if is_trainable(step.old[p])}
        clipped = {}
        for path, fan in self._fans(step.editable(self.mask), shapes, step.params).items():
            weight = step.weight(path)
            bound = jnp.asarray(self.kappa / math.sqrt(fan), weight.dtype)
            clipped[path] = jnp.clip(weight, -bound, bound)
        return Edit(clipped), state

    def changes(self, params: PyTree) -> tuple[Collection[str], Change]:
        shapes = {
            path: jnp.shape(x) for path, x in leaves_by_path(params).items() if is_trainable(x)
        }
        fans = self._fans(selected(self.mask, params), shapes, params)
        if not fans:
            raise ValueError(
                "clip_weights found no weight matrix to clip, and leaves embeddings alone. Check "
                "mask and matrices, or name the tensors in fan_in."
            )
        return fans.keys(), "move"

    def _fans(self, paths: Collection[str], shapes: Shapes, params: PyTree) -> dict[str, int]:
        """The fan-in of each weight among `paths`, and for a bias that of its weight."""
        if unknown := [path for path in self.given if path not in shapes]:
            raise ValueError(
                f"fan_in names {unknown[0]!r}, which is no parameter. The nearest paths are "
                f"{nearest(unknown[0], shapes)}."
            )
        shown = read_tree(params)
        own = self._layers(paths, shapes, shown)
        outputs = {path: math.prod(shapes[path]) // fan for path, fan in own.items()}
        layers = own | dict(self.given)
        fans = {}
        for path in paths:
            candidates = {layers[path]} if path in layers else set()
            if not candidates and _is_bias(path, shown):
                candidates = {
                    fan
                    for other, fan in layers.items()
                    if folder(other) == folder(path)
                    and math.prod(shapes[path]) == outputs.get(other)
                }
            if len(candidates) > 1:
                raise ValueError(
                    f"{path!r} could be the bias of several weights with different fan-ins. Give "
                    f"its own as fan_in={{{path!r}: ...}}, or leave it out with mask."
                )
            if candidates:
                fans[path] = candidates.pop()
        return fans

    def _layers(
        self, paths: Collection[str], shapes: Shapes, shown: Mapping[str, Shown]
    ) -> dict[str, int]:
        """The fan-in of each weight."""
        if self.matrices is not None:
            matrices = resolve_matrices(self.matrices, shapes)
        else:
            matrices = {path: own.matrix for path, own in shown.items() if own.matrix}
        layers = {path: m for path, m in matrices.items() if m.role != "embedding"}
        fans = {path: matrix.fans(shapes[path])[0] for path, matrix in layers.items()}
        if self.matrices is None and self.output_axis is not None:
            fans = {p: math.prod(shapes[p]) // shapes[p][self.output_axis] for p in layers}
        elif self.matrices is None:
            problems = {
                path: doubt.value
                for path in paths
                for doubt in shown[path].doubts
                if doubt != Doubt.FILTERS and path not in self.given
            }
            refuse_unread(self.name, problems)
        return fans


def _is_bias(path: str, shown: Mapping[str, Shown]) -> bool:
    """Whether it is named as one, or is the second of a pair `(weight, bias)`."""
    folder, slash, name = path.rpartition("/")
    return shown[path].vector == "bias" or (name == "1" and f"{folder}{slash}2" not in shown)
