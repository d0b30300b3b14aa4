"""`lowerdeck bundle` and `lowerdeck replay`."""

from pathlib import Path
from typing import Annotated

import typer

from .._model import read_model
from . import options
from .inputs import ArrayFiles
from .output import note, print_json, say

# `replay` reads its own arguments, so that it is the same command where typer is absent.
UNPARSED = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def bundle(
    paths: Annotated[list[Path], typer.Argument(metavar="MODEL...", help="The models to store.")],
    folder: Annotated[Path, typer.Option("-o", metavar="DIR", help="Where to write the bundle.")],
    targets: options.Targets = None,
    inputs: options.Inputs = None,
    calls: options.Calls = None,
    no_kernels: options.NoKernels = False,
    seed: options.Seed = 0,
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    random_weights: options.RandomWeights = None,
    as_json: options.Json = False,
) -> None:
    """Store artifacts, inputs and the oracle's answers, for `replay` on another machine."""
    from .._bundle.writing import BundleWriter

    files = ArrayFiles(inputs)
    load = options.load_options(input_shapes, outputs, random_weights, files.shapes)
    writer = BundleWriter(folder, targets or ["cpu"], kernels=not no_kernels)
    for path, model in [(path, read_model(path, load)) for path in paths]:
        # Many models are called `model.tosa`, and only their folders tell them apart.
        name = "/".join(path.resolve().parts[-2:]).lstrip("/")
        writer.add(name, model, files.arrays(model.inputs) if files else None, calls, seed)
    writer.finish()
    names = [case.name for case in writer.cases]
    notes = [f"{case.name}: {line}" for case in writer.cases for line in case.notes]
    written = [target.name for target in writer.targets]
    if as_json:
        facts = {"path": str(folder), "targets": written, "cases": names, "bytes": writer.size}
        return print_json(facts | {"notes": notes})
    for line in notes:
        note(line)
    say(f"wrote {folder} ({writer.size / 1e6:.1f} MB): {', '.join(names)} for {', '.join(written)}")


def replay(context: typer.Context) -> None:
    """Check and time a bundle on this machine. It needs no compiler."""
    from .._bundle.replay import main

    raise typer.Exit(main(context.args))
