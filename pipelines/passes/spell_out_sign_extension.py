"""Write sign extension without `arith.extsi`, for Vulkan.

IREE loads many narrow integers as 32-bit words. Where it then extends them, it masks and shifts the words
and forgets the sign, so negative values silently come out 256 or 65536 too large.
"""

from iree.compiler import ir

from ..ir.numbers import Num, bits_of
from ..ir.ops import Op, rewrite


def _extend(op: Op) -> ir.Value | None:
    narrow = Num(op.operands[0])
    if narrow.kind not in ("i8", "i16"):
        return None
    sign = 1 << (bits_of(narrow.kind) - 1)
    return ((narrow.zero_extend("i32") ^ sign) - sign).to(str(op.result.type)).value


def spell_out_sign_extension(module: ir.Module) -> None:
    rewrite(module, {"arith.extsi": _extend})
