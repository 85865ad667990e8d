"""Models in four styles, with the groups that each must yield.

Every width is `W`, as are batch and sequence lengths, so that shapes give nothing away.
"""

from tests.units.zoo import constructs, equinox_models, linen_models, nnx_models, plain_models
from tests.units.zoo.case import ZOO, Case, W

__all__ = [
    "ZOO",
    "Case",
    "W",
    "constructs",
    "equinox_models",
    "linen_models",
    "nnx_models",
    "plain_models",
]
