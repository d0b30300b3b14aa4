"""Kernels take the place of calls to composites. Where there is none, the portable body stays."""

from collections.abc import Mapping

from iree.compiler import ir

from ...core.composites import NAME_ATTRIBUTE
from ..analysis.composites import composite_name
from ..ir.ops import Op, Rule, operations, rewrite


def replace_composites(module: ir.Module, rules: Mapping[str, Rule]) -> None:
    rewrite(module, {"func.call": lambda call: rules.get(composite_name(call) or "", lambda _: None)(call)})
    remove_unused_composites(module)


def remove_unused_composites(module: ir.Module) -> None:
    called = {Op(op)["callee"] for op in operations(module.operation) if op.name == "func.call"}
    for function in list(map(Op, module.body.operations)):
        if function.get(NAME_ATTRIBUTE) and function["sym_name"] not in called:
            function.operation.erase()
