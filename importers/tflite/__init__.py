"""Reads TFLite models. Arm's converter turns them into TOSA, which the TOSA importer then reads."""

from dataclasses import replace
from pathlib import Path

from ...core.graph import LoadOptions, Survey
from ...core.system.files import read_file
from .. import tosa
from ..tosa.read import files
from ..tosa.read.document import Document
from .converter import convert


def recognises(path: Path) -> bool:
    """In a folder, a TOSA file of the same stem is preferred, since it needs no converter."""
    graphs = files.graphs_in(path) if path.is_dir() else [path]
    return [files.format_of(graph) for graph in graphs] == ["tflite"]


def load(path: Path, options: LoadOptions) -> tosa.Assembled:
    return tosa.load_document(_document(path), options)


def survey(path: Path, options: LoadOptions) -> Survey:
    return tosa.survey_document(_document(path), options)


def _document(path: Path) -> Document:
    from ..tosa.read.mlir_source import read_mlir  # It imports the compiler.

    path = files.locate(path)
    # The converter reads the file itself. This holds it to the size limit, and marks it as an input.
    read_file(path)
    return replace(read_mlir(convert(path)), format="TFLite")
