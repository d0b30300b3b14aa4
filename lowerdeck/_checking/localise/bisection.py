"""The narrowest run of ops that still fails, in a number of trials that grows as the logarithm."""

from bisect import bisect_left
from collections.abc import Callable

# The position of the first op, and the one after the last.
Run = tuple[int, int]
Fails = Callable[[int, int], bool]


def narrowest(count: int, fails: Fails) -> Run:
    """All `count` ops together are known to fail. Of two faults the earlier is found."""
    start, stop = 0, count
    while stop - start > 1:
        middle = (start + stop) // 2
        if fails(start, middle):
            stop = middle
        elif fails(middle, stop):
            start = middle
        else:
            return around((middle - 1, middle + 1), (start, stop), fails)
    return start, stop


def around(core: Run, bounds: Run, fails: Fails) -> Run:
    """The narrowest failing run that holds `core`. Short runs compile fastest, so they come first."""
    start, stop = core
    reach = 2
    while (start, stop) != bounds and not fails(start, stop):
        start, stop = max(bounds[0], core[0] - reach), min(bounds[1], core[1] + reach)
        reach *= 4
    stop = core[1] + bisect_left(range(core[1], stop), True, key=lambda end: fails(start, end))
    return core[0] - bisect_left(range(core[0], start, -1), True, key=lambda at: fails(at, stop)), stop
