"""`Units` and `Axis`: which entries of which tensors are replaced together."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Literal, get_args

import jax

from cbopt._core.validation import check_choice, check_flag, check_static_int

Kind = Literal["neuron", "channel", "head", "expert", "recurrent"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclasses.dataclass(frozen=True)
class Axis:
    """The axis of one parameter tensor along which a group's units lie.

    Entry `start + i` along `axis` belongs to unit `(i // block) % size`.

    Attributes:
        path: the tensor's keys in the parameter tree, joined by `/`.
        axis: the axis that counts the units. It may be negative.
        block: how many consecutive entries belong to one unit, such as the width of a head.
        start: where the group's span begins, if the axis also holds something else.
        stop: where the span ends. The default is the end of the axis.
        stack: the axes that hold independent copies (scanned layers, ensemble members), each with
            its own units.
        init: a `jax.nn.initializers` function for fresh values. It sees the shape of the whole
            tensor, less its stack axes.
        multiplies: whether an attached tensor multiplies the unit, as a norm's scale or a
            depthwise filter does, so that zero there would silence it.
        found_shape: the shape of the tensor on which `find_units` found it, or None.
    """

    path: str
    axis: int
    _: dataclasses.KW_ONLY
    block: int = 1
    start: int = 0
    stop: int | None = None
    stack: tuple[int, ...] = ()
    init: jax.nn.initializers.Initializer | None = None
    multiplies: bool = dataclasses.field(default=False, compare=False)
    found_shape: tuple[int, ...] | None = dataclasses.field(
        default=None, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.path, str):
            raise ValueError(
                f"An Axis takes a path such as 'dense0/kernel', the keys joined by '/'; "
                f"got {self.path!r}."
            )
        stack = tuple(self.stack) if isinstance(self.stack, Sequence) else (self.stack,)
        object.__setattr__(self, "stack", stack)
        if not all(isinstance(axis, numbers.Integral) for axis in (self.axis, *stack)):
            raise ValueError(
                f"axis and stack of {self.path!r} must be integers; got {self.axis!r} and {stack}."
            )
        check_flag(multiplies=self.multiplies)
        check_static_int(1, block=self.block)
        check_static_int(0, start=self.start)
        if self.stop is not None:
            check_static_int(self.start + 1, stop=self.stop)
        if self.init is not None and not callable(self.init):
            raise ValueError(
                f"init of {self.path!r} must be a function of (key, shape, dtype), such as "
                f"jax.nn.initializers.he_uniform(); got {self.init!r}."
            )


@dataclasses.dataclass(frozen=True)
class Units:
    """A group of like units: the neurons of a layer, its channels, its heads.

    Attributes:
        incoming: the weights that compute the units. A reset redraws them.
        outgoing: the weights that read the units. A reset zeroes them.
        attached: other entries that belong to a unit, such as biases and norm scales. A reset
            redraws them, and no utility reads them.
        size: the number of units. The default is the least `span // block` of all the axes.
        kind: what a unit is: a "neuron", a "channel", a "head", a whole "expert" or a "recurrent"
            unit. Groups can be selected by it.

    Examples:
        >>> import cbopt
        >>> hidden = cbopt.Units(
        ...     incoming=[cbopt.Axis("dense0/kernel", -1)],
        ...     outgoing=[cbopt.Axis("dense1/kernel", 0)],
        ...     attached=[cbopt.Axis("dense0/bias", 0)],
        ... )
        >>> units = {"hidden": hidden}
    """

    incoming: Sequence[Axis]
    outgoing: Sequence[Axis]
    attached: Sequence[Axis] = ()
    size: int | None = None
    _: dataclasses.KW_ONLY
    kind: Kind = dataclasses.field(default="neuron", compare=False)

    def __post_init__(self) -> None:
        check_choice(KINDS, kind=self.kind)
        for role in ("incoming", "outgoing", "attached"):
            given = getattr(self, role)
            axes = tuple(given) if isinstance(given, Sequence) else (given,)
            if not all(isinstance(axis, Axis) for axis in axes):
                raise ValueError(
                    f"{role} must be a list of cbopt.Axis, such as "
                    f"[cbopt.Axis('dense0/kernel', -1)]; got {given!r}."
                )
            if not axes and role != "attached":
                raise ValueError(
                    f"{role} is empty. A unit needs weights that compute it (incoming) and "
                    "weights that read it (outgoing): give at least one cbopt.Axis for each."
                )
            object.__setattr__(self, role, axes)
        if self.size is not None:
            check_static_int(1, size=self.size)
