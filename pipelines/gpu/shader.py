"""The plumbing of one shader: its executable, its buffers, its threads, and the dispatch that calls it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from iree.compiler import ir

from ...core.graph import TensorType, Unsupported
from ...core.targets.gpus import Gpu
from ..ir.control import ceil_div
from ..ir.numbers import Index, Num, emit, index
from ..ir.ops import create, mlir_type, type_of

_MOST_GROUPS_IN_A_ROW = 65535
# Shaders index in 32 bits.
_MOST_ELEMENTS = 2**31 - 2**16
_SKELETON = """
stream.executable private @shader {{
  stream.executable.export public @shader workgroups() -> (index, index, index) {{
    %x = arith.constant {columns} : index
    %y = arith.constant {rows} : index
    %z = arith.constant 1 : index
    stream.return %x, %y, %z : index, index, index
  }}
  builtin.module {{
    func.func @shader() attributes {{translation_info = #iree_codegen.translation_info<
        pipeline = #iree_codegen.no_pipeline workgroup_size = [{threads}, 1, 1]>}} {{
      %zero = arith.constant 0 : index
      %thread = gpu.thread_id x upper_bound {threads}
      %column = stream.dispatch.workgroup.id[0] : index
      %row = stream.dispatch.workgroup.id[1] : index
      gpu.barrier
      return
    }}
  }}
}}
"""


@dataclass(frozen=True)
class Memory:
    """A flat buffer. A boolean takes a byte."""

    memref: ir.Value
    kind: str

    def load(self, offset: Index) -> Num:
        stored = "i8" if self.kind == "i1" else self.kind
        loaded = emit("memref.load", [Num(self.memref, "memref"), index(offset)], stored, None)
        return loaded.compare("ne", 0) if self.kind == "i1" else loaded

    def store(self, value: Num, offset: Index) -> None:
        stored = value.to("i8") if self.kind == "i1" else value
        create("memref.store", [stored.value, self.memref, index(offset).value])


@dataclass
class Shelf:
    """The shaders of one module. Equal ones are compiled once."""

    gpu: Gpu
    names: dict[str, str] = field(default_factory=dict)
    # The most rounds that one thread makes through its loops, and the source op where it does.
    longest_loop: tuple[int, str] = (0, "")


class Shader:
    """Build what one thread does inside `body`, then `dispatch` it where the results are wanted."""

    def __init__(self, module: ir.Module, shelf: Shelf, family: str, groups: int, threads: int) -> None:
        self._module, self._shelf, self._family = module, shelf, family
        self._inputs: dict[ir.Value, Memory] = {}
        self._outputs: list[tuple[TensorType, Memory]] = []
        # Groups beyond one row come in whole rows, so a few more may run than were asked for.
        self._rows = ceil_div(groups, _MOST_GROUPS_IN_A_ROW)
        self._columns = ceil_div(groups, self._rows)
        self.groups = self._rows * self._columns
        self.gpu, self.loop_rounds = shelf.gpu, 0
        self._holder = ir.Module.parse(
            _SKELETON.format(columns=self._columns, rows=self._rows, threads=threads)
        )
        self._executable = self._holder.body.operations[0].operation
        self._export, inner, _ = (op.operation for op in self._executable.regions[0].blocks[0].operations)
        self._function = inner.regions[0].blocks[0].operations[0].operation
        self._block = self._function.regions[0].blocks[0]
        self._zero, self._thread, self._column, self._row, self._barrier, self._end = (
            op.operation for op in self._block.operations
        )

    @contextmanager
    def body(self) -> Iterator[tuple[Num, Num]]:
        """Gives the group's number, and the thread's within it."""
        with ir.InsertionPoint(self._end):
            group = Num(self._column.result)
            if self._rows > 1:
                group = group + Num(self._row.result) * self._columns
            yield group, Num(self._thread.result)

    def barrier(self) -> None:
        """Every thread of the group must come here."""
        self._barrier.clone(ir.InsertionPoint.current)

    def input(self, value: ir.Value) -> Memory:
        if value not in self._inputs:
            self._inputs[value] = self._bind(type_of(value))
        return self._inputs[value]

    def output(self, result: TensorType) -> Memory:
        self._outputs.append((result, self._bind(result)))
        return self._outputs[-1][1]

    def shared(self, kind: str, size: int) -> Memory:
        with ir.InsertionPoint(self._barrier):
            memory = create(
                "memref.alloc",
                results=[ir.Type.parse(f"memref<{size}x{kind}, #gpu.address_space<workgroup>>")],
                operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]),
            )
        return Memory(memory.result, kind)

    def _bind(self, tensor: TensorType) -> Memory:
        if tensor.size > _MOST_ELEMENTS:
            raise Unsupported(f"a tensor of {tensor} is too large for a GPU target")
        kind, zero = tensor.dtype.mlir, self._zero.result
        stored = "i8" if kind == "i1" else kind
        layout = f"memref<{tensor.size}x{stored}>"
        with ir.InsertionPoint(self._barrier):
            # The binding itself is filled in by `dispatch`, when the order of the operands is known.
            return Memory(
                create("stream.binding.subspan", [zero, zero], [ir.Type.parse(layout)]).result, kind
            )

    def dispatch(self, source_name: str) -> list[ir.Value]:
        self._shelf.longest_loop = max(self._shelf.longest_loop, (self.loop_rounds, source_name))
        self._barrier.erase()
        binding = ir.Type.parse("!stream.binding")
        for memory in (*self._inputs.values(), *(memory for _, memory in self._outputs)):
            memory.memref.owner.operands[0] = self._block.add_argument(binding, ir.Location.current)
        signature = ir.FunctionType.get([argument.type for argument in self._block.arguments], [])
        self._function.attributes["function_type"] = ir.TypeAttr.get(signature)
        symbol = self._shelve()
        call = create(
            "flow.dispatch",
            list(self._inputs),
            [mlir_type(result) for result, _ in self._outputs],
            entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get([symbol, symbol])]),
            operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, len(self._inputs), 0, 0]),
        )
        return list(call.results)

    def _shelve(self) -> str:
        code = self._executable.get_asm(print_generic_op_form=True, use_local_scope=True)
        names = self._shelf.names
        if code not in names:
            name = names[code] = f"{self._family}_{len(names)}"
            for op in (self._executable, self._export, self._function):
                op.attributes["sym_name"] = ir.StringAttr.get(name)
            self._export.attributes["function_ref"] = ir.FlatSymbolRefAttr.get(name)
            self._executable.move_before(self._module.body.operations[0])
        return names[code]
