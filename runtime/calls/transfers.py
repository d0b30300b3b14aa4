"""Moving arrays to a GPU and back."""

import ctypes
from collections.abc import Iterable

import iree.runtime as iree
import numpy as np

from ...core.graph import DType, TensorSpec

DEVICE_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)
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


def device_view(device: iree.HalDevice, spec: TensorSpec) -> iree.HalBufferView:
    size = spec.type.size * spec.dtype.itemsize
    buffer = device.allocator.allocate_buffer(iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, size)
    return iree.HalBufferView(buffer, spec.shape, element_type(spec))


class Staging:
    """Host memory that the device can copy from and to, and an array over it."""

    def __init__(self, device: iree.HalDevice, spec: TensorSpec) -> None:
        size = spec.type.size * spec.dtype.itemsize
        self.buffer = device.allocator.allocate_buffer(
            iree.MemoryType.HOST_LOCAL | iree.MemoryType.DEVICE_VISIBLE,
            iree.BufferUsage.TRANSFER | iree.BufferUsage.MAPPING,
            size,
        )
        # The bindings map for reading only. The memory is coherent, so writing needs no more than this.
        self._mapping = self.buffer.map()
        memory = (ctypes.c_char * size).from_address(np.frombuffer(self._mapping, np.uint8).ctypes.data)
        self.array: np.ndarray = np.ndarray(spec.shape, spec.dtype, memoryview(memory))


class Copier:
    """Queues several copies, and waits once."""

    def __init__(self, device: iree.HalDevice) -> None:
        self._device, self._progress, self._done = device, device.create_semaphore(0), 0

    def copy(self, pairs: Iterable[tuple[iree.HalBuffer, iree.HalBuffer]]) -> None:
        progress = self._progress
        for source, destination in pairs:
            self._device.queue_copy(
                source, destination, [(progress, self._done)], [(progress, self._done + 1)]
            )
            self._done += 1
        progress.wait(self._done)


def download(device: iree.HalDevice, spec: TensorSpec, view: iree.HalBufferView) -> np.ndarray:
    staging = Staging(device, spec)
    Copier(device).copy([(view.get_buffer(), staging.buffer)])
    return staging.array.copy()
