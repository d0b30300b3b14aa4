"""Calls to composites. `core/composites` says what each one means."""

from iree.compiler import ir

from ...core.composites import NAME_ATTRIBUTE
from ..ir.ops import Op, module_of


def definition_of(call: Op) -> Op:
    """The function, whose attributes are the composite's parameters."""
    return Op(ir.SymbolTable(module_of(call.operation))[call["callee"]])


def composite_name(op: Op) -> str | None:
    return definition_of(op).get(NAME_ATTRIBUTE) if op.name == "func.call" else None
