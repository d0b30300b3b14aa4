import pytest


@pytest.fixture
def faults(monkeypatch, tmp_path):
    # Imported late, since Vulkan's validation layer must be loaded before numpy.
    from support.faults import Faults

    return Faults(monkeypatch, tmp_path / "cache")
