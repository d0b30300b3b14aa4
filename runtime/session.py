"""Running an artifact."""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import iree.runtime as iree
import numpy as np

from ..core.graph import BackendError, InvalidInput, TensorSpec
from ..core.graph.signature import DESTINATION_ENTRY
from .artifact import Artifact, parts_of, read_artifact
from .calls.device_arrays import DeviceArray, on_device
from .calls.gpu import GpuCall
from .calls.host import HostCall
from .calls.threaded_context import ThreadedContext
from .calls.transfers import DEVICE_ERRORS, argument_list
from .devices import device_for, immortal, open_device, usable_cores, vm_instance
from .forks import follow_forks

# A thread pays for its waking only with about this many multiply-adds to do.
_WORK_PER_THREAD = 25_000_000
_MOST_DEFAULT_THREADS = 8


class Session:
    """An artifact loaded on a device. Calls from several threads take turns.

    `threads` is for CPU targets; by default it suits the size of the graph. `device` is a kind, an id such
    as `cuda:1`, or a part of a name; by default it is the best that runs one of the artifact's targets.
    """

    def __init__(
        self,
        artifact: Artifact | str | os.PathLike[str],
        threads: int | None = None,
        *,
        device: str | None = None,
    ) -> None:
        if not isinstance(artifact, Artifact):
            artifact = read_artifact(Path(artifact))
        if threads is not None and threads < 1:
            raise InvalidInput(f"threads must be at least 1, not {threads}")
        parts = parts_of(artifact)
        self._module, self._signature, build = parts.module, parts.signature, parts.build
        self._threads = threads or _default_threads(build.multiply_adds)
        self._found = device_for(build.targets, device, build.longest_loop)
        self._main = self._module.lookup_function("main")
        self._on_host = self._found.backend == "cpu"
        self._had_choice = len(build.targets) > 1
        self._has_variables = build.has_variables
        self._lock = threading.Lock()
        # A fork takes the device away again.
        self._is_open = False
        # Since the variables last had their initial values.
        self._has_run = False
        follow_forks(self)
        self.reset()

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self._signature.outputs

    @property
    def target(self) -> str:
        """The one of the artifact's targets that runs."""
        return self._found.target.name

    @property
    def device(self) -> str:
        """Its id and name, such as `cuda:0 (NVIDIA H100)`."""
        return str(self._found)

    def reset(self) -> None:
        """Give the graph's variables their initial values again."""
        with self._lock:
            self._restart()

    def _restart(self) -> None:
        if not self._is_open:
            self._device = open_device(self._found, self._threads, self)
        try:
            hal = iree.create_hal_module(vm_instance(), self._device)
            context = ThreadedContext if self._on_host and self._threads > 1 else iree.VmContext
            self._context = context(vm_instance(), [hal, self._module])
        except DEVICE_ERRORS as error:
            raise BackendError(f"{self._found.name} cannot load the artifact: {error}") from None
        if not self._is_open:
            self._call = self._new_call()
        self._is_open, self._has_run = True, False

    def _new_call(self) -> HostCall | GpuCall:
        try:
            if self._on_host:
                return HostCall(
                    self._device, self._signature, self._module.lookup_function(DESTINATION_ENTRY)
                )
            return GpuCall(self._device, self._signature)
        except DEVICE_ERRORS as error:
            raise BackendError(
                f"{self._found.name} has no room for the inputs and results: {error}"
            ) from None

    def _inherit(self, was_idle: bool) -> None:
        """In the child of a fork. Only an idle session without threads of its own goes on as it is."""
        self._lock = threading.Lock()
        if not (was_idle and self._threads == 1):
            # Freeing these could wait for threads that are gone, or free memory on the parent's GPU.
            immortal(dict(vars(self)))
            self._is_open = False

    def _reopen(self) -> None:
        if self._has_variables and self._has_run:
            raise InvalidInput(
                "this session's variables did not survive the fork; call reset() to start from their initial "
                "values, or fork an idle CPU session with threads=1, which keeps them"
            )
        self._restart()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The results, as plain arrays that outlive the session."""
        with self._lock:
            if not self._is_open:
                self._reopen()
            self._has_run = True
            try:
                return self._call.run(self._context, self._main, inputs)
            except DEVICE_ERRORS as error:
                raise BackendError(f"{self._found.name} failed: {error}") from None

    def upload(self, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
        """The inputs on the device, for any number of calls to `run_on_device`."""
        if not self._is_open:
            with self._lock:
                if not self._is_open:
                    self._reopen()
        try:
            return on_device(self, inputs)
        except DEVICE_ERRORS as error:
            raise BackendError(f"{self._found.name} failed: {error}") from None

    def run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, DeviceArray]:
        """Like `run`, but the results stay on the device, and inputs already there are not copied."""
        arguments, results = self._arguments(inputs), iree.VmVariantList(len(self.outputs))
        with self._lock:
            self._has_run = True
            try:
                self._context.invoke(self._main, arguments, results)
            except DEVICE_ERRORS as error:
                raise BackendError(f"{self._found.name} failed: {error}") from None
        return {
            spec.name: DeviceArray(self, spec, results.get_as_object(at, iree.HalBufferView))
            for at, spec in enumerate(self.outputs)
        }

    def _arguments(self, inputs: Mapping[str, Any]) -> iree.VmVariantList:
        return argument_list([array._view for array in self.upload(inputs).values()])

    def _without_transfers(self, inputs: Mapping[str, Any]) -> Callable[[], None]:
        """A call with its inputs already on the device and its results left there, for timing."""
        arguments, results = self._arguments(inputs), iree.VmVariantList(len(self.outputs))
        self._has_run = True
        return lambda: self._context.invoke(self._main, arguments, results)


def _default_threads(multiply_adds: int) -> int:
    return max(1, min(usable_cores(), _MOST_DEFAULT_THREADS, multiply_adds // _WORK_PER_THREAD))
