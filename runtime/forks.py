"""What `fork` does to sessions. The child gets their memory, but neither their threads nor their GPUs."""

import os
import threading
import time
import weakref

from .devices import forget_devices
from .instance import Instance

# A fork waits for calls in other threads, so that the child gets whole variables. One may never end.
_PATIENCE_SECONDS = 2.0

# A plain set, since a copy of it is atomic and a WeakSet may not change while it is read.
_instances: set[weakref.ref[Instance]] = set()
_forking = threading.local()


def follow_forks(instance: Instance) -> None:
    _instances.add(weakref.ref(instance, _instances.discard))


def _living() -> list[Instance]:
    return [instance for reference in _instances.copy() if (instance := reference())]


def _pause_instances() -> None:
    _forking.paused = []
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for instance in _living():
        if instance.on_host and instance.lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _forking.paused.append(instance)


def _resume_in_parent() -> None:
    while _forking.paused:
        _forking.paused.pop().lock.release()


def _resume_in_child() -> None:
    forget_devices()
    for instance in _living():
        instance.inherit(was_idle=instance in _forking.paused)
    _forking.paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_instances, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
