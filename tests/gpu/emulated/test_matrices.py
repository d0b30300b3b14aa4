"""mma and ldmatrix, against the formulas of the PTX manual's "Matrix Fragments" sections.

Each formula gives the row and column of element i of a lane, from g (groupID) and t (threadID_in_group).
"""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from support.cuda import emulator
from support.cuda.harness import run

pytestmark = pytest.mark.usefixtures("context")

DTYPES = {"s8": "i1", "u8": "u1", "s32": "i4", "f16": "f2", "bf16": bfloat16, "tf32": "f4", "f32": "f4"}
# Of A and B, by k and the bytes of an element.
FRAGMENTS = {
    (32, 1): (
        lambda g, t, i: (g if i < 4 or 8 <= i < 12 else g + 8, t * 4 + (i & 3) + (16 if i >= 8 else 0)),
        lambda g, t, i: (t * 4 + (i & 3) + (16 if i >= 4 else 0), g),
    ),
    (16, 1): (
        lambda g, t, i: (g if i < 4 else g + 8, t * 4 + (i & 3)),
        lambda g, t, i: (t * 4 + i, g),
    ),
    (16, 2): (
        lambda g, t, i: (g if i < 2 or 4 <= i < 6 else g + 8, t * 2 + (i & 1) + (8 if i >= 4 else 0)),
        lambda g, t, i: (t * 2 + (i & 1) + (8 if i >= 2 else 0), g),
    ),
    (8, 2): (
        lambda g, t, i: (g if i in (0, 1) else g + 8, t * 2 + (i & 1)),
        lambda g, t, i: (t * 2 + i, g),
    ),
    (8, 4): (
        lambda g, t, i: (g if i in (0, 2) else g + 8, t if i in (0, 1) else t + 4),
        lambda g, t, i: (t if i == 0 else t + 4, g),
    ),
    (4, 4): (
        lambda g, t, i: (g if i == 0 else g + 8, t),
        lambda g, t, i: (t, g),
    ),
}


def accumulator(g, t, i):
    return g if i < 2 else g + 8, t * 2 + (i & 1)


def distribute(matrix, formula):
    """Each lane's registers."""
    elements = range(matrix.size // 32)
    lanes = [[matrix[formula(lane >> 2, lane % 4, i)] for i in elements] for lane in range(32)]
    return np.array(lanes, matrix.dtype).view(np.uint32)


def vector(first, count):
    return "{" + ", ".join(f"%r{first + index}" for index in range(count)) + "}"


def move(opcode, array, first, count):
    """Between a lane's row of an array and its registers."""
    lines = [f"mad.lo.u64 %at, %T, {4 * count}, %a{array};"]
    for index in range(count):
        operands = [f"%r{first + index}", f"[%at+{4 * index}]"]
        lines.append(f"{opcode}.global.b32 {', '.join(operands if opcode == 'ld' else operands[::-1])};")
    return "\n".join(lines)


def mma(modifiers, a, b, c):
    k = len(b)
    arrays = [distribute(*pair) for pair in zip((c, a, b), (accumulator, *FRAGMENTS[k, a.itemsize]))]
    sizes = [array.shape[1] for array in arrays]
    sums, left, right = (vector(4 * index, size) for index, size in enumerate(sizes))
    body = [
        *(move("ld", index, 4 * index, size) for index, size in enumerate(sizes)),
        f"mma.sync.aligned.m16n8k{k}.row.col.{modifiers} {sums}, {left}, {right}, {sums};",
        move("st", 0, 0, sizes[0]),
    ]
    return run("\n".join(body), *arrays)


@pytest.mark.parametrize(
    ("k", "left", "right", "sums"),
    [
        *((k, left, right, "s32") for k in (16, 32) for left in ("s8", "u8") for right in ("s8", "u8")),
        *((k, "f16", "f16", sums) for k in (8, 16) for sums in ("f16", "f32")),
        *((k, "bf16", "bf16", "f32") for k in (8, 16)),
        *((k, "tf32", "tf32", "f32") for k in (4, 8)),
    ],
)
def test_mma(k, left, right, sums):
    # Floats are small whole numbers, whose sums even f16 holds exactly.
    random, bound = np.random.default_rng(k), 128 if sums == "s32" else 10
    a, b, c = (
        random.integers(-bound, bound, shape).astype(DTYPES[name])
        for shape, name in (((16, k), left), ((k, 8), right), ((16, 8), sums))
    )
    wanted = (a.astype(float) @ b.astype(float) + c).astype(c.dtype)
    got = mma(f"{sums}.{left}.{right}.{sums}", a, b, c)
    np.testing.assert_array_equal(got, distribute(wanted, accumulator))
    assert emulator.counts().mma_multiply_adds == 16 * 8 * k


def test_integer_sums_wrap_unless_they_saturate():
    operands = np.ones((16, 32), np.int8), np.ones((32, 8), np.int8), np.full((16, 8), 2**31 - 1, np.int32)
    assert (mma("s32.s8.s8.s32", *operands) == 2**31 + 31).all()
    assert (mma("satfinite.s32.s8.s8.s32", *operands) == 2**31 - 1).all()


def test_tf32_has_ten_bits_of_fraction():
    a = np.full((16, 8), 1 + 2**-10 + 2**-12, np.float32)
    got = mma("f32.tf32.tf32.f32", a, np.eye(8, dtype=np.float32), np.zeros((16, 8), np.float32))
    assert (got.view(np.float32) == 1 + 2**-10).all()


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("modifier", ["", ".trans"])
def test_ldmatrix(count, modifier):
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    # Lane n points at row n ^ 5, so that the rows of a matrix are not in order.
    body = f"""
        mad.lo.u64 %at, %T, 16, %a1; ld.global.v4.b32 {vector(4, 4)}, [%at];
        mov.u32 %r8, tile; mad.lo.u32 %r9, %t, 16, %r8; st.shared.v4.b32 [%r9], {vector(4, 4)};
        bar.sync 0;
        xor.b32 %r9, %t, 5; mad.lo.u32 %r9, %r9, 16, %r8;
        ldmatrix.sync.aligned.m8n8.x{count}{modifier}.shared.b16 {vector(0, count)}, [%r9];
        {move("st", 0, 0, count)}
    """
    got = run(body, np.zeros((32, count), np.uint32), rows, declarations=".shared .align 16 .b8 tile[512];")
    matrices = rows[np.arange(32) ^ 5].reshape(4, 8, 8)[:count]
    wanted = [distribute(m.T if modifier else m, lambda g, t, i: (g, t * 2 + i)) for m in matrices]
    np.testing.assert_array_equal(got, np.hstack(wanted))
