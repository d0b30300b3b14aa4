"""Fold layout ops and exact widenings of constants, so that weights reach the later passes as constants."""

from collections.abc import Callable

import numpy as np
from iree.compiler import ir

from ...graph import DType
from ..ir.constants import tensor_constant
from ..ir.ops import Op, Rule, operations, rewrite

_HAS_EFFECTS = ("tosa.variable", "tosa.variable_write", "tosa.yield", "tosa.cond_if", "tosa.while_loop")


def _folding(function: Callable[[Op, np.ndarray], np.ndarray | None]) -> Rule:
    def rule(op: Op) -> ir.Value | None:
        values = op.constant(0)
        folded = None if values is None else function(op, values)
        return None if folded is None else tensor_constant(folded, op.output.dtype)

    return rule


def _slice(op: Op, values: np.ndarray) -> np.ndarray:
    return values[tuple(slice(start, start + size) for start, size in zip(op.sizes(1), op.output.shape))]


def _cast(op: Op, values: np.ndarray) -> np.ndarray | None:
    return values.astype(np.float32) if op.input.dtype.is_float and op.output.dtype is DType.FP32 else None


def fold_constants(module: ir.Module) -> None:
    rewrite(
        module,
        {
            "tosa.identity": lambda op: op.operands[0],
            "tosa.cast": _folding(_cast),
            "tosa.reshape": _folding(lambda op, values: values.reshape(op.output.shape)),
            "tosa.reverse": _folding(lambda op, values: np.flip(values, op["axis"])),
            "tosa.slice": _folding(_slice),
            "tosa.transpose": _folding(lambda op, values: values.transpose(op["perms"])),
        },
    )
    remove_dead_ops(module)


def remove_dead_ops(module: ir.Module) -> None:
    for op in reversed(operations(module.operation)):
        is_pure = op.name == "arith.constant" or (op.name.startswith("tosa.") and op.name not in _HAS_EFFECTS)
        if is_pure and not any(True for result in op.results for _ in result.uses):
            op.erase()
