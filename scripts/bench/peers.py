"""What `benchmark.py` measures against: the peer runtimes, and stock IREE."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from iree.compiler import CompilerToolError, compile_str

import lowerdeck
from lowerdeck.core.targets import CompileOptions
from lowerdeck.pipelines.compile import initial_build
from lowerdeck.pipelines.iree.reflection import describe_artifact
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


def openvino(network: Path | bytes, inputs: Mapping[str, np.ndarray], threads: int) -> Callable[[], object]:
    """`network` is a TFLite file or an ONNX model. It would compute in bf16 where the CPU can."""
    import openvino as ov

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
    }
    # Pinning would hold this thread to one core, for the other contestants too.
    settings |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "ENABLE_CPU_PINNING": False}
    core = ov.Core()
    model = core.read_model(network)
    arrays = (
        inputs.values() if isinstance(network, Path) else (inputs[port.any_name] for port in model.inputs)
    )
    fed = [array.view(port.element_type.to_dtype()) for port, array in zip(model.inputs, arrays)]
    model.reshape({at: list(array.shape) for at, array in enumerate(fed)})
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    given, made = (
        [tensor.data for tensor in side] for side in (request.input_tensors, request.output_tensors)
    )
    # `infer` spends tens of microseconds in Python on sorting its arguments and results.
    infer = super(ov.InferRequest, request).infer

    def call() -> object:
        for buffer, array in zip(given, fed):
            buffer[...] = array
        infer({}, True, False)
        return [buffer.copy() for buffer in made]

    return call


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
