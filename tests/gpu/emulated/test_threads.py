"""Branches, exchanges within a warp, and memory."""

import numpy as np
import pytest

from support.cuda import emulator
from support.cuda.harness import apply, download, kernel, launch, run, store, upload

pytestmark = pytest.mark.usefixtures("context")

LANE = np.arange(32, dtype=np.int32)
TILE = ".shared .align 16 .b8 tile[1024];"


def results(body, *arrays, threads=32, **options):
    """What each thread has in %r0."""
    return run(body + store("%r0"), np.zeros(threads, np.int32), *arrays, threads=threads, **options).tolist()


def test_each_thread_of_a_grid_knows_its_place():
    lines = ["mov.u32 %r0, 0;"]
    for place, size in (("%ctaid", "%nctaid"), ("%tid", "%ntid")):
        for axis in "zyx":
            lines.append(
                f"mov.u32 %r1, {size}.{axis}; mov.u32 %r2, {place}.{axis}; mad.lo.u32 %r0, %r0, %r1, %r2;"
            )
    body = "".join(lines) + "cvt.u64.u32 %T, %r0; mov.u32 %r1, %laneid;" + store("%r1")
    lanes = np.full((24, 70), -1, np.int32)
    address = upload(lanes)
    launch(kernel(body, 1), address, grid=(2, 3, 4), block=(5, 7, 2))
    assert (download(address, lanes) == np.arange(70) % 32).all()


