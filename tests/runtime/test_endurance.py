import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import lowerdeck
from support.tosa_graphs import GraphBuilder


@pytest.fixture(scope="module")
def doubling():
    g = GraphBuilder()
    x = g.input((64,), "i32", "x")
    g.output(g.op("ADD", x, x, name="y"))
    return lowerdeck.compile(g.model())


@pytest.mark.parametrize("is_shared", [True, False], ids=["one session", "a session each"])
def test_threads_get_their_own_results(doubling, is_shared):
    shared = lowerdeck.Session(doubling)

    def work(number):
        session = shared if is_shared else lowerdeck.Session(doubling, threads=1 + number % 2)
        arrays = (np.full(64, 1000 * number + turn, np.int32) for turn in range(500))
        return all((session.run({"x": x})["y"] == 2 * x).all() for x in arrays)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_100_000_calls(doubling):
    session, inputs = lowerdeck.Session(doubling), {"x": np.arange(64, dtype=np.int32)}

    def resident_after(calls):
        for _ in range(calls):
            session.run(inputs)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    # The allocator may first go round the free memory that earlier threads left, and touch a megabyte of it.
    before = resident_after(30_000)
    # The smallest allocation, leaked in every call, would come to more.
    assert resident_after(100_000) - before < 1 << 20
