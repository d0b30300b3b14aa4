"""What `benchmark.py` measures against: the peer runtimes, stock IREE, and the core's own limit."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from iree.compiler import CompilerToolError, compile_str
from iree.compiler.dialects import func

import lowerdeck
from lowerdeck._bench.timing import measure
from lowerdeck.core.graph import DType, Signature, TensorSpec
from lowerdeck.core.targets import CompileOptions
from lowerdeck.importers.writer.module import main_function, new_module
from lowerdeck.pipelines.compile import initial_build, kernel_isa
from lowerdeck.pipelines.cpu.frame import Buffer
from lowerdeck.pipelines.ir.control import fold
from lowerdeck.pipelines.ir.executables import Executable, Executables
from lowerdeck.pipelines.iree.flags import iree_flags
from lowerdeck.pipelines.iree.reflection import describe_artifact
from lowerdeck.pipelines.iree.run import run_iree
from lowerdeck.runtime.devices import devices_of

_HOST = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
]
_O3, _TILING = "--iree-opt-level=O3", "--iree-opt-data-tiling"
_IM2COL = "--iree-global-opt-use-im2col-for-convs"
# No one set is best on every model, so each is timed and the fastest counts.
_STOCK_FLAGS = {
    "stock IREE, O3": [_O3],
    "stock IREE, O3 and im2col": [_O3, _IM2COL],
    "stock IREE, O3 and data tiling": [_O3, _TILING],
    "stock IREE, O3, data tiling and im2col": [_O3, _TILING, _IM2COL],
}


def litert(path: Path, inputs: Mapping[str, np.ndarray], threads: int) -> Callable[[], object]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    # TOSA stores a uint8 tensor as int8 with the same bits.
    fed = [(d["index"], a.view(d["dtype"])) for d, a in zip(interpreter.get_input_details(), inputs.values())]
    outputs = [details["index"] for details in interpreter.get_output_details()]

    def call() -> object:
        for index, array in fed:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return call


def onnx_runtime(network: bytes, inputs: Mapping[str, np.ndarray], threads: int) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(network, options, providers=["CPUExecutionProvider"])
    fed = {wanted.name: inputs[wanted.name] for wanted in session.get_inputs()}
    return lambda: session.run(None, fed)


def stock_iree(model: lowerdeck.Model, threads: int) -> dict[str, tuple[lowerdeck.Session, float]]:
    """For each set of flags that compiles the imported MLIR: a session, and the seconds that it took.

    The session is ours, so that a call costs stock IREE no more than it costs us.
    """
    module = model._emit()
    with module.context:
        describe_artifact(
            module, initial_build(module, devices_of("cpu")[0].target, CompileOptions(kernels=False))
        )
    module.operation.write_bytecode(bytecode := io.BytesIO())
    compiled = {}
    for name, flags in _STOCK_FLAGS.items():
        start = time.perf_counter()
        try:
            content = compile_str(bytecode.getvalue(), input_type="tosa", extra_args=[*_HOST, *flags])
        except CompilerToolError:
            print(f"{name} does not compile {model._path}", file=sys.stderr)
            continue
        compiled[name] = lowerdeck.Session(lowerdeck.Artifact(content), threads), time.perf_counter() - start
    return compiled


def fma_peak() -> float:
    """GMAC/s of one core in a loop of nothing but independent f32 multiply-adds."""
    target, options = devices_of("cpu")[0].target, CompileOptions()
    isa = kernel_isa(target, options)
    if isa is None:
        return float("nan")
    rounds, sums, lanes = 200_000, 12, isa.lanes
    spec = TensorSpec("x", (sums * lanes,), DType.FP32)
    with new_module() as module:
        with main_function(Signature((spec,), (spec,))) as (argument,):
            kernel, memref = Executable(Executables(), "peak"), f"memref<{sums * lanes}xf32>"
            with kernel.body:
                source, result = (
                    Buffer(kernel.view(kernel.bind(t), memref), "f32") for t in (argument, spec.type)
                )
                first = [source.load(at * lanes, lanes) for at in range(sums)]
                totals = fold(
                    0, rounds, first, lambda _, carried: [first[0].fma(first[1], c) for c in carried]
                )
                for at, total in enumerate(totals):
                    result.store(total, at * lanes)
            func.return_(list(kernel.dispatch([1]).values()))
        describe_artifact(module, initial_build(module, target, options))
    session = lowerdeck.Session(lowerdeck.Artifact(run_iree(module, iree_flags(target, options))), 1)
    inputs = {"x": np.ones(spec.shape, np.float32)}
    return rounds * sums * lanes / measure({"peak": lambda: session.run(inputs)}, 0.5)["peak"].best / 1e9


_RUN_OURS = """
import lowerdeck
session = lowerdeck.Session(sys.argv[1], threads=1)
for _ in range(20):
    session.run({spec.name: np.zeros(spec.shape, spec.dtype) for spec in session.inputs})
"""
_RUN_LITERT = """
from ai_edge_litert.interpreter import Interpreter
interpreter = Interpreter(sys.argv[1], num_threads=1)
interpreter.allocate_tensors()
for _ in range(20):
    for details in interpreter.get_input_details():
        interpreter.set_tensor(details["index"], np.zeros(details["shape"], details["dtype"]))
    interpreter.invoke()
"""


def peak_memory(artifact: lowerdeck.Artifact, tflite: Path) -> tuple[int, int]:
    """The most resident bytes of a fresh process that runs each. Linux only."""

    def peak(program: str, path: Path) -> int:
        whole = f"import sys, numpy as np\n{program}\nprint(open('/proc/self/status').read())"
        status = subprocess.run(
            [sys.executable, "-c", whole, path], capture_output=True, text=True, check=True
        )
        return int(status.stdout.partition("VmHWM:")[2].split()[0]) * 1024

    with tempfile.TemporaryDirectory() as folder:
        artifact.save(Path(folder, "model.vmfb"))
        return peak(_RUN_OURS, Path(folder, "model.vmfb")), peak(_RUN_LITERT, tflite)
