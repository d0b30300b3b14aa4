"""`lowerdeck devices`."""

from typing import Any

from ..core.targets.gpus import VULKAN_FEATURES, ptx_level
from ..runtime.devices import KINDS, Device, all_devices_of, devices_of, resolve_target, why_no_device
from ..runtime.devices.probes import CudaFacts, VulkanFacts
from . import options
from .output import print_json, print_table, say


def devices(as_json: options.Json = False) -> None:
    """List this machine's devices, what they support, and the target that each one gets."""
    found = [_described(device) for kind in KINDS for device in devices_of(kind)]
    unusable = [
        {"id": d.id, "name": d.name, "reason": d.obstacle}
        for k in KINDS
        for d in all_devices_of(k)
        if d.obstacle
    ]
    absent = [
        {"kind": kind, "default_target": resolve_target(kind), "reason": why_no_device(kind)}
        for kind in KINDS[1:]
        if not devices_of(kind)
    ]
    if as_json:
        return print_json({"devices": found, "unusable": unusable, "absent": absent})
    rows = [(d["id"], d["name"], d["target"], ", ".join(d["supports"])) for d in found]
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
        level = ptx_level(device.target.partition(":")[2])
        supports = [*VULKAN_FEATURES, "CUDA {}.{}".format(*facts.release), f"PTX of sm_{level}"]
    return {
        "id": device.id,
        "kind": device.kind,
        "name": device.name,
        "target": device.target,
        "supports": supports,
    }
