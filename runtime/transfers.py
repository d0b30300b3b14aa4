"""Moving arrays to a device and back."""

import iree.runtime as iree
import numpy as np

from ..graph import DType, TensorSpec

# IREE's CPU code assumes this of every buffer, and crashes on one that is imported without it.
_ALIGNMENT = 64
# Below this, a copy into a standing buffer is quicker than wrapping the caller's array.
_ZERO_COPY_BYTES = 128 << 10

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


def _bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class HostInput:
    """A standing buffer for one input of a CPU session, which each call overwrites."""

    def __init__(self, device: iree.HalDevice, spec: TensorSpec) -> None:
        self._allocator, self._spec = device.allocator, spec
        size = spec.type.size * spec.dtype.itemsize
        storage = np.empty(size + _ALIGNMENT, np.uint8)
        start = -storage.ctypes.data % _ALIGNMENT
        self.array = storage[start : start + size].view(spec.dtype).reshape(spec.shape)
        self.view = self._wrap(self.array)
        self.is_large = size >= _ZERO_COPY_BYTES

    def _wrap(self, array: np.ndarray) -> iree.HalBufferView:
        buffer = self._allocator.import_host_allocation(
            _bytes_of(array),
            iree.MemoryType.DEVICE_LOCAL | iree.MemoryType.HOST_VISIBLE,
            iree.BufferUsage.DEFAULT,
        )
        return iree.HalBufferView(buffer, self._spec.shape, element_type(self._spec))

    def offer(self, array: np.ndarray) -> iree.HalBufferView:
        """The array on the device, valid until the next call."""
        if self.is_large and array.flags.carray and array.ctypes.data % _ALIGNMENT == 0:
            return self._wrap(array)
        self.array[...] = array
        return self.view


def upload(device: iree.HalDevice, spec: TensorSpec, array: np.ndarray) -> iree.HalBufferView:
    buffer = device.allocator.allocate_buffer_copy(
        iree.MemoryType.DEVICE_LOCAL, iree.BufferUsage.DEFAULT, device, _bytes_of(array)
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
