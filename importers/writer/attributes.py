"""TOSA's attributes, from plain values as the specification spells them."""

from collections.abc import Callable
from typing import Any

from iree.compiler import ir

from ...core.graph import DType
from .module import element_type


def _element(value: float, dtype: DType) -> ir.Attribute:
    if dtype.is_float:
        return ir.FloatAttr.get(element_type(dtype), float(value))
    return ir.IntegerAttr.get(element_type(dtype), int(value))


def _enum(mnemonic: str) -> Callable[[str, DType], ir.Attribute]:
    return lambda value, _: ir.Attribute.parse(f"#tosa.{mnemonic}<{value}>")


_FLAGS = ("local_bound", "inverse", "round", "scale32", "per_channel", "input_unsigned", "output_unsigned")
# Each takes the attribute's value and the element type of the first operand.
ATTRIBUTES: dict[str, Callable[[Any, DType], ir.Attribute]] = {
    **dict.fromkeys(_FLAGS, lambda value, _: ir.BoolAttr.get(bool(value))),
    **dict.fromkeys(
        ("pad", "out_pad", "stride", "dilation", "kernel"),
        lambda value, _: ir.DenseI64ArrayAttr.get(list(map(int, value))),
    ),
    "acc_type": lambda value, _: ir.TypeAttr.get(element_type(value)),
    "axis": lambda value, _: _element(value, DType.INT32),
    "max_val": _element,
    "min_val": _element,
    "mode": lambda value, dtype: _enum("resize_mode")(value.replace("NEAREST", "NEAREST_NEIGHBOR"), dtype),
    "nan_mode": _enum("nan_mode"),
    "perms": lambda value, _: ir.DenseI32ArrayAttr.get(list(map(int, value))),
    "rounding_mode": _enum("rounding_mode"),
}
