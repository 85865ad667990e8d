"""What is run on each long problem. A setting is a learning rate and a weight decay."""

from typing import NamedTuple


class Plan(NamedTuple):
    """The plain optimizer tries the `grid`. `plastic` also runs at the `untuned` settings."""

    grid: tuple
    tuning_seeds: int
    untuned: tuple
    rival: str
    digits: int


# Each rival was among the strongest on the suite's small problems of the same kind.
PLANS = {
    "long-images": Plan(
        grid=((5e-5, 0), (1e-4, 0), (1e-4, 0.05), (1e-4, 0.3), (2e-4, 0.3), (1e-3, 0)),
        tuning_seeds=1,
        untuned=((1e-3, 0),),
        rival="l2_init",
        digits=1,
    ),
    "long-languages": Plan(
        grid=((5e-4, 0), (1e-3, 0), (1e-3, 0.1), (3e-3, 0.1)),
        tuning_seeds=1,
        untuned=(),
        rival="regularize_spectrum",
        digits=3,
    ),
    "long-ppo": Plan(
        grid=((2.5e-4, 0), (7.5e-4, 0), (7.5e-4, 0.3), (2e-3, 0), (2e-3, 0.1), (5e-3, 0)),
        tuning_seeds=6,
        untuned=((5e-3, 0),),
        rival="reset_layers",
        digits=0,
    ),
}
