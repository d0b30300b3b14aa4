"""Target names, and the flags that each one means to IREE. A name is checked here before IREE sees it."""

from dataclasses import dataclass

from ..graph import Unsupported
from ..graph.cpus import CPU_LEVELS

_VULKAN_CHIPS = ("llvmpipe", "pascal", "turing", "ampere", "ada", "rdna2", "rdna3", "valhall4", "adreno")
_CUDA_CHIPS = ("sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_89")


@dataclass(frozen=True)
class Target:
    kind: str
    chip: str
    flags: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.chip}"


def _cpu_flags(level: str) -> list[str]:
    is_arm = level.startswith("aarch64")
    extension = {"x86-64-v4-vnni": "+avx512vnni", "aarch64-dotprod": "+dotprod"}.get(level)
    return [
        "--iree-hal-target-device=local",
        "--iree-hal-local-target-device-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={'aarch64' if is_arm else 'x86_64'}-unknown-unknown-eabi-elf",
        f"--iree-llvmcpu-target-cpu={'generic' if is_arm else level.removesuffix('-vnni')}",
        *([f"--iree-llvmcpu-target-cpu-features={extension}"] if extension else []),
        "--iree-llvmcpu-debug-symbols=false",
        # Each TOSA op rounds to its declared type.
        "--iree-llvmcpu-skip-intermediate-roundings=false",
        # Room for a kernel's staging tile, within the 128 KiB stack of IREE's worker threads.
        "--iree-llvmcpu-stack-allocation-limit=131072",
    ]


def parse_target(name: str) -> Target:
    """`name` is whole, such as `cpu:x86-64-v3`: choosing a chip for this machine is the runtime's job."""
    kind, _, chip = name.partition(":")
    chips = {"cpu": tuple(CPU_LEVELS), "vulkan": _VULKAN_CHIPS, "cuda": _CUDA_CHIPS}[kind]
    if chip not in chips:
        raise Unsupported(f"unknown target {name!r}; {kind} has {', '.join(chips)}")
    if kind == "cpu":
        return Target(kind, chip, tuple(_cpu_flags(chip)))
    return Target(kind, chip, (f"--iree-hal-target-device={kind}", f"--iree-{kind}-target={chip}"))
