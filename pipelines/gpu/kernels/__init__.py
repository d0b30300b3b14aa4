"""Shaders written for one kind of work. The planner takes the first that applies and has a tile."""

from ..stages import Kernel
from . import attention, depthwise, gemm, rows

KERNELS: dict[str, Kernel] = {
    "attention": attention.KERNEL,
    "depthwise": depthwise.KERNEL,
    "gemm": gemm.KERNEL,
    "rows": rows.KERNEL,
}
