"""A parsed MLIR module to a Document."""

import json
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from iree.compiler import ir

from ...graph import DType, InvalidModel, Unsupported
from ...graph.limits import NESTING
from . import mlir_values
from .document import Block, Document, Operator, Tensor
from .layouts import Generation
from .operators import SUBGRAPH_KEYS
from .serialized import location_name

_TERMINATORS = ("func.return", "tosa.yield")
_NAME_KEYS = ("iree.abi.name", "ml_program.identifier", "tf_saved_model.index_path")


def to_document(module: ir.Module) -> Document:
    operations = [op.operation for op in module.body.operations]
    functions = {op.attributes["sym_name"].value: op for op in operations if op.name == "func.func"}
    functions = {name: op for name, op in functions.items() if len(op.regions[0].blocks)}
    if "main" not in functions and len(functions) != 1:
        raise InvalidModel(f"the module needs one function, or one named 'main'; it has {list(functions)}")
    reader = _Reader(module)
    main = reader.function(functions["main"] if "main" in functions else next(iter(functions.values())))
    for op in operations:
        if op.name == "tosa.variable":
            reader.declare_variable(op, main)
    return Document("TOSA MLIR", "1.0", Generation.V1_1, main, reader.subgraphs, is_mlir=True)


def _variable_tensor(symbol: str) -> str:
    return f"@{symbol}"


class _Reader:
    def __init__(self, module: ir.Module) -> None:
        self.subgraphs: dict[str, Block] = {}
        self._resources = cache(partial(mlir_values.resources_of, module))
        self._names: dict[ir.Value, str] = {}
        self._uses: dict[str, int] = {}

    def function(self, function: ir.Operation) -> Block:
        if len(function.regions[0].blocks) != 1:
            raise Unsupported("the function has branches between blocks, which TOSA does not")
        body = function.regions[0].blocks[0]
        returned = list(body.operations[len(body.operations) - 1].operands)
        arguments = [location_name(str(value.location)) for value in body.arguments]
        for value, name in zip(body.arguments, _boundary_names(function, "input", arguments)):
            self._names[value] = self._unique(name)
        outputs = [self._unique(name) for name in _boundary_names(function, "output", [None] * len(returned))]
        for value, name in zip(returned, outputs):
            self._names.setdefault(value, name)
        block = self._block(body, 0)
        # A value that is returned twice, or is an argument, needs a second name.
        for source, name in zip(block.outputs, outputs):
            if source != name:
                block.tensors[name] = Tensor(block.tensors[source].shape, block.tensors[source].dtype)
                block.operators.append(Operator("IDENTITY", name, (source,), (name,), {}))
        block.outputs = tuple(outputs)
        return block

    def declare_variable(self, op: ir.Operation, block: Block) -> None:
        symbol = op.attributes["sym_name"].value
        rank = op.attributes["var_shape"].type.shape[0]
        sizes = mlir_values.elements(op.attributes["var_shape"], self._resources, (rank,), DType.SHAPE)
        read = self._stored(op, "initial_value")
        dtype = mlir_values.plain(op.attributes["type"])
        tensor = Tensor(mlir_values.open_shape(sizes), dtype, read, symbol.removeprefix("variable."))
        block.tensors[_variable_tensor(symbol)] = tensor

    def _unique(self, stem: str) -> str:
        name = stem
        while name in self._uses:
            self._uses[stem] += 1
            name = f"{stem}.{self._uses[stem]}"
        self._uses[name] = 1
        return name

    def _define(self, value: ir.Value, stem: str, block: Block, read: Any = None) -> str:
        if value not in self._names:
            self._names[value] = self._unique(stem)
        block.tensors[self._names[value]] = Tensor(*mlir_values.tensor_type(value.type), read)
        return self._names[value]

    def _stored(self, op: ir.Operation, key: str) -> Any:
        return (
            partial(mlir_values.elements, op.attributes[key], self._resources)
            if key in op.attributes
            else None
        )

    def _block(self, source: ir.Block, depth: int) -> Block:
        NESTING.check(depth, "the nesting of regions")
        block = Block((), (), {}, [])
        block.inputs = tuple(self._define(value, "argument", block) for value in source.arguments)
        for view in source.operations:
            op = view.operation
            if op.name in _TERMINATORS:
                block.outputs = tuple(self._names[value] for value in op.operands)
            elif op.name == "tosa.variable":
                self.declare_variable(op, block)
            else:
                block.operators.append(self._operator(op, block, depth))
        return block

    def _operator(self, op: ir.Operation, block: Block, depth: int) -> Operator:
        name = op.name.removeprefix("tosa.").upper() if op.name.startswith("tosa.") else op.name
        name = {"tensor.cast": "IDENTITY", "arith.constant": "CONST", "INT_DIV": "INTDIV"}.get(name, name)
        located = location_name(str(op.location))
        read = self._stored(op, "values") or self._stored(op, "value")
        inputs = tuple(self._names[value] for value in op.operands)
        outputs = tuple(self._define(value, located or name.lower(), block, read) for value in op.results)
        # An attribute with a dialect's prefix is an annotation, which MLIR lets any tool drop.
        keys = [] if read else [key for key in _attribute_names(op) if "." not in key]
        attributes = {key: mlir_values.plain(op.attributes[key]) for key in keys}
        if name == "VARIABLE_READ":
            inputs = (_variable_tensor(attributes.pop("name")),)
        elif name == "VARIABLE_WRITE":
            outputs = (_variable_tensor(attributes.pop("name")),)
        for key, region in zip(SUBGRAPH_KEYS.get(name, ()), op.regions):
            attributes[key] = self._unique(key)
            self.subgraphs[attributes[key]] = self._block(region.blocks[0], depth + 1)
        return Operator(name, located or next(iter(outputs), name.lower()), inputs, outputs, attributes)


def _attribute_names(op: ir.Operation) -> list[str]:
    return [op.attributes[index].name for index in range(len(op.attributes))]


def _boundary_names(function: ir.Operation, side: str, located: Sequence[str | None]) -> list[str]:
    """Names from whichever convention the producer follows, or else `input0`, `output0` and so on."""
    stated = _stated_names(function, side)
    if len(stated) != len(located):
        stated = [""] * len(located)
    return [a or b or f"{side}{index}" for index, (a, b) in enumerate(zip(stated, located))]


def _stated_names(function: ir.Operation, side: str) -> list[str]:
    attributes = function.attributes
    try:
        if "iree.reflection" in attributes and "lowerdeck.signature" in attributes["iree.reflection"]:
            signature = json.loads(attributes["iree.reflection"]["lowerdeck.signature"].value)
            return [str(spec["name"]) for spec in signature[f"{side}s"]]
        if "tf.entry_function" in attributes:
            return str(attributes["tf.entry_function"][f"{side}s"].value).split(",")
        entries = attributes["arg_attrs" if side == "input" else "res_attrs"]
        found = [next((entry[key] for key in _NAME_KEYS if key in entry), None) for entry in entries]
        return [(name[0] if isinstance(name, ir.ArrayAttr) else name).value if name else "" for name in found]
    except (LookupError, ValueError, TypeError, AttributeError):
        return []
