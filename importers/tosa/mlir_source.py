"""MLIR in the `tosa` dialect, as text or bytecode, and TFLite by way of Arm's converter."""

import importlib.util
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from ...graph import InvalidModel, Unsupported
from .document import Document
from .flatc_json import decode_text
from .limits import CONVERTER_SECONDS
from .mlir_reader import to_document

# Earlier releases of MLIR print an op's attributes as a dictionary, which the generic form still takes.
_DICTIONARY_FORM = re.compile(
    r"(?<![\w\"!#.])(tosa\.(?!cond_if|while_loop|yield|variable)\w++)((?:\s*+,?\s*+%[\w#.$-]++)*+)\s*+(?=[{:])"
)
_BARE_ENUM = re.compile(r"\b(nan_mode|rounding_mode|mode) = \"?([A-Z_]++)\"?")
# TensorFlow brings its own LLVM and can abort, so it gets a process of its own.
_CONVERT = """import sys, tosa_converter_for_tflite as converter
converter.tflite_flatbuffer_to_tosa_mlir(sys.argv[1], sys.argv[2])"""


def read_mlir(content: bytes) -> Document:
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        module = _parse(content if content.startswith(b"ML\xefR") else decode_text(content))
        functions = [op for op in module.body.operations if op.operation.name == "func.func"]
        if len(functions) > 1:
            try:
                PassManager.parse("builtin.module(inline{default-pipeline=''})").run(module.operation)
            except ir.MLIRError as error:
                raise Unsupported(f"its functions cannot be inlined: {_first_error(error)}") from None
        return to_document(module)


def _parse(source: str | bytes) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        failure = error
    except UnicodeDecodeError:
        raise InvalidModel("the MLIR bytecode is damaged") from None
    if isinstance(source, str) and (generic := _in_generic_form(source)) != source:
        try:
            return ir.Module.parse(generic)
        except ir.MLIRError as error:
            # A complaint about an op, as opposed to syntax, shows that the second reading was the right one.
            failure = error if "' op " in str(error) else failure
    raise InvalidModel(f"not valid MLIR: {_first_error(failure)}")


def _in_generic_form(text: str) -> str:
    text = _DICTIONARY_FORM.sub(r'"\1"(\2) ', text)
    return _BARE_ENUM.sub(
        lambda m: f"{m[1]} = #tosa.{'resize_mode' if m[1] == 'mode' else m[1]}<{m[2]}>", text
    )


def _first_error(error: Exception) -> str:
    lines = str(error).splitlines()
    first = next((line for line in lines if line.startswith("error: ")), lines[0])
    return re.sub(r'^error: (?:"-":(\d+):\d+)?', lambda m: f"line {m[1]}" if m[1] else "", first)[:500]


def read_tflite(path: Path) -> Document:
    if importlib.util.find_spec("tosa_converter_for_tflite") is None:
        raise Unsupported("reading TFLite needs Arm's converter: pip install 'lowerdeck[tflite]'")
    with tempfile.TemporaryDirectory(prefix="lowerdeck-") as scratch:
        bytecode = Path(scratch) / "model.mlirbc"
        command = [sys.executable, "-P", "-c", _CONVERT, str(path.resolve()), str(bytecode)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=CONVERTER_SECONDS)
        except subprocess.TimeoutExpired:
            raise Unsupported(f"the TFLite converter took more than {CONVERTER_SECONDS} s") from None
        if done.returncode or not bytecode.exists():
            output = done.stderr.decode(errors="replace")
            missing = sorted(set(re.findall(r"\btfl\.[a-z]\w*", output)))
            if missing:
                raise Unsupported(f"the TFLite converter has no TOSA form for {', '.join(missing)}")
            cause = (
                "".join(output.strip().splitlines()[-1:])[:300] or f"it ended with status {done.returncode}"
            )
            raise InvalidModel(f"the TFLite converter cannot read it: {cause}")
        return replace(read_mlir(bytecode.read_bytes()), format="TFLite")
