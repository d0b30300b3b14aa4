"""Integer instructions, against the PTX manual's definitions on Python's unbounded integers."""

import numpy as np
import pytest

from support.cuda.harness import apply

pytestmark = pytest.mark.usefixtures("context")

# The last warp is not full.
COUNT = 150
TYPES = ["s16", "u16", "s32", "u32", "s64", "u64"]


def dtype_of(name):
    return np.dtype(f"{'i' if name[0] == 's' else 'u'}{int(name[1:]) // 8}")


def numbers(name, seed):
    """A third are the type's extremes or near zero."""
    random, dtype = np.random.default_rng(seed), dtype_of(name)
    limits = np.iinfo(dtype)
    values = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    values[::3] = random.choice(
        np.array([limits.min, limits.max, 0, 1, 2, max(-1, limits.min)], dtype), COUNT // 3
    )
    return values


def counts(most, seed):
    return np.random.default_rng(seed).integers(0, most, COUNT, np.uint32, endpoint=True)


def check(opcode, result, meaning, *sources):
    bits = int(result[1:])
    wanted = [meaning(*values) % 2**bits for values in zip(*(source.tolist() for source in sources))]
    assert apply(opcode, f"u{bits // 8}", *sources).tolist() == wanted, opcode


def truncated(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def bit(value, index):
    return value >> index & 1


def from_bits(bits):
    return sum(value << index for index, value in enumerate(bits))


def clamp(value, name):
    bits = int(name[1:])
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if name[0] == "s" else (0, 2**bits - 1)
    return min(max(value, low), high)


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(name):
    a, b, c = (numbers(name, seed) for seed in range(3))
    n = int(name[1:])
    check(f"add.{name}", name, lambda a, b: a + b, a, b)
    check(f"sub.{name}", name, lambda a, b: a - b, a, b)
    check(f"min.{name}", name, min, a, b)
    check(f"max.{name}", name, max, a, b)
    check(f"mul.lo.{name}", name, lambda a, b: a * b, a, b)
    check(f"mul.hi.{name}", name, lambda a, b: a * b >> n, a, b)
    check(f"mad.lo.{name}", name, lambda a, b, c: a * b + c, a, b, c)
    check(f"mad.hi.{name}", name, lambda a, b, c: (a * b >> n) + c, a, b, c)
    if n < 64:
        wide = f"{name[0]}{2 * n}"
        check(f"mul.wide.{name}", wide, lambda a, b: a * b, a, b)
        check(f"mad.wide.{name}", wide, lambda a, b, c: a * b + c, a, b, numbers(wide, 3))
    if name[0] == "s":
        check(f"abs.{name}", name, abs, a)
        check(f"neg.{name}", name, lambda a: -a, a)
    b[b == 0] = 7
    check(f"div.{name}", name, truncated, a, b)
    check(f"rem.{name}", name, lambda a, b: a - truncated(a, b) * b, a, b)


@pytest.mark.parametrize("name", TYPES)
def test_shifts_and_comparisons(name):
    a, b, n = numbers(name, 0), numbers(name, 1), int(name[1:])
    check(f"shr.{name}", name, lambda a, count: a >> count, a, counts(80, 2))
    check(f"shl.b{n}", name, lambda a, count: a << count, a, counts(80, 2))
    comparisons = {"eq": a == b, "ne": a != b, "lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b}
    for comparison, wanted in comparisons.items():
        np.testing.assert_array_equal(apply(f"setp.{comparison}.{name}", bool, a, b), wanted)


@pytest.mark.parametrize("name", TYPES[2:])
def test_bit_fields(name):
    n = int(name[1:])

    def extract(a, start, length):
        sign = bit(a, min(start + length - 1, n - 1)) if name[0] == "s" and length else 0
        return from_bits(bit(a, start + i) if i < length and start + i < n else sign for i in range(n))

    def insert(a, b, start, length):
        return from_bits(bit(a, i - start) if start <= i < start + length else bit(b, i) for i in range(n))

    a, b, start, length = numbers(name, 0), numbers(name, 1), counts(n + 8, 2), counts(n + 8, 3)
    check(f"bfe.{name}", name, extract, a, start, length)
    check(f"bfi.b{n}", name, insert, a, b, start, length)
    check(f"popc.b{n}", "u32", lambda a: (a % 2**n).bit_count(), a)
    check(f"clz.b{n}", "u32", lambda a: n - (a % 2**n).bit_length(), a)
    check(f"bfind.{name}", "u32", lambda a: max(a, ~a).bit_length() - 1, a)
    check(f"brev.b{n}", name, lambda a: from_bits(bit(a, n - 1 - i) for i in range(n)), a)


def test_funnel_shifts():
    sources = numbers("u32", 0), numbers("u32", 1), counts(70, 2)
    for mode, amount in {"clamp": lambda c: min(c, 32), "wrap": lambda c: c & 31}.items():
        check(f"shf.l.{mode}.b32", "u32", lambda a, b, c, n=amount: b << n(c) | a >> 32 - n(c), *sources)
        check(f"shf.r.{mode}.b32", "u32", lambda a, b, c, n=amount: b << 32 - n(c) | a >> n(c), *sources)


def test_prmt():
    def permute(a, b, c):
        pool = (b << 32 | a).to_bytes(8, "little")
        selectors = [c >> 4 * place & 15 for place in range(4)]
        picked = [pool[s] if s < 8 else 255 * (pool[s - 8] >> 7) for s in selectors]
        return int.from_bytes(bytes(picked), "little")

    check("prmt.b32", "u32", permute, *(numbers("u32", seed) for seed in range(3)))


@pytest.mark.parametrize("function", [lambda a, b, c: (a & b | c) ^ a, lambda a, b, c: a & b & ~c])
def test_lop3(function):
    sources = [numbers("u32", seed) for seed in range(3)]
    table = hex(function(0xF0, 0xCC, 0xAA))
    np.testing.assert_array_equal(apply("lop3.b32", np.uint32, *sources, table), function(*sources))


@pytest.mark.parametrize("left", "su")
@pytest.mark.parametrize("right", "su")
def test_dot_products(left, right):
    a, b, c = (numbers("u32", seed) for seed in range(3))

    def elements(packed, name):
        return packed.view(dtype_of(name)).reshape(COUNT, -1).astype(np.int64)

    halves, quarters = elements(a, f"{left}16"), elements(b, f"{right}8")
    for opcode, products in {
        "dp4a": elements(a, f"{left}8") * quarters,
        "dp2a.lo": halves * quarters[:, :2],
        "dp2a.hi": halves * quarters[:, 2:],
    }.items():
        got = apply(f"{opcode}.{left}32.{right}32", np.uint32, a, b, c)
        np.testing.assert_array_equal(got, (c + products.sum(1)).astype(np.uint32))


def test_conversions():
    for source in ["s8", "u8", *TYPES]:
        for result in ["s8", "u8", *TYPES]:
            a = numbers(source, 0)
            check(f"cvt.{result}.{source}", result, int, a)
            if not np.can_cast(a.dtype, dtype_of(result)):
                check(f"cvt.sat.{result}.{source}", result, lambda a, to=result: clamp(a, to), a)
    # A wider register is filled as the result's type extends.
    check("cvt.s8.s32", "s32", lambda a: (a + 128) % 256 - 128, numbers("s32", 0))


@pytest.mark.parametrize("name", ["s16", "u16", "s8", "u8", "s4", "u2"])
def test_cvt_pack(name):
    n = int(name[1:])
    a, b = (numbers("s32", seed) >> 30 - n for seed in range(2))

    def pack(a, b, c=0):
        return c << 2 * n | clamp(a, name) % 2**n << n | clamp(b, name) % 2**n

    if n == 16:
        check(f"cvt.pack.sat.{name}.s32", "u32", pack, a, b)
    else:
        check(f"cvt.pack.sat.{name}.s32.b32", "u32", pack, a, b, numbers("u32", 2))
