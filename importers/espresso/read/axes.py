"""The shapes that a blob may have. Each is checked before anything of that size is allocated."""

import math
from collections.abc import Sequence

from ....core.graph import InvalidModel
from ....core.system import limits

MAX_RANK = 5


def check_shape(shape: Sequence[int]) -> None:
    if not 1 <= len(shape) <= MAX_RANK:
        raise InvalidModel(f"shape {list(shape)} has {len(shape)} axes, but a blob has 1 to {MAX_RANK}")
    if min(shape) < 1:
        raise InvalidModel(f"shape {list(shape)} has no elements")
    limits.ELEMENTS.check(math.prod(shape), f"shape {list(shape)}")
