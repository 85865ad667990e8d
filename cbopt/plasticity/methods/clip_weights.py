"""Weight clipping: keep each layer's weights within a multiple of their initial range."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from cbopt._core.matrices import Matrix, check_matrices, resolve_matrices
from cbopt._core.paths import PyTree, leaves_by_path, nearest
from cbopt._core.trees import Mask, is_trainable, selected
from cbopt._core.validation import POSITIVE, check, check_choice, check_static_int, real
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
    output_axis: int = -1,
    fan_in: Mapping[str, int] | None = None,
    mask: Mask | None = None,
    matrices: Mapping[str, Matrix] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """After each step of `inner`, clips the weights to ±kappa / √fan_in.

    A tensor's fan-in is its size over the length of `output_axis`; above 1, it is a weight.
    Any other tensor is a bias if a weight with as many outputs stands beside it
    in the tree, and takes that weight's bound. The rest, such as norm scales, are not clipped.

    Args:
        inner: any optax optimizer. Its moments are left alone.
        kappa: the bound, in units of torch's and Equinox's initial range. He's uniform
            initialisation reaches √6 ≈ 2.4, He's normal one 3.2, and flax's default 2.3.
            It may be traced.
        output_axis: -1 for flax's layout, 0 for Equinox's.
        fan_in: fan-ins by path, for tensors that the rule above would misjudge: stacked layers,
            attention projections, embeddings.
        mask: the parameters to act on, as for weight decay. The default is all.
        matrices: from `cbopt.find_matrices`. It says which tensors are weights, and their fan-ins,
            in any layout. Embeddings are then not clipped.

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
    check_choice((-1, 0), output_axis=output_axis)
    given = dict(fan_in or {})
    check_static_int(1, **{f"fan_in[{path!r}]": value for path, value in given.items()})
    if matrices is not None:
        check_matrices(matrices)
    return wrap(inner, _ClipWeights(real(kappa), output_axis, given, mask, matrices))


@dataclasses.dataclass(frozen=True)
class _ClipWeights(Method):
    kappa: ArrayLike
    output_axis: int
    given: Mapping[str, int]
    mask: Mask | None
    matrices: Mapping[str, Matrix] | None

    name = "clip_weights"
    state_type = ClipWeightsState
    _handles_blocks = True

    def init(self, params: PyTree) -> ClipWeightsState:
        return ClipWeightsState(None)

    def weights(self, step: Step, state: ClipWeightsState) -> tuple[Step, ClipWeightsState]:
        shapes = {p: step.shards[p].whole_shape for p, x in step.old.items() if is_trainable(x)}
        clipped = {}
        for path, fan in self._fans(step.editable(self.mask), shapes).items():
            weight = step.weight(path)
            bound = jnp.asarray(self.kappa / math.sqrt(fan), weight.dtype)
            clipped[path] = jnp.clip(weight, -bound, bound)
        return step.move(clipped), state

    def _outlook(self, params: PyTree, frozen: frozenset[str]) -> tuple[Collection[str], Change]:
        shapes = {
            path: jnp.shape(x) for path, x in leaves_by_path(params).items() if is_trainable(x)
        }
        fans = self._fans(selected(self.mask, params), shapes)
        if not fans:
            raise ValueError(
                "clip_weights found no weight matrix to clip. Check mask, or name the tensors in "
                "fan_in."
            )
        return fans.keys() - frozen, "move"

    def _fans(self, paths: Collection[str], shapes: Shapes) -> dict[str, int]:
        """The fan-in of each weight among `paths`, and for a bias that of its weight."""
        if unknown := [path for path in self.given if path not in shapes]:
            raise ValueError(
                f"fan_in names {unknown[0]!r}, which is no parameter. The nearest paths are "
                f"{nearest(unknown[0], shapes)}."
            )
        layers = self._layers(shapes)
        fans = {}
        for path in paths:
            folder, size = path.rpartition("/")[0], math.prod(shapes[path])
            beside = {
                f for p, (f, n) in layers.items() if p.rpartition("/")[0] == folder and n == size
            }
            candidates = {layers[path][0]} if path in layers else beside
            if len(candidates) > 1:
                raise ValueError(
                    f"{path!r} could be the bias of several weights with different fan-ins. Give "
                    f"its own as fan_in={{{path!r}: ...}}, or leave it out with mask."
                )
            if candidates:
                fans[path] = candidates.pop()
        return fans

    def _layers(self, shapes: Shapes) -> dict[str, tuple[int, int]]:
        """For each weight: its fan-in, and the size that its bias would have."""
        outputs = {path: shape[self.output_axis] if shape else 0 for path, shape in shapes.items()}
        if self.matrices is None:
            fans = {
                p: math.prod(shape) // outputs[p] for p, shape in shapes.items() if len(shape) > 1
            }
            fans = {path: fan for path, fan in fans.items() if fan > 1}
        else:
            found = resolve_matrices(self.matrices, shapes).items()
            fans = {path: m.fans(shapes[path])[0] for path, m in found if m.role != "embedding"}
            outputs |= {path: math.prod(shapes[path]) // fan for path, fan in fans.items()}
        return {path: (fan, outputs[path]) for path, fan in (fans | dict(self.given)).items()}
