"""A graph at another batch or picture size than its file declares.

A file bakes its sizes into constants, and does not say which. So each op is either certain to mean the same
at the new size, or is refused by name. A batch is held to more than a picture: no op may mix its items.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...core.graph import DType, Graph, InvalidInput, InvalidModel, Node, Shape, TensorType
from .rules import shapes
from .rules.operators import TYPE_RULES, result_types
from .scope import check_shape

_WINDOWS = "CONV2D CONV3D DEPTHWISE_CONV2D TRANSPOSE_CONV2D AVG_POOL2D MAX_POOL2D RESIZE"
_ALONG_AN_AXIS = "ARGMAX CONCAT REVERSE REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM"
_POINTWISE_SHAPES = (
    *(shapes.same, shapes.broadcast, shapes.extremum, shapes.arithmetic_right_shift),
    *(shapes.mul, shapes.negate, shapes.clamp, shapes.table, shapes.rescale),
)
_MIXES_ITEMS = "it would mix the items of the batch"


def resized(graph: Graph, wanted: Mapping[str, Shape], measured: Sequence[str] = ()) -> Graph:
    """A leading axis of size 1 that grows is a batch. `measured` are the tensors that a DIM has read."""
    declared = {name: graph.types[name].shape for name in wanted}
    pictures = {
        name: (1, *shape[1:]) if declared[name][:1] == (1,) else shape for name, shape in wanted.items()
    }
    try:
        result = _Resizer(_Resizer(graph, is_batch=False).run(pictures), is_batch=True).run(wanted)
        for name in measured:
            shapes.demand(result.types.get(name) == graph.types.get(name), f"DIM reads the size of {name!r}")
        return result
    except InvalidModel as error:
        name = next(name for name in wanted if wanted[name] != declared[name])
        raise InvalidInput(
            f"input {name!r} has shape {list(declared[name])}, and cannot take {list(wanted[name])}: {error}"
        ) from None


class _Resizer:
    def __init__(self, graph: Graph, is_batch: bool) -> None:
        self._graph, self._is_batch = graph, is_batch
        self._types, self._constants = dict(graph.types), dict(graph.constants)
        self._makers = {name: node for node in graph.nodes for name in node.outputs}
        self._nodes: list[Node] = []
        # Sums over an axis that changes: their terms before and after, and their op.
        self._sums: dict[str, tuple[int, int, Node]] = {}

    def run(self, inputs: Mapping[str, Shape]) -> Graph:
        for name, shape in inputs.items():
            self._define(name, replace(self._types[name], shape=shape))
        for node in self._graph.nodes:
            try:
                node = self._with_mean_kept(node)
                if any(map(self._changed, node.inputs)):
                    self._rule(node)(self, node)
                else:
                    self._nodes.append(node)
            except InvalidModel as error:
                raise InvalidModel(f"{node}: {error}") from None
        return replace(self._graph, nodes=tuple(self._nodes), types=self._types, constants=self._constants)

    def _rule(self, node: Node) -> Callable[["_Resizer", Node], None]:
        if node.op in TYPE_RULES and TYPE_RULES[node.op].shape in _POINTWISE_SHAPES:
            return _Resizer._pointwise
        shapes.demand(node.op in _RULES, "its operands must keep their sizes")
        return _RULES[node.op]

    def _old(self, name: str) -> Shape:
        return (self._graph.types.get(name) or self._types[name]).shape

    def _new(self, name: str) -> Shape:
        return self._types[name].shape

    def _changed(self, name: str) -> list[int]:
        return [axis for axis, (old, new) in enumerate(zip(self._old(name), self._new(name))) if old != new]

    def _define(self, name: str, tensor_type: TensorType) -> None:
        check_shape(name, tensor_type.shape, tensor_type.dtype)
        self._types[name] = tensor_type

    def _fresh(self, stem: str) -> str:
        return next(
            name for n in range(1, len(self._types) + 2) if (name := f"{stem}.{n}") not in self._types
        )

    def _sizes(self, node: Node, values: Sequence[int]) -> str:
        name = self._fresh(f"{node.name}/resized")
        self._types[name], self._constants[name] = (
            TensorType((len(values),), DType.SHAPE),
            np.array(values, np.int64),
        )
        return name

    def _add(self, node: Node, dtype: DType | None = None) -> None:
        operands = [
            shapes.Operand(self._new(name), self._types[name].dtype, self._constants.get(name))
            for name in node.inputs
        ]
        results = result_types(
            node.op, operands, node.attributes, dtype or self._types[node.outputs[0]].dtype
        )
        for name, result in zip(node.outputs, results):
            self._define(name, result)
        self._nodes.append(node)

    def _add_reshape(self, node: Node, source: str, shape: Sequence[int], result: str) -> str:
        reshape = Node("RESHAPE", node.name, (source, self._sizes(node, shape)), (result,))
        self._add(reshape, self._types[source].dtype)
        return result

    def _pointwise(self, node: Node) -> None:
        """Sizes that agree only by chance must not pass for the same axis."""
        self._add(node)
        (result,) = node.outputs
        operands = [name for name in node.inputs if len(self._old(name)) == len(self._old(result))]
        for name in operands:
            for axis in {*self._changed(name), *self._changed(result)}:
                sizes = self._old(name)[axis], self._new(name)[axis]
                is_alike = sizes in ((1, 1), (self._old(result)[axis], self._new(result)[axis]))
                shapes.demand(is_alike, f"its operands do not grow alike along axis {axis}")

    def _window(self, node: Node) -> None:
        shapes.demand(not any(map(self._changed, node.inputs[1:])), "its weights must keep their sizes")
        shapes.demand(not self._is_batch or self._changed(node.inputs[0]) == [0], _MIXES_ITEMS)
        self._add(node)

    def _fourier(self, node: Node) -> None:
        shapes.demand(all(self._changed(name) == [0] for name in node.inputs), "its length must stay")
        self._add(node)

    def _along_an_axis(self, node: Node) -> None:
        if any(node.attributes["axis"] in self._changed(name) for name in node.inputs):
            shapes.demand(not self._is_batch, _MIXES_ITEMS)
        self._add(node)

    def _with_mean_kept(self, node: Node) -> Node:
        """A mean is a sum times a constant. It can be told, and mended, only where that is 1 / terms."""
        sums = [name for name in node.inputs if name in self._sums]
        old, new, summed = self._sums[sums[0]] if sums else (1, 1, node)
        if node.op == "REDUCE_SUM" and not self._is_batch:
            source, axis = node.inputs[0], node.attributes["axis"]
            is_softmax = source in self._makers and self._makers[source].op == "EXP"
            terms = old * self._old(source)[axis], new * self._new(source)[axis]
            if terms[0] != terms[1] and not is_softmax:
                self._sums[node.outputs[0]] = *terms, node
        elif sums and node.op in ("RESHAPE", "TRANSPOSE", "IDENTITY"):
            self._sums[node.outputs[0]] = self._sums[sums[0]]
        elif sums:
            others = [name for name in node.inputs[:2] if name not in sums] if node.op == "MUL" else []
            factor = self._constants.get(others[0]) if others else None
            is_float = self._types[node.outputs[0]].dtype.is_float if others else False
            if factor is None or not is_float or not (factor == np.array(1 / old).astype(factor.dtype)).all():
                raise InvalidModel(f"{summed} before it may be part of a mean, whose divisor is the old size")
            mended = self._fresh(others[0])
            self._types[mended], self._constants[mended] = (
                self._types[others[0]],
                np.full_like(factor, 1 / new),
            )
            return replace(node, inputs=tuple(mended if name in others else name for name in node.inputs))
        return node

    def _pad_or_tile(self, node: Node) -> None:
        amounts = self._constants[node.inputs[1]].reshape(len(self._old(node.inputs[0])), -1)
        is_untouched = (amounts[self._changed(node.inputs[0])] == (node.op == "TILE")).all()
        shapes.demand(not self._is_batch or is_untouched, _MIXES_ITEMS)
        self._add(node)

    def _slice(self, node: Node) -> None:
        source, start, _ = node.inputs
        size = list(self._old(node.outputs[0]))
        for axis in self._changed(source):
            trimmed = self._old(source)[axis] - size[axis]
            is_surplus = not self._constants[start][axis] and trimmed < self._stride_after(
                node.outputs[0], axis
            )
            shapes.demand(is_surplus, f"it takes a fixed part of axis {axis}")
            size[axis] = self._new(source)[axis] - trimmed
        self._add(replace(node, inputs=(source, start, self._sizes(node, size))))

    def _stride_after(self, name: str, axis: int) -> int:
        """TOSA's windows must end at the edge, so converters slice off what is less than one more step."""
        strides = [
            (1, *reader.attributes.get("stride", ()), *[1] * axis)[axis]
            if reader.op != "TRANSPOSE_CONV2D"
            else 1
            for reader in self._graph.nodes
            if name in reader.inputs
        ]
        return min(strides, default=1) if name not in self._graph.outputs else 1

    def _reshape(self, node: Node) -> None:
        """An axis that changes must lie within one axis of the result, which then changes with it."""
        source, (result,) = node.inputs[0], node.outputs
        old, before, after = self._old(result), self._old(source), self._new(source)
        shape = list(old)
        for axis in self._changed(source):
            top, bottom = math.prod(before[axis:]), math.prod(before[axis + 1 :])
            spans = [(math.prod(old[at:]), math.prod(old[at + 1 :])) for at in range(len(old))]
            if self._is_batch:
                # The items stay the outermost part of their axis.
                holders = [at for at, (outer, _) in enumerate(spans) if outer == top]
            else:
                holders = [
                    at for at, (a, b) in enumerate(spans) if a % top == bottom % b == 0 and top > bottom
                ]
            shapes.demand(holders, f"it takes {list(before)} to {list(old)}, and would get {list(after)}")
            shape[holders[0]] = shape[holders[0]] * after[axis] // before[axis]
        shapes.demand(tuple(shape) != old, f"it would put other elements in the same {list(old)}")
        self._add_reshape(node, source, shape, result)

    def _product(self, node: Node) -> None:
        """MATMUL and GATHER: each row of one operand meets all of the other, in each of several sets."""
        at = int(node.op == "GATHER")
        rows, table = node.inputs[at], node.inputs[1 - at]
        changes = self._changed(rows), self._changed(table)
        if changes == ([0], []) and self._old(rows)[0] == 1:
            # All the items have one table, so their rows are those of one set.
            (result,), (items, count, *rest) = node.outputs, self._new(rows)
            inputs = list(node.inputs)
            inputs[at] = self._add_reshape(node, rows, [1, items * count, *rest], self._fresh(rows))
            joined = self._fresh(result)
            self._add(replace(node, inputs=tuple(inputs), outputs=(joined,)), self._types[result].dtype)
            self._add_reshape(node, joined, [items, *self._old(result)[1:]], result)
            return
        if self._is_batch:
            shapes.demand(
                changes in (([0], [0]), ([1], [])) or (not at and changes == ([], [2])), _MIXES_ITEMS
            )
        shapes.demand(not at or 1 not in changes[1], "its indices are for the old size")
        self._add(node)


_RULES: dict[str, Callable[[_Resizer, Node], None]] = {
    **dict.fromkeys(_WINDOWS.split(), _Resizer._window),
    **dict.fromkeys(_ALONG_AN_AXIS.split(), _Resizer._along_an_axis),
    **dict.fromkeys(("FFT2D", "RFFT2D"), _Resizer._fourier),
    **dict.fromkeys(("MATMUL", "GATHER"), _Resizer._product),
    **dict.fromkeys(("PAD", "TILE"), _Resizer._pad_or_tile),
    "RESHAPE": _Resizer._reshape,
    "SLICE": _Resizer._slice,
    "TRANSPOSE": _Resizer._add,
}
