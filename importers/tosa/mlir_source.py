"""MLIR in the `tosa` dialect, as text or bytecode, and TFLite by way of Arm's converter."""

import importlib.util
import re
import sys
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

from ...graph import InvalidModel, Unsupported
from ...graph.processes import workplace
from .document import Document
from .flatc_json import decode_text
from .mlir_reader import to_document

# Earlier releases of MLIR print an op's attributes as a dictionary, which the generic form still takes.
_DICTIONARY_FORM = re.compile(
    r"(?<![\w\"!#.])(tosa\.(?!cond_if|while_loop|yield|variable)\w++)((?:\s*+,?\s*+%[\w#.$-]++)*+)\s*+(?=[{:])"
)
_BARE_ENUM = re.compile(r"\b(nan_mode|rounding_mode|mode) = \"?([A-Z_]++)\"?")
# TensorFlow brings its own LLVM and can abort, so it gets a process of its own.
_CONVERT = """import sys, tosa_converter_for_tflite as converter
converter.tflite_flatbuffer_to_tosa_mlir(sys.argv[1], sys.argv[2])"""
# MLIR's parser can crash on a damaged or deeply nested file, so it is tried in another process first.
_TRY_PARSING = """import sys
from iree.compiler import ir
with ir.Context() as context:
    context.allow_unregistered_dialects = True
    module = ir.Module.parse(sys.stdin.buffer.read())
    module.operation.get_asm(large_elements_limit=8, enable_debug_info=True)"""


def read_mlir(content: bytes) -> Document:
    try:
        return _read(content)
    except (UnicodeError, RuntimeError) as error:
        # The bindings raise either one for a name that is not UTF-8.
        raise InvalidModel(f"the MLIR is damaged: {error}") from None


def _read(content: bytes) -> Document:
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
        return _parse_safely(source)
    except ir.MLIRError as error:
        failure = error
    if isinstance(source, str) and (generic := _in_generic_form(source)) != source:
        try:
            return _parse_safely(generic)
        except ir.MLIRError as error:
            # A complaint about an op, as opposed to syntax, shows that the second reading was the right one.
            failure = error if "' op " in str(error) else failure
    raise InvalidModel(f"not valid MLIR: {_first_error(failure)}")


def _parse_safely(source: str | bytes) -> ir.Module:
    content = source if isinstance(source, bytes) else source.encode()
    with workplace() as place:
        tried = place.run("MLIR's parser", [sys.executable, "-P", "-c", _TRY_PARSING], content)
    if tried.returncode not in (0, 1):
        raise InvalidModel("MLIR's parser crashes on it: it is damaged, or nested too deeply")
    return ir.Module.parse(source)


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
        raise Unsupported("reading TFLite needs Arm's converter: pip install tosa-converter-for-tflite")
    with workplace() as place:
        bytecode = place.folder / "model.mlirbc"
        command = [sys.executable, "-P", "-c", _CONVERT, str(path.resolve()), str(bytecode)]
        done = place.run("the TFLite converter", command)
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
