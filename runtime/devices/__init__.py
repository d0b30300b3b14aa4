"""What this machine can run, and the target that each device gets."""

import ctypes
import os
import threading
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

import iree.runtime as iree
from iree.runtime import _binding
from numpy._core._multiarray_umath import __cpu_features__

from ...core.graph import BackendError, InvalidInput, NoDevice
from ...core.targets.cpus import CPU_LEVELS
from ...core.targets.gpus import LAVAPIPE_LOOP_LIMIT, ptx_level
from . import chips, probes

KINDS = ("cpu", "vulkan", "cuda")
# Picks among the devices of one kind, as `--device` does.
DEVICE_VARIABLE = "LOWERDECK_DEVICE"
_DEFAULT_CHIP = {"vulkan": "generic", "cuda": "sm_80"}
_BELOW_BASELINE = "IREE needs Vulkan 1.3 with scalar block layout; install a newer driver"
# A Vulkan driver that runs on the CPU is much slower than the CPU's own kernels.
_BEST_FIRST = ("cuda", "discrete", "integrated", "virtual", "other", "cpu", "software")
_INSTALL_HINT = {
    "cpu": f"lowerdeck compiles for {', '.join(CPU_LEVELS)}",
    "vulkan": "install your GPU's Vulkan driver, or mesa-vulkan-drivers for one that runs on the CPU",
    "cuda": "install NVIDIA's driver, which provides libcuda",
}
# Workers wait this long for the next dispatch before they sleep. Waking one costs more than a small layer.
_WORKER_SPIN_MICROSECONDS = 50
_LINGER_SECONDS = 0.5

_USE_SPAWN = 'start the process with multiprocessing\'s "spawn" or "forkserver" method'

_opening = threading.RLock()
_open_gpus: dict[str, iree.HalDevice] = {}
_users: Counter[str] = Counter()
# The kinds whose drivers this process has started, and those that were started before a fork made it.
_started: set[str] = set()
_started_by_parent: set[str] = set()
_Native = TypeVar("_Native")


@dataclass(frozen=True)
class Device:
    kind: str
    name: str
    target: str
    driver_id: int = 0
    facts: probes.VulkanFacts | probes.CudaFacts | None = None
    # Why it can run nothing, if so.
    obstacle: str = ""

    @property
    def number(self) -> int:
        return max(self.driver_id - 1, 0)

    @property
    def id(self) -> str:
        return f"{self.kind}:{self.number}"

    def __str__(self) -> str:
        return f"{self.id} ({self.name})"

    def rank(self) -> int:
        return _BEST_FIRST.index(self.facts.type if isinstance(self.facts, probes.VulkanFacts) else self.kind)

    def shortfalls(self, target: str, longest_loop: int = 0) -> list[str]:
        chip = target.partition(":")[2]
        if self.facts is None:
            return missing_cpu_features(chip) if chip in CPU_LEVELS else []
        stops_early = self.target.startswith("vulkan:llvmpipe") and longest_loop >= LAVAPIPE_LOOP_LIMIT
        return chips.shortfalls(self.facts, chip) + [f"loops of {longest_loop:,} rounds"] * stops_early


def immortal(native: _Native) -> _Native:
    """IREE crashes if a buffer outlives its device, and Python frees things in any order at exit."""
    _binding.disable_leak_checker()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(native))
    return native


@cache
def vm_instance() -> iree.VmInstance:
    return immortal(iree.VmInstance())


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def missing_cpu_features(level: str) -> list[str]:
    return [feature for feature in CPU_LEVELS[level] if not __cpu_features__.get(feature.upper())]


@cache
def _gpu_driver(kind: str) -> iree.HalDriver:
    _started.add(kind)
    return immortal(_binding.create_hal_driver(kind))


@cache
def devices_of(kind: str) -> tuple[Device, ...]:
    """Those that can run something, best first."""
    return tuple(sorted((d for d in all_devices_of(kind) if not d.obstacle), key=Device.rank))


