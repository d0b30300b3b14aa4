"""What this machine can run: finding devices, choosing one for a target, and opening it."""

from .choice import DEVICE_VARIABLE, device_for, remarks_on, remarks_on_level, resolve_targets, select
from .contexts import context_of
from .discovery import Device, all_devices_of, devices_of, missing_cpu_features, usable_cores, why_no_device
from .native import immortal, vm_instance
from .opening import forget_devices, open_device

__all__ = [
    "DEVICE_VARIABLE",
    "Device",
    "all_devices_of",
    "context_of",
    "device_for",
    "devices_of",
    "forget_devices",
    "immortal",
    "missing_cpu_features",
    "open_device",
    "remarks_on",
    "remarks_on_level",
    "resolve_targets",
    "select",
    "usable_cores",
    "vm_instance",
    "why_no_device",
]
