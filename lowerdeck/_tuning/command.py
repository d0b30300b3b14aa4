"""`lowerdeck tune` from where the candidates are compiled. It uses neither typer nor rich."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._bundle.manifest import Bundle, read_bundle
from .._bundle.replay import duration, refuse_as_destination
from .._data.tuning_file import TunedStage
from ..core.system.files import write_atomically
from ..core.system.text import one_line
from .choosing import SECONDS, TIMEOUT, Timing, Tuner, exit_status


def tune_bundle(
    bundle: Bundle, destination: Path, target: str | None, device: str | None, timing: Timing, as_json: bool
) -> int:
    refuse_as_destination(bundle, destination)
    tuner, stages = Tuner(bundle, target, device), []
    progress = sys.stderr if as_json else sys.stdout
    print(one_line(f"{tuner.stages[0].target} on {tuner.device}"), file=progress)
    if tuner.device.is_simulated:
        print("simulated: this device is no GPU, so these times say nothing of one", file=progress)
    for stage in tuner.stages:
        stages.append(tuner.tune(stage, timing))
        print("\n".join(map(one_line, lines_of(stages[-1]))), file=progress, flush=True)
    tuning = tuner.tuning(stages)
    write_atomically(destination, tuning.to_bytes())
    if as_json:
        print(json.dumps(tuning.as_data() | {"path": str(destination)}, indent=2))
    else:
        print(one_line(f"wrote {destination}: {len(tuning.tiles)} of {len(stages)} stages are tuned"))
    return exit_status(stages)


def lines_of(stage: TunedStage) -> Iterator[str]:
    times = {c.tile: f"{c.microseconds:,.1f} us" if c.microseconds else c.verdict for c in stage.candidates}
    if stage.tile is None:
        yield f"{stage.op!r} is not tuned: {stage.detail}"
    else:
        modelled = stage.candidates[0].tile
        other = (
            "as the cost model has it" if stage.tile == modelled else f"not {modelled} ({times[modelled]})"
        )
        yield f"{stage.op!r}: {stage.tile} ({times[stage.tile]}), {other}"
    yield from (f"  {c.verdict} with {c.tile}: {c.detail}" for c in stage.candidates if c.verdict != "pass")


def main(arguments: Sequence[str]) -> int:
    """The part of the command that works with the runtime alone."""
    parser = argparse.ArgumentParser("lowerdeck tune", description="Time a bundle's candidate tiles.")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="What `lowerdeck bundle --candidates` wrote.")
    add("-o", type=Path, dest="destination", metavar="FILE", required=True, help="The file for --tuning.")
    add("--target", help="This one of the bundle's targets, or this kind.")
    add("--device", help="A kind, an id such as cuda:1, or a part of its name.")
    add("--seconds", type=duration, default=SECONDS, help="How long to time each stage.")
    add("--timeout", type=duration, default=TIMEOUT, help="After this many seconds more, a stage has hung.")
    add("--json", action="store_true", help="Print the file.")
    options = parser.parse_args(arguments)
    bundle, timing = read_bundle(options.folder), Timing(options.seconds, options.timeout)
    return tune_bundle(bundle, options.destination, options.target, options.device, timing, options.json)
