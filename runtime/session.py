"""Running an artifact."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import iree.runtime as iree
import numpy as np

from ..graph import BackendError, InvalidInput, TensorSpec
from ..graph.arrays import check_values, fit_inputs, has_narrower_range
from . import transfers
from .artifact import Artifact, read_artifact
from .devices import device_for, open_device, usable_cores, vm_instance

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

        # What `run` needs is worked out here: on a small graph, each attribute it looks up shows.
        self._on_host = self._found.kind == "cpu"
        self._expected = [
            (s.name, s.shape, s.dtype, s if has_narrower_range(s) else None) for s in self.inputs
        ]
        self._returned = [(position, s.name, s.shape, s.dtype) for position, s in enumerate(self.outputs)]
        self._slots = [transfers.HostInput(self._device, spec) for spec in self.inputs if self._on_host]
        self._standing = None
        if self._on_host and not any(slot.is_large for slot in self._slots):
            self._standing = _argument_list([slot.view for slot in self._slots])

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
        arrays = self._as_they_are(inputs)
        if arrays is None:
            arrays = list(fit_inputs(self.inputs, inputs).values())
        results = iree.VmVariantList(len(self._returned))
        with self._lock:
            try:
                self._context.invoke(self._main, self._arguments(arrays), results)
                return self._read(results)
            except _DEVICE_ERRORS as error:
                raise BackendError(f"{self._found.name} failed: {error}") from None

    def _as_they_are(self, inputs: Mapping[str, Any]) -> list[np.ndarray] | None:
        """The arrays in order, if they need no fitting."""
        if type(inputs) is not dict or len(inputs) != len(self._expected):
            return None
        arrays = []
        for name, shape, dtype, restricted in self._expected:
            array = inputs.get(name)
            if type(array) is not np.ndarray or array.shape != shape or array.dtype != dtype:
                return None
            if restricted:
                check_values(restricted, array)
            arrays.append(array)
        return arrays

    def _arguments(self, arrays: list[np.ndarray]) -> iree.VmVariantList:
        if self._standing is not None:
            for slot, array in zip(self._slots, arrays):
                slot.array[...] = array
            return self._standing
        if self._on_host:
            return _argument_list([slot.offer(array) for slot, array in zip(self._slots, arrays)])
        return _argument_list([transfers.upload(self._device, *pair) for pair in zip(self.inputs, arrays)])

    def _read(self, results: iree.VmVariantList) -> dict[str, np.ndarray]:
        outputs = {}
        for position, name, shape, dtype in self._returned:
            view = results.get_as_object(position, iree.HalBufferView)
            if self._on_host:
                outputs[name] = view.map().asarray(shape, dtype).copy()
            else:
                outputs[name] = transfers.download(self._device, self.outputs[position], view)
        return outputs

    def _without_transfers(self, inputs: Mapping[str, Any]) -> Callable[[], None]:
        """A call with its inputs already on the device and its results left there, for timing."""
        arguments = self._arguments(list(fit_inputs(self.inputs, inputs).values()))
        return lambda: self._context.invoke(self._main, arguments, iree.VmVariantList(len(self._returned)))


def _argument_list(views: list[iree.HalBufferView]) -> iree.VmVariantList:
    arguments = iree.VmVariantList(len(views))
    for view in views:
        arguments.push_ref(view)
    return arguments


def _default_threads(multiply_adds: int) -> int:
    return max(1, min(usable_cores(), _MOST_DEFAULT_THREADS, multiply_adds // _WORK_PER_THREAD))
