"""Each check fires on a planted fault, and is silent on the same kernel without it."""

import numpy as np
import pytest

from support.cuda import emulator
from support.cuda.harness import DriverError, call, kernel, launch, run

pytestmark = pytest.mark.usefixtures("context")

# Of 64 threads, each has the address of its word: in global memory in %d0, and in shared memory in %r0.
# %r1 is that of its neighbour in the warp, and %r2 that of a thread of the other warp.
SETUP = """
    .local .align 4 .b8 stack[8];
    mad.lo.u64 %d0, %T, 4, %a0;
    mov.u32 %r0, tile; mad.lo.u32 %r0, %t, 4, %r0; xor.b32 %r1, %r0, 4; xor.b32 %r2, %r0, 128;
    setp.eq.u32 %p0, %t, 0; setp.eq.u32 %p1, %t, 63; setp.lt.u32 %p2, %t, 32;
"""
WRITE, COPY = "st.shared.b32 [%r0], %t;", "cp.async.ca.shared.global [%r0], [%d0], 4;"
BARRIER, WARP_BARRIER = "bar.sync 0;", "bar.warp.sync -1;"
SHUFFLE = "shfl.sync.idx.b32 %r3, %t, 1, 31, -1;"
MMA = "mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%r4, %r5}, {%t, %t}, {%t}, {%t, %t};"

# The message, a kernel with a gap, and what fills the gap rightly and wrongly.
FAULTS = {
    "load past the end": ("out of bounds", "ld.global.b32 %r3, [%d0+?];", "0", "4"),
    "store before the start": ("out of bounds", "st.global.b32 [%d0+?], %t;", "0", "-4"),
    "read-only vector": ("out of bounds", "ld.global.nc.v2.b32 {%r3, %r4}, [%a0+?];", "248", "256"),
    "shared past the end": ("out of bounds", "st.shared.b32 [%r0+?], %t;", "0", "4"),
    "local past the end": ("out of bounds", "st.local.b32 [stack+?], %t;", "4", "8"),
    "copy past the end": ("out of bounds", "cp.async.ca.shared.global [%r0], [%d0+?], 4;", "0", "4"),
    "misaligned vector": ("misaligned", "ld.global.v4.b32 {%r3, %r4, %r5, %r6}, [%a0+?];", "16", "8"),
    "misaligned in the second warp": (
        "misaligned",
        "selp.b64 %d1, ?, 0, %p1; add.u64 %d1, %d1, %a0; ld.global.b32 %r3, [%d1];",
        "4",
        "2",
    ),
    "misaligned shared": ("misaligned", "ld.shared.b32 %r3, [tile+?];", "4", "2"),
    "misaligned row": ("misaligned", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r3}, [tile+?];", "16", "8"),
    "read after write": ("race", WRITE + "? @!%p2 ld.shared.b32 %r3, [%r2];", BARRIER, WARP_BARRIER),
    "read before write": ("race", WRITE + "? @%p2 ld.shared.b32 %r3, [%r2];", BARRIER, WARP_BARRIER),
    "read in a warp": ("race", WRITE + "? ld.shared.b8 %r3, [%r1+3];", WARP_BARRIER, SHUFFLE),
    "write in a warp": ("race", "ld.shared.b32 %r3, [%r1]; ?" + WRITE, WARP_BARRIER, ""),
    "write after all read": (
        "race",
        "ld.shared.b32 %r3, [tile]; ? @%p1 st.shared.b32 [tile], %t;",
        BARRIER,
        WARP_BARRIER,
    ),
    "two writes": ("race", "? st.shared.b32 [tile], %t;", "@%p0", ""),
    "read during atomics": (
        "race",
        "red.shared.add.u32 [tile], 1; ? @%p1 ld.shared.b32 %r3, [tile];",
        BARRIER,
        "",
    ),
    "copy not waited for": ("race", COPY + "? ld.shared.b32 %r3, [%r0];", "cp.async.wait_all;", BARRIER),
    "copy in the newest group": (
        "race",
        COPY + "cp.async.commit_group; cp.async.wait_group ?; ld.shared.b32 %r3, [%r0];",
        "0",
        "1",
    ),
    "barrier before the wait": (
        "race",
        COPY + BARRIER + "cp.async.wait_all; ? @!%p2 ld.shared.b32 %r3, [%r2];",
        BARRIER,
        "",
    ),
    "lane skips a barrier": ("divergent barrier", "?" + BARRIER, "", "@!%p1 "),
    "warp skips a barrier": ("divergent barrier", "?" + BARRIER, "", "@%p2 exit;"),
    "warps at two barriers": (
        "divergent barrier",
        f"? {BARRIER} bra END; B: {BARRIER} END:",
        "",
        "@%p2 bra B;",
    ),
    "lanes at two barriers": (
        "divergent barrier",
        f"? {BARRIER} bra END; B: {BARRIER} END:",
        "",
        "@%p0 bra B;",
    ),
    "lane skips a shuffle": ("divergent warp collective", "?" + SHUFFLE + BARRIER, "", "@!%p0 "),
    "lane not in its mask": ("not in its mask", "vote.sync.any.pred %p3, %p0, ?;", "-1", "0xFFFF"),
    "lane skips an mma": ("divergent warp collective", "?" + MMA, "", "@%p0 exit;"),
    "unknown instruction": ("unknown instruction frob.u32", "? %r3, %t, 1;", "add.u32", "frob.u32"),
    "unknown modifier": ("unknown instruction add.cc.u32", "? %r3, %t, 1;", "add.u32", "add.cc.u32"),
    "missing operand": ("add.u32 takes operands", "add.u32 %r3, %t ?;", ", 1", ""),
    "unknown register": ("unknown name %clock", "mov.u32 %r3, ?;", "%laneid", "%clock"),
}


