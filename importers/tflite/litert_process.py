"""The other side of `litert.py`. It runs as a script, and imports nothing of lowerdeck."""

import os
import pickle
import sys
from pathlib import Path
from typing import Any


def _interpret(
    content: bytes,
    calls: list[dict[int, Any]],
    wanted: list[int],
    kernels: str,
    signature: str | None,
    subgraph: int,
) -> tuple[list[Any], list[Any]]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=content,
        num_threads=1,
        experimental_op_resolver_type=OpResolverType[kernels],
        experimental_preserve_all_tensors=bool(wanted) and kernels != "AUTO",
    )
    runner = interpreter.get_signature_runner(signature) if subgraph else None
    values: list[Any] = []
    for call in calls:
        if runner:
            runner(**{name: call[entry["index"]] for name, entry in runner.get_input_details().items()})
        else:
            _invoke(interpreter, call, is_first=not values)
        values.append({index: interpreter.get_tensor(index, subgraph) for index in wanted})
    if not calls:
        interpreter.allocate_tensors()
    shapes = [
        {entry["index"]: tuple(entry["shape"].tolist()) for entry in interpreter.get_tensor_details(index)}
        for index in range(interpreter.num_subgraphs())
    ]
    return shapes, values


def _invoke(interpreter: Any, inputs: dict[int, Any], is_first: bool) -> None:
    if is_first:
        for index, array in inputs.items():
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
    for index, array in inputs.items():
        interpreter.set_tensor(index, array)
    interpreter.invoke()


def _answer(request: tuple[Any, ...]) -> Any:
    try:
        return _interpret(*request)
    except (RuntimeError, ValueError) as error:
        return str(error)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(_answer(pickle.load(sys.stdin.buffer))))
    # An orderly exit would take a tenth of this process's time.
    os._exit(0)
