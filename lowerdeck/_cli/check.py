"""`lowerdeck check`."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from .._checking.bounds import ORACLE
from .._checking.check import CheckOptions, check_with
from .._checking.compare import Tolerance
from .._checking.html_report import html_report
from .._checking.report import Report, ops_summary, report_data
from .._compile import with_tuning
from .._model import read_model
from ..core.graph import Error, InvalidInput, Shape, UndefinedResult
from ..core.system.files import write_atomically
from ..core.targets import parse_targets
from ..runtime.artifact import read_artifact
from . import options
from .inputs import ArrayFiles
from .output import complain, note, print_json, print_table, say

_EXIT_STATUS = {"pass": 0, "mismatch": 1, "undefined": UndefinedResult.exit_status}


def check(
    paths: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The models to check.")],
    targets: options.Targets = None,
    device: options.Device = None,
    inputs: options.Inputs = None,
    expected: Annotated[
        list[str] | None,
        typer.Option("--expected", metavar="[NAME=]FILE", help="Known results for --inputs."),
    ] = None,
    against: Annotated[
        str | None,
        typer.Option(
            "--against", metavar="source", help="Also compare with LiteRT, or Arm's reference model."
        ),
    ] = None,
    artifact_path: Annotated[
        Path | None, typer.Option("--artifact", metavar="FILE", help="Judge this .vmfb, not a fresh compile.")
    ] = None,
    every_op: Annotated[
        bool, typer.Option("--every-op", help="Judge each op too, even if the outputs agree.")
    ] = False,
    rtol: Annotated[
        float | None, typer.Option("--rtol", help="Your own rule for floats: ATOL + RTOL * |reference|.")
    ] = None,
    atol: Annotated[float | None, typer.Option("--atol", help="See --rtol. The one left out is 0.")] = None,
    calls: options.Calls = None,
    reproducer: options.Reproducer = None,
    page: Annotated[
        Path | None, typer.Option("--report", metavar="FILE", help="Write an HTML page. Implies --every-op.")
    ] = None,
    no_kernels: options.NoKernels = False,
    precision: options.Precision = "full",
    tuning: options.Tuning = None,
    dump_ir: options.DumpIr = None,
    iree_flags: options.IreeFlags = None,
    seed: options.Seed = 0,
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    random_weights: options.RandomWeights = None,
    function: options.Function = None,
    as_json: options.Json = False,
) -> None:
    """Compare compiled results with the numpy oracle's, and both with --expected or the source's runtime."""
    tolerance = Tolerance.of(rtol, atol)
    given, known = ArrayFiles(inputs), ArrayFiles(expected)
    if artifact_path and (paths[1:] or targets or no_kernels or precision != "full" or tuning or iree_flags):
        raise InvalidInput(
            "--artifact goes with one model, and is already compiled: leave out --target, --no-kernels, "
            "--precision, --tuning and --iree-flag"
        )
    artifact = read_artifact(artifact_path) if artifact_path else None
    # The artifact's shapes settle what the file leaves open.
    hints: dict[str | int, Shape] = (
        given.shapes if given or not artifact else {spec.name: spec.shape for spec in artifact.inputs}
    )
    load = options.load_options(input_shapes, outputs, random_weights, hints, function)
    options.refuse_overwriting(page, [*paths, *given.paths, *known.paths, *filter(None, [artifact_path])])
    targets = options.chosen_targets(targets, device)
    common = options.compile_options(no_kernels, None, iree_flags, precision)
    is_one_of_many = len(paths) * len(targets) > 1
    reports: list[Report] = []
    failures: list[Error] = []
    for number, path in enumerate(paths, 1):
        try:
            model = read_model(path, load)
            compiled = [one for name in targets if tuning and name != ORACLE for one in parse_targets(name)]
            tuned = with_tuning(common, tuning, [model], compiled, note)
        except Error as error:
            failures.append(error)
            continue
        for target in targets:
            own = re.sub(r"[^\w.-]", "_", f"{number}-{path.name[:80]}-{target}") if is_one_of_many else ""
            compiling = replace(tuned, dump_ir=dump_ir and dump_ir / own)
            chosen = CheckOptions(
                seed,
                compiling,
                every_op or bool(page),
                reproducer and reproducer / own,
                note,
                tolerance,
                calls,
                against,
                artifact,
                device,
            )
            try:
                arrays = given.arrays(model.inputs) if given else None
                results = known.arrays(model.outputs) if known else None
                reports.append(check_with(model, target, arrays, results, chosen))
            except Error as error:
                failures.append(error)
    if page:
        try:
            write_atomically(page, html_report(reports, failures).encode())
        except Error as error:
            failures.append(error)
    status = exit_status([*reports, *failures])
    if as_json:
        errors = [str(error) for error in failures]
        print_json({"ok": not status, "reports": [report_data(r) for r in reports], "errors": errors})
    elif reports:
        _print_reports(reports)
    for failure in failures:
        complain(failure)
    raise typer.Exit(status)


def exit_status(outcomes: list[Report | Error]) -> int:
    statuses = [o.exit_status if isinstance(o, Error) else _EXIT_STATUS[o.verdict] for o in outcomes]
    # A wrong number matters more than a model that could not be checked.
    return 1 if 1 in statuses else max(statuses)


def _print_reports(reports: list[Report]) -> None:
    rows: list[tuple[object, ...]] = []
    for report in reports:
        if report.undefined:
            rows.append((report.model, "", report.target, "", "", "undefined"))
        for c in report.comparisons:
            rows.append((report.model, c.tensor, c.source, c.reference, c.amount + c.when, c.verdict))
        if report.steps:
            rows.append((report.model, "(every op)", report.target, ORACLE, *ops_summary(report)))
    print_table(("model", "tensor", "result of", "against", "error", "verdict"), rows)
    for report in reports:
        if not report.ok:
            say(f"\n{report}")
    for report in reports:
        subject = f"{report.model} on {report.target}: " if len(reports) > 1 else ""
        for line in report.notes if report.ok else ():
            say(f"note: {subject}{line}")
