"""What a compile is asked for, and what it records in the artifact."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .target import Target


@dataclass(frozen=True)
class CompileOptions:
    kernels: bool = True
    # "reduced" lets a GPU round the factors of f32 products to TF32.
    precision: Literal["full", "reduced"] = "full"
    # The tile of each GPU stage that was tuned, by the stage's key.
    tuning: tuple[tuple[str, str], ...] = ()
    use_cache: bool = True
    profile: bool = False
    # The folder that gets the module as each pass, and each of IREE's phases, leaves it.
    dump_ir: Path | None = None
    iree_flags: tuple[str, ...] = ()
    # Stop after IREE's `hal` phase, to be combined with other targets.
    is_part: bool = False


class TimedKernel(NamedTuple):
    name: str
    op: str
    multiply_adds: int


class KernelProfile(NamedTuple):
    """The kernels whose clock readings follow the results, and the source ops that have no kernel."""

    kernels: tuple[TimedKernel, ...]
    portable: tuple[str, ...]


@dataclass(frozen=True)
class BuildInfo:
    """Stored in every artifact: add keys, and never change one."""

    targets: tuple[Target, ...]
    kernels: bool
    multiply_adds: int
    has_variables: bool
    # By target name if there are several. None where IREE did not report it.
    dispatches: int | Mapping[str, int | None] | None = None
    # The most rounds that a thread of a Vulkan shader loops for.
    longest_loop: int = 0
    profile: KernelProfile | None = None
    # Those of VULKAN_EXTRAS that its Vulkan shaders use.
    extras: tuple[str, ...] = ()
    # The bytes of the largest buffer that a Vulkan shader binds.
    largest_binding: int = 0

    def to_json(self) -> str:
        stored: dict[str, Any] = {
            "targets": [target.name for target in self.targets],
            "kernels": self.kernels,
            "multiply_adds": self.multiply_adds,
            "has_variables": self.has_variables,
            "dispatches": self.dispatches,
            "longest_loop": self.longest_loop,
            "extras": self.extras,
            "largest_binding": self.largest_binding,
        }
        return json.dumps(stored | ({"profile": self.profile._asdict()} if self.profile else {}))

    @staticmethod
    def from_json(text: str) -> "BuildInfo":
        stored = json.loads(text)
        profile = stored.get("profile")
        if profile:
            kernels = tuple(TimedKernel(*kernel) for kernel in profile["kernels"])
            profile = KernelProfile(kernels, tuple(profile["portable"]))
        return BuildInfo(
            tuple(map(Target.parse, stored["targets"])),
            stored["kernels"],
            stored["multiply_adds"],
            # An artifact from before this key was written may have variables.
            stored.get("has_variables", True),
            stored.get("dispatches"),
            stored.get("longest_loop", 0),
            profile,
            tuple(stored.get("extras", ())),
            stored.get("largest_binding", 0),
        )
