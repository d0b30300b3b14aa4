import pytest

import lowerdeck
from support.gpu_calls import is_recorded
from support.several_shapes import assert_one_state, decoders


@pytest.mark.slow
def test_the_entries_share_their_variables(monkeypatch):
    artifact = lowerdeck.compile(decoders(), "cuda")
    assert is_recorded(artifact, "cuda")
    assert_one_state(lowerdeck.Session(artifact), decoders())
    monkeypatch.setattr("lowerdeck.runtime.instance.RECORDING_ENTRY", "absent")
    assert_one_state(lowerdeck.Session(artifact), decoders())
