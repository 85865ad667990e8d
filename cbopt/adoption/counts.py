"""Lets new schedules go on from the number of steps that the saved run has taken."""

from collections.abc import Callable, Sequence

import jax

from cbopt.adoption import meanings
from cbopt.adoption.pairing import Sources
from cbopt.adoption.parts import Entry, Part


def of_run(saved: Sequence[Part], sources: Sources) -> Entry | None:
    """The count of the oldest optimizer that goes on, or else that of the oldest schedule."""
    going_on = (old for each in sources.values() for old in each)
    optimizers = [x.count for x in going_on if x.count and x.tensors and _is_optimizer(x)]
    counts = optimizers or [part.count for part in saved if part.count and part.is_clock]
    if any(isinstance(x.array, jax.core.Tracer) or x.array.ndim for x in counts):
        return counts[0]
    return max(counts, key=lambda count: int(count.array), default=None)


def takers(
    new: Sequence[Part], sources: Sources, may_have_schedule: Callable[[Part], bool]
) -> list[Part]:
    """The parts that take the run's count, since they get none of their own."""
    goes_on = any(old.tensors and _is_optimizer(old) for each in sources.values() for old in each)

    def takes_it(part: Part) -> bool:
        if part in sources:
            return not any(old.count for old in sources[part])
        if part.is_clock or part.type_name == meanings.NOISE:
            return True
        # cbopt's optimizers have one count for their schedule and for their moments' correction.
        if not part.type_name.startswith("cbopt."):
            return False
        has_squares = any(meanings.is_square(meanings.role(part, name)) for name in part.fields)
        return not has_squares or (goes_on and may_have_schedule(part))

    return [part for part in new if part.count and not part.is_method and takes_it(part)]


def _is_optimizer(part: Part) -> bool:
    return not part.is_method and part.type_name != "optax.EmaState"
