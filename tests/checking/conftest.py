import pytest

from support.faults import Faults


@pytest.fixture
def faults(monkeypatch, tmp_path):
    return Faults(monkeypatch, tmp_path / "cache")
