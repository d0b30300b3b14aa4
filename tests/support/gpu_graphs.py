"""Graphs that reach each way in which a shader is laid out."""

import numpy as np

import lowerdeck
from support.espresso_nets import Net
from support.tosa_graphs import GraphBuilder

RANDOM = np.random.default_rng(0)
PADDED = {"pad": [1] * 4, "stride": [1, 1], "dilation": [1, 1]}


def values(shape, dtype):
    if np.dtype(dtype).kind == "f":
        return RANDOM.standard_normal(shape).astype(dtype)
    return RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def quantised_layer(g, x, filters):
    weights = values((filters, 3, 3, g.types[x].shape[-1]), np.int8)
    bias = np.int32(values(filters, np.int16))
    sums = g.op("CONV2D", x, weights, bias, np.int8([-7]), np.int8([0]), acc_type="i32", **PADDED)
    scale = np.int32([1 << 30]), np.int8([40]), np.int32([0]), np.int8([3])
    scaled = g.op("RESCALE", sums, *scale, dtype="i8", scale32=True, rounding_mode="DOUBLE_ROUND")
    return g.op("CLAMP", scaled, min_val=-100, max_val=100)


def product(g, dtype, rows, terms, columns, result):
    left, right = g.input(values((1, rows, terms), dtype)), g.input(values((1, terms, columns), dtype))
    return g.op("MATMUL", left, right, dtype([0]), dtype([0]), dtype=result)


def integers():
    g = GraphBuilder()
    g.output(quantised_layer(g, g.input(values((1, 5, 7, 19), np.int8)), 6))
    # Shared by teams, with sums that need all 48 bits and a length that no team divides.
    wide = product(g, np.int16, 3, 1001, 5, "i48")
    g.output(wide, g.op("ARGMAX", g.input(values((3, 700), np.int8)), axis=1))
    # Reductions inside the branches of a concatenation, and more operands than one shader takes.
    parts = [g.op("REDUCE_MAX", g.input(values((3, 9), np.int16)), axis=1) for _ in range(15)]
    g.output(g.op("CONCAT", *parts, axis=1))
    return g


def floats():
    g = GraphBuilder()
    x = g.input(values((70, 5), np.float32))
    powers = g.op("EXP", g.op("SUB", x, g.op("REDUCE_MAX", x, axis=0)))
    g.output(g.op("MUL", powers, g.op("RECIPROCAL", g.op("REDUCE_SUM", powers, axis=0)), np.int8([0])))
    g.output(product(g, np.float16, 7, 40, 3, "f32"))
    return g


def large():
    """Threads with tiles of elements, more groups than fit in a row, and more terms than lavapipe loops."""
    g = GraphBuilder()
    g.output(product(g, np.int8, 1024, 16, 1024, "i32"))
    g.output(g.op("BITWISE_NOT", g.input(values((65536 * 128 + 77,), np.int8))))
    g.output(g.op("REDUCE_SUM", g.input(np.int32(values((2, 300_001), np.int8))), axis=1))
    return g


def lstm(folder, hidden, steps=5, batch=2):
    net, width = Net(), 3
    sizes = {"W_x": (width,), "W_h": (hidden,), "b": ()}
    weights = {key: net.blob(net.normal(4 * hidden, *shape) / 4) for key, shape in sizes.items()}
    cell = {"arch": 1, "internal_nonlinearity_type": 2, "encoder_output_sequence": 1, "weights": weights}
    net.add(
        "rnn_arch",
        net.input(net.normal(steps, batch, width, 1, 1)),
        input_size=width,
        hidden_size=hidden,
        **cell,
    )
    return net.write(folder), net.arrays


def assert_unsimplified(target):
    """Each result is one that fast-math algebra changes: x * 0, x - x and (x + big) - big."""
    x = np.float32([[np.inf, -np.inf, np.nan, -1, 1, -0.0, 0.0, 3]])
    g, big = GraphBuilder(), np.float32([[2**30]])
    given = g.input(x)
    g.output(
        g.op("MUL", given, 0 * big, np.int8([0])),
        g.op("SUB", given, given),
        g.op("SUB", g.op("ADD", given, big), big),
    )
    results = lowerdeck.Session(lowerdeck.compile(g.model(), target)).run(g.arrays)
    with np.errstate(invalid="ignore"):
        for got, wanted in zip(results.values(), (x * 0, x - x, x + big - big), strict=True):
            np.testing.assert_array_equal(got, wanted)
            np.testing.assert_array_equal(np.signbit(got[wanted == 0]), np.signbit(wanted[wanted == 0]))
