"""Which stages share a dispatch, and where the tensors between them lie."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .frame import ALIGNMENT
from .stages import Stage, Tensor, tensor_type
from .tiling import SHARED_CYCLES

# The arena is on the stack, and comes out of what the stages have for scratch.
_MOST_ARENA_BYTES = 32 << 10
# Each stage may also bind its weights, and IREE allows a dispatch 64 bindings.
_MOST_STAGES = 16
_MOST_TENSORS = 24

Readers = Mapping[Tensor, Sequence[Stage]]


@dataclass(frozen=True)
class Dispatch:
    """One stage spread over workgroups, or several in turn on one thread."""

    stages: tuple[Stage, ...]
    # The byte offset of each tensor that lives only here.
    arena: Mapping[Tensor, int] = field(default_factory=dict)
    arena_bytes: int = 0

    @property
    def bound(self) -> set[Tensor]:
        return {t for stage in self.stages for t in (*stage.inputs, *stage.outputs) if t not in self.arena}

    def __str__(self) -> str:
        return "\n  ".join([f"dispatch, arena of {self.arena_bytes} bytes", *map(str, self.stages)])


def schedule(stages: Sequence[Stage]) -> list[Dispatch]:
    """Neighbours that are too short to be worth sharing between threads save the cost of their dispatches."""
    readers = defaultdict(list)
    for stage in stages:
        for tensor in stage.inputs:
            readers[tensor].append(stage)
    dispatches: list[Dispatch] = []
    for stage in stages:
        longer = _joined(dispatches[-1], stage, readers) if dispatches else None
        dispatches[len(dispatches) - bool(longer) :] = [longer or Dispatch((stage,))]
    return dispatches


def _joined(dispatch: Dispatch, last: Stage, readers: Readers) -> Dispatch | None:
    stages = (*dispatch.stages, last)
    if len(stages) > _MOST_STAGES or any(stage.tile.cycles >= SHARED_CYCLES for stage in stages):
        return None
    # The dispatch stands where its last stage did, so nothing before that may need a result.
    if any(s.first_outside_reader is not None and s.first_outside_reader < last.position for s in stages):
        return None
    joined = Dispatch(stages, *_lay_out(stages, readers))
    return joined if joined.arena_bytes <= _MOST_ARENA_BYTES and len(joined.bound) <= _MOST_TENSORS else None


def _lay_out(stages: Sequence[Stage], readers: Readers) -> tuple[dict[Tensor, int], int]:
    """First fit. A tensor's bytes are free again after the last stage that reads it."""
    offsets: dict[Tensor, int] = {}
    live: dict[Tensor, range] = {}
    top = 0
    for stage in stages:
        for tensor in stage.outputs if stage.first_outside_reader is None else ():
            if readers[tensor] and readers[tensor][-1] in stages:
                offsets[tensor] = start = _first_gap(
                    sorted(live.values(), key=lambda r: r.start), _bytes(tensor)
                )
                live[tensor] = range(start, start + _bytes(tensor))
                top = max(top, live[tensor].stop)
        live = {tensor: span for tensor, span in live.items() if readers[tensor][-1] is not stage}
    return offsets, top


def _bytes(tensor: Tensor) -> int:
    whole = tensor_type(tensor)
    size = whole.size * whole.dtype.numpy.itemsize
    return size + -size % ALIGNMENT


def _first_gap(taken: Sequence[range], size: int) -> int:
    start = 0
    for span in taken:
        if span.start - start >= size:
            break
        start = span.stop
    return start
