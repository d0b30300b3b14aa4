"""A call on a GPU as one command buffer, recorded once: one submission, one wait, and no allocation.

On CUDA the command buffer is a CUDA graph. `pipelines/iree/recording.py` describes the entries used here.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import iree.runtime as iree

from ...core.graph import Signature
from ...core.graph.arrays import fit_inputs
from .transfers import Queue, StagedCall, device_buffer, device_view

# Sets of device arrays that are remembered. A loop that feeds results back alternates between two or three.
_REMEMBERED_CALLS = 4
# Of each result, kept for later calls when their arrays have gone.
_SPARE_RESULTS = 4

Views = Sequence[iree.HalBufferView]


class Variables:
    """Those of a session's recorded calls. They are in buffers of its own, which `main` knows nothing of."""

    def __init__(self, queue: Queue, context: iree.VmContext, getter: iree.VmFunction | None) -> None:
        initial = _initial_values(context, getter) if getter else []
        self.buffers = [device_buffer(queue.device, view.byte_length) for view in initial]
        self._queue, self._resets = queue, [(v.get_buffer(), b) for v, b in zip(initial, self.buffers)]
        self.reset()

    def reset(self) -> None:
        self._queue.copy(self._resets)


class RecordedCall(StagedCall):
    """`main` must not be called beside it."""

    def __init__(
        self,
        queue: Queue,
        scope: AbstractContextManager[None],
        signature: Signature,
        context: iree.VmContext,
        record: iree.VmFunction,
        variables: Variables,
    ) -> None:
        super().__init__(queue, scope, signature)
        self._context, self._record = context, record
        sizes = json.loads(record.reflection["lowerdeck.scratch"])
        self._standing = [*variables.buffers, *(device_buffer(queue.device, size) for size in sizes)]
        staged = [staging.buffer for staging in (*self._inputs.values(), *self._outputs.values())]
        self._commands = self._recorded(staged, is_reused=True)
        self._spare: list[list[iree.HalBufferView]] = [[] for _ in signature.outputs]
        self._remembered: dict[tuple[iree.HalBufferView, ...], iree.HalCommandBuffer | None] = {}

    def run(
        self, context: iree.VmContext, main: iree.VmFunction, inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        self._stage(fit_inputs(self._signature.inputs, inputs))
        with self._scope:
            self._queue.execute(self._commands)
        return self._results()

    def run_on_device(self, inputs: Views, may_recur: bool) -> list[iree.HalBufferView]:
        """Building a CUDA graph costs many calls, so it is done when the same buffers come a second time."""
        results = [
            spare.pop() if spare else device_view(self._queue.device, spec)
            for spec, spare in zip(self._signature.outputs, self._spare)
        ]
        views = (*inputs, *results)
        has_recurred = views in self._remembered
        commands = self._remembered.pop(views, None)
        if commands is None:
            commands = self._recorded([view.get_buffer() for view in views], is_reused=has_recurred)
        if may_recur:
            self._remembered[views] = commands if has_recurred else None
            if len(self._remembered) > _REMEMBERED_CALLS:
                del self._remembered[next(iter(self._remembered))]
        self._queue.execute(commands)
        return results

    def recycle(self, position: int, result: iree.HalBufferView) -> None:
        """Needs no lock, since a finalizer calls it."""
        if len(self._spare[position]) < _SPARE_RESULTS:
            self._spare[position].append(result)

    def _recorded(self, buffers: Sequence[iree.HalBuffer], is_reused: bool) -> iree.HalCommandBuffer:
        arguments, results = iree.VmVariantList(1 + len(buffers) + len(self._standing)), iree.VmVariantList(1)
        arguments.push_int(self._queue.binding_capacity(is_reused))
        for buffer in (*buffers, *self._standing):
            arguments.push_ref(buffer)
        self._context.invoke(self._record, arguments, results)
        return results.get_as_object(0, iree.HalCommandBuffer)


def _initial_values(context: iree.VmContext, variables: iree.VmFunction) -> list[iree.HalBufferView]:
    context.invoke(variables, iree.VmVariantList(0), results := iree.VmVariantList(1))
    slots = results.get_as_list(0)
    return [slots.get_as_object(at, iree.HalBufferView) for at in range(len(slots))]
