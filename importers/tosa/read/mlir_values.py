"""MLIR types and attributes as plain values."""

import re
from typing import Any

import numpy as np
from iree.compiler import ir

from ....core.graph import DType, InvalidModel, Shape, Unsupported
from . import constants
from .document import OpenShape
from .layouts import Generation
from .mlir_resources import is_resource, resource_bytes

_QUANTISED = re.compile(r"!quant\.\w+<(u?)i?(\d+)")
# The bindings expose these as buffers. Other types are read from their printed form.
_BUFFER_TYPES = {DType.INT8, DType.INT16, DType.INT32, DType.INT64, DType.FP16, DType.FP32}
_INTEGER_ARRAYS = ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr | ir.DenseI16ArrayAttr | ir.DenseI8ArrayAttr


def element(spelling: str) -> DType | str:
    if quantised := _QUANTISED.match(spelling):
        spelling = f"{quantised[1]}i{quantised[2]}"
    return DType.from_mlir(spelling.removeprefix("s")) or spelling


def tensor_type(mlir_type: ir.Type) -> tuple[OpenShape, DType | str]:
    if isinstance(mlir_type, ir.RankedTensorType):
        return open_shape(mlir_type.shape), element(str(mlir_type.element_type))
    if isinstance(mlir_type, ir.UnrankedTensorType):
        return None, element(str(mlir_type.element_type))
    shape = re.fullmatch(r"!tosa\.shape<(\d+)>", str(mlir_type))
    return ((int(shape[1]),), DType.SHAPE) if shape else ((), f"{mlir_type} (not a tensor)")


def open_shape(sizes: Any) -> OpenShape:
    return tuple(None if size < 0 else int(size) for size in sizes)


def plain(attribute: ir.Attribute) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.StringAttr):
        return attribute.value
    if isinstance(attribute, _INTEGER_ARRAYS):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(plain, attribute))
    if isinstance(attribute, ir.TypeAttr):
        return element(str(attribute.value))
    text = str(attribute)
    enum = re.fullmatch(r"#tosa.*\b([A-Z_]+)>+", text)
    return enum[1] if enum else text


def zero_points(attribute: ir.Attribute) -> dict[str, int]:
    """The fields of a `quantization_info`."""
    return {key: int(value) for key, value in re.findall(r"(\w+) = (-?\d+)", str(attribute))}


def doubles(attribute: ir.Attribute, shape: Shape, _: DType) -> np.ndarray:
    is_dense = isinstance(attribute, ir.DenseElementsAttr)
    if not (is_dense or is_resource(attribute)) or str(attribute.type.element_type) != "f64":
        raise Unsupported(f"its value is not dense f64: {str(attribute)[:60]}")
    if is_dense:
        return _shaped(np.array(attribute), shape)
    data = resource_bytes(attribute)
    return _shaped(np.frombuffer(data, "<f8", len(data) // 8), shape)


def elements(attribute: ir.Attribute, shape: Shape, dtype: DType) -> np.ndarray:
    if is_resource(attribute):
        return _from_bytes(resource_bytes(attribute), shape, dtype)
    if not isinstance(attribute, ir.DenseElementsAttr):
        raise Unsupported(f"its value is not dense: {str(attribute)[:60]}")
    stored = element(str(attribute.type.element_type))
    is_same = isinstance(stored, DType) and stored.signless is dtype.signless
    if dtype.signless in _BUFFER_TYPES and is_same and "quant" not in str(attribute.type):
        return _shaped(np.array(attribute).view(dtype.signless.numpy), shape)
    text = str(attribute).removeprefix("dense<").partition("> :")[0]
    if text.startswith('"0x'):
        return _from_bytes(bytes.fromhex(text[3:-1]), shape, dtype)
    values = [_literal(word, dtype) for word in re.findall(r"[^\s,\[\]]+", text)]
    return _shaped(np.array(values).astype(dtype.signless.numpy), shape)


def _from_bytes(stored: bytes | memoryview, shape: Shape, dtype: DType) -> np.ndarray:
    data = np.frombuffer(stored, np.uint8)
    if dtype is DType.INT4:
        return _shaped((data << 4).view(np.int8) >> 4, shape)
    if dtype is DType.BOOL and len(data) < np.prod(shape):
        return _shaped(np.unpackbits(data, bitorder="little")[: np.prod(shape)] != 0, shape)
    return constants.decode(data, Generation.V1_0, shape, dtype)


def _literal(word: str, dtype: DType) -> Any:
    if not dtype.is_float:
        return word == "true" if word in ("true", "false") else int(word)
    if word.startswith("0x"):
        return float(np.array(int(word, 16), f"u{dtype.numpy.itemsize}").view(dtype.numpy))
    return float(word)


def _shaped(values: np.ndarray, shape: Shape) -> np.ndarray:
    """A single value stands for all."""
    if values.size not in (1, np.prod(shape)):
        raise InvalidModel(f"{values.size} values do not fill shape {list(shape)}")
    return np.broadcast_to(values.reshape(()), shape) if values.size == 1 else values.reshape(shape)
