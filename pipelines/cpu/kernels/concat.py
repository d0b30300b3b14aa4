"""CONCAT as one dispatch that writes its result in order."""

import math

from iree.compiler import ir

from ...analysis.fusion import has_kernel_types
from ...ir.control import at_most, ceil_div, loop
from ...ir.ops import Op, type_of
from ..blocks import Blocks
from ..frame import Kernel, Library

# Each part takes a binding, of which a dispatch has few.
_MOST_PARTS = 16
_ELEMENTS_PER_WORKGROUP = 32768


def replace_concat(library: Library, op: Op) -> ir.Value | None:
    if len(op.operands) > _MOST_PARTS or not has_kernel_types(op):
        return None
    rows = math.prod(op.output.shape[: op["axis"]])
    row_length = op.output.size // rows
    pieces = ceil_div(op.output.size, _ELEMENTS_PER_WORKGROUP)
    rows_each, shares = ceil_div(rows, pieces), ceil_div(pieces, rows)
    kernel = Kernel(library, "concat")
    widest = 8 * kernel.isa.lanes // op.output.dtype.numpy.itemsize
    with kernel.workgroups([ceil_div(rows, rows_each), shares]) as (piece, share):
        result = kernel.output(op.output)
        with loop(piece * rows_each, at_most((piece + 1) * rows_each, rows)) as row:
            start = 0
            for part in op.operands:
                length = type_of(part).size // rows
                blocks = Blocks(length, min(widest, 1 << (length.bit_length() - 1)))
                each = ceil_div(blocks.count, shares)
                with loop(share * each, at_most((share + 1) * each, blocks.count)) as block:
                    values = kernel.input(part).load(row * length + blocks.start(block), blocks.width)
                    result.store(values, row * row_length + start + blocks.start(block))
                start += length
    return kernel.dispatch(op.source_name, op.name)[0]
