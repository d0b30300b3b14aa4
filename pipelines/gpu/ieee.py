"""IEEE results on Vulkan, by integers, where a driver might not give them.

pipelines/iree/float_controls.py asks a device for them, if it has the controls. Even so, lavapipe folds
x * 0 and x - x to 0.
"""

from collections.abc import Callable

from iree.compiler import ir

from ...core.graph import DType
from ..ir import small_floats
from ..ir.numbers import Num
from ..ir.ops import Op

_SIGN, _EXPONENT, _NAN = 0x80000000, 0x7F800000, 0x7FC00000


def emulate_ieee(module: ir.Module, has_float_controls: bool) -> None:
    rules: dict[str, Callable[..., Num | None]] = {
        "arith.mulf": _multiply_by_zero,
        "math.fma": _fma_by_zero,
        "arith.subf": _subtract_itself,
    }
    if not has_float_controls:
        rules["arith.truncf"] = _round_to_even
    ops = []

    def collect(op: ir.Operation) -> ir.WalkResult:
        if op.name in rules:
            ops.append(Op(op))
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for op in ops:
        with ir.InsertionPoint(op.operation), op.operation.location:
            result = rules[op.name](*map(_number, op.operands))
        if result is not None:
            op.replace(result.value)


def _number(value: ir.Value) -> Num:
    if isinstance(value.type, ir.VectorType) and value.type.rank == 1:
        return Num(value, str(value.type.element_type), value.type.shape[0])
    return Num(value)


def _round_to_even(wide: Num) -> Num | None:
    """The device is given a value that f16 holds, so its own rounding has nothing to do."""
    if wide.element != "f32":
        return None
    return small_floats.decode(small_floats.encode(wide, DType.FP16), DType.FP16).to("f16")


def _multiply_by_zero(left: Num, right: Num) -> Num | None:
    """Only a constant 0, since a driver can fold no other."""
    if left.element != "f32" or not (_is_zero(left.value) or _is_zero(right.value)):
        return None
    first, second = left.bitcast("i32"), right.bitcast("i32")
    return _nan_unless_finite(first | second, (first ^ second) & _SIGN)


def _fma_by_zero(left: Num, right: Num, addend: Num) -> Num | None:
    product = _multiply_by_zero(left, right)
    return None if product is None else product + addend


def _subtract_itself(left: Num, right: Num) -> Num | None:
    if left.element != "f32" or left.value != right.value:
        return None
    return _nan_unless_finite(bits := left.bitcast("i32"), bits.like(0))


def _nan_unless_finite(bits: Num, otherwise: Num) -> Num:
    return (bits & _EXPONENT).equals(_EXPONENT).select(_NAN, otherwise).bitcast("f32")


def _is_zero(value: ir.Value) -> bool:
    if not isinstance(value, ir.OpResult):
        return False
    op = value.owner.operation
    if op.name == "vector.broadcast":
        return _is_zero(op.operands[0])
    if op.name != "arith.constant":
        return False
    constant = op.attributes["value"]
    if isinstance(constant, ir.DenseElementsAttr) and constant.is_splat:
        constant = constant.get_splat_value()
    return isinstance(constant, ir.FloatAttr) and constant.value == 0
