"""`lowerdeck devices`."""

from ..runtime.devices import KINDS, devices_of, resolve_target
from . import options
from .output import print_json, print_table


def devices(as_json: options.Json = False) -> None:
    """List this machine's devices, and the target that each one gets."""
    found = [device for kind in KINDS for device in devices_of(kind)]
    if as_json:
        print_json({"devices": [{"kind": d.kind, "name": d.name, "target": d.target} for d in found]})
        return
    absent = [
        (kind, "none found; compiles only", resolve_target(kind))
        for kind in KINDS[1:]
        if not devices_of(kind)
    ]
    print_table(("kind", "device", "target"), [(d.kind, d.name, d.target) for d in found] + absent)
