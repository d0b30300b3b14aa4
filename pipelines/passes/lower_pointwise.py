"""Pointwise operators become `linalg.generic`, which IREE then fuses."""

from functools import partial

from iree.compiler import ir

from ..arithmetic.pointwise import RULES
from ..ir import tensors
from ..ir.ops import Op, rewrite


def _lower(op: Op) -> ir.Value:
    return tensors.pointwise(op.output, op.operands, partial(RULES[op.name], op))


def _table(op: Op) -> ir.Value:
    values, table = op.operands
    return tensors.pointwise(
        op.output, [values], lambda x: RULES[op.name](op, x, lambda at: tensors.element(table, [at]))
    )


def lower_pointwise(module: ir.Module) -> None:
    rewrite(module, dict.fromkeys(RULES, _lower) | {"tosa.table": _table})
