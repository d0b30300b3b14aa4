"""Runs Arm's `tosa-converter-for-tflite`, and explains its failures."""

import importlib.util
import re
import sys
from pathlib import Path

from ...core.graph import InvalidModel, Unsupported
from ...core.system.processes import tool_sandbox

# TensorFlow brings its own LLVM and can abort, so it gets a process of its own.
_CONVERT = """import sys, tosa_converter_for_tflite as converter
converter.tflite_flatbuffer_to_tosa_mlir(sys.argv[1], sys.argv[2])"""


def convert(path: Path) -> bytes:
    """The model as MLIR bytecode in the `tosa` dialect."""
    if importlib.util.find_spec("tosa_converter_for_tflite") is None:
        raise Unsupported("reading TFLite needs Arm's converter: pip install tosa-converter-for-tflite")
    with tool_sandbox() as sandbox:
        bytecode = sandbox.folder / "model.mlirbc"
        command = [sys.executable, "-P", "-c", _CONVERT, str(path.resolve()), str(bytecode)]
        done = sandbox.run("the TFLite converter", command)
        if done.returncode or not bytecode.exists():
            output = done.stderr.decode(errors="replace")
            missing = sorted(set(re.findall(r"\btfl\.[a-z]\w*", output)))
            if missing:
                raise Unsupported(f"the TFLite converter has no TOSA form for {', '.join(missing)}")
            cause = (
                "".join(output.strip().splitlines()[-1:])[:300] or f"it ended with status {done.returncode}"
            )
            raise InvalidModel(f"the TFLite converter cannot read it: {cause}")
        return bytecode.read_bytes()
