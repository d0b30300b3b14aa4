"""COND_IF and WHILE_LOOP become `scf`, and variables become globals of the module."""

from collections.abc import Sequence

import numpy as np
from iree.compiler import ir

from ...graph import TensorType
from ..ir import tensors
from ..ir.constants import array_to_dense, dense_to_array
from ..ir.ops import Op, create, mlir_type, rewrite, type_of


def _truth(condition: ir.Value) -> ir.Value:
    return tensors.element(condition, [0] * type_of(condition).rank).value


def _move_body(region: ir.Region, block: ir.Block, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Move the region's ops to the end of `block`, and give what it yielded."""
    source = region.blocks[0]
    for old, new in zip(source.arguments, arguments):
        old.replace_all_uses_with(new)
    *body, terminator = source.operations
    for op in body:
        block.append(op)
    return list(terminator.operands)


def _cond_if(op: Op) -> list[ir.Value]:
    types = [result.type for result in op.operation.results]
    branch = ir.Operation.create("scf.if", types, [_truth(op.operands[0])], regions=2)
    for old, new in zip(op.operation.regions, branch.regions):
        block = new.blocks.append()
        results = _move_body(old, block, op.operands[1:])
        with ir.InsertionPoint(block):
            create("scf.yield", results)
    return list(branch.results)


def _while_loop(op: Op) -> list[ir.Value]:
    types = [result.type for result in op.operation.results]
    loop = ir.Operation.create("scf.while", types, op.operands, regions=2)
    test, body = (region.blocks.append(*types) for region in loop.regions)
    (condition,) = _move_body(op.operation.regions[0], test, test.arguments)
    with ir.InsertionPoint(test):
        create("scf.condition", [_truth(condition), *test.arguments])
    results = _move_body(op.operation.regions[1], body, body.arguments)
    with ir.InsertionPoint(body):
        create("scf.yield", results)
    return list(loop.results)


def _global_name(variable: str) -> str:
    return f"variable_{variable.encode().hex()}"


def _variable(op: Op) -> list[ir.Value]:
    attributes = op.operation.attributes
    stored = TensorType(tuple(dense_to_array(attributes["var_shape"]).tolist()), op["type"])
    has_initial = "initial_value" in attributes
    create(
        "util.global",
        sym_name=ir.StringAttr.get(_global_name(op["sym_name"])),
        sym_visibility=ir.StringAttr.get("private"),
        type=ir.TypeAttr.get(mlir_type(stored)),
        is_mutable=ir.UnitAttr.get(),
        initial_value=attributes["initial_value"]
        if has_initial
        else array_to_dense(np.zeros(stored.shape), stored.dtype),
    )
    return []


def _access_variable(op: Op) -> list[ir.Value]:
    name = "util.global.store" if op.operands else "util.global.load"
    symbol = {"global": ir.FlatSymbolRefAttr.get(_global_name(op["name"]))}
    return list(create(name, op.operands, [result.type for result in op.operation.results], **symbol).results)


def lower_control_flow(module: ir.Module) -> None:
    rewrite(
        module,
        {
            "tosa.cond_if": _cond_if,
            "tosa.while_loop": _while_loop,
            "tosa.variable": _variable,
            "tosa.variable_read": _access_variable,
            "tosa.variable_write": _access_variable,
        },
    )
