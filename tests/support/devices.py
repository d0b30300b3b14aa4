"""Devices and tools that some tests need."""

import shutil

import pytest

from lowerdeck.pipelines.cpu.isa import ISAS
from lowerdeck.runtime.devices import devices_of
from support.environment import missing


def need_vulkan():
    if not devices_of("vulkan"):
        missing("a Vulkan device (mesa-vulkan-drivers provides one)")


def need_tool(name):
    return shutil.which(name) or missing(f"the program {name}")


def need_kernels():
    """The name of this CPU's level. A CPU too old for kernels is a skip, even in CI."""
    level = devices_of("cpu")[0].target.chip
    if level not in ISAS:
        pytest.skip(f"no kernels are generated for {level}")
    return level
