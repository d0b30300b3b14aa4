"""IREE's Vulkan driver must be given no transfer that it would record outside its lock."""

import re

import pytest

import lowerdeck
from support.compiling import content_of
from support.devices import need_vulkan
from support.stateful_programs import Program

# Its variables start from a fill and from uploaded constants, and it copies them in a call.
SEED = 44


@pytest.fixture(scope="module")
def artifact():
    need_vulkan()
    return lowerdeck.compile(Program(SEED).model, "vulkan")


@pytest.mark.slow
def test_transfers_are_in_command_buffers(artifact):
    imported = set(re.findall(rb"hal\.device\.queue\.(\w+)", content_of(artifact)))
    assert {b"read", b"execute"} <= imported and not imported & {b"copy", b"fill", b"update"}


@pytest.mark.slow
def test_opening_many_sessions_draws_no_validation_message(artifact):
    """With lone transfers, about one opening in fifty drew one."""
    devices = {lowerdeck.Session(artifact).device for _ in range(150)}
    assert len(devices) == 1
