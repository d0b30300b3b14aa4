"""TFLite's element types as lowerdeck's."""

from ...core.graph import DType, TensorType, Unsupported
from .file.model import Tensor

DTYPES = {
    "BOOL": DType.BOOL,
    "INT4": DType.INT8,
    "INT8": DType.INT8,
    "INT16": DType.INT16,
    "INT32": DType.INT32,
    "INT64": DType.INT64,
    "UINT8": DType.UINT8,
    "FLOAT16": DType.FP16,
    "BFLOAT16": DType.BF16,
    "FLOAT32": DType.FP32,
}


def dtype_of(tensor: Tensor) -> DType:
    if tensor.type not in DTYPES:
        raise Unsupported(f"element type {tensor.type.lower()} is not supported (at {tensor.name!r})")
    return DTYPES[tensor.type]


def type_of(tensor: Tensor) -> TensorType:
    if tensor.type == "COMPLEX64":
        return TensorType((*tensor.shape, 2), DType.FP32)
    return TensorType(tensor.shape, dtype_of(tensor))