def test_lanes_meet_again_after_loops_of_different_lengths():
    # The odd lanes go by way of a block that lies after the shuffle.
    body = """
        mov.u32 %r0, 0; mov.u32 %r1, 0;
        LOOP: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra LOOP;
        and.b32 %r2, %t, 1; setp.eq.u32 %p1, %r2, 0; @!%p1 bra ODD;
        JOIN: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1; bra DONE;
        ODD: neg.s32 %r0, %r0; bra JOIN;
        DONE:
    """
    assert results(body) == [(-1) ** n * n * (n + 1) // 2 for n in (LANE ^ 1).tolist()]


def test_a_branch_by_index():
    body = """
        rem.u32 %r1, %t, 3; mov.u32 %r0, 0;
        LIST: .branchtargets A, C, B;
        brx.idx %r1, LIST;
        A: add.u32 %r0, %r0, 1; B: add.u32 %r0, %r0, 10; C: add.u32 %r0, %r0, 100;
    """
    assert results(body, threads=4) == [111, 100, 110, 111]


@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shfl(mode, width):
    """As CUDA C++ describes it, for segments of this width."""
    first = LANE - LANE % width
    source = {"up": LANE - 3, "down": LANE + 3, "bfly": LANE ^ 3, "idx": first + 3}[mode]
    inside = (source >= first) & (source < first + width)
    c = (32 - width) << 8 | (0 if mode == "up" else 31)
    body = f"shfl.sync.{mode}.b32 %r1|%p0, %t, 3, {c}, -1; selp.s32 %r2, 0, 100, %p0; add.s32 %r0, %r1, %r2;"
    assert results(body) == np.where(inside, source, LANE + 100).tolist()


def test_a_collective_does_not_wait_for_lanes_that_exit():
    body = "setp.ge.u32 %p0, %t, 3; @%p0 bra OUT; redux.sync.add.u32 %r0, %t, -1; bra DONE; OUT: exit; DONE:"
    assert results(body) == [3] * 3 + [0] * 29


def test_vote():
    halves = "setp.lt.u32 %p1, %t, 16; selp.b32 %r1, 0xFFFF, 0xFFFF0000, %p1; setp.lt.u32 %p0, %t, 18;"
    assert results(halves + "vote.sync.ballot.b32 %r0, %p0, %r1;") == [0xFFFF] * 16 + [0x30000] * 16
    for vote, source, low, high in [("all", "%p0", 1, 0), ("any", "!%p0", 0, 1), ("uni", "!%p0", 1, 0)]:
        body = f"vote.sync.{vote}.pred %p2, {source}, %r1; selp.u32 %r0, 1, 0, %p2;"
        assert results(halves + body) == [low] * 16 + [high] * 16


REDUCTIONS = {
    "add.s32": np.add,
    "min.s32": np.minimum,
    "max.s32": np.maximum,
    "min.u32": np.minimum,
    "max.u32": np.maximum,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "xor.b32": np.bitwise_xor,
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_redux_and_atomics(name):
    values = ((LANE - 9) * 4 + 1).astype("i4" if "s32" in name else "u4")
    wanted = REDUCTIONS[name].reduce(values, dtype=values.dtype)
    assert (apply(f"redux.sync.{name}", values.dtype, values, "-1") == wanted).all()
    body = "mad.lo.u64 %at, %T, 4, %a1; ld.global.b32 %r1, [%at+4];" + f"red.global.{name} [%a0], %r1;"
    assert run(body, values[:1], values, threads=31) == wanted


def test_atomics_give_the_old_value():
    counter = np.zeros(1, np.int32)
    assert sorted(results("atom.global.add.u32 %r0, [%a1], 1;", counter, threads=70)) == list(range(70))
    assert sorted(results("atom.global.inc.u32 %r0, [%a1], 2;", counter, threads=6)) == [0, 0, 1, 1, 2, 2]
    assert sorted(results("atom.global.cas.b32 %r0, [%a1], 0, 7;", counter, threads=3)) == [0, 7, 7]
    assert run("atom.global.add.f32 %r0, [%a0], 0f3F000000;", np.float32([1]), blocks=3) == 49


def test_narrow_vectors_extend_and_registers_pack():
    body = """
        ld.global.nc.v4.s8 {%h0, %h1, %h2, %h3}, [%a1+4];
        mov.b64 %d0, {%h3, %h2, %h1, %h0}; mov.b64 {%r0, %r1}, %d0; st.global.v2.b32 [%a0], {%r1, %r0};
    """
    got = run(body, np.zeros(4, np.int16), np.int8([0, 0, 0, 0, 1, -2, 3, -4]), threads=5)
    assert got.tolist() == [-2, 1, -4, 3]
    assert (emulator.counts().global_loads, emulator.counts().global_stores) == (5, 5)


def test_local_memory_is_each_threads_own_and_has_generic_addresses():
    body = """
        .local .align 4 .b8 stack[8];
        st.local.b32 [stack+4], %t; mov.u64 %d0, stack; cvta.local.u64 %d0, %d0; bar.sync 0;
        ld.b32 %r0, [%d0+4]; ld.const.u8 %r1, [table+1]; add.u32 %r0, %r0, %r1;
    """
    assert results(body, threads=40, declarations=".const .b8 table[4] = {1, 100};") == list(range(100, 140))


def test_static_and_dynamic_shared_memory_lie_apart():
    body = """
        mov.u32 %r1, tile; mad.lo.u32 %r1, %t, 4, %r1; st.shared.b32 [%r1], %t;
        mov.u32 %r2, more; mad.lo.u32 %r2, %t, 4, %r2; st.shared.b32 [%r2], 1000;
        bar.sync 0;
        xor.b32 %r1, %r1, 128; ld.shared.b32 %r0, [%r1]; ld.shared.b32 %r3, [%r2]; add.u32 %r0, %r0, %r3;
    """
    declarations = TILE + ".extern .shared .align 16 .b8 more[];"
    got = results(body, threads=64, shared=256, declarations=declarations)
    assert got == [1000 + (thread ^ 32) for thread in range(64)]


def test_cp_async_lands_by_groups_and_fills_with_zeros():
    body = """
        mov.u32 %r1, tile; mad.lo.u32 %r1, %t, 32, %r1; mad.lo.u64 %d0, %T, 16, %a1;
        cp.async.cg.shared.global [%r1], [%d0], 16; cp.async.commit_group;
        cp.async.ca.shared.global [%r1+16], [%d0+8], 8, 4; cp.async.commit_group;
        cp.async.wait_group 1; ld.shared.b32 %r2, [%r1+12];
        cp.async.wait_all; ld.shared.v2.b32 {%r3, %r4}, [%r1+16];
        mad.lo.u32 %r0, %r2, 1000, %r3; add.u32 %r0, %r0, %r4;
    """
    rows = np.arange(128, dtype=np.int32).reshape(32, 4)
    assert results(body, rows, declarations=TILE) == (rows[:, 3] * 1000 + rows[:, 2]).tolist()
    assert emulator.counts().global_loads == 64


def test_cp_async_can_be_told_to_ignore_its_source():
    body = """
        mov.u32 %r1, tile; mad.lo.u32 %r1, %t, 4, %r1; setp.ne.u32 %p0, %t, 0; mad.lo.u64 %d0, %T, 4, %a1;
        cp.async.ca.shared.global [%r1], [%d0], 4, %p0; cp.async.wait_all; ld.shared.b32 %r0, [%r1];
    """
    assert results(body, np.int32([-7]), threads=3, declarations=TILE) == [-7, 0, 0]
