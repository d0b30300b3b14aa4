"""What code is compiled for, and how, as both the compiler and the runtime know it."""

from .build import PRECISIONS, BuildInfo, CompileOptions, KernelProfile, TimedKernel
from .target import BACKENDS, Target, names_of, parse_targets

__all__ = [
    "BACKENDS",
    "PRECISIONS",
    "BuildInfo",
    "CompileOptions",
    "KernelProfile",
    "Target",
    "TimedKernel",
    "names_of",
    "parse_targets",
]
