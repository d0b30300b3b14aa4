from pathlib import Path

import pytest

import lowerdeck
from lowerdeck.core.system.processes import tool_sandbox


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_a_pipe_takes_every_write_and_then_tells_of_a_full_disk():
    written = []
    with (
        pytest.raises(lowerdeck.Error, match="No space left"),
        tool_sandbox() as sandbox,
        sandbox.pipe_to(Path("/dev/full")) as pipe,
    ):
        written.append(Path(pipe).write_bytes(bytes(1 << 20)))
    assert written == [1 << 20]
