"""Running an artifact."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import iree.runtime as iree
import numpy as np

from ..graph import BackendError, InvalidInput, TensorSpec
from ..graph.arrays import fit_inputs
from . import transfers
from .artifact import Artifact, read_artifact
from .devices import device_for, open_device, usable_cores, vm_instance
from .host_call import HostCall

# A thread pays for its waking only with about this many multiply-adds to do.
_WORK_PER_THREAD = 25_000_000
_MOST_DEFAULT_THREADS = 8
_DEVICE_ERRORS = (RuntimeError, ValueError, IndexError, MemoryError)


class Session:
    """An artifact loaded on a device. Calls from several threads take turns.

    `threads` is for CPU targets; by default it suits the size of the graph.
    """

    def __init__(self, artifact: Artifact | str | os.PathLike[str], threads: int | None = None) -> None:
        if not isinstance(artifact, Artifact):
            artifact = read_artifact(Path(artifact))
        if threads is not None and threads < 1:
            raise InvalidInput(f"threads must be at least 1, not {threads}")
        self._module, self._signature, self._target = artifact._module, artifact._signature, artifact.target
        self._threads = threads or _default_threads(artifact._build["multiply_adds"])
        self._found = device_for(self._target)
        self._device = open_device(self._found, self._threads)
        self._main = self._module.lookup_function("main")
        self._lock = threading.Lock()
        self.reset()

        self._on_host = self._found.kind == "cpu"
        self._host = HostCall(self._device, self._signature) if self._on_host else None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    @property
    def target(self) -> str:
        return self._target

    def reset(self) -> None:
        """Give the graph's variables their initial values again."""
        with self._lock:
            try:
                hal = iree.create_hal_module(vm_instance(), self._device)
                self._context = iree.VmContext(vm_instance(), [hal, self._module])
            except _DEVICE_ERRORS as error:
                raise BackendError(f"{self._found.name} cannot load the artifact: {error}") from None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The results, as plain arrays that outlive the session."""
        with self._lock:
            try:
                if self._host:
                    return self._host.run(self._context, self._main, inputs)
                results = iree.VmVariantList(len(self.outputs))
                self._context.invoke(self._main, self._arguments(inputs), results)
                return {
                    spec.name: transfers.download(
                        self._device, spec, results.get_as_object(at, iree.HalBufferView)
                    )
                    for at, spec in enumerate(self.outputs)
                }
            except _DEVICE_ERRORS as error:
                raise BackendError(f"{self._found.name} failed: {error}") from None

    def _arguments(self, inputs: Mapping[str, Any]) -> iree.VmVariantList:
        arrays = fit_inputs(self.inputs, inputs).values()
        return transfers.argument_list(
            [transfers.upload(self._device, *pair) for pair in zip(self.inputs, arrays)]
        )

    def _without_transfers(self, inputs: Mapping[str, Any]) -> Callable[[], None]:
        """A call with its inputs already on the device and its results left there, for timing."""
        arguments, results = self._arguments(inputs), iree.VmVariantList(len(self.outputs))
        return lambda: self._context.invoke(self._main, arguments, results)


def _default_threads(multiply_adds: int) -> int:
    return max(1, min(usable_cores(), _MOST_DEFAULT_THREADS, multiply_adds // _WORK_PER_THREAD))
