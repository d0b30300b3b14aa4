"""What users stored keeps opening. A folder here is as its format was first written: never redo one."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import lowerdeck
from lowerdeck._bundle.manifest import BUNDLE_FORMAT
from lowerdeck._data.random_inputs import random_inputs
from lowerdeck.core.graph.signature import ARTIFACT_FORMAT
from support.devices import need_vulkan
from support.environment import EXAMPLES
from support.tools import assert_same

ARTIFACTS, BUNDLES = (
    sorted(p.parent for p in Path(__file__).parent.glob(f"format_*/{name}"))
    for name in ("two_targets.vmfb", "bundle")
)
pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the stored files hold x86-64 code")


def test_every_format_has_its_folder():
    for folders, newest in ((ARTIFACTS, ARTIFACT_FORMAT), (BUNDLES, BUNDLE_FORMAT)):
        assert [folder.name for folder in folders] == [f"format_{n + 1}" for n in range(newest)]


@pytest.mark.parametrize("device", ["cpu", "llvmpipe"])
@pytest.mark.parametrize("folder", ARTIFACTS, ids=lambda folder: folder.name)
def test_an_artifact_runs(folder, device):
    if device != "cpu":
        need_vulkan()
    model = lowerdeck.load(EXAMPLES / "quantised_conv.json")
    session = lowerdeck.Session(folder / "two_targets.vmfb", device=device)
    inputs = random_inputs(session.inputs)
    assert_same(session.run(inputs), model.evaluate(inputs))


@pytest.mark.parametrize("folder", BUNDLES, ids=lambda folder: folder.name)
def test_a_bundle_replays(folder, tmp_path):
    need_vulkan()
    report = tmp_path / "report.json"
    replay = [sys.executable, "-m", "lowerdeck", "replay", folder / "bundle", "--seconds", "0", "-o", report]
    finished = subprocess.run(replay, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert json.loads(report.read_text())["totals"] == {"pass": 4}
