"""Cases that other compilers of TOSA have got wrong, and inputs whose result is undefined."""

from functools import cache

import numpy as np
import pytest

import lowerdeck
from lowerdeck.core.graph import UndefinedResult
from support.tosa_graphs import GraphBuilder

INF, NAN = np.inf, np.nan
f32, i8, i16, i32 = np.float32, np.int8, np.int16, np.int32
POINT = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
SINGLE = {"rounding_mode": "SINGLE_ROUND"}


def unit_rescale(g, x, input_zp, output_zp, **flags):
    return g.op("RESCALE", x, i32([1 << 30]), i8([30]), input_zp, output_zp, scale32=True, **SINGLE, **flags)


def negative_i48_bias(g, data):
    x, weight, bias = data(i16([[[[3]]]])), data(i8([[[[2]]]])), data(np.int64([-4006]), "i48")
    total = g.op("CONV2D", x, weight, bias, i16([0]), i8([0]), acc_type="i48", **POINT)
    return g.op("RESCALE", total, i16([1]), i8([2]), g.constant([0], "i48"), i16([0]), **SINGLE)


def long_f16_sum(g, data):
    ones, zero = np.ones((1, 1, 1, 4096), np.float16), np.float16([0])
    return g.op("CONV2D", data(ones), data(ones), data(zero), zero, zero, acc_type="f32", **POINT)


def short_bias(g, data):
    x, weight = data(i8([[[[2]]]])), data(i8([1, 2, 3]).reshape(3, 1, 1, 1))
    return g.op("CONV2D", x, weight, data(i32([10])), i8([0]), i8([0]), acc_type="i32", **POINT)


NANS = f32([[1, NAN, 5, NAN], [NAN, NAN, NAN, NAN], [NAN, -INF, NAN, -INF]])
POOL = {"kernel": [2, 2], "stride": [1, 1], "pad": [0] * 4}
# Each builds its graph with `data`, which makes an input or a constant, and has the right answer.
CASES = {
    "max of -inf": (lambda g, data: g.op("REDUCE_MAX", data(f32([-INF, -INF])), axis=0), [-INF]),
    "min of +inf": (lambda g, data: g.op("REDUCE_MIN", data(f32([INF, INF])), axis=0), [INF]),
    "pool of -inf": (
        lambda g, data: g.op("MAX_POOL2D", data(np.full((1, 2, 2, 1), -INF, f32)), **POOL),
        [-INF],
    ),
    "argmax propagates": (lambda g, data: g.op("ARGMAX", data(NANS), axis=1), [1, 0, 0]),
    "argmax ignores": (lambda g, data: g.op("ARGMAX", data(NANS), axis=1, nan_mode="IGNORE"), [2, 0, 1]),
    "rounded shift by 0": (
        lambda g, data: g.op(
            "ARITHMETIC_RIGHT_SHIFT", data(i32([-7, 7, 7])), data(i32([0, 0, 1])), round=True
        ),
        [-7, 7, 4],
    ),
    "unsigned input": (
        lambda g, data: unit_rescale(g, data(i8([-1, -56, 100])), i8([-56]), i8([0]), input_unsigned=True),
        [55, 0, -100],
    ),
    "unsigned output": (
        lambda g, data: unit_rescale(g, data(i8([100, 0, -100])), i8([0]), i8([-56]), output_unsigned=True),
        [-1, -56, 100],
    ),
    "cast saturates": (
        lambda g, data: g.op("CAST", data(f32([np.finfo(f32).max, -INF, 2.5, 3.5])), dtype="i32"),
        [2147483647, -2147483648, 2, 4],
    ),
    "mul rounds": (lambda g, data: g.op("MUL", data(i32([3])), data(i32([3])), i8([1])), [5]),
    "bias of length 1": (short_bias, [12, 14, 16]),
    "negative i48 bias": (negative_i48_bias, [-1000]),
    "long f16 sum": (long_f16_sum, [4096]),
}


@cache
def results(source, path):
    g = GraphBuilder()
    names = {case: g.output(build(g, getattr(g, source))) for case, (build, _) in CASES.items()}
    model = g.model()
    run = model.evaluate
    if path != "oracle":
        run = lowerdeck.Session(lowerdeck.compile(model, kernels=path == "tuned")).run
    arrays = run(g.arrays)
    return {case: arrays[name] for case, name in names.items()}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("source", ["input", "constant"])
@pytest.mark.parametrize("path", ["oracle", "tuned", "portable"])
def test_the_right_answer(path, source, case):
    assert results(source, path)[case].reshape(-1).tolist() == CASES[case][1]


