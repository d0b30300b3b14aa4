"""The pass that puts dispatches in the place of ops. What it leaves goes down the portable path."""

from collections.abc import Mapping
from dataclasses import replace

from iree.compiler import ir

from ...core.targets import BuildInfo
from ..ir.executables import Executables
from ..ir.ops import blocks, operations
from ..passes.fold_constants import remove_dead_ops
from ..passes.replace_composites import remove_unused_composites
from .dispatch import DispatchWriter
from .isa import Isa
from .plan import plan
from .profiling import Timings, return_timings, timed_kernel
from .schedule import Dispatch, schedule
from .stages import Kernel, Machine, Packed, Tensor, bytes_of

# A graph with fewer multiply-adds runs best on one thread, and its tiles are chosen for that alone.
_WORK_FOR_THREADS = 20_000_000
# A second-level cache, less what activations take of it.
_CACHED_WEIGHT_BYTES = 512 << 10


def _constant_bytes(main: ir.Operation) -> int:
    constants = (op.results[0] for op in operations(main) if op.name in ("tosa.const", "arith.constant"))
    return sum(bytes_of(value) for value in constants if isinstance(value.type, ir.RankedTensorType))


def generate_kernels(
    module: ir.Module, build: BuildInfo, isa: Isa, composites: Mapping[str, Kernel], profile: bool = False
) -> BuildInfo:
    main = ir.SymbolTable(module.operation)["main"].operation
    machine = Machine(
        isa, build.multiply_adds > _WORK_FOR_THREADS, _constant_bytes(main) > _CACHED_WEIGHT_BYTES
    )
    executables = Executables()
    timings: Timings = {}
    # Inner blocks first: their dispatches then count as readers of what the outer block makes.
    for block in reversed(list(blocks(main))):
        stages = plan(block, machine, composites)
        is_timed = profile and block == main.regions[0].blocks[0]
        results: dict[Tensor, ir.Value] = {}
        for dispatch in [Dispatch((stage,)) for stage in stages] if is_timed else schedule(stages):
            last = dispatch.stages[-1]
            with ir.InsertionPoint(last.work.group.root.operation), last.work.op.operation.location:
                readings = DispatchWriter(executables, isa, dispatch, results, is_timed).write()
            if readings is not None:
                timings[readings] = timed_kernel(last)
        for old, new in results.items():
            if not isinstance(old, Packed):
                old.replace_all_uses_with(new)
    remove_dead_ops(module)
    remove_unused_composites(module)
    return replace(build, profile=return_timings(main, timings)) if profile else build
