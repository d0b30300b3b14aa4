"""Carries variables through branches and loops as values.

IREE moves a load of a global across an `scf` op that stores to it, and so loses the store.
"""

from iree.compiler import ir

from ..ir.ops import create, operations

_LOAD, _STORE = "util.global.load", "util.global.store"
_CONTROL_FLOW = ("scf.if", "scf.while")
# The current value of each global, by its name.
Values = dict[str, ir.Value]


def carry_variables(main: ir.Operation, variables: dict[str, ir.Type]) -> None:
    """Afterwards `variables` are loaded and stored only outside all control flow."""
    for view in list(main.regions[0].blocks[0].operations):
        op = view.operation
        if op.name not in _CONTROL_FLOW:
            continue
        used = {_global(inner) for inner in operations(op)}
        symbols = {name: {"global": ir.FlatSymbolRefAttr.get(name)} for name in variables if name in used}
        if symbols:
            with ir.InsertionPoint(op), op.location:
                values = {n: create(_LOAD, results=[variables[n]], **symbols[n]).result for n in symbols}
                for name, value in _carried(op, values).items():
                    create(_STORE, [value], **symbols[name])
            op.erase()


def _global(op: ir.Operation) -> str | None:
    return op.attributes["global"].value if op.name in (_LOAD, _STORE) else None


def _carried(op: ir.Operation, values: Values) -> Values:
    """Build the op again with `values` as further results. The caller erases the emptied original."""
    is_loop = op.name == "scf.while"
    types = [value.type for value in (*op.results, *values.values())]
    operands = [*op.operands, *(values.values() if is_loop else ())]
    wider = ir.Operation.create(op.name, types, operands, regions=2)
    for old, new in zip(op.regions, wider.regions):
        old.blocks[0].append_to(new)
        block = new.blocks[0]
        entering = {n: block.add_argument(v.type, op.location) if is_loop else v for n, v in values.items()}
        _carry_through(block, entering)
    results = list(wider.results)
    for old, new in zip(op.results, results):
        old.replace_all_uses_with(new)
    return dict(zip(values, results[len(op.results) :]))


def _carry_through(block: ir.Block, values: Values) -> None:
    *body, terminator = (view.operation for view in block.operations)
    for op in body:
        name = _global(op)
        if op.name in _CONTROL_FLOW:
            with ir.InsertionPoint(op):
                values = _carried(op, values)
        elif name is None or name not in values:
            continue
        elif op.name == _LOAD:
            op.result.replace_all_uses_with(values[name])
        else:
            values[name] = op.operands[0]
        op.erase()
    with ir.InsertionPoint(terminator):
        create(terminator.name, [*terminator.operands, *values.values()])
    terminator.erase()
