"""`lowerdeck check`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import _check
from .._check import Report
from .._model import read_model
from ..graph import Error, UndefinedResult
from . import options
from .inputs import ArrayFiles
from .output import complain, print_json, print_table, say

_EXIT_STATUS = {"pass": 0, "mismatch": 1, "undefined": UndefinedResult.exit_status}


def check(
    paths: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The models to check.")],
    targets: Annotated[
        list[str] | None,
        typer.Option("--target", metavar="TARGET", help="cpu (the default), vulkan, cuda, ..."),
    ] = None,
    inputs: options.Inputs = None,
    expected: Annotated[
        list[str] | None,
        typer.Option("--expected", metavar="[NAME=]FILE", help="Known results for --inputs."),
    ] = None,
    no_kernels: options.NoKernels = False,
    seed: options.Seed = 0,
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    random_weights: options.RandomWeights = None,
    as_json: options.Json = False,
) -> None:
    """Compare compiled results with the numpy oracle's, and both with --expected."""
    given, known = ArrayFiles(inputs), ArrayFiles(expected)
    load = options.load_options(input_shapes, outputs, random_weights, given.shapes)
    reports: list[Report] = []
    failures: list[Error] = []
    for path in paths:
        try:
            model = read_model(path, load)
        except Error as error:
            failures.append(error)
            continue
        for target in targets or ["cpu"]:
            try:
                report = _check.check(
                    model,
                    target,
                    inputs=given.arrays(model.inputs) if given else None,
                    expected=known.arrays(model.outputs) if known else None,
                    seed=seed,
                    kernels=not no_kernels,
                )
                reports.append(report)
            except Error as error:
                failures.append(error)
    status = exit_status([*reports, *failures])
    if as_json:
        errors = [str(error) for error in failures]
        print_json({"ok": not status, "reports": list(map(_as_data, reports)), "errors": errors})
    elif reports:
        _print_reports(reports)
    for failure in failures:
        complain(failure)
    raise typer.Exit(status)


def exit_status(outcomes: list[Report | Error]) -> int:
    statuses = [o.exit_status if isinstance(o, Error) else _EXIT_STATUS[o.verdict] for o in outcomes]
    # A wrong number matters more than a model that could not be checked.
    return 1 if 1 in statuses else max(statuses)


def _as_data(report: Report) -> dict[str, Any]:
    return {"ok": report.ok, "verdict": report.verdict, **asdict(report)}


def _print_reports(reports: list[Report]) -> None:
    rows: list[tuple[object, ...]] = []
    for report in reports:
        if report.undefined:
            rows.append((report.model, "", report.target, "", "", "undefined"))
        for c in report.comparisons:
            error = (
                f"{c.error:.1e} (limit {c.tolerance:.0e})"
                if c.tolerance
                else f"{c.wrong} of {c.elements} differ"
            )
            rows.append(
                (report.model, c.tensor, c.source, c.reference, error, "pass" if c.ok else "mismatch")
            )
    print_table(("model", "tensor", "result of", "against", "error", "verdict"), rows)
    for report in reports:
        if not report.ok:
            say(f"\n{report}")
    for line in dict.fromkeys(line for report in reports if report.ok for line in report.notes):
        say(f"note: {line}")
