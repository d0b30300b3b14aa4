"""`lowerdeck run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from .._checking.bounds import ORACLE
from .._data.images import encode_png, takes_image
from .._data.random_inputs import random_inputs
from .._data.tensor_files import write_arrays
from ..core.graph import InvalidInput, TensorSpec
from ..core.system.files import write_atomically
from ..runtime.session import Session, instance_of
from . import options
from .classes import best_classes, labels_by_output, print_classes
from .inputs import ArrayFiles
from .output import describe_specs, note, print_json, print_table
from .running import open_runner, signature_of

_VALUES_SHOWN = 8


def run(
    path: options.ModelOrArtifact,
    inputs: options.Inputs = None,
    destination: Annotated[
        Path | None, typer.Option("-o", help="Where to write the results: .npz, .npy or .png.")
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
    """Run a model or a .vmfb. `--target numpy` runs the oracle."""
    files = ArrayFiles(inputs)
    options.refuse_overwriting(destination, [path, *files.paths, *filter(None, [labels_file])])
    load = options.load_options(input_shapes, outputs, random_weights, files.shapes, function)
    runner = open_runner(
        path,
        load,
        target,
        options.compile_options(no_kernels, dump_ir, iree_flags, precision),
        threads,
        device,
        tuning,
    )
    notes = list(signature_of(runner).notes)
    if isinstance(runner, Session) and (
        len(instance_of(runner).build.targets) > 1 or not instance_of(runner).on_host
    ):
        notes.append(f"running {runner.target} on {runner.device}")
    if runner.inputs and not files:
        notes.append(f"no --inputs were given, so they are random (seed {seed})")
    arrays = files.arrays(runner.inputs) if files else random_inputs(runner.inputs, seed)
    labels = labels_by_output(runner.outputs, labels_file, saw_image=bool(files.conversions))
    results = runner.run(arrays) if isinstance(runner, Session) else runner.evaluate(arrays)
    if destination:
        notes += _write(destination, runner.outputs, results)
    classes = best_classes(runner.outputs, results, labels)
    if as_json:
        described = describe_specs(runner.outputs)
        if not destination:
            described = [spec | {"values": _plain(results[spec["name"]]).tolist()} for spec in described]
        ran_on = runner.target if isinstance(runner, Session) else ORACLE
        written = str(destination) if destination else None
        print_json(
            {
                "target": ran_on,
                "device": runner.device if isinstance(runner, Session) else None,
                "outputs": described,
                "classes": classes,
                "path": written,
                "notes": files.conversions + notes,
            }
        )
        return
    for line in notes:
        note(line)
    print_table(
        ("output", "type", "values"), [(s.name, s.type, _preview(results[s.name])) for s in runner.outputs]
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


def _plain(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _preview(array: np.ndarray) -> str:
    shown = _plain(array.reshape(-1)[:_VALUES_SHOWN]).tolist()
    text = " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in shown)
    return text + (" ..." if array.size > _VALUES_SHOWN else "")
