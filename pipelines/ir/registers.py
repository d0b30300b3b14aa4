"""Elements are computed in a few wide types: i1, i32, i64 and f32. These are the ways in and out."""

from ...core.graph import DType
from . import small_floats
from .numbers import Num, literal


def register_type(dtype: DType) -> str:
    if dtype.is_float:
        return "f32"
    return "i1" if dtype is DType.BOOL else "i64" if dtype.bits > 32 else "i32"


def register_dtype(dtype: DType) -> DType:
    return {"f32": DType.FP32, "i1": DType.BOOL, "i32": DType.INT32, "i64": DType.INT64}[register_type(dtype)]


def widen(stored: Num | float, dtype: DType) -> Num:
    if not isinstance(stored, Num):
        return literal(stored, register_type(dtype))
    if dtype in small_floats.FORMATS:
        return small_floats.decode(stored.bitcast(f"i{dtype.bits}").zero_extend("i32"), dtype)
    return stored.to(register_type(dtype))


def narrow(value: Num, dtype: DType) -> Num:
    """Floats round to the nearest, ties to even. Integers keep their low bits."""
    if dtype in small_floats.FORMATS:
        return small_floats.encode(value, dtype).to(f"i{dtype.bits}").bitcast(dtype.mlir)
    return value.to(dtype.mlir)


def wrap(value: Num, dtype: DType) -> Num:
    """What storing the value and loading it again would give."""
    return widen(narrow(value, dtype), dtype)
