"""Running `iree-compile`. It can crash or hang, so it gets a process of its own and a time limit."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler.tools.binaries import find_tool

from ..graph import BackendError

TIME_LIMIT_SECONDS = 900
COMMON_FLAGS = (
    "--iree-input-type=none",
    # Weights are already folded and packed; IREE would start a second compiler to look for more.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--mlir-print-op-on-diagnostic=false",
)


def run_iree(bytecode: bytes, flags: Sequence[str]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="lowerdeck-") as folder:
        output = Path(folder, "module.vmfb")
        command = [find_tool("iree-compile"), "-", "-o", str(output), *COMMON_FLAGS, *flags]
        try:
            finished = subprocess.run(
                command, input=bytecode, capture_output=True, timeout=TIME_LIMIT_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise BackendError(f"iree-compile did not finish in {TIME_LIMIT_SECONDS} s") from None
        if finished.returncode:
            raise BackendError(_describe_failure(finished.returncode, finished.stderr))
        return output.read_bytes()


def _describe_failure(status: int, output: bytes) -> str:
    lines = output.decode(errors="replace").splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines
    verdict = "failed" if status == 1 else f"crashed (status {status})"
    return "\n".join([f"iree-compile {verdict}:", *(line[:400] for line in errors[:4])])
