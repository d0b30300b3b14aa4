"""What this machine can run, and the target that each device gets."""

import ctypes
import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

import iree.runtime as iree
from iree.runtime import _binding
from numpy._core._multiarray_umath import __cpu_features__

from ..graph import BackendError, InvalidInput, NoDevice
from ..graph.cpus import CPU_LEVELS

KINDS = ("cpu", "vulkan", "cuda")
_DEFAULT_CHIP = {"vulkan": "ampere", "cuda": "sm_80"}
_INSTALL_HINT = {
    "vulkan": "install your GPU's Vulkan driver, or mesa-vulkan-drivers for one that runs on the CPU",
    "cuda": "install NVIDIA's driver, which provides libcuda",
}
# Workers wait this long for the next dispatch before they sleep. Waking one costs more than a small layer.
_WORKER_SPIN_MICROSECONDS = 200

_opening = threading.RLock()
_Native = TypeVar("_Native")


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    target: str
    driver_id: int = 0


def _immortal(native: _Native) -> _Native:
    """IREE crashes if a buffer outlives its device, and Python frees things in any order at exit."""
    _binding.disable_leak_checker()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
    return native


@cache
def vm_instance() -> iree.VmInstance:
    return _immortal(iree.VmInstance())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def missing_cpu_features(level: str) -> list[str]:
    return [feature for feature in CPU_LEVELS[level] if not __cpu_features__.get(feature.upper())]


@cache
def _gpu_driver(kind: str) -> iree.HalDriver:
    return _immortal(_binding.create_hal_driver(kind))


@cache
def devices_of(kind: str) -> tuple[Device, ...]:
    if kind == "cpu":
        levels = [level for level in CPU_LEVELS if not missing_cpu_features(level)]
        return tuple(Device(kind, f"{usable_cores()} cores", f"cpu:{level}") for level in levels[:1])
    try:
        found = _gpu_driver(kind).query_available_devices()
    except (RuntimeError, ValueError, IndexError):
        return ()
    return tuple(
        Device(kind, info["name"], f"{kind}:{_chip(kind, info['name'])}", info["device_id"]) for info in found
    )


def _chip(kind: str, device_name: str) -> str:
    return "llvmpipe" if device_name.startswith("llvmpipe") else _DEFAULT_CHIP[kind]


def resolve_target(target: str) -> str:
    """A bare kind means this machine's device, or a stated default where there is none."""
    kind, _, chip = target.partition(":")
    if kind not in KINDS:
        raise InvalidInput(f"unknown target {target!r}; the targets are {', '.join(KINDS)}")
    if chip:
        return target
    if devices_of(kind):
        return devices_of(kind)[0].target
    if kind == "cpu":
        raise NoDevice(f"this CPU is none that lowerdeck compiles for: {', '.join(CPU_LEVELS)}")
    return f"{kind}:{_DEFAULT_CHIP[kind]}"


def device_for(target: str) -> Device:
    kind, _, chip = target.partition(":")
    if kind == "cpu" and chip in CPU_LEVELS and missing_cpu_features(chip):
        raise NoDevice(
            f"the artifact is for {target}, and this CPU lacks {', '.join(missing_cpu_features(chip))}; "
            "compile it again with --target cpu"
        )
    if not devices_of(kind):
        raise NoDevice(f"no {kind} device was found; {_INSTALL_HINT.get(kind, 'see `lowerdeck devices`')}")
    return devices_of(kind)[0]


def open_device(device: Device, threads: int) -> iree.HalDevice:
    with _opening:
        try:
            return _open_cpu(threads) if device.kind == "cpu" else _open_gpu(device)
        except (RuntimeError, ValueError, IndexError) as error:
            raise BackendError(f"cannot open {device.name}: {error}") from None


@cache
def _open_cpu(threads: int) -> iree.HalDevice:
    if threads > 1:
        # The task driver reads these flags when it is made.
        iree.flags.parse_flags(
            f"--task_topology_group_count={threads}", f"--task_worker_spin_us={_WORKER_SPIN_MICROSECONDS}"
        )
    driver = _binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
    return _immortal(driver.create_default_device())


@cache
def _open_gpu(device: Device) -> iree.HalDevice:
    return _immortal(_gpu_driver(device.kind).create_device(device.driver_id))
