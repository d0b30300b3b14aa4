"""One stage's candidates, in a process of its own, since a wrong kernel can ruin the device's context."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._bench.timing import ROUNDS, measure
from .._bundle.manifest import read_bundle
from .._bundle.worker import compared, write_findings
from ..runtime.artifact import Artifact
from ..runtime.session import Session, call_without_transfers


def findings(job: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """`running` names the tile to blame if nothing follows it. Each tile's outcome is under `tile NAME`."""
    bundle = read_bundle(Path(job["folder"]))
    stage = bundle.stages[job["stage"]]
    stored = bundle.candidates(stage)
    artifacts = {tile: Artifact(stored[tile]) for tile in job["tiles"]}
    first = artifacts[job["tiles"][0]]
    inputs, expected = bundle.arrays(stage.inputs, first.inputs), bundle.arrays(stage.expected, first.outputs)
    bounds = bundle.stored_bounds(stage.bounds, first.outputs, 1)
    right: dict[str, Session] = {}
    slowest_call = 0.0

    def mismatch(session: Session) -> dict[str, str] | None:
        wrong = [str(c) for c in compared(session, [inputs], [expected], bounds) if not c.ok]
        return {"verdict": "mismatch", "detail": wrong[0]} if wrong else None

    for tile, artifact in artifacts.items():
        yield {"running": tile}
        session, start = Session(artifact, device=job["device"]), time.perf_counter()
        if outcome := mismatch(session):
            yield {f"tile {tile}": outcome}
        else:
            right[tile], slowest_call = session, max(slowest_call, time.perf_counter() - start)
    yield {"running": None}
    calls = {tile: call_without_transfers(session, inputs) for tile, session in right.items()}
    # A round calls each at least twice.
    rounds = max(1, min(ROUNDS, int(job["seconds"] / max(2 * len(calls) * slowest_call, 1e-9))))
    for tile, latency in measure(calls, job["seconds"], rounds).items():
        yield {"running": tile}
        # A race may not show in the first call.
        timed = {"verdict": "pass", "microseconds": round(latency.median * 1e6 / stage.launches, 3)}
        yield {f"tile {tile}": mismatch(right[tile]) or timed}
    yield {"verdict": "pass", "running": None}


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    write_findings(Path(given["findings"]), findings(given))
