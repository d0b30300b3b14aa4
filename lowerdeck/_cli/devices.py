"""`lowerdeck devices`."""

from typing import Any

from ..core.targets import BACKENDS, Target
from ..core.targets.gpus import VULKAN_FEATURES, ptx_level
from ..runtime.devices import Device, all_devices_of, devices_of, resolve_targets, why_no_device
from ..runtime.devices.probes import CudaFacts, VulkanFacts
from . import options
from .output import print_json, print_table, say


def devices(as_json: options.Json = False) -> None:
    """List this machine's devices, what they support, and the target that each one gets."""
    usable = [_described(device) for backend in BACKENDS for device in devices_of(backend)]
    unusable = [
        {"id": d.id, "name": d.name, "reason": d.obstacle}
        for backend in BACKENDS
        for d in all_devices_of(backend)
        if d.obstacle
    ]
    absent = [
        {
            "kind": backend,
            "default_target": resolve_targets([Target(backend)])[0].name,
            "reason": why_no_device(backend),
        }
        for backend in BACKENDS[1:]
        if not devices_of(backend)
    ]
    if as_json:
        return print_json({"devices": usable, "unusable": unusable, "absent": absent})
    rows = [(d["id"], d["name"], d["target"], ", ".join(d["supports"])) for d in usable]
    rows += [(d["id"], d["name"], "", f"nothing: {d['reason']}") for d in unusable]
    rows += [(gap["kind"], "none found; compiles only", gap["default_target"], "") for gap in absent]
    print_table(("id", "device", "target", "supports"), rows)
    for gap in absent:
        say(f"note: {gap['reason']}")


def _described(device: Device) -> dict[str, Any]:
    facts, supports = device.facts, []
    if isinstance(facts, VulkanFacts):
        supports = [feature for feature in VULKAN_FEATURES if feature in facts.gpu.features]
        supports.append(f"subgroups of {facts.subgroup}")
    elif isinstance(facts, CudaFacts):
        level = ptx_level(device.target.chip)
        supports = [*VULKAN_FEATURES, "CUDA {}.{}".format(*facts.release), f"PTX of sm_{level}"]
    return {
        "id": device.id,
        "kind": device.backend,
        "name": device.name,
        "target": device.target.name,
        "supports": supports,
    }
