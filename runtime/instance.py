"""An artifact's module, loaded on a device, with its variables. `Session` is its public face."""

import threading
from contextlib import suppress

import iree.runtime as iree

from ..core.graph import BackendError, InvalidInput
from ..core.graph.signature import DESTINATION_ENTRY, RECORDING_ENTRY, VARIABLES_ENTRY
from .artifact import ArtifactParts
from .calls.gpu import GpuCall
from .calls.host import HostCall
from .calls.recorded import RecordedCall
from .calls.threaded_context import ThreadedContext
from .calls.transfers import DEVICE_ERRORS, Queue
from .devices import Device, context_of, immortal, open_device, vm_instance


class Instance:
    """Hold `lock` to call a method, or to use `context` or `call`."""

    call: HostCall | GpuCall | RecordedCall

    def __init__(self, parts: ArtifactParts, device: Device, threads: int) -> None:
        self._module, self.signature, self.build = parts.module, parts.signature, parts.build
        self.device, self.threads, self.on_host = device, threads, device.backend == "cpu"
        self.main = parts.module.lookup_function("main")
        self._record = parts.module.lookup_function(RECORDING_ENTRY.format(device.backend))
        self.is_recorded = self._record is not None
        self.lock = threading.Lock()
        # A fork closes the device again.
        self.is_open = False
        # Whether a call was made since the variables last had their initial values.
        self.has_run = False

    def __del__(self) -> None:
        """CUDA frees buffers and code only in their context, and this may be any thread."""
        if self.is_open and self.device.backend == "cuda":
            with suppress(BackendError), self.scope:
                del self.call, self.context

    def restart(self) -> None:
        """Open the device if need be, and give the variables their initial values."""
        if not self.is_open:
            self.hal_device = open_device(self.device, self.threads, self, self.is_recorded)
            self.scope = context_of(self.device)
        with self.scope:
            if self.is_open and isinstance(self.call, RecordedCall):
                try:
                    self.call.reset()
                except DEVICE_ERRORS as error:
                    raise self.failure(error) from None
            else:
                self._load()
            if not self.is_open:
                self.call = self._new_call()
        self.is_open, self.has_run = True, False

    def _load(self) -> None:
        try:
            hal = iree.create_hal_module(vm_instance(), self.hal_device)
            context = ThreadedContext if self.on_host and self.threads > 1 else iree.VmContext
            self.context = context(vm_instance(), [hal, self._module])
        except DEVICE_ERRORS as error:
            raise BackendError(
                f"{self.device.name} cannot load the artifact: {error}{self.device.memory_hint(error)}"
            ) from None

    def _new_call(self) -> HostCall | GpuCall | RecordedCall:
        lookup, backend = self._module.lookup_function, self.device.backend
        try:
            if self.on_host:
                return HostCall(self.hal_device, self.signature, lookup(DESTINATION_ENTRY))
            queue = Queue(self.hal_device, backend)
            if self._record is None:
                return GpuCall(queue, self.scope, self.signature)
            variables = lookup(VARIABLES_ENTRY.format(backend))
            return RecordedCall(queue, self.scope, self.signature, self.context, self._record, variables)
        except DEVICE_ERRORS as error:
            raise BackendError(
                f"{self.device.name} has no room for a call: {error}{self.device.memory_hint(error)}"
            ) from None

    def inherit(self, was_idle: bool) -> None:
        """In the child of a fork. Only an idle instance without threads of its own goes on as it is."""
        self.lock = threading.Lock()
        if not (was_idle and self.threads == 1):
            # Freeing these could wait for threads that are gone, or free memory on the parent's GPU.
            immortal(dict(vars(self)))
            self.is_open = False

    def reopen(self) -> None:
        """After a fork has closed it."""
        if self.build.has_variables and self.has_run:
            raise InvalidInput(
                "this session's variables did not survive the fork; call reset() to start from their initial "
                "values, or fork an idle CPU session with threads=1, which keeps them"
            )
        self.restart()

    def failure(self, error: Exception) -> BackendError:
        return BackendError(f"{self.device.name} failed: {error}{self.device.memory_hint(error)}")