@cache
def all_devices_of(kind: str) -> tuple[Device, ...]:
    if kind == "cpu":
        levels = [level for level in CPU_LEVELS if not missing_cpu_features(level)]
        return tuple(Device(kind, f"{usable_cores()} cores", f"cpu:{level}") for level in levels[:1])
    try:
        listed = _gpu_driver(kind).query_available_devices()
    except (RuntimeError, ValueError, IndexError):
        return ()
    if kind == "cuda":
        return tuple(map(_cuda_device, listed))
    by_path = {f"GPU-{facts.uuid}": facts for facts in probes.vulkan_facts()}
    return tuple(_vulkan_device(entry, by_path.get(entry["path"])) for entry in listed)


def _vulkan_device(entry: dict[str, Any], facts: probes.VulkanFacts | None) -> Device:
    if facts is None or entry["name"].endswith("[below baseline]"):
        return Device("vulkan", entry["name"], "", entry["device_id"], None, _BELOW_BASELINE)
    return Device("vulkan", facts.name, f"vulkan:{chips.vulkan_chip(facts)}", entry["device_id"], facts)


def _cuda_device(entry: dict[str, Any]) -> Device:
    facts = probes.cuda_facts(entry["device_id"] - 1)
    if facts is None:
        return Device("cuda", entry["name"], "", entry["device_id"], None, "its driver does not answer")
    chip = chips.cuda_chip(facts)
    lacking = chips.shortfalls(facts, chip if facts.capability >= 60 else "sm_60")
    obstacle = f"it lacks {', '.join(lacking)}" if lacking else ""
    return Device("cuda", entry["name"], f"cuda:{chip}", entry["device_id"], facts, obstacle)


def why_no_device(kind: str) -> str:
    unusable = [f"{device.name} cannot be used: {device.obstacle}" for device in all_devices_of(kind)]
    return "; ".join(unusable) or f"no {kind} device was found; {_INSTALL_HINT[kind]}"


def select(selector: str) -> list[Device]:
    """The devices that a kind, an id such as `vulkan:1`, or a part of a name stands for."""
    if not isinstance(selector, str):
        raise InvalidInput(f"a device is named by a string such as 'cuda:0', not {selector!r}")
    kind, _, number = selector.partition(":")
    if kind in KINDS and not devices_of(kind):
        raise NoDevice(why_no_device(kind))
    if kind in KINDS:
        chosen = [d for d in devices_of(kind) if not number or d.id == selector]
    else:
        chosen = [d for d in _usable_devices() if selector and selector.lower() in d.name.lower()]
    if not chosen:
        here = ", ".join(map(str, _usable_devices()))
        raise NoDevice(f"there is no device {selector!r}; this machine has {here}")
    return chosen


def _usable_devices() -> list[Device]:
    return [device for kind in KINDS for device in devices_of(kind)]


def _preferred() -> list[Device]:
    selector = os.environ.get(DEVICE_VARIABLE)
    return select(selector) if selector else []


def _candidates(kind: str) -> list[Device]:
    return [device for device in _preferred() if device.kind == kind] or list(devices_of(kind))


def kind_of(target: str) -> str:
    kind = target.partition(":")[0]
    if kind not in KINDS:
        raise InvalidInput(f"unknown target {target!r}; the targets are {', '.join(KINDS)}")
    return kind


def resolve_target(target: str) -> str:
    """A bare kind means this machine's device, or a stated default where there is none.

    Commas join the targets of one artifact.
    """
    if "," in target:
        return ",".join(dict.fromkeys(map(resolve_target, target.split(","))))
    kind = kind_of(target)
    if target != kind:
        return target
    if devices_of(kind):
        return _candidates(kind)[0].target
    if kind == "cpu":
        raise NoDevice(why_no_device(kind))
    return f"{kind}:{_DEFAULT_CHIP[kind]}"


def remarks_on(target: str) -> list[str]:
    """Where a target is not quite what was asked for."""
    remarks = []
    for name in target.split(","):
        kind, _, chip = resolve_target(name).partition(":")
        if name == kind and not devices_of(kind):
            remarks.append(f"this machine has no {kind} device, so the target is the default, {kind}:{chip}")
        if kind == "cuda" and chip != f"sm_{ptx_level(chip)}":
            remarks.append(f"{chip} gets the PTX of sm_{ptx_level(chip)}, which the driver builds for it")
    return remarks


