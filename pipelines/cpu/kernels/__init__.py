"""The CPU's kernels. Of those that apply to a group of ops, the planner takes the cheapest."""

from ..stages import Kernel
from . import concat, dense, depthwise, float_depthwise, rows, winograd

KERNELS: dict[str, Kernel] = {
    "concat": concat.KERNEL,
    "dense": dense.KERNEL,
    "depthwise": depthwise.KERNEL,
    "float_depthwise": float_depthwise.KERNEL,
    "rows": rows.KERNEL,
    "winograd": winograd.KERNEL,
}
