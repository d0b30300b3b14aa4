"""Asking the Vulkan loader and the CUDA driver what their devices can do. IREE passes on only names."""

import ctypes
import struct
import sys
from dataclasses import dataclass

from ...core.targets.gpus import Gpu

_VULKAN_LIBRARY = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_CUDA_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_VULKAN_1_3 = 1 << 22 | 3 << 12
_DEVICE_TYPES = ("other", "integrated", "discrete", "virtual", "software")
# Values of VkStructureType.
_APPLICATION, _INSTANCE, _FEATURES, _PROPERTIES = 0, 1, 1000059000, 1000059001
_FEATURES_1_1, _PROPERTIES_1_1, _FEATURES_1_2 = 49, 50, 51
_HEADER = struct.Struct("IP")
_LARGEST_STRUCTURE = 4096
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class VulkanFacts:
    name: str
    uuid: str
    vendor: int
    product: int
    type: str
    subgroup: int
    gpu: Gpu


@dataclass(frozen=True)
class CudaFacts:
    capability: int
    # The newest CUDA release that the driver supports.
    release: tuple[int, int]


def load_library(name: str) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _chain(*types: int) -> list[ctypes.Array[ctypes.c_char]]:
    """Zeroed structures, each pointing at the next. A driver skips those that it does not know."""
    structures = [ctypes.create_string_buffer(_LARGEST_STRUCTURE) for _ in types]
    for structure, type_, following in zip(structures, types, [*map(ctypes.addressof, structures[1:]), 0]):
        _HEADER.pack_into(structure, 0, type_, following)
    return structures


def _words(structure: ctypes.Array[ctypes.c_char]) -> tuple[int, ...]:
    return struct.unpack_from("256I", structure, _HEADER.size)


def vulkan_facts() -> list[VulkanFacts]:
    loader = load_library(_VULKAN_LIBRARY)
    (application,), (request,), instance = _chain(_APPLICATION), _chain(_INSTANCE), ctypes.c_void_p()
    struct.pack_into("PIPII", application, _HEADER.size, 0, 0, 0, 0, _VULKAN_1_3)
    struct.pack_into("IP", request, _HEADER.size, 0, ctypes.addressof(application))
    if loader is None or loader.vkCreateInstance(request, None, ctypes.byref(instance)):
        return []
    try:
        count = ctypes.c_uint32()
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        handles = (ctypes.c_void_p * count.value)()
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return []
        return [_describe(loader, ctypes.c_void_p(handle)) for handle in handles[: count.value]]
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(loader: ctypes.CDLL, device: ctypes.c_void_p) -> VulkanFacts:
    """Indices count the 32-bit words of Vulkan's structures."""
    properties = _chain(_PROPERTIES, _PROPERTIES_1_1)
    features = _chain(_FEATURES, _FEATURES_1_1, _FEATURES_1_2)
    loader.vkGetPhysicalDeviceProperties2(device, properties[0])
    loader.vkGetPhysicalDeviceFeatures2(device, features[0])
    core, since_1_1, since_1_2 = map(_words, features)
    present = {
        "int8": since_1_2[8] and since_1_2[2],
        "int16": core[41] and since_1_1[0],
        "int64": core[40],
        "float16": since_1_2[7] and since_1_1[0],
    }
    general = _words(properties[0])
    limits = general[74:]
    return VulkanFacts(
        name=ctypes.string_at(ctypes.addressof(properties[0]) + _HEADER.size + 20).decode(errors="replace"),
        uuid=properties[1].raw[_HEADER.size :][:16].hex(),
        vendor=general[2],
        product=general[3],
        type=_DEVICE_TYPES[general[4]] if general[4] < len(_DEVICE_TYPES) else "other",
        subgroup=_words(properties[1])[12],
        gpu=Gpu(frozenset(name for name in present if present[name]), limits[58], limits[54]),
    )


def cuda_facts(ordinal: int) -> CudaFacts | None:
    driver = load_library(_CUDA_LIBRARY)
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    if (
        driver is None
        or driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    ):
        return None
    return CudaFacts(10 * major.value + minor.value, (version.value // 1000, version.value % 1000 // 10))


def finish_cuda_work() -> bool:
    """Wait for every stream of this thread's context."""
    driver = load_library(_CUDA_LIBRARY)
    return driver is not None and not driver.cuCtxSynchronize()
