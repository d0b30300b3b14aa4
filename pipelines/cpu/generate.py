"""The pass that puts kernels in the place of ops. What it leaves goes down the portable path."""

from dataclasses import replace

from iree.compiler import ir

from ...core.targets import BuildInfo
from ..analysis.contractions import Contraction, describe
from ..analysis.fusion import Fuser, Group
from ..analysis.work import multiply_adds
from ..ir.ops import Op, blocks, operations, rewrite
from ..passes.fold_constants import remove_dead_ops
from .frame import Kernel, Library
from .isa import Isa
from .kernels.concat import replace_concat
from .kernels.dense import DenseKernel
from .kernels.depthwise import DepthwiseKernel, fits_depthwise_kernel
from .kernels.float_depthwise import MOST_COLUMN_TAPS, FloatDepthwiseKernel
from .kernels.lstm import replace_lstm
from .kernels.pools import light_head_channels
from .kernels.rows import build_rows
from .kernels.winograd import WinogradKernel, suits_winograd
from .merge_linear import merge_linear_layers
from .profiling import return_timings

# A graph with fewer multiply-adds runs best on one thread, and its tiles are chosen for that alone.
_WORK_FOR_THREADS = 20_000_000
_CONTRACTIONS = (
    "tosa.conv2d",
    "tosa.conv3d",
    "tosa.depthwise_conv2d",
    "tosa.matmul",
    "tosa.transpose_conv2d",
)


def generate_kernels(module: ir.Module, build: BuildInfo, isa: Isa, profile: bool = False) -> BuildInfo:
    main = ir.SymbolTable(module.operation)["main"].operation
    work = build.multiply_adds
    library = Library(module, isa, work > _WORK_FOR_THREADS, main.regions[0].blocks[0] if profile else None)
    _replace_layers(library)
    merge_linear_layers(module)
    rewrite(module, {"tosa.concat": lambda op: replace_concat(library, op)})
    # Inner blocks first: replacing an outer op never touches them, and what they use stays alive.
    for block in reversed(list(blocks(main))):
        _BlockRewriter(library).run(block)
    remove_dead_ops(module)
    return replace(build, profile=return_timings(main, library.timings)) if profile else build


def _replace_layers(library: Library) -> None:
    symbols = ir.SymbolTable(library.module.operation)

    def replace_call(call: Op) -> list[ir.Value] | None:
        layer = Op(symbols[call["callee"]])
        return replace_lstm(library, call, layer) if layer.get("lowerdeck.composite") == "lstm" else None

    rewrite(library.module, {"func.call": replace_call})
    everything = [Op(op) for op in operations(library.module.operation) if op.name.startswith("func.")]
    called = {op["callee"] for op in everything if op.name == "func.call"}
    for function in [
        op for op in everything if op.get("lowerdeck.composite") and op["sym_name"] not in called
    ]:
        function.operation.erase()


class _BlockRewriter:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._described: dict[ir.Value, Contraction | None] = {}

    def run(self, block: ir.Block) -> None:
        ops = [Op(op) for op in block.operations if op.operation.name.startswith("tosa.")]
        for group in Fuser(ops, self._head_channels, _CONTRACTIONS).groups():
            named = group.head or group.root
            with ir.InsertionPoint(group.root.operation), named.operation.location:
                kernel = Kernel(self._library, named.name.removeprefix("tosa."))
                self._build(kernel, group)
                (result,) = kernel.dispatch(named.source_name, named.name, multiply_adds(named))
            group.root.result.replace_all_uses_with(result)
            for op in [*group.members.values(), *filter(None, [group.head])]:
                op.operation.erase()

    def _head_channels(self, op: Op) -> int | None:
        if op.name not in _CONTRACTIONS:
            return light_head_channels(op)
        if op.result not in self._described:
            found = describe(op)
            if found and op.name == "tosa.depthwise_conv2d" and not fits_depthwise_kernel(found):
                found = None
            self._described[op.result] = found
        return op.output.shape[-1] if self._described[op.result] else None

    def _build(self, kernel: Kernel, group: Group) -> None:
        found = self._described.pop(group.head.result, None) if group.head else None
        if found is None:
            build_rows(kernel, group)
        elif found.op.name == "tosa.depthwise_conv2d":
            in_place = found.is_float and found.window[1].taps <= MOST_COLUMN_TAPS
            (FloatDepthwiseKernel if in_place else DepthwiseKernel)(kernel, group, found).build()
        else:
            choices: list[DenseKernel | WinogradKernel] = [DenseKernel(kernel, group, found)]
            if suits_winograd(found):
                choices.append(WinogradKernel(kernel, group, found))
            min(choices, key=lambda choice: choice.cycles).build()
