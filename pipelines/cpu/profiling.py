"""Returning each kernel's clock readings from `main`, behind its own results."""

from dataclasses import replace

from iree.compiler import ir

from ...core.graph import Signature, TensorSpec
from ...core.targets import KernelProfile, TimedKernel
from ..analysis.composites import composite_name
from ..analysis.work import multiply_adds
from ..ir.ops import GRAPH_DIALECTS, Op, create, operations, type_of
from ..iree.reflection import read_reflection, write_reflection
from .stages import Packed, Stage

_FREE = ("tosa.const", "tosa.const_shape", "tosa.reshape")

# Each timed dispatch's clock readings, in running order.
Timings = dict[ir.Value, TimedKernel]


def timed_kernel(stage: Stage) -> TimedKernel:
    op = stage.work.op
    if isinstance(stage.outputs[0], Packed):
        return TimedKernel(op.source_name, stage.kernel, 0)
    if attention := stage.work.attention:
        return TimedKernel(op.source_name, stage.kernel, multiply_adds(attention.product) + multiply_adds(op))
    return TimedKernel(op.source_name, composite_name(op) or op.short_name, multiply_adds(op))


def return_timings(main: ir.Operation, timings: Timings) -> KernelProfile:
    body = main.regions[0].blocks[0]
    terminator = body.operations[len(body.operations) - 1]
    results = [*terminator.operands, *timings]
    with ir.InsertionPoint(terminator):
        create("func.return", results)
    terminator.erase()
    function_type = ir.FunctionType.get(
        [argument.type for argument in body.arguments], [r.type for r in results]
    )
    main.attributes["function_type"] = ir.TypeAttr.get(function_type)

    signature = Signature.from_json(read_reflection(main, "signature"))
    clocks = [
        TensorSpec(f"\0clock {place}", type_of(readings).shape, type_of(readings).dtype)
        for place, readings in enumerate(timings)
    ]
    write_reflection(main, "signature", replace(signature, outputs=(*signature.outputs, *clocks)).to_json())
    portable = (op for op in operations(main) if op.name.startswith(GRAPH_DIALECTS) and op.name not in _FREE)
    return KernelProfile(tuple(timings.values()), tuple(Op(op).source_name for op in portable))
