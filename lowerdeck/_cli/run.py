"""`lowerdeck run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from .._data.images import encode_png, takes_image
from .._data.random_inputs import random_inputs
from .._data.tensor_files import write_arrays
from ..core.graph import InvalidInput, TensorSpec
from ..core.system.files import write_atomically
from ..runtime.shapes import describe_shapes
from . import options
from .classes import best_classes, labels_by_output, print_classes
from .inputs import ArrayFiles, InputFolder
from .output import describe_specs, note, plain, preview, print_json, print_table
from .run_folder import Hints, run_folder
from .running import Runner, open_runner


def run(
    path: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    destination: Annotated[
        Path | None,
        typer.Option(
            "-o", help="Where to write the results: .npz, .npy or .png, or a folder for a folder's."
        ),
    ] = None,
    labels_file: Annotated[
        Path | None, typer.Option("--labels", metavar="FILE", help="Class names, one a line.")
    ] = None,
    target: options.Target = None,
    device: options.Device = None,
    no_kernels: options.NoKernels = False,
    precision: options.Precision = "full",
    tuning: options.Tuning = None,
    dump_ir: options.DumpIr = None,
    iree_flags: options.IreeFlags = None,
    threads: options.Threads = None,
    seed: options.Seed = 0,
    input_shapes: options.InputShapes = None,
    outputs: options.Outputs = None,
    random_weights: options.RandomWeights = None,
    function: options.Function = None,
    as_json: options.Json = False,
) -> None:
    """Run a model or a .vmfb. `--target numpy` runs the oracle, and `--inputs DIR` each file of a folder."""
    compiling = options.compile_options(no_kernels, dump_ir, iree_flags, precision)

    def opened(hints: Hints) -> Runner:
        loads = options.load_options_by_shape(input_shapes, outputs, random_weights, hints, function)
        return open_runner(path, loads, target, compiling, threads, device, tuning)

    if folder := InputFolder.among(inputs):
        return run_folder(folder, opened, path, destination, labels_file, as_json)
    files = ArrayFiles(inputs)
    options.refuse_overwriting(destination, [path, *files.paths, *filter(None, [labels_file])])
    runner = opened(files.shapes)
    signature, notes = runner.signature_for(files), runner.notes
    if signature.inputs and not files:
        notes.append(f"no --inputs were given, so they are random (seed {seed})")
        if runner.signatures[1:]:
            notes.append(f"they have the first of the shapes, {describe_shapes(signature)}")
    arrays = files.arrays(signature.inputs) if files else random_inputs(signature.inputs, seed)
    labels = labels_by_output(signature.outputs, labels_file, saw_image=bool(files.conversions))
    results = runner.run(arrays)
    if destination:
        notes += _write(destination, signature.outputs, results)
    classes = best_classes(signature.outputs, results, labels)
    if as_json:
        described = describe_specs(signature.outputs)
        if not destination:
            described = [spec | {"values": plain(results[spec["name"]]).tolist()} for spec in described]
        written = str(destination) if destination else None
        facts = {
            "outputs": described,
            "classes": classes,
            "path": written,
            "notes": files.conversions + notes,
        }
        return print_json(runner.facts | facts)
    for line in notes:
        note(line)
    print_table(
        ("output", "type", "values"), [(s.name, s.type, preview(results[s.name])) for s in signature.outputs]
    )
    print_classes(classes)


def _write(destination: Path, specs: Sequence[TensorSpec], results: Mapping[str, np.ndarray]) -> list[str]:
    """Returns notes on what was written."""
    if destination.suffix.lower() in (".jpg", ".jpeg"):
        raise InvalidInput(f"{destination}: an image is written as .png")
    if destination.suffix.lower() != ".png":
        write_arrays(destination, results)
        return []
    images = [spec for spec in specs if spec.image] or [spec for spec in specs if takes_image(spec)] or specs
    content, conversion = encode_png(images[0], results[images[0].name])
    write_atomically(destination, content)
    hint = "; --output NAME picks another output" if len(images) > 1 else ""
    return [f"wrote {conversion}{hint}"]
