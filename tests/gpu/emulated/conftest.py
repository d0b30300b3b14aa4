"""These tests are collected only in a process on the emulator. ../test_cuda_emulator.py starts one."""

import pytest

from support.cuda import emulator, harness

if not emulator.is_active():
    collect_ignore_glob = ["*"]


@pytest.fixture
def context():
    """The first device's context for this thread, and counts of zero."""
    previous = harness.get("cuCtxGetCurrent")
    harness.use_device(0)
    emulator.reset()
    yield
    harness.call("cuCtxSetCurrent", previous)
