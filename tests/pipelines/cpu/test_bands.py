"""Runs of convolutions that go band by band."""

import pytest

from lowerdeck.pipelines.cpu import bands
from lowerdeck.pipelines.cpu.schedule import schedule
from support.compiling import planned
from support.emulation import LEVELS, assert_right_on
from support.random_graphs import RandomGraph
from support.random_graphs import convolve_like_a_network as convolve


def runs(graph, level="x86-64-v4"):
    return [dispatch for dispatch in schedule(planned(graph.model(), level)) if dispatch.bands]


@pytest.fixture
def small_caches(monkeypatch):
    for name, value in (("_LARGE_BYTES", 1), ("_MOST_BAND_BYTES", 14_000), ("_CYCLES_A_BYTE", 1000)):
        monkeypatch.setattr(bands, name, value)


def test_an_inverted_residual_goes_by_bands_only_where_it_outgrows_the_cache():
    for size, lengths in ((112, [3]), (14, [])):
        graph = RandomGraph(0)
        x = graph.tensor([1, size, size, 16], "f32")
        expanded = convolve(graph, x, 96)
        # Another stage stands between two of the run.
        graph.output(graph.op("REDUCE_MAX", x, axis=1))
        graph.output(convolve(graph, convolve(graph, expanded, None, 3, 2), 24))
        assert [len(dispatch.stages) for dispatch in runs(graph)] == lengths


@pytest.mark.slow
@LEVELS
def test_bands_give_what_whole_images_do(level, small_caches, monkeypatch):
    graph = RandomGraph(1)
    x = graph.tensor([2, 23, 9, 5], "f32")
    graph.output(graph.op("ADD", convolve(graph, convolve(graph, convolve(graph, x, 20), None, 3), 5), x))
    x = convolve(graph, graph.tensor([1, 75, 24, 3], "i8"), 19, 3, 2)
    graph.output(convolve(graph, convolve(graph, convolve(graph, x, None, 3), 40), None, 5, 2))
    found = runs(graph, level)
    assert [len(run.stages) for run in found] == [3, 4] and all(run.bands.count > 2 for run in found)
    assert_right_on(level, graph, monkeypatch, threads=(1, 3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_runs(seed, small_caches, monkeypatch):
    graph = RandomGraph(seed)
    for dtype in ("f32", "i8", "i8"):
        x = graph.tensor(
            [graph.pick([1, 2]), graph.between(20, 60), graph.between(1, 12), graph.between(1, 20)], dtype
        )
        for _ in range(graph.between(2, 4)):
            taps = graph.pick([1, 1, 3, 3, 5])
            x = convolve(
                graph, x, graph.pick([None, 7, 15]), taps, graph.pick([1, 1, 2]), graph.pick([1, 1, 2])
            )
        graph.output(x)
    level = graph.pick(["x86-64-v3", "x86-64-v4", "x86-64-v4-vnni"])
    assert runs(graph, level)
    assert_right_on(level, graph, monkeypatch, threads=(1, 3))


def test_a_tensor_that_another_op_needs_is_not_cut_into_bands(small_caches):
    graph = RandomGraph(2)
    x = convolve(graph, graph.tensor([1, 30, 9, 5], "f32"), 20)
    graph.output(graph.op("ADD", convolve(graph, x, None, 3), x))
    y = convolve(graph, graph.tensor([1, 30, 9, 5], "f32"), 20)
    graph.output(y, convolve(graph, y, None, 3))
    assert not runs(graph)
