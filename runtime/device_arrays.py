"""Arrays that stay on a session's device from one call to the next."""

import os
from collections.abc import Mapping
from typing import Any

import iree.runtime as iree
import numpy as np

from ..core.graph import BackendError, DType, InvalidInput, TensorSpec, Unsupported
from ..core.graph.arrays import fit_inputs, has_narrower_range
from .calls.transfers import DEVICE_ERRORS, Copier, device_view, download, element_type, upload
from .devices import Device, immortal
from .devices.probes import finish_cuda_work
from .instance import Instance

# Values of DLDeviceType.
_DLPACK_TYPES = {"cpu": 1, "cuda": 2, "vulkan": 7}
_DLPACK_ELEMENTS = {
    DType.BOOL: iree.HalElementType.BOOL_8,
    DType.UINT8: iree.HalElementType.UINT_8,
    DType.UINT16: iree.HalElementType.UINT_16,
}


class DeviceArray:
    """Has `shape` and `dtype`. `np.asarray` copies it to the host; DLPack shares it on CUDA and the CPU."""

    def __init__(self, instance: Instance, spec: TensorSpec, view: iree.HalBufferView) -> None:
        self.shape, self.dtype = spec.shape, spec.dtype
        self._spec, self._view = spec, view
        # The instance keeps its device open. After a fork it opens another, so this one is noted.
        self._instance, self._device, self._hal_device = instance, instance.device, instance.hal_device
        self._process = os.getpid()

    def __del__(self) -> None:
        """After a fork the buffer is the parent's to free."""
        if self._process != os.getpid():
            immortal(self._view)

    def _check_process(self) -> None:
        if self._device.backend != "cpu" and self._process != os.getpid():
            raise InvalidInput(
                f"this array is on {self._device.id} of the parent process; take np.asarray before a fork"
            )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on a device reaches the host only by a copy")
        self._check_process()
        try:
            if self._device.backend == "cpu":
                return np.array(np.ndarray(self.shape, self.dtype, self._view.map()), dtype)
            return np.asarray(download(self._hal_device, self._spec, self._view), dtype)
        except DEVICE_ERRORS as error:
            raise self._instance.failure(error) from None

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack_place(self._device)

    def __dlpack__(self, *, stream: object = None) -> object:
        """A call is over when it returns, so no stream has anything to wait for."""
        if self._device.backend == "vulkan" or self._spec.element in (DType.FP8E4M3, DType.FP8E5M2):
            raise Unsupported(
                f"IREE offers no DLPack for {self._spec.element} on {self._device.backend}; use np.asarray"
            )
        self._check_process()
        view = iree.HalBufferView(self._view.get_buffer(), self.shape, _dlpack_element(self._spec))
        return self._hal_device.create_dlpack_capsule(view, *self.__dlpack_device__())

    def __repr__(self) -> str:
        return f"<DeviceArray {self._spec.type} on {self._device.id}>"


def _dlpack_place(device: Device) -> tuple[int, int]:
    return _DLPACK_TYPES[device.backend], device.number


def _dlpack_element(spec: TensorSpec) -> iree.HalElementType:
    if spec.element.is_float:
        return element_type(spec)
    return _DLPACK_ELEMENTS.get(spec.element) or getattr(
        iree.HalElementType, f"SINT_{8 * spec.dtype.itemsize}"
    )


def device_views(instance: Instance, inputs: Mapping[str, Any]) -> list[iree.HalBufferView]:
    """Every input on the device, in order. What is there already and fits is not copied."""
    if not instance.is_open:
        with instance.lock:
            if not instance.is_open:
                instance.reopen()
    if not isinstance(inputs, Mapping):
        raise InvalidInput("inputs are a mapping from name to array")
    specs = instance.signature.inputs
    try:
        views = {spec.name: _resident_view(instance, spec, inputs.get(spec.name)) for spec in specs}
        absent = [spec for spec in specs if views[spec.name] is None]
        on_host = {name: array for name, array in inputs.items() if views.get(name) is None}
        arrays = fit_inputs(absent, on_host)
        views |= {spec.name: upload(instance.hal_device, spec, arrays[spec.name]) for spec in absent}
    except DEVICE_ERRORS as error:
        raise instance.failure(error) from None
    return list(views.values())


def _resident_view(instance: Instance, spec: TensorSpec, array: Any) -> iree.HalBufferView | None:
    device, hal_device = instance.device, instance.hal_device
    if isinstance(array, DeviceArray):
        # Anything else takes the way through the host, where values are checked and converted.
        is_checked = array._spec == spec or not has_narrower_range(spec)
        fits = array._hal_device is hal_device and array.dtype == spec.dtype and array.shape == spec.shape
        return array._view if fits and is_checked else None
    place = getattr(array, "__dlpack_device__", None)
    if place is None or place()[0] == _DLPACK_TYPES["cpu"]:
        return None
    if device.backend != "cuda" or tuple(place()) != _dlpack_place(device):
        raise InvalidInput(f"input {spec.name!r} is on another device than the session's, {device.id}")
    foreign = hal_device.from_dlpack_capsule(array.__dlpack__())
    if tuple(foreign.shape) != spec.shape or foreign.element_type != int(_dlpack_element(spec)):
        raise InvalidInput(f"input {spec.name!r} is on the device, so it must be exactly {spec.type}")
    # Its producer may still be writing it, and may change it later. A copy is also aligned as shaders assume.
    if not finish_cuda_work():
        raise BackendError(f"cannot wait for the CUDA work that makes input {spec.name!r}")
    own = device_view(hal_device, spec)
    Copier(hal_device).copy([(foreign.get_buffer(), own.get_buffer())])
    if has_narrower_range(spec):
        fit_inputs([spec], {spec.name: download(hal_device, spec, own)})
    return own