def device_for(target: str, selector: str | None = None, longest_loop: int = 0) -> Device:
    """The best device that runs one of an artifact's targets. Its `target` is that one."""
    wanted, preferred = None if selector is None else select(selector), _preferred()
    able, reasons = [], []
    for name in target.split(","):
        kind = kind_of(name)
        candidates = _candidates(kind) if wanted is None else [d for d in wanted if d.kind == kind]
        if not candidates:
            reasons.append(why_no_device(kind) if wanted is None else f"{selector!r} does not run {name}")
        for device in candidates:
            if lacking := device.shortfalls(name, longest_loop):
                subject = "this CPU" if kind == "cpu" else device.name
                reasons.append(
                    f"the artifact is for {name}, and {subject} lacks {', '.join(lacking)}; "
                    f"compile it again with --target {kind}"
                )
            else:
                able.append((device not in preferred, device.rank(), replace(device, target=name)))
    if not able:
        raise NoDevice("; ".join(reasons))
    return min(able, key=lambda entry: entry[:2])[2]


def open_device(device: Device, threads: int, user: object) -> iree.HalDevice:
    """Whatever holds a buffer of the device must keep `user` alive."""
    if device.kind == "cuda" and "cuda" in _started_by_parent:
        raise NoDevice(f"CUDA cannot be used after a fork, since the parent had started it; {_USE_SPAWN}")
    with _opening:
        try:
            return _open_cpu(threads) if device.kind == "cpu" else _open_gpu(device, user)
        except (RuntimeError, ValueError, IndexError) as error:
            hint = f"; after a fork, {_USE_SPAWN}" if device.kind in _started_by_parent else ""
            raise BackendError(f"cannot open {device.name}: {error}{hint}") from None


def forget_devices() -> None:
    """In the child of a fork. The parent's devices stay open, since closing waits for their threads."""
    global _opening
    _opening = threading.RLock()
    _started_by_parent.update(_started)
    _open_cpu.cache_clear()
    _gpu_driver.cache_clear()
    _open_gpus.clear()
    _users.clear()
    if _started:
        _skip_inherited_exit_handlers()


def _skip_inherited_exit_handlers() -> None:
    """Mesa's joins the parent's threads, and hangs or crashes. Python's own, and later ones, still run."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):
        # The last to be registered runs first, and gets the exit status as its first argument.
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


@cache
def _open_cpu(threads: int) -> iree.HalDevice:
    if threads > 1:
        # The task driver reads these flags when it is made.
        iree.flags.parse_flags(
            f"--task_topology_group_count={threads}", f"--task_worker_spin_us={_WORKER_SPIN_MICROSECONDS}"
        )
    driver = _binding.create_hal_driver("local-task" if threads > 1 else "local-sync")
    # Without the cache, each call would get its temporaries from the system and have them zeroed.
    return immortal(driver.create_default_device(["caching"]))


def _open_gpu(device: Device, user: object) -> iree.HalDevice:
    if device.id not in _open_gpus:
        _open_gpus[device.id] = immortal(_gpu_driver(device.kind).create_device(device.driver_id))
    _users[device.id] += 1
    if device.rank() == _BEST_FIRST.index("software"):
        weakref.finalize(user, _leave_soon, device.id, os.getpid()).atexit = False
    return _open_gpus[device.id]


def _leave_soon(device_id: str, process: int) -> None:
    """Not at once: the user's buffers are freed only after this call, and they must go first."""
    if process != os.getpid():
        return
    timer = threading.Timer(_LINGER_SECONDS, _leave, [device_id])
    timer.daemon = True
    with suppress(RuntimeError):
        timer.start()


def _leave(device_id: str) -> None:
    """An open lavapipe device keeps a core busy: it waits for IREE's next submission by spinning."""
    with _opening:
        _users[device_id] -= 1
        if not _users[device_id]:
            ctypes.pythonapi.Py_DecRef(ctypes.py_object(_open_gpus.pop(device_id)))
