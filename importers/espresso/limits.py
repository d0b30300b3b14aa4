"""Sizes that a file may claim. Each is checked before anything of that size is allocated."""

import math
from collections.abc import Sequence

from ...graph import InvalidModel, Unsupported

MAX_TEXT_BYTES = 256 << 20
MAX_ELEMENTS = (1 << 31) - 1
# Random weights are the one allocation that no bytes on disk stand behind.
MAX_RANDOM_WEIGHTS = 1 << 28
MAX_RANK = 5


def check_shape(shape: Sequence[int]) -> None:
    if not 1 <= len(shape) <= MAX_RANK:
        raise InvalidModel(f"shape {list(shape)} has {len(shape)} axes, but a blob has 1 to {MAX_RANK}")
    if min(shape) < 1:
        raise InvalidModel(f"shape {list(shape)} has no elements")
    if math.prod(shape) > MAX_ELEMENTS:
        raise Unsupported(f"shape {list(shape)} has more than {MAX_ELEMENTS} elements")
