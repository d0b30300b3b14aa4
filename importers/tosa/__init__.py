"""Reads TOSA graphs of any generation, and gives them validated and with the meaning of TOSA 1.0.

    file ─▶ Document (as written) ─▶ assemble: order, upgrade, type rules ─▶ Graph ─▶ emit

Nothing here imports the compiler, except to read MLIR and to emit it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ...core.graph import Error, InvalidModel, LoadOptions, Network, Survey, Unsupported
from ...core.graph.cutting import cut
from .assemble import assemble
from .interface import OpenDimension, input_shapes, signature_of
from .read import files
from .read.document import Document
from .statistics import multiply_adds, parameters, surplus_notes, unsupported_parts

__all__ = ["load", "recognises", "survey"]

Result = TypeVar("Result")


def recognises(path: Path) -> bool:
    return bool(files.graphs_in(path) if path.is_dir() else files.format_of(path))


def load(path: Path, options: LoadOptions) -> Network:
    return _first_that_works(path, lambda document: _network(document, options))


def survey(path: Path, options: LoadOptions) -> Survey:
    return _first_that_works(path, lambda document: _survey(document, options))


def _first_that_works(path: Path, use: Callable[[Document], Result]) -> Result:
    errors: list[Error] = []
    for read in files.readings(path):
        try:
            return use(read())
        except InvalidModel as error:
            errors.append(error)
    raise errors[0]


def _network(document: Document, options: LoadOptions) -> Network:
    if unsupported := unsupported_parts(document):
        raise Unsupported("; ".join(unsupported))
    graph = assemble(document, input_shapes(document.main, options))
    if options.outputs:
        graph = cut(graph, options.outputs)
    return Network("tosa", graph, replace(signature_of(graph, document.main), notes=surplus_notes(document)))


def _survey(document: Document, options: LoadOptions) -> Survey:
    ops = Counter(operator.op for operator in document.operators() if not operator.op.startswith("CONST"))
    unsupported, notes = unsupported_parts(document), []
    signature = work = None
    if not unsupported:
        try:
            network = _network(document, options)
            signature, work = network.signature, multiply_adds(network.graph)
        except Unsupported as error:
            unsupported.append(str(error))
        except OpenDimension as error:
            notes.append(str(error))
    return Survey(
        document.format,
        document.version,
        signature,
        dict(ops),
        parameters(document),
        work,
        tuple(unsupported),
        tuple(notes),
    )
