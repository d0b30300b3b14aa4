"""Hold a module to what its GPU target has: f16 is emulated exactly, and the rest is refused by name."""

from dataclasses import replace

from iree.compiler import ir

from ...core.graph import DType, Unsupported
from ...core.targets import BuildInfo, Target
from ...core.targets.gpus import LAVAPIPE_LOOP_LIMIT
from ..ir import small_floats
from ..ir.numbers import Num
from ..ir.ops import Op, operations, rewrite, type_of
from ..iree.flags import vulkan_device_attribute


def emulate_f16(module: ir.Module) -> None:
    """Only conversions touch f16, so after this it is just bits, like bf16."""

    def widen(op: Op) -> ir.Value:
        return small_floats.decode(Num(op.operands[0]).bitcast("i16").zero_extend("i32"), DType.FP16).value

    def narrow(op: Op) -> ir.Value:
        return small_floats.encode(Num(op.operands[0]), DType.FP16).to("i16").bitcast("f16").value

    rewrite(module, {"arith.extf": widen, "arith.truncf": narrow})


def refuse_missing_types(module: ir.Module, target: Target) -> None:
    assert target.gpu
    lacking = {bits // 8 for bits in (8, 16) if f"int{bits}" not in target.gpu.features}
    # What only renames a buffer, or hands it on, asks nothing of the device.
    working = ("linalg.", "tensor.insert_slice", "tensor.extract_slice", "iree_linalg_ext.")
    for op in [op for op in operations(module.operation) if lacking and op.name.startswith(working)]:
        for value in (*op.operands, *op.results):
            if (
                isinstance(value.type, ir.RankedTensorType)
                and (size := type_of(value).dtype.numpy.itemsize) in lacking
            ):
                raise Unsupported(f"{Op(op).source_name!r} needs int{8 * size}, which {target.name} lacks")


def declare_device(module: ir.Module, build: BuildInfo, longest_loop: tuple[int, str]) -> BuildInfo:
    (target,), (rounds, culprit) = build.targets, longest_loop
    if target.is_lavapipe and rounds >= LAVAPIPE_LOOP_LIMIT:
        raise Unsupported(
            f"{culprit!r} loops {rounds:,} times in a thread, and lavapipe stops at {LAVAPIPE_LOOP_LIMIT:,}"
        )
    if target.backend != "vulkan":
        return build
    assert target.gpu
    device = vulkan_device_attribute(target.gpu)
    module.operation.attributes["hal.device.targets"] = ir.Attribute.parse(f"[{device}]")
    return replace(build, longest_loop=rounds)
