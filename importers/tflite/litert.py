"""Runs LiteRT's interpreter. Its native code can abort on a damaged file, so it gets a process of its own."""

import pickle
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...core.graph import Error, Shape
from ...core.system.processes import tool_sandbox


class Refused(Error):
    """LiteRT cannot prepare or run the model. The message is its reason."""


class Outcome(NamedTuple):
    # Of every tensor of every subgraph, by their numbers.
    shapes: list[dict[int, Shape]]
    # For each call, the tensors that were asked for.
    values: list[dict[int, np.ndarray]]


def interpret(
    content: bytes,
    calls: Sequence[Mapping[int, np.ndarray]] = (),
    wanted: Sequence[int] = (),
    *,
    kernels: str = "BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    signature: str | None = None,
    subgraph: int = 0,
) -> Outcome:
    """Prepares the first subgraph, or that of `signature`, and makes `calls`. Keys number tensors."""
    request = (content, [dict(call) for call in calls], list(wanted), kernels, signature, subgraph)
    with tool_sandbox() as sandbox:
        answer = sandbox.folder / "answer"
        command = [sys.executable, "-P", str(Path(__file__).with_name("litert_process.py")), str(answer)]
        done = sandbox.run("LiteRT", command, pickle.dumps(request))
        if done.returncode:
            last = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
            raise Refused(f"it ended with status {done.returncode}. {last[:300]}".strip())
        outcome: Any = pickle.loads(answer.read_bytes())
    if isinstance(outcome, str):
        raise Refused(
            re.sub(r"\S+\.(cc|h):\d+ ", "", " ".join(outcome.split())).replace("Node n", " Node n")[:400]
        )
    return Outcome(*outcome)
