"""Moving arrays to a GPU and back."""

import iree.runtime as iree
import numpy as np

from ..graph import DType, TensorSpec

_ELEMENT_TYPES = {
    DType.BOOL: iree.HalElementType.BOOL_8,
    DType.FP8E4M3: iree.HalElementType.FLOAT_8_E4M3_FN,
    DType.FP8E5M2: iree.HalElementType.FLOAT_8_E5M2,
    DType.FP16: iree.HalElementType.FLOAT_16,
    DType.BF16: iree.HalElementType.BFLOAT_16,
    DType.FP32: iree.HalElementType.FLOAT_32,
}


def element_type(spec: TensorSpec) -> iree.HalElementType:
    return _ELEMENT_TYPES.get(spec.element) or getattr(iree.HalElementType, f"INT_{8 * spec.dtype.itemsize}")


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def argument_list(views: list[iree.HalBufferView]) -> iree.VmVariantList:
    arguments = iree.VmVariantList(len(views))
    for view in views:
        arguments.push_ref(view)
    return arguments


def upload(device: iree.HalDevice, spec: TensorSpec, array: np.ndarray) -> iree.HalBufferView:
    buffer = device.allocator.allocate_buffer_copy(
        iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, device, bytes_of(array)
    )
    return iree.HalBufferView(buffer, spec.shape, element_type(spec))


def download(device: iree.HalDevice, spec: TensorSpec, view: iree.HalBufferView) -> np.ndarray:
    staging = device.allocator.allocate_buffer(
        iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE,
        iree.BufferUsage.TRANSFER_TARGET | iree.BufferUsage.MAPPING_SCOPED,
        view.get_buffer().byte_length(),
    )
    done = device.create_semaphore(0)
    device.queue_copy(view.get_buffer(), staging, [(done, 0)], [(done, 1)])
    done.wait(1)
    return staging.map().asarray(spec.shape, spec.dtype).copy()