def run_with(body):
    run(SETUP + body, np.zeros(64, np.int32), threads=64, declarations=".shared .align 256 .b8 tile[256];")


@pytest.mark.parametrize("name", FAULTS)
def test_in_a_kernel(name):
    message, body, right, wrong = FAULTS[name]
    run_with(body.replace("?", right))
    assert emulator.counts().faults == 0
    with pytest.raises(DriverError, match=message):
        run_with(body.replace("?", wrong))
    assert emulator.counts().faults == 1


def test_a_fault_names_its_place():
    with pytest.raises(DriverError, match=r"warp 1 of block \(0, 0, 0\) of test, at line \d+: @%p1 trap"):
        run_with("@%p1 trap;")


@pytest.mark.parametrize(
    ("directives", "right", "wrong"),
    [
        ("", {"block": (32, 32, 1)}, {"block": (33, 32, 1)}),
        ("", {"block": (1, 1, 64)}, {"block": (1, 1, 65)}),
        ("", {"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}),
        ("", {"grid": (65536, 1, 1)}, {"grid": (0, 1, 1)}),
        ("", {"shared": 48 << 10}, {"shared": (48 << 10) + 1}),
        (".maxntid 64, 1, 1", {"block": (64, 1, 1)}, {"block": (65, 1, 1)}),
        (".reqntid 64, 1, 1", {"block": (64, 1, 1)}, {"block": (32, 2, 1)}),
    ],
)
def test_launch_limits(directives, right, wrong):
    function = kernel("", directives=directives)
    launch(function, **right)
    call("cuCtxSynchronize")
    with pytest.raises(DriverError, match="launch limit"):
        launch(function, **wrong)


@pytest.mark.parametrize(("sm", "kibibytes"), [(70, 96), (80, 163), (90, 227)])
def test_opting_in_to_more_shared_memory(sm, kibibytes, monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_SM", str(sm))
    function, most_dynamic_shared = kernel("", sm=sm), 8
    call("cuFuncSetAttribute", function, most_dynamic_shared, kibibytes << 10)
    launch(function, shared=kibibytes << 10)
    call("cuCtxSynchronize")
    with pytest.raises(DriverError, match="launch limit"):
        call("cuFuncSetAttribute", function, most_dynamic_shared, (kibibytes << 10) + 1)


def test_too_much_static_shared_memory():
    with pytest.raises(DriverError, match="49153 bytes of static shared memory"):
        kernel("mov.u32 %r0, tile;", declarations=".shared .b8 tile[49153];")


@pytest.mark.parametrize(
    ("instruction", "without", "since"),
    [
        ("dp4a.s32.s32 %r0, %t, %t, %t;", 60, 61),
        ("cvt.pack.sat.s8.s32.b32 %r0, %t, %t, 0;", 70, 72),
        (MMA, 70, 75),
        ("redux.sync.add.u32 %r0, %t, -1;", 75, 80),
        ("cp.async.commit_group;", 75, 80),
        ("add.rn.bf16 %h0, %h1, %h2;", 89, 90),
    ],
)
def test_an_instruction_that_the_target_lacks(instruction, without, since, monkeypatch):
    monkeypatch.setenv("CUDA_EMULATOR_SM", "90")
    kernel(instruction, sm=since)
    with pytest.raises(DriverError, match=f"needs sm_{since}, and the target is sm_{without}"):
        kernel(instruction, sm=without)


def test_ptx_for_a_newer_device():
    with pytest.raises(DriverError, match="the PTX is for sm_90, and the device is sm_80"):
        kernel("", sm=90)
