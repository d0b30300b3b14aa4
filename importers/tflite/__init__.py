"""Reads TFLite models. Arm's converter turns most ops into TOSA, and `rules/` the rest.

    file ─▶ read ─▶ shapes and folding, by LiteRT ─▶ rewrites ─▶ converter and rules ─▶ Graph

The parts that need the `tflite` extra are imported on first use.
"""

import importlib.util
from pathlib import Path

from ...core.graph import LoadOptions, Survey, Unsupported
from ...core.system.files import read_file
from ..tosa.read import files
from .imported import Imported


def recognises(path: Path) -> bool:
    """In a folder, a TOSA file of the same stem is preferred, since it needs no converter."""
    graphs = files.graphs_in(path) if path.is_dir() else [path]
    return [files.format_of(graph) for graph in graphs] == ["tflite"]


def load(path: Path, options: LoadOptions) -> Imported:
    content = _content(path)
    from .loading import load_content

    return load_content(content, options)


def survey(path: Path, options: LoadOptions) -> Survey:
    content = _content(path)
    from .loading import survey_content

    return survey_content(content, options)


def _content(path: Path) -> bytes:
    if not all(map(importlib.util.find_spec, ("tosa_converter_for_tflite", "ai_edge_litert"))):
        raise Unsupported(
            "reading TFLite needs Arm's converter and LiteRT: "
            "pip install tosa-converter-for-tflite ai-edge-litert"
        )
    return read_file(files.locate(path))