ROW = i8([[[1], [2]]])
UNDEFINED = [
    ("ARITHMETIC_RIGHT_SHIFT", [i16([1]), i16([53])], {}, "a shift is 53"),
    ("LOGICAL_LEFT_SHIFT", [i8([1]), i8([-1])], {}, "a shift is -1"),
    ("ADD", [i32([2**31 - 1]), i32([1])], {}, "overflows i32"),
    ("ADD", [np.int64([2**63 - 1]), np.int64([1])], {}, "overflows i64"),
    ("ABS", [i32([-(2**31)])], {}, "overflows i32"),
    ("REDUCE_SUM", [i32([2**31 - 1, 1, -1])], {"axis": 0}, "partial sum"),
    ("INTDIV", [i32([1]), i32([0])], {}, "divisor is 0"),
    ("INTDIV", [i32([-(2**31)]), i32([-1])], {}, "overflows"),
    ("MUL", [i32([2**30]), i32([2**30]), i8([1])], {}, "overflows"),
    ("POW", [f32([-1]), f32([2])], {}, "base is -1"),
    ("CAST", [f32([NAN])], {"dtype": "i8"}, "nan has no i8"),
    ("GATHER", [ROW, i32([[2]])], {}, "index is 2"),
    ("SCATTER", [ROW, i32([[1, 1]]), ROW], {}, "written twice"),
    ("NEGATE", [i16([1]), i16([1]), i16([0])], {}, "zero point"),
    ("RESCALE", [i32([8]), i32([1]), i8([4]), i32([0]), i8([0])], {"scale32": True, **SINGLE}, "more bits"),
    (
        "CONV2D",
        [i8([[[[1]]]]), i8([[[[1]]]]), i32([2**31 - 1]), i8([0]), i8([0])],
        {"acc_type": "i32", **POINT},
        "overflows i32",
    ),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "cause"), UNDEFINED)
def test_a_broken_requirement_names_the_op(op, operands, attributes, cause):
    g = GraphBuilder()
    g.output(g.op(op, *map(g.input, operands), name="culprit", **attributes))
    with pytest.raises(UndefinedResult, match=f"{op} 'culprit'.*{cause}"):
        g.model().evaluate(g.arrays)


@pytest.mark.parametrize("op", ["RFFT2D", "FFT2D", "inverse"])
@pytest.mark.parametrize("seed", range(4))
def test_fourier_transforms_are_direct_sums_of_their_special_values(op, seed):
    random = np.random.default_rng(seed)
    parts = random.normal(size=(2, 2, 8, 4)).astype(np.float32)
    parts[:, 0].flat[random.integers(0, 32, 1 + seed % 2) + 32 * (seed == 2)] = np.inf
    parts[0, 0, 3, 1] = -np.inf if seed == 3 else 1
    g = GraphBuilder()
    if op == "RFFT2D":
        parts[1] = 0
        names = g.op(op, g.input(parts[0]))
    else:
        names = g.op("FFT2D", *map(g.input, parts), inverse=op == "inverse")
    g.output(*names)
    row, column, y, x = np.ogrid[:8, :4, :8, :4]
    angles = 2 * np.pi * (row * y % 8 / 8 + column * x % 4 / 4) * (-1 if op == "inverse" else 1)
    cosine, sine = np.cos(angles), np.sin(angles)
    real, imaginary = parts[:, :, None, None]
    results = g.model().evaluate(g.arrays)
    with np.errstate(invalid="ignore"):
        sums = [real * cosine + imaginary * sine, imaginary * cosine - real * sine]
        if op == "RFFT2D":
            sums[1] = np.where(row * y % 4 + column * x % 2 > 0, sums[1], 0)
        for name, terms in zip(names, sums):
            wanted = terms.sum((3, 4))[..., : results[name].shape[2]]
            np.testing.assert_allclose(results[name], wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "kernel", "stride", "pad"),
    [
        ((2160, 3840), [2160, 3840], [1, 1], [0] * 4),
        ((9, 8), [7, 2], [2, 1], [3, 1, 1, 0]),
        ((5, 5), [3, 3], [1, 2], [2] * 4),
    ],
)
def test_pools_of_any_window(shape, kernel, stride, pad):
    x = np.random.default_rng(0).random((1, *shape, 1), np.float32)
    g, zero, window = GraphBuilder(), np.float32([0]), {"kernel": kernel, "stride": stride, "pad": pad}
    name = g.input(x)
    g.output(
        g.op("AVG_POOL2D", name, zero, zero, acc_type="f32", **window), g.op("MAX_POOL2D", name, **window)
    )
    padded = np.pad(x[0, ..., 0].astype(float), [pad[:2], pad[2:]], constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, kernel)[:: stride[0], :: stride[1]]
    for result, reduce in zip(g.model().evaluate(g.arrays).values(), (np.nanmean, np.nanmax)):
        np.testing.assert_allclose(result[0, ..., 0], reduce(windows, (2, 3)), rtol=1e-7)
