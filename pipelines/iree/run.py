"""Running `iree-compile`. It can crash or hang, so it gets a process of its own and a time limit."""

import sys
from collections.abc import Sequence

from iree.compiler.tools.binaries import find_tool

from ...core.graph import BackendError
from ...core.system.processes import workplace
from ...core.system.text import printable
from . import patching as finishing

COMMON_FLAGS = (
    "--iree-input-type=none",
    # Weights are already folded and packed; IREE would start a second compiler to look for more.
    "--iree-opt-const-eval=false",
    "--iree-opt-const-expr-hoisting=false",
    "--iree-vm-bytecode-module-strip-source-map",
    "--mlir-print-op-on-diagnostic=false",
)


def run_iree(bytecode: bytes, flags: Sequence[str], shows_output: bool = False, entries: int = 1) -> bytes:
    """`entries` is how many copies of the graph the module has, all of which IREE counts dispatches in."""
    with workplace() as place:
        output = place.folder / "module.vmfb"
        statistics = place.folder / "statistics.json"
        own_flags = [*COMMON_FLAGS, *finishing.counting_flags(statistics)]
        command = [find_tool("iree-compile"), "-", "-o", str(output), *own_flags, *flags]
        finished = place.run("iree-compile", command, bytecode)
        if shows_output:
            sys.stderr.write(printable((finished.stdout + finished.stderr).decode(errors="replace")))
        if finished.returncode:
            raise BackendError(_describe_failure(finished.returncode, finished.stderr))
        if not output.exists():
            raise BackendError("iree-compile wrote no module")
        count = finishing.read_count(statistics)
        return finishing.finish(output.read_bytes(), count and count // entries)


def _describe_failure(status: int, output: bytes) -> str:
    lines = output.decode(errors="replace").splitlines()
    errors = [line for line in lines if "error" in line.lower()] or lines
    verdict = "failed" if status == 1 else f"crashed (status {status})"
    return "\n".join([f"iree-compile {verdict}:", *(line[:400] for line in errors[:4])])
