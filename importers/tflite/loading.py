"""The steps from a file's bytes to its graph and signature."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from ...core.graph import InvalidModel, LoadOptions, Survey, Unsupported
from ..tosa.interface import OpenDimension
from .dtypes import DTYPES, dtype_of
from .facts import facts_of
from .file.model import Function, Operator, Subgraph
from .file.read import File, read
from .imported import Imported
from .lowering import STRUCTURAL_OPS, lower
from .mediapipe import TRANSPOSE_CONV_WITH_BIAS, to_builtins
from .rewrites import add_biases, rewrite
from .rules import CONVERTED, CUSTOM_OPS, ON_COMPLEX, RULES
from .shapes import chosen_shapes, foldable, settle

# These may stand between ops, but cannot be inputs or outputs.
_INNER_TYPES = ("COMPLEX64", "RESOURCE")


def load_content(content: bytes, options: LoadOptions) -> Imported:
    file = read(content)
    key, function = chosen_function(file, options)
    if unsupported := _unsupported_parts(function.graph):
        raise Unsupported("; ".join(unsupported))
    return _imported(content, file, key, function, options)


def survey_content(content: bytes, options: LoadOptions) -> Survey:
    file = read(content)
    key, function = chosen_function(file, options)
    main = function.graph
    ops = Counter(op.op for op in main.all_operators())
    stored = (tensor for graph in main.reachable() for tensor in graph.tensors() if tensor.value is not None)
    parameters = sum(math.prod(tensor.shape) for tensor in stored)
    unsupported, notes, signature = _unsupported_parts(main), [], None
    if not unsupported:
        try:
            signature = _imported(content, file, key, function, options).network(options.outputs).signature
        except Unsupported as error:
            unsupported.append(str(error))
        except OpenDimension as error:
            notes.append(str(error))
    return Survey(
        "TFLite", str(file.version), signature, dict(ops), parameters, tuple(unsupported), tuple(notes)
    )


def chosen_function(file: File, options: LoadOptions) -> tuple[str | None, Function]:
    default = next((key for key, function in file.signatures.items() if function is file.default), "main")
    key = options.chosen_function(list(file.signatures) or [default], default)
    return (key, file.signatures[key]) if key in file.signatures else (None, file.default)


# A file's constants may overflow or be NaN, and then give what IEEE arithmetic gives, as in LiteRT.
@np.errstate(all="ignore")
def _imported(
    content: bytes, file: File, key: str | None, function: Function, options: LoadOptions
) -> Imported:
    main = function.graph
    if not main.outputs:
        raise InvalidModel("the graph has no outputs")
    for tensor in (*main.inputs, *main.outputs):
        dtype_of(tensor)
    shapes = chosen_shapes(main, _by_tensor_names(options, function))
    to_builtins(main)
    add_biases(main)
    settle(main, shapes)
    facts, notes = facts_of(content, file, function)
    rewrite(main)
    graph = lower(main, [tensor.name for tensor in function.tensors])
    if len(file.signatures) > 1 and options.function is None:
        known = ", ".join(map(repr, file.signatures))
        notes.append(
            f"the file has the signatures {known}; this is {key or 'main'!r}, and --function picks another"
        )
    return Imported(graph, content, key, function, facts, tuple(notes))


def _by_tensor_names(options: LoadOptions, function: Function) -> LoadOptions:
    own = {tensor.name for tensor in function.graph.inputs}
    names = {alias: name for name, alias in function.input_aliases.items() if alias not in own}
    return replace(
        options,
        input_shapes={names.get(key, key): shape for key, shape in options.input_shapes.items()},
        shape_hints={
            names.get(k, k) if isinstance(k, str) else k: shape for k, shape in options.shape_hints.items()
        },
    )


def _why_missing(op: Operator, is_folded: bool) -> str | None:
    if op.custom_options is not None:
        is_known = op.op in (*CUSTOM_OPS, TRANSPOSE_CONV_WITH_BIAS)
        return None if is_known else f"the custom op {op.op!r} is not supported"
    if not op.op.isidentifier():
        return f"{op.op} is newer than the installed LiteRT"
    if op.op not in ON_COMPLEX and any(tensor.type == "COMPLEX64" for tensor in (*op.operands, *op.outputs)):
        return f"operator {op.op} is not supported on complex numbers"
    if is_folded or op.op in (*CONVERTED, *RULES, *STRUCTURAL_OPS, "L2_POOL_2D"):
        return None
    return f"operator {op.op} is not supported"


def _unsupported_parts(main: Subgraph) -> list[str]:
    """One line for each op and element type that neither the converter nor a rule has."""
    places: dict[str, list[str]] = {}
    folded = {op for graph in main.reachable() for op in foldable(graph)}
    for op in main.all_operators():
        if cause := _why_missing(op, op in folded):
            places.setdefault(cause, []).append(op.name)
    for tensor in (tensor for graph in main.reachable() for tensor in graph.tensors()):
        if tensor.type not in (*DTYPES, *_INNER_TYPES):
            places.setdefault(f"element type {tensor.type.lower()} is not supported", []).append(tensor.name)
    return [
        f"{cause} (at {names[0]!r}{f' and {len(names) - 1} more' if names[1:] else ''})"
        for cause, names in places.items()
    ]
