"""The function of one dispatch, into which its stages write their loops."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from iree.compiler import ir

from ...core.graph import DType, TensorType
from ..ir.constants import constant_value, tensor_constant
from ..ir.control import loop, unravel
from ..ir.executables import Binding, Executable, Executables
from ..ir.numbers import Index, Num, bits_of, call_intrinsic, i64_attribute, index
from ..ir.ops import create
from ..ir.tensors import behind_reshapes
from .frame import ALIGNMENT, SCRATCH_BYTES, Buffer, Frame, stored_type
from .isa import Isa
from .schedule import Dispatch
from .stages import Packed, Tensor, tensor_type

# Planners count the data; rounding, and a few vectors of sums, come on top.
_STACK_BYTES = SCRATCH_BYTES + (24 << 10)
# From this size on a constant is an operand of its own, which stages and entry points that pack alike share.
_OWN_OPERAND_BYTES = 256 << 10


class DispatchWriter:
    """The stages' `Frame`. `results` maps the tensors of earlier dispatches to values, and gets its own."""

    def __init__(
        self,
        executables: Executables,
        isa: Isa,
        dispatch: Dispatch,
        results: dict[Tensor, ir.Value],
        is_timed: bool = False,
    ) -> None:
        self.isa, self._dispatch, self._results, self._is_timed = isa, dispatch, results, is_timed
        self._is_alone = len(dispatch.stages) == 1
        family = dispatch.stages[0].work.op.short_name if self._is_alone else "stages"
        self._executable = Executable(executables, family)
        self._executables, self._place = executables, ir.InsertionPoint.current
        self._buffers: dict[Tensor, Buffer] = {}
        self._outputs: dict[Tensor, Binding] = {}
        self._clock: Binding | None = None
        self._pool, self._pool_views = bytearray(), dict[str, ir.Value]()
        self._pool_binding: Binding | None = None
        self._stack: ir.Value | None = None
        self._stack_top = self._stack_bytes = dispatch.arena_bytes
        self._workgroups = 1
        self._workgroup: Index = 0

    def write(self) -> ir.Value | None:
        """Gives the clock's readings, a start and an end for each workgroup, if the dispatch is timed."""
        for stage in self._dispatch.stages:
            for tensor in stage.outputs:
                self._buffers[tensor] = self._output(tensor)
            # A stage's scratch is dead once it ends.
            self._stack_top = self._dispatch.arena_bytes
            if self._is_alone:
                with self._executable.body:
                    stage.emit(self)
            else:
                with self._executable.subroutine() as passed:
                    stage.emit(_Subroutine(self, self._executable.body, passed))
        if self._stack is not None:
            self._stack.set_type(ir.Type.parse(f"memref<{self._stack_bytes}xi8>"))
        if self._pool_binding:
            self._pool_binding.source = tensor_constant(np.frombuffer(self._pool, np.int8), DType.INT8)
            for element, view in self._pool_views.items():
                view.set_type(ir.Type.parse(_memref(len(self._pool) * 8 // bits_of(element), element)))
        values = self._executable.dispatch([self._workgroups])
        self._results.update({tensor: values[binding] for tensor, binding in self._outputs.items()})
        return values[self._clock] if self._clock else None

    @contextmanager
    def grid(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        self._workgroups, self._workgroup = math.prod(counts), self._executable.workgroup_id()
        start = call_intrinsic(self.isa.clock, [], "i64", None) if self._is_timed else None
        yield unravel(self._workgroup, counts)
        if start is not None:
            self._clock, readings = self._bind(TensorType((self._workgroups, 2), DType.INT64))
            readings.store(start, self._workgroup * 2)
            readings.store(call_intrinsic(self.isa.clock, [], "i64", None), self._workgroup * 2 + 1)

    def buffer(self, tensor: Hashable) -> Buffer:
        source = tensor if isinstance(tensor, Packed) or tensor in self._buffers else behind_reshapes(tensor)
        if source not in self._buffers:
            whole = tensor_type(source)
            known = None if isinstance(source, Packed) else constant_value(source)
            if known is None:
                self._buffers[source] = self._bind(whole, self._results.get(source, source))[1]
            else:
                packed = self.constant(known, stored_type(whole.dtype))
                self._buffers[source] = replace(packed, is_bool=whole.dtype is DType.BOOL)
        return self._buffers[source]

    def constant(self, array: np.ndarray, element: str) -> Buffer:
        flat = np.ascontiguousarray(array, DType(element).numpy).reshape(-1)
        if flat.nbytes >= _OWN_OPERAND_BYTES:
            with self._place:
                value = self._executables.weights(flat)
            return self._bind(TensorType(flat.shape, DType(element)), value)[1]
        # The pool's value, and so the length of its views, are known only at the end.
        self._pool_binding = self._pool_binding or self._executable.bind(TensorType((), DType.INT8))
        if element not in self._pool_views:
            self._pool_views[element] = self._executable.view(self._pool_binding, _memref(1, element))
        origin = len(self._pool) // flat.itemsize
        self._pool += flat.tobytes() + bytes(-flat.nbytes % ALIGNMENT)
        return Buffer(self._pool_views[element], element, origin)

    def scratch(self, element: str, size: int) -> Buffer:
        """On the stack while there is room, and then in a temporary tensor."""
        size += -size % ALIGNMENT
        start, end = self._stack_top, self._stack_top + size * bits_of(element) // 8
        if end > _STACK_BYTES:
            _, temporary = self._bind(TensorType((self._workgroups, size), DType(element)))
            return temporary.shifted(self._workgroup * size)
        self._stack_top, self._stack_bytes = end, max(end, self._stack_bytes)
        return self._on_stack(TensorType((size,), DType(element)), start)

    def _output(self, tensor: Tensor) -> Buffer:
        if tensor in self._dispatch.arena:
            return self._on_stack(tensor_type(tensor), self._dispatch.arena[tensor])
        self._outputs[tensor], buffer = self._bind(tensor_type(tensor))
        return buffer

    def _bind(self, whole: TensorType, operand: ir.Value | None = None) -> tuple[Binding, Buffer]:
        element = stored_type(whole.dtype)
        binding = self._executable.bind(whole if operand is None else operand)
        view = self._executable.view(binding, _memref(whole.size, element))
        return binding, Buffer(view, element, is_bool=whole.dtype is DType.BOOL)

    def _on_stack(self, whole: TensorType, offset: int) -> Buffer:
        element = stored_type(whole.dtype)
        with self._executable.declarations:
            if self._stack is None:
                self._stack = create(
                    "memref.alloca",
                    results=[ir.Type.parse("memref<1xi8>")],
                    alignment=i64_attribute(ALIGNMENT),
                    operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]),
                ).result
            typed = ir.Type.parse(f"memref<{whole.size}x{element}>")
            view = create("memref.view", [self._stack, index(offset).value], [typed]).result
        return Buffer(view, element, is_bool=whole.dtype is DType.BOOL)


class _Subroutine:
    """The `Frame` of a stage that shares its dispatch. Buffers are arguments, so equal layers share code."""

    def __init__(
        self, outer: Frame, caller: ir.InsertionPoint, passed: Callable[[ir.Value], ir.Value]
    ) -> None:
        self.isa, self._outer, self._caller, self._passed = outer.isa, outer, caller, passed
        self._buffers: dict[Hashable, Buffer] = {}

    @contextmanager
    def grid(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        with loop(0, math.prod(counts)) as position:
            yield unravel(position, counts)

    def buffer(self, tensor: Hashable) -> Buffer:
        if tensor not in self._buffers:
            self._buffers[tensor] = self._argument(self._outer.buffer(tensor))
        return self._buffers[tensor]

    def constant(self, array: np.ndarray, element: str) -> Buffer:
        return self._argument(self._outer.constant(array, element))

    def scratch(self, element: str, size: int) -> Buffer:
        return self._argument(self._outer.scratch(element, size))

    def _argument(self, buffer: Buffer) -> Buffer:
        with self._caller:
            memref = create(
                "memref.cast", [buffer.memref], [ir.Type.parse(_memref("?", buffer.element))]
            ).result
            origin = index(buffer.origin).value
        return replace(buffer, memref=self._passed(memref), origin=Num(self._passed(origin)))


def _memref(size: int | str, element: str) -> str:
    # IREE packs tensors into larger allocations, so a binding may start anywhere in one.
    return f"memref<{size}x{element}, strided<[1], offset: ?>>"
