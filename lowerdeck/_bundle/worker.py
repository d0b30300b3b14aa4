"""One case on one target, in a process of its own, since a driver can crash or hang.

It writes a line of JSON at each stage, so that what was learned before a crash is kept.
"""

import json
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from .._bench.timing import ROUNDS, measure
from .._checking.compare import Bound, Comparison, compare
from ..core.graph import Error, InvalidInput, NoDevice
from ..runtime.artifact import Artifact, parts_of
from ..runtime.devices import device_for
from ..runtime.session import Session, call_without_transfers
from .manifest import Bundle, Case, read_bundle

Arrays = Mapping[str, np.ndarray]


def findings(
    bundle: Bundle, case: Case, target: str, device: str | None, seconds: float
) -> Iterator[dict[str, Any]]:
    artifact = Artifact(bundle.read(case.artifacts[target]))
    if artifact.target != target:
        raise InvalidInput(f"{case.artifacts[target]} is for {artifact.target}, not {target}")
    calls = bundle.arrays_of_calls(case.inputs, artifact.inputs, case.calls)
    expected = bundle.arrays_of_calls(case.expected, artifact.outputs, case.calls)
    build = parts_of(artifact).build
    bounds = bundle.bounds(case, artifact.outputs, build.precision)
    chosen = device_for(build.targets, device)
    yield {"device": str(chosen), "is_simulated": chosen.is_simulated}
    yield {"dispatches": build.dispatches, "precision": build.precision}
    session, start = Session(artifact, device=device), time.perf_counter()
    comparisons = compared(session, calls, expected, bounds)
    if seconds and all(comparison.ok for comparison in comparisons):
        # A round makes at least four calls, and a slow case must not be taken for one that hangs.
        rounds = max(1, min(ROUNDS, int(seconds / 4 / (time.perf_counter() - start))))
        ways = {
            "with_transfers": lambda: session.run(calls[0]),
            "without_transfers": call_without_transfers(session, calls[0]),
        }
        yield {name: latency.as_data() for name, latency in measure(ways, seconds, rounds).items()}
        # Fresh memory is often zero, and can hide a race or an element that is never written.
        session.reset()
        comparisons = compared(session, calls, expected, bounds)
    wrong = [comparison for comparison in comparisons if not comparison.ok]
    yield {
        "verdict": "mismatch" if wrong else "pass",
        "detail": "; ".join(map(str, wrong[:3])),
        "comparisons": [asdict(comparison) for comparison in comparisons],
    }


def compared(
    session: Session,
    calls: Sequence[Arrays],
    expected: Sequence[Arrays],
    bounds: Sequence[Mapping[str, Bound | float]],
) -> list[Comparison]:
    comparisons = []
    for call, (inputs, wanted, bound) in enumerate(zip(calls, expected, bounds)):
        results = session.run(inputs)
        comparisons += [
            compare(
                (s.name, session.target, "numpy"),
                results[s.name],
                wanted[s.name],
                s.element,
                bound[s.name],
                call,
            )
            for s in session.outputs
        ]
    return comparisons


def main(job: Mapping[str, Any]) -> None:
    def of_job() -> Iterator[dict[str, Any]]:
        bundle = read_bundle(Path(job["folder"]))
        yield from findings(bundle, bundle.cases[job["case"]], job["target"], job["device"], job["seconds"])

    write_findings(Path(job["findings"]), of_job())


def write_findings(path: Path, findings: Iterable[Mapping[str, Any]]) -> None:
    # Drivers print to standard output as they please.
    with path.open("w", buffering=1) as file:
        try:
            for finding in findings:
                print(json.dumps(finding), file=file)
        except Error as error:
            verdict = "skipped" if isinstance(error, NoDevice) else "error"
            print(
                json.dumps({"verdict": verdict, "detail": str(error), "status": error.exit_status}), file=file
            )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
