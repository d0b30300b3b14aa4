"""The plumbing of one kernel: its executable, its buffers, and the dispatch that calls it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
from iree.compiler import ir

from ...core.graph import DType, TensorType
from ..arithmetic.registers import narrow, widen
from ..ir.constants import constant_value, tensor_constant
from ..ir.control import unravel
from ..ir.numbers import Index, Num, bits_of, emit, i64_attribute, index
from ..ir.ops import create, mlir_type, type_of
from .isa import Isa, call_intrinsic

# What a kernel may keep on the stack. IREE's worker threads have 128 KiB.
SCRATCH_BYTES = 64 << 10
# Planners count the data; rounding, and a few vectors of sums, come on top.
_SCRATCH_SLACK = 24 << 10
_ALIGNMENT = 64
NUMPY_KINDS = {
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "f16": np.float16,
    "f32": np.float32,
}
_NO_PIPELINE = "#iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"


def stored_kind(dtype: DType) -> str:
    return dtype.mlir if dtype.is_float else f"i{8 * dtype.numpy.itemsize}"


@dataclass(frozen=True)
class Buffer:
    """Flat memory. `load` and `store` move its bits; `read` and `write` convert to and from registers."""

    memref: ir.Value
    kind: str
    origin: Index = 0
    is_bool: bool = False

    def shifted(self, offset: Index) -> "Buffer":
        return replace(self, origin=self.origin + offset)

    def load(self, offset: Index, lanes: int | None = None) -> Num:
        operands = [Num(self.memref, "memref"), index(self.origin + offset)]
        return emit("memref.load" if lanes is None else "vector.load", operands, self.kind, lanes)

    def store(self, value: Num, offset: Index) -> None:
        operands = [value.value, self.memref, index(self.origin + offset).value]
        create("memref.store" if value.lanes is None else "vector.store", operands)

    def read(self, offset: Index, lanes: int | None = None) -> Num:
        loaded = self.load(offset, lanes)
        return loaded.compare("ne", 0) if self.is_bool else widen(loaded, DType(self.kind))

    def write(self, value: Num, offset: Index) -> None:
        self.store(narrow(value, DType(self.kind)), offset)


@dataclass
class Timing:
    """The clock readings of one dispatch: a start and an end for each workgroup."""

    name: str
    op: str
    multiply_adds: int
    readings: ir.Value


@dataclass
class Library:
    """The kernels of one module. Equal kernels are compiled once."""

    module: ir.Module
    isa: Isa
    threaded: bool = False
    # Where the dispatches in this block leave their timings, if the module is being profiled.
    timed_block: ir.Block | None = None
    timings: list[Timing] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)


class Kernel:
    """Build the body inside `workgroups`, then `dispatch` it where its results are wanted."""

    def __init__(self, library: Library, family: str) -> None:
        self.isa, self.threaded = library.isa, library.threaded
        self._library, self._family = library, family
        self._timed = (
            library.timed_block is not None and ir.InsertionPoint.current.block == library.timed_block
        )
        self._inputs: dict[ir.Value, Buffer] = {}
        self._outputs: list[tuple[TensorType, Buffer]] = []
        self._constants = bytearray()
        self._constant_views: dict[str, Buffer] = {}
        self._known: dict[ir.Value, Buffer] = {}
        self._temporaries: list[tuple[TensorType, Buffer]] = []
        self._stack_left = SCRATCH_BYTES + _SCRATCH_SLACK
        self._workgroups = 1
        self._group_id: Index = 0
        with ir.InsertionPoint.at_block_begin(library.module.body):
            self._executable = ir.Operation.create("stream.executable", regions=1)
        with ir.InsertionPoint(self._executable.regions[0].blocks.append()):
            self._export = ir.Operation.create("stream.executable.export", regions=1)
            inner = ir.Operation.create("builtin.module", regions=1)
            create("stream.executable.end")
        with ir.InsertionPoint(inner.regions[0].blocks.append()):
            self._function = ir.Operation.create("func.func", regions=1)
        self._body = self._function.regions[0].blocks.append()
        with ir.InsertionPoint(self._body):
            self._zero = index(0).value
            self._end_of_declarations = index(0).value.owner

    @contextmanager
    def workgroups(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        """The body runs once for each position in a grid of `counts`, on any thread."""
        self._workgroups = int(np.prod(counts))
        with ir.InsertionPoint(self._body):
            dimension = ir.IntegerAttr.get(ir.IndexType.get(), 0)
            self._group_id = group = emit(
                "stream.dispatch.workgroup.id", [], "index", None, dimension=dimension
            )
            start = call_intrinsic(self.isa.clock, [], "i64", None) if self._timed else None
            yield unravel(group, counts)
            if start is not None:
                readings = self.output(TensorType((self._workgroups, 2), DType.INT64))
                readings.store(start, group * 2)
                readings.store(call_intrinsic(self.isa.clock, [], "i64", None), group * 2 + 1)
            create("func.return")

    def input(self, value: ir.Value) -> Buffer:
        if value in self._known or value in self._inputs:
            return self._known.get(value) or self._inputs[value]
        source, known = type_of(value), constant_value(value)
        if known is None:
            self._inputs[value] = self._bind(source)
            return self._inputs[value]
        packed = self.constant(known, stored_kind(source.dtype))
        self._known[value] = replace(packed, is_bool=source.dtype is DType.BOOL)
        return self._known[value]

    def output(self, result: TensorType) -> Buffer:
        self._outputs.append((result, self._bind(result)))
        return self._outputs[-1][1]

    def constant(self, array: np.ndarray, kind: str) -> Buffer:
        """All of a kernel's constants share one operand. Its code does not depend on their values."""
        if kind not in self._constant_views:
            self._constant_views[kind] = self._bind(TensorType((1,), DType(kind)))
        origin = len(self._constants) * 8 // bits_of(kind)
        self._constants += np.asarray(array).astype(NUMPY_KINDS[kind]).tobytes()
        self._constants += bytes(-len(self._constants) % _ALIGNMENT)
        return self._constant_views[kind].shifted(origin)

    def scratch(self, kind: str, size: int) -> Buffer:
        """Memory of the workgroup's own: on the stack while there is room, then in a temporary tensor."""
        size += -size % _ALIGNMENT
        if size * bits_of(kind) // 8 > self._stack_left:
            whole = TensorType((self._workgroups, size), DType(kind))
            self._temporaries.append((whole, self._bind(whole)))
            return self._temporaries[-1][1].shifted(self._group_id * size)
        self._stack_left -= size * bits_of(kind) // 8
        with ir.InsertionPoint(self._end_of_declarations):
            memory = create(
                "memref.alloca",
                results=[ir.Type.parse(f"memref<{size}x{kind}>")],
                alignment=i64_attribute(_ALIGNMENT),
                operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]),
            )
        return Buffer(memory.result, kind)

    def _bind(self, tensor: TensorType) -> Buffer:
        kind = stored_kind(tensor.dtype)
        with ir.InsertionPoint(self._end_of_declarations):
            # The binding itself is filled in by `dispatch`, when the order of the operands is known.
            span = create(
                "stream.binding.subspan", [self._zero, self._zero], [_memref_type(tensor.size, kind)]
            )
        return Buffer(span.result, kind, is_bool=tensor.dtype is DType.BOOL)

    def dispatch(self, name: str, op: str, multiply_adds: int = 0) -> list[ir.Value]:
        """The arguments describe the work for the profile."""
        operands = list(self._inputs)
        bindings = [[buffer] for buffer in self._inputs.values()]
        if self._constants:
            operands.append(tensor_constant(np.frombuffer(self._constants, np.int8), DType.INT8))
            bindings.append(list(self._constant_views.values()))
            for kind, view in self._constant_views.items():
                view.memref.set_type(_memref_type(len(self._constants) * 8 // bits_of(kind), kind))
        written = self._outputs + self._temporaries
        bindings += [[buffer] for _, buffer in written]
        symbol = self._finish(bindings)
        call = create(
            "flow.dispatch",
            operands,
            [mlir_type(result) for result, _ in written],
            entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([symbol, symbol])]),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, len(operands), 0, 0]),
        )
        results = list(call.results)[: len(self._outputs)]
        if self._timed:
            self._library.timings.append(Timing(name, op, multiply_adds, results.pop()))
        return results

    def _finish(self, bindings: list[list[Buffer]]) -> str:
        """Complete the executable, and give the name of the first one that equals it."""
        binding_type = ir.Type.parse("!stream.binding")
        for views in bindings:
            argument = self._body.add_argument(binding_type, ir.Location.current)
            for view in views:
                view.memref.owner.operands[0] = argument
        signature = ir.FunctionType.get([binding_type] * len(bindings), [])
        self._function.attributes["function_type"] = ir.TypeAttr.get(signature)
        self._function.attributes["translation_info"] = ir.Attribute.parse(_NO_PIPELINE)
        self._executable.attributes["sym_visibility"] = ir.StringAttr.get("private")
        with ir.InsertionPoint(self._export.regions[0].blocks.append()):
            create("stream.return", [index(count).value for count in (self._workgroups, 1, 1)])
        self._name(self._family)
        code = self._executable.get_asm(print_generic_op_form=True, use_local_scope=True)
        names = self._library.names
        if code in names:
            self._executable.erase()
        else:
            names[code] = f"{self._family}_{len(names)}"
            self._name(names[code])
        return names[code]

    def _name(self, name: str) -> None:
        for op in (self._executable, self._export, self._function):
            op.attributes["sym_name"] = ir.StringAttr.get(name)
        self._export.attributes["function_ref"] = ir.FlatSymbolRefAttr.get(name)


def _memref_type(size: int, kind: str) -> ir.Type:
    # IREE packs tensors into larger allocations, so a binding may start anywhere in one.
    return ir.Type.parse(f"memref<{size}x{kind}, strided<[1], offset: ?>>")
