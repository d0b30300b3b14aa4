"""Writes a composite: a call to a private function, marked as `core/composites/` describes."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import func

from ...core.composites import NAME_ATTRIBUTE, Algebra
from .module import erase_unused
from .ops import Operand, Ops


def composite(
    ops: Ops,
    name: str,
    operands: Sequence[Operand],
    body: Callable[..., Sequence[Operand]],
    **attributes: Any,
) -> list[ir.Value]:
    """`body(ops, *arguments, **attributes)` writes the portable body and returns its results.

    Each attribute is also stored on the function, as `lowerdeck.KEY`, for a back end's kernel to read.
    """
    values = [ops.value(operand) for operand in operands]
    types = [value.type for value in values]
    module = ir.InsertionPoint.current.block.owner.operation
    while module.name != "builtin.module":
        module = module.parent
    symbols = module.regions[0].blocks[0]
    with ir.InsertionPoint(symbols):
        # Kernels share this namespace, and their names end in an underscore and a number.
        symbol = f"layer.{name}.{len(symbols.operations) - 1}"
        function = func.FuncOp(symbol, (types, []), visibility="private")
    function.attributes[NAME_ATTRIBUTE] = ir.StringAttr.get(name)
    for key, value in attributes.items():
        function.attributes[f"lowerdeck.{key}"] = _attribute(value)
    with ir.InsertionPoint(function.add_entry_block()):
        inner = Ops()
        results = [inner.value(result) for result in body(inner, *function.arguments, **attributes)]
        func.return_(results)
    erase_unused(function.entry_block)
    signature = ir.FunctionType.get(types, [result.type for result in results])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    return list(func.CallOp(function, values).results)


def algebra_of(ops: Ops) -> Algebra[Operand]:
    return Algebra[Operand](
        ops.multiply,
        lambda x, factor, addend: ops.add(ops.multiply(x, factor), addend),
        ops.clamp,
        lambda x: ops.pointwise("sigmoid", x),
        lambda x: ops.pointwise("tanh", x),
    )


def _attribute(value: Any) -> ir.Attribute:
    if isinstance(value, str):
        return ir.StringAttr.get(value)
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, float):
        return ir.FloatAttr.get_f32(value)
    return ir.ArrayAttr.get([_attribute(item) for item in value])
