"""Contexts, streams, memory and graphs."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.cuda import emulator
from support.cuda.harness import (
    DriverError,
    call,
    download,
    get,
    kernel,
    launch,
    parameter_list,
    upload,
    use_device,
)

pytestmark = pytest.mark.usefixtures("context")

# Each of the 32 threads adds 1.
COUNT = "red.global.add.u32 [%a0], 1;"
ZERO = np.zeros(1, np.int32)


def pinned():
    address = get("cuMemHostAlloc", 4, 0)
    return address, ctypes.c_int32.from_address(address)


def test_an_unknown_call_is_named():
    with pytest.raises(DriverError, match="unknown driver call cuTexRefCreate"):
        call("cuGetProcAddress", b"cuTexRefCreate", ctypes.byref(ctypes.c_void_p()), 11030, 0)


def test_a_new_thread_has_no_context():
    function = kernel("")
    with ThreadPoolExecutor(1) as thread:
        for work in (lambda: upload(ZERO), lambda: launch(function), lambda: kernel("")):
            with pytest.raises(DriverError, match="no current context"):
                thread.submit(work).result()
        thread.submit(use_device, 0).result()
        assert thread.submit(lambda: download(upload(ZERO + 5), ZERO)).result() == 5


def test_devices_keep_their_memory_and_kernels_apart(monkeypatch):
    with pytest.raises(DriverError, match="no device 1"):
        use_device(1)
    monkeypatch.setenv("CUDA_EMULATOR_DEVICES", "2")
    memory, function = upload(ZERO), kernel(COUNT, 1)
    call("cuCtxPushCurrent_v2", get("cuDevicePrimaryCtxRetain", 1))
    with pytest.raises(DriverError, match="do not have one context"):
        launch(function, memory)
    launch(kernel(COUNT, 1), memory)
    with pytest.raises(DriverError, match="on device 1 touches memory of device 0"):
        call("cuCtxSynchronize")
    get("cuCtxPopCurrent_v2")
    launch(function, memory)
    assert download(memory, ZERO) == 32


def test_work_is_not_done_until_the_host_waits():
    stream, event, memory = get("cuStreamCreate", 0), get("cuEventCreate", 0), get("cuMemAlloc_v2", 4)
    address, word = pinned()
    word.value = 10
    call("cuMemcpyHtoDAsync_v2", memory, address, 4, stream)
    launch(kernel(COUNT, 1), memory, stream=stream)
    call("cuMemcpyDtoHAsync_v2", address, memory, 4, stream)
    call("cuEventRecord", event, stream)
    assert word.value == 10
    call("cuEventSynchronize", event)
    assert word.value == 42
    counts = emulator.counts()
    assert (counts.launches, counts.host_waits, counts.allocations, counts.copies) == (1, 1, 2, 2)
    emulator.reset()
    assert not any(emulator.counts())


def test_a_host_function_follows_earlier_work():
    (address, word), seen = pinned(), []
    word.value = 0
    launch(kernel(COUNT, 1), address)
    call("cuLaunchHostFunc", 0, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: seen.append(word.value)), 0)
    assert seen == [32]


def test_pooled_memory_is_freed_in_the_streams_order():
    pool, function = get("cuMemPoolCreate", struct.pack("4i", 1, 0, 1, 0)), kernel(COUNT, 1)
    memory = get("cuMemAllocFromPoolAsync", 4, pool, 0)
    launch(function, memory)
    call("cuMemFreeAsync", memory, 0)
    call("cuCtxSynchronize")
    launch(function, memory)
    with pytest.raises(DriverError, match="in no allocation"):
        call("cuCtxSynchronize")
    with pytest.raises(DriverError, match="freed already"):
        call("cuMemFree_v2", memory)


def test_host_memory_is_reached_only_while_it_is_registered():
    array, function = ZERO.copy(), kernel(COUNT, 1)
    call("cuMemHostRegister_v2", array.ctypes.data, 4, 0)
    with pytest.raises(DriverError, match="registered already"):
        call("cuMemHostRegister_v2", array.ctypes.data + 2, 2, 0)
    launch(function, get("cuMemHostGetDevicePointer_v2", array.ctypes.data, 0))
    call("cuMemHostUnregister", array.ctypes.data)
    launch(function, array.ctypes.data)
    with pytest.raises(DriverError, match="out of bounds"):
        call("cuCtxSynchronize")
    assert array == 32


def test_a_copy_past_the_end():
    with pytest.raises(DriverError, match="8 bytes at offset 0 of an allocation of 4"):
        download(upload(ZERO), np.zeros(2, np.int32))


def test_a_graph_made_node_by_node():
    graph, memory, (address, word) = get("cuGraphCreate", 0), upload(ZERO), pinned()
    parameters, host, device = parameter_list([memory]), 1, 2
    end = "4Qi5Q8x"
    nodes = {
        "Memset": struct.pack("2Q2I2Q", memory, 0, 10, 4, 1, 1),
        "Kernel": struct.pack(
            "Q7I2Q", kernel(COUNT, 1), 2, 1, 1, 32, 1, 1, 0, ctypes.addressof(parameters), 0
        ),
        "Memcpy": struct.pack(end, 0, 0, 0, 0, device, 0, memory, 0, 0, 0)
        + struct.pack(end, 0, 0, 0, 0, host, address, 0, 0, 0, 0)
        + struct.pack("3Q", 4, 1, 1),
    }
    last = get("cuGraphAddEmptyNode", graph, 0, 0)
    for kind, description in nodes.items():
        last = get(f"cuGraphAdd{kind}Node", graph, struct.pack("Q", last), 1, description, 0)
    executable = get("cuGraphInstantiateWithFlags", graph, 0)
    call("cuGraphDestroy", graph)
    call("cuGraphLaunch", executable, 0)
    call("cuCtxSynchronize")
    assert word.value == 74


def test_a_graph_captured_from_two_streams():
    main, side, event = get("cuStreamCreate", 0), get("cuStreamCreate", 0), get("cuEventCreate", 0)
    function, memory, graph = kernel(COUNT, 1), upload(ZERO), ctypes.c_uint64()
    call("cuStreamBeginCapture_v2", main, 0)
    for source, follower in ((main, side), (side, main)):
        launch(function, memory, stream=source)
        call("cuEventRecord", event, source)
        call("cuStreamWaitEvent", follower, event, 0)
    with pytest.raises(DriverError, match="being captured"):
        call("cuStreamSynchronize", side)
    call("cuStreamEndCapture", main, ctypes.byref(graph))
    assert download(memory, ZERO) == 0
    executable = get("cuGraphInstantiateWithFlags", graph, 0)
    for _ in range(3):
        call("cuGraphLaunch", executable, side)
    assert download(memory, ZERO) == 6 * 32
    assert (emulator.counts().launches, emulator.counts().graph_launches) == (6, 3)
