"""Attention as one kernel, and products that read and write through the transposes between heads."""

import math

import numpy as np
import pytest

import lowerdeck
from lowerdeck.pipelines.arithmetic.pointwise import RULES
from lowerdeck.pipelines.arithmetic.transcendental import exp_of_negative
from lowerdeck.pipelines.cpu.epilogue import avx512
from lowerdeck.pipelines.cpu.isa import ISAS
from support.compiling import compile_with, planned
from support.devices import need_kernels
from support.emulation import LEVELS, assert_right_on
from support.gpu_kernel_graphs import NO_SHIFT, ZERO, attention, softmax
from support.random_graphs import RandomGraph


def kernels(graph, level="x86-64-v4"):
    return [stage.kernel for stage in planned(graph.model(), level)]


def masks(queries, keys):
    """Row 0 is wholly masked. Others start, or end, with whole chunks of -inf, or leap in the last one."""
    mask = np.where(np.tri(queries, keys, 5), 0, -np.inf)
    mask[0], mask[1], mask[2] = -np.inf, np.where(np.arange(keys) < keys - 3, -np.inf, 0), np.arange(keys)
    return mask


@LEVELS
def test_odd_sizes_and_masks(level, monkeypatch):
    graph = RandomGraph(0)
    attention(graph, 2, 31, 530, 33, 70, masks(31, 530), is_guarded=True)
    attention(graph, 1, 5, 259, 10, 3, masks(5, 259))
    attention(graph, 3, 1, 64, 16, 32)
    assert kernels(graph, level) == ["attention"] * 3
    assert_right_on(level, graph, monkeypatch, threads=(1, 3))


@pytest.mark.slow
def test_many_queries_and_special_scores(monkeypatch):
    graph, mask = RandomGraph(1), np.zeros((541, 17))
    mask[3, 16], mask[4, 0], mask[5] = np.nan, np.inf, -1e30
    attention(graph, 2, 541, 17, 8, 40, mask, is_guarded=True)
    assert kernels(graph) == ["attention"]
    assert_right_on(need_kernels(), graph, monkeypatch, threads=(1, 3))


def heads_of_one_projection(graph, batch, dtype):
    """Queries, keys and values that are slices of one tensor, as in ViT, and their zero point."""
    tokens, heads, depth = 50, 2, 32
    whole = graph.op(
        "TRANSPOSE", graph.tensor([batch, tokens, 3, heads, depth], dtype), perms=[2, 0, 3, 1, 4]
    )
    q, k, v = (
        graph.op(
            "RESHAPE",
            graph.op("SLICE", whole, [at, 0, 0, 0, 0], [1, batch, heads, tokens, depth]),
            [batch * heads, tokens, depth],
        )
        for at in range(3)
    )
    return q, graph.op("TRANSPOSE", k, perms=[0, 2, 1]), v, graph.constant([3 * (dtype == "i8")], dtype)


def merged(graph, x, batch):
    heads, tokens, depth = graph.types[x].shape
    split = graph.op("RESHAPE", x, [batch, heads // batch, tokens, depth])
    return graph.op(
        "RESHAPE", graph.op("TRANSPOSE", split, perms=[0, 2, 1, 3]), [batch, tokens, heads // batch * depth]
    )


@pytest.mark.slow
@LEVELS
def test_no_stage_only_moves_heads(level, monkeypatch):
    graph = RandomGraph(2)
    q, k, v, zero = heads_of_one_projection(graph, 2, "f32")
    weights = softmax(graph, graph.op("MATMUL", q, k, zero, zero))
    graph.output(merged(graph, graph.op("MATMUL", weights, v, zero, zero), 2))
    q, k, v, zero = heads_of_one_projection(graph, 1, "i8")
    weights = graph.rescale(graph.op("MATMUL", q, k, zero, zero), 21, "i8")
    graph.output(merged(graph, graph.op("MATMUL", weights, v, zero, zero), 1))
    assert kernels(graph, level) == ["attention", "pack", "dense", "pack", "dense"]
    assert_right_on(level, graph, monkeypatch)


def test_a_scale_behind_the_transpose_joins_the_projection(monkeypatch):
    graph = RandomGraph(3)
    x, operands = graph.tensor([1, 20, 12], "f32"), []
    for order in ([1, 0, 2], [1, 0, 2]):
        projected = graph.op(
            "RESHAPE", graph.op("MATMUL", x, graph.values([1, 12, 60], "f32"), ZERO, ZERO), [20, 3, 20]
        )
        operands.append(
            graph.op("MUL", graph.op("TRANSPOSE", projected, perms=order), np.float32([[[3]]]), NO_SHIFT)
        )
    # One of them is also a result, and so must still be transposed.
    graph.output(graph.op("MATMUL", *operands, ZERO, ZERO), operands[1])
    assert sorted(kernels(graph)) == ["dense"] * 3 + ["rows"]
    assert_right_on(need_kernels(), graph, monkeypatch)


def test_a_tensor_that_a_product_reads_through_a_transpose_stays_as_it_is():
    graph = RandomGraph(5)
    x = graph.op("MATMUL", graph.tensor([6, 4, 5], "f32"), graph.values([6, 5, 20], "f32"), ZERO, ZERO)
    moved = graph.op("TRANSPOSE", x, perms=[1, 0, 2])
    graph.output(moved, graph.op("MATMUL", moved, graph.values([4, 20, 3], "f32"), ZERO, ZERO))
    assert kernels(graph) == ["dense", "rows", "dense"]


def computed(op, x):
    graph = RandomGraph(4)
    graph.output(graph.op(op, graph.input(x)))
    (y,) = lowerdeck.Session(compile_with(graph.model(), "cpu", use_cache=False)).run(graph.arrays).values()
    return y


def test_the_softmaxs_exponential_is_as_exact_as_its_argument(monkeypatch):
    x = np.float32([*np.linspace(-87, 0, 50_000), -200, -1e30, -np.inf, np.nan])
    exact = np.exp(x[:-4].astype(np.float64))
    for function in [exp_of_negative, *([avx512.exp_of_negative] if ISAS[need_kernels()].is_avx512 else [])]:
        monkeypatch.setitem(RULES, "tosa.exp", lambda _, x, function=function: function(x))
        y = computed("EXP", x)
        assert (np.abs(y[:-4] - exact) <= exact * (3 - x[:-4]) * 2.0**-23).all()
        np.testing.assert_array_equal(y[-4:], [0, 0, 0, np.nan])


def test_gelus_erf_is_within_three_steps():
    need_kernels()
    sizes = np.float32([*np.geomspace(1e-30, 1, 20_000), *np.linspace(0, 5, 200_000), 1e30, np.inf])
    x = np.concatenate([sizes, -sizes, np.float32([np.nan])])
    y, exact = computed("ERF", x), np.vectorize(math.erf)(x[:-1].astype(np.float64))
    assert (np.abs(y[:-1] - exact) <= 3 * np.spacing(np.abs(exact).astype(np.float32))).all()
    assert np.abs(y[:-1]).max() == 1 == y[-len(sizes) - 2] and np.isnan(y[-1])
    np.testing.assert_array_equal(np.signbit(y[:-1]), np.signbit(x[:-1]))
