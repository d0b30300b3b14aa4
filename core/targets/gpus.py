"""The GPU targets, and what each one asks of a device. Compiler and runtime both go by these."""

import re
from dataclasses import dataclass, replace

from ..graph.errors import Unsupported

# Optional in Vulkan. The 8 and 16-bit ones stand for arithmetic and storage together.
VULKAN_FEATURES = ("int8", "int16", "int64", "float16")
# lavapipe ends a shader's loops, silently, once a thread has gone round them this often in all.
LAVAPIPE_LOOP_LIMIT = 65535


@dataclass(frozen=True)
class Gpu:
    """What a device has, or what code compiled for a target may use."""

    features: frozenset[str] = frozenset(VULKAN_FEATURES)
    threads: int = 1024
    shared_bytes: int = 32 << 10
    has_tensor_cores: bool = False

    def shortfalls(self, wanted: "Gpu") -> list[str]:
        lacking = [name for name in VULKAN_FEATURES if name in wanted.features - self.features]
        if self.threads < wanted.threads:
            lacking.append(f"workgroups of {wanted.threads} threads")
        if self.shared_bytes < wanted.shared_bytes:
            lacking.append(f"{wanted.shared_bytes >> 10} KiB of shared memory")
        return lacking

    def without(self, *features: str) -> "Gpu":
        return replace(self, features=self.features - set(features))


_NVIDIA = Gpu(shared_bytes=48 << 10)
_VALHALL = Gpu(threads=512).without("int64")
VULKAN_CHIPS = {
    # The least limits that Vulkan allows, so any device with the features runs it.
    "generic": Gpu(threads=128, shared_bytes=16 << 10),
    "llvmpipe": Gpu(),
    "pascal": _NVIDIA.without("float16"),
    **dict.fromkeys(("turing", "ampere", "ada", "hopper", "blackwell"), _NVIDIA),
    **dict.fromkeys(("rdna1", "rdna2", "rdna3", "rdna4"), Gpu()),
    **dict.fromkeys(("valhall", "valhall1", "valhall2", "valhall3", "valhall4"), _VALHALL),
    "arm5gen": Gpu(),
    "adreno": Gpu().without("int64"),
}

# The chips that IREE knows, and the first PTX version of each that it can write.
PTX_VERSIONS = dict.fromkeys((60, 61, 62, 70, 72, 75, 80, 86, 87), 76) | {89: 78, 120: 87, 121: 88}
# The CUDA release whose driver first reads each of them.
CUDA_RELEASES = {76: (11, 6), 78: (11, 8), 87: (12, 8), 88: (12, 9)}
_NEWEST_NAMEABLE = 199
_FIRST_WITH_MMA_SYNC = 80
_CUDA_NAMES = {"pascal": 60, "volta": 70, "turing": 75, "ampere": 80, "ada": 89, "hopper": 90}


def vulkan_gpu(chip: str) -> Gpu:
    """`chip` is a name of VULKAN_CHIPS, and then `-no-FEATURE` for each feature to do without."""
    name, *lacking = chip.split("-no-")
    if name not in VULKAN_CHIPS or not set(lacking) <= set(VULKAN_FEATURES):
        raise Unsupported(
            f"unknown target 'vulkan:{chip}'; vulkan has {', '.join(VULKAN_CHIPS)}, "
            f"each with any of {', '.join(f'-no-{feature}' for feature in VULKAN_FEATURES)}"
        )
    return VULKAN_CHIPS[name].without(*lacking)


def cuda_gpu(chip: str) -> Gpu:
    return Gpu(has_tensor_cores=ptx_level(chip) >= _FIRST_WITH_MMA_SYNC)


def ptx_level(chip: str) -> int:
    """The nearest chip at or before `chip` that IREE knows. A driver builds older PTX for any newer GPU."""
    match = re.fullmatch(r"sm_([1-9]\d{1,2})[af]?", chip)
    level = int(match[1]) if match else _CUDA_NAMES.get(chip, 0)
    if not min(PTX_VERSIONS) <= level <= _NEWEST_NAMEABLE:
        raise Unsupported(
            f"unknown target 'cuda:{chip}'; cuda has sm_60 and every later compute capability, "
            f"such as sm_80 or sm_90, and {', '.join(_CUDA_NAMES)}"
        )
    return max(known for known in PTX_VERSIONS if known <= level)
