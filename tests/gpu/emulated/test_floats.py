"""Float instructions, against exact fractions."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

from support.cuda.harness import apply

pytestmark = pytest.mark.usefixtures("context")

COUNT = 200
FORMATS = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32}
DIRECTIONS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
INF, NAN = math.inf, math.nan


def numbers(name, seed):
    """Finite and not zero. Half are near 1, and half have any exponent, subnormal too."""
    random, limits = np.random.default_rng(seed), finfo(FORMATS[name])
    exponents = random.integers(limits.minexp - limits.nmant, limits.maxexp - 1, COUNT)
    exponents[::2] = random.integers(-3, 3, COUNT // 2)
    return np.ldexp(random.uniform(1, 2, COUNT) * random.choice([-1, 1], COUNT), exponents).astype(
        FORMATS[name]
    )


def rounded(exact, name, mode):
    limits = finfo(FORMATS[name])
    exponent = max(math.frexp(exact)[1] - 1, limits.minexp)
    step = Fraction(2) ** (exponent - limits.nmant)
    value = float(DIRECTIONS[mode](exact / step) * step)
    if abs(value) <= float(limits.max):
        return value
    overflows = mode in ("rn", "rp" if value > 0 else "rm")
    return math.copysign(INF if overflows else float(limits.max), value)


def exactly(meaning, name, mode, *sources):
    rows = zip(*(source.astype(np.float64).tolist() for source in sources))
    return [rounded(meaning(*map(Fraction, row)), name, mode) for row in rows]


def assert_bits(got, wanted):
    """Zeros must have the same sign. Any NaN will do."""
    assert list(map(repr, got.astype(np.float64).tolist())) == [repr(float(value)) for value in wanted]


OPERATIONS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": lambda a, b, c: a * b + c}


@pytest.mark.parametrize("mode", DIRECTIONS)
def test_f32_in_each_direction(mode):
    for name, meaning in (OPERATIONS | {"div": operator.truediv}).items():
        sources = [numbers("f32", seed) for seed in range(3 if name == "fma" else 2)]
        got = apply(f"{name}.{mode}.f32", np.float32, *sources)
        assert got.tolist() == exactly(meaning, "f32", mode, *sources), name
    a = np.abs(numbers("f32", 0))
    assert apply(f"sqrt.{mode}.f32", np.float32, a).tolist() == exactly(
        lambda a: Fraction(math.isqrt(int(a * 4**200)), 2**200), "f32", mode, a
    )
    assert_bits(apply(f"sub.{mode}.f32", np.float32, a[:1], a[:1]), [-0.0 if mode == "rm" else 0.0])


@pytest.mark.parametrize("name", ["f16", "bf16"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_halves_alone_and_in_pairs(name, operation, monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_SM", "90")
    sources = [numbers(name, seed) for seed in range(3 if operation == "fma" else 2)]
    wanted = exactly(OPERATIONS[operation], name, "rn", *sources)
    alone = apply(f"{operation}.rn.{name}", FORMATS[name], *sources, sm=90)
    paired = apply(
        f"{operation}.rn.{name}x2", np.uint32, *(array.view(np.uint32) for array in sources), sm=90
    )
    assert alone.astype(float).tolist() == paired.view(FORMATS[name]).astype(float).tolist() == wanted


@pytest.mark.parametrize("mode", DIRECTIONS)
def test_conversions_in_each_direction(mode):
    # The small multiples of 1/4 hold ties for whole numbers, and those near 2048 for f16.
    ties = np.arange(-12, 12) / 4
    a = np.float32([*numbers("f32", 0), *ties, *(2048 + 4 * ties), 65519, 65520, 2.0**-25])
    whole = [DIRECTIONS[mode](value) for value in a.tolist()]
    assert apply(f"cvt.{mode}i.f32.f32", np.float32, a).tolist() == whole
    for name, dtype in {"s8": np.int8, "u16": np.uint16, "s32": np.int32, "u64": np.uint64}.items():
        limits = np.iinfo(dtype)
        wanted = [min(max(value, limits.min), limits.max) for value in whole]
        assert apply(f"cvt.{mode}i.{name}.f32", dtype, a).tolist() == wanted
    for name in ["f16", "bf16"] if mode in ("rn", "rz") else ["f16"]:
        got = apply(f"cvt.{mode}.{name}.f32", FORMATS[name], a)
        assert got.astype(float).tolist() == exactly(Fraction, name, mode, a)
    # A conversion by way of double would round these twice.
    integers = np.int64([2**62 + 1, -(2**62) - 1, 2**62 + 2**38 + 1, 2**24 + 1, -5])
    wanted = [rounded(Fraction(value), "f32", mode) for value in integers.tolist()]
    assert apply(f"cvt.{mode}.f32.s64", np.float32, integers).tolist() == wanted


def test_every_kind_of_f16_widens_exactly():
    a = np.uint16([*range(0, 65536, 67), 0x8000, 0x7C00, 0xFC00]).view(np.float16)
    assert_bits(apply("cvt.f32.f16", np.float32, a), a)


@pytest.mark.parametrize(
    ("opcode", "dtype", "sources", "wanted"),
    [
        ("min.f32", "f4", [[NAN, 1, 0.0, -0.0], [2, NAN, -0.0, 0.0]], [2, 1, -0.0, -0.0]),
        ("max.f32", "f4", [[NAN, 1, 0.0, -0.0], [2, 3, -0.0, 0.0]], [2, 3, 0.0, 0.0]),
        ("max.NaN.f32", "f4", [[NAN, 1, 1], [2, NAN, 3]], [NAN, NAN, 3]),
        ("mul.ftz.f32", "f4", [[1e-40, -1e-30], [1e30, 1e-10]], [0.0, -0.0]),
        ("add.sat.f32", "f4", [[NAN, -3, 0.25, 5], [0, 0, 0.25, 0]], [0, 0, 0.5, 1]),
        ("copysign.f32", "f4", [[-1, 1], [5, -6]], [-5, 6]),
        ("div.approx.f32", "f4", [[1, 2.0**127, INF], [4, 2.0**127, 2.0**127]], [0.25, 0, NAN]),
        ("ex2.approx.ftz.f32", "f4", [[3, -INF, -130]], [8, 0, 0]),
        ("lg2.approx.f32", "f4", [[8, 0, -1]], [3, -INF, NAN]),
        ("rsqrt.approx.f32", "f4", [[4, 0, -0.0]], [0.5, INF, -INF]),
        ("tanh.approx.f32", "f4", [[-INF, 1]], [-1, np.float32(math.tanh(1))]),
        ("sin.approx.f32", "f4", [[1]], [np.float32(math.sin(1))]),
        ("cos.approx.f32", "f4", [[1]], [np.float32(math.cos(1))]),
        ("cvt.rna.tf32.f32", "f4", [[1 + 2**-11, -1 - 2**-11, 1 + 2**-12]], [1 + 2**-10, -1 - 2**-10, 1]),
        ("cvt.rn.relu.f16.f32", "f2", [[-1, 2, NAN]], [0, 2, NAN]),
        ("cvt.rn.satfinite.f16.f32", "f2", [[1e9, -INF, NAN]], [65504, -65504, NAN]),
        ("cvt.rzi.s32.f32", "i4", [[NAN, INF]], [0, 2**31 - 1]),
        ("cvt.rzi.s64.f32", "i8", [[NAN]], [-(2**63)]),
        ("cvt.rn.f16x2.f32", "u4", [[1], [-2]], [0x3C00C000]),
        ("setp.ne.f32", bool, [[NAN, 1, 0.0], [1, 2, -0.0]], [False, True, False]),
        ("setp.geu.f32", bool, [[NAN, 1, 2], [1, 2, 2]], [True, False, True]),
        ("setp.nan.f32", bool, [[NAN, 1], [1, 2]], [True, False]),
        ("setp.gt.ftz.f32", bool, [[1e-40, 1], [0, 0]], [False, True]),
    ],
)
def test_special_values_and_modifiers(opcode, dtype, sources, wanted):
    assert_bits(apply(opcode, dtype, *np.float32(sources)), wanted)
