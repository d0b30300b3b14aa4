"""Runs Arm's `tosa-converter-for-tflite` on the ops that it is trusted with, and explains its failures."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.graph import Graph, InvalidModel, Unsupported
from ...core.system.processes import tool_sandbox
from ..tosa.assemble import assemble
from ..tosa.read.mlir_source import read_mlir
from ..tosa.statistics import unsupported_parts
from .file.model import Operator, Subgraph, Tensor
from .file.write import write

# TensorFlow brings its own LLVM and can abort, so it gets a process of its own.
_CONVERT = """import sys, tosa_converter_for_tflite as c
form, locations = getattr(c.TosaConverterOutputFormat, sys.argv[3]), c.TosaConverterDebugInfo.Enable
c.tflite_flatbuffer_to_tosa_mlir(sys.argv[1], sys.argv[2], form, locations)"""
# The converter splits names at commas, and quotes them in its messages, so it sees tensors by number.
_LABEL = re.compile(r"\btensor_\d+_")


@dataclass(frozen=True)
class Converted:
    graph: Graph
    # The graph's names for the file's tensors.
    inputs: dict[str, Tensor]
    outputs: dict[Tensor, str]


class _Unplaced(Unsupported):
    """The converter's reason, where it names no op."""


def convert(operators: Sequence[Operator]) -> Converted:
    """The ops need not be connected. What they take from others is an input, and all they give an output."""
    results = dict.fromkeys(tensor for op in operators for tensor in op.outputs)
    operands = dict.fromkeys(tensor for op in operators for tensor in op.operands)
    part = Subgraph(
        [tensor for tensor in operands if tensor not in results and tensor.value is None],
        list(results),
        list(operators),
    )
    labels = {tensor: f"tensor_{number}_" for number, tensor in enumerate(part.tensors())}
    culprits = {labels[tensor]: _described(op) for op in operators for tensor in op.outputs}
    culprits = {label: f"tensor {tensor.name!r}" for tensor, label in labels.items()} | culprits
    content = write(part, labels)
    try:
        bytecode = _as_mlir(content, "Bytecode", culprits)
    except _Unplaced as failure:
        # One of the halves fails too, and so on down to the op at fault.
        middle = len(operators) // 2
        for half in (operators[:middle], operators[middle:]) if middle else ():
            convert(half)
        subject = "the model" if middle else _described(operators[0])
        raise Unsupported(f"the TFLite converter fails on {subject}: {failure}") from None
    try:
        graph = _assembled(bytecode, part)
    except (InvalidModel, Unsupported):
        # Bytecode is far quicker, but IREE cannot read all of it, and only text shows what was not converted.
        graph = _from_text(_as_mlir(content, "Text", culprits), part, culprits)
    inputs, outputs = dict(zip(graph.inputs, part.inputs)), dict(zip(part.outputs, graph.outputs))
    return Converted(graph, inputs, outputs)


def _assembled(mlir: bytes, part: Subgraph) -> Graph:
    document = read_mlir(mlir, is_trusted=True)
    if unsupported := unsupported_parts(document):
        raise Unsupported("; ".join(unsupported))
    return assemble(document, {name: t.shape for name, t in zip(document.main.inputs, part.inputs)})


def _from_text(text: bytes, part: Subgraph, culprits: dict[str, str]) -> Graph:
    if left := _left_over(text, culprits):
        raise Unsupported("; ".join(f"the TFLite converter has no TOSA form for {op}" for op in left))
    try:
        return _assembled(text, part)
    except (InvalidModel, Unsupported) as error:
        reason = _named(str(error), culprits)
        raise Unsupported(f"the TFLite converter's TOSA is unusable: {reason}") from None


def _described(op: Operator) -> str:
    return f"{op} of {', '.join(dict.fromkeys(tensor.stored_type.lower() for tensor in op.operands))}"


def _named(message: str, culprits: dict[str, str]) -> str:
    return re.sub(rf"'?({_LABEL.pattern})[.\d]*'?", lambda label: f"[{culprits[label[1]]}]", message)


def _as_mlir(content: bytes, form: str, culprits: dict[str, str]) -> bytes:
    with tool_sandbox() as sandbox:
        source, result = sandbox.folder / "model.tflite", sandbox.folder / "model.mlir"
        source.write_bytes(content)
        command = [sys.executable, "-P", "-c", _CONVERT, str(source), str(result), form]
        done = sandbox.run("the TFLite converter", command)
        if not done.returncode and result.exists():
            return result.read_bytes()
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    # Python's traceback comes last, and says only that the conversion failed.
    line = next((line for line in lines if "error: " in line), "".join(lines[-1:]))
    place, _, reason = line.rpartition("error: ")
    label = _LABEL.search(place)
    reason = _named(reason[:400], culprits) or f"it ended with status {done.returncode}"
    if not label:
        raise _Unplaced(reason.removeprefix("RuntimeError: "))
    raise Unsupported(f"the TFLite converter fails on {culprits[label[0]]}: {reason}")


def _left_over(text: bytes, culprits: dict[str, str]) -> list[str]:
    """The first of each kind of op that the converter passed through as it was."""
    places = dict(re.findall(rb'^(#loc\d*) = loc\("(tensor_\d+_)', text, re.M))
    left: dict[bytes, str] = {}
    for op, place in re.findall(rb'^ *(?:%\S+ = )?"?((?:tfl?|quant\w*)\.\w+).*loc\((#loc\d*)\)$', text, re.M):
        if op != b"tfl.no_value":
            left.setdefault(op, culprits.get(places.get(place, b"").decode(), op.decode()))
    return list(dict.fromkeys(left.values()))
