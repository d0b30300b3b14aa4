"""Running the kernels of an instruction set that this CPU lacks.

The kernel keeps its lanes, tiles and packing. Only the dot-product instruction is replaced, by plain vector
arithmetic written from its definition.
"""

from lowerdeck.pipelines.cpu import isa
from lowerdeck.pipelines.ir import vectors


def _dot_product(name, operands, element, lanes):
    *total, left, right = operands
    left = left.zero_extend("i32") if "vpdpbusd" in name else left.to("i32")
    products = left * right.to("i32")
    group = products.lanes // lanes
    parts = [
        vectors.shuffle(products, products, range(first, products.lanes, group)) for first in range(group)
    ]
    return sum([*total, *parts[1:]], parts[0])


def emulate(monkeypatch, level, host_level):
    monkeypatch.setitem(isa.ISAS, host_level, isa.ISAS[level])
    monkeypatch.setattr(isa, "call_intrinsic", _dot_product)
