"""Returning each kernel's clock readings from `main`, behind its own results."""

from dataclasses import replace

from iree.compiler import ir

from ...core.graph import Signature, TensorSpec
from ...core.targets import KernelProfile, TimedKernel
from ..ir.ops import Op, create, operations, type_of
from ..iree.reflection import read_reflection, write_reflection
from .frame import Timing

_FREE = ("tosa.const", "tosa.const_shape", "tosa.reshape")


def return_timings(main: ir.Operation, timings: list[Timing]) -> KernelProfile:
    body = main.regions[0].blocks[0]
    position = {op.operation: place for place, op in enumerate(body.operations)}
    timings = sorted(timings, key=lambda timing: position[timing.readings.owner.operation])
    terminator = body.operations[len(body.operations) - 1]
    results = [*terminator.operands, *(timing.readings for timing in timings)]
    with ir.InsertionPoint(terminator):
        create("func.return", results)
    terminator.erase()
    function_type = ir.FunctionType.get(
        [argument.type for argument in body.arguments], [r.type for r in results]
    )
    main.attributes["function_type"] = ir.TypeAttr.get(function_type)

    signature = Signature.from_json(read_reflection(main, "signature"))
    clocks = [
        TensorSpec(f"\0clock {place}", type_of(timing.readings).shape, type_of(timing.readings).dtype)
        for place, timing in enumerate(timings)
    ]
    write_reflection(main, "signature", replace(signature, outputs=(*signature.outputs, *clocks)).to_json())
    kernels = (TimedKernel(t.name, t.op.removeprefix("tosa."), t.multiply_adds) for t in timings)
    portable = (op for op in operations(main) if op.name.startswith("tosa.") and op.name not in _FREE)
    return KernelProfile(tuple(kernels), tuple(Op(op).source_name for op in portable))
