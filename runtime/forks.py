"""What `fork` does to sessions. The child gets their memory, but neither their threads nor their GPUs."""

import os
import threading
import time
import weakref
from typing import TYPE_CHECKING

from .devices import forget_devices

if TYPE_CHECKING:
    from .session import Session

# A fork waits for calls in other threads, so that the child gets whole variables. One may never end.
_PATIENCE_SECONDS = 2.0

# A plain set, since a copy of it is atomic and a WeakSet may not change while it is read.
_sessions: set["weakref.ref[Session]"] = set()
_forking = threading.local()


def follow_forks(session: "Session") -> None:
    _sessions.add(weakref.ref(session, _sessions.discard))


def _living() -> list["Session"]:
    return [session for reference in _sessions.copy() if (session := reference())]


def _pause_sessions() -> None:
    _forking.paused = []
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for session in _living():
        if session._on_host and session._lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
            _forking.paused.append(session)


def _resume_in_parent() -> None:
    while _forking.paused:
        _forking.paused.pop()._lock.release()


def _resume_in_child() -> None:
    forget_devices()
    for session in _living():
        session._inherit(was_idle=session in _forking.paused)
    _forking.paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_pause_sessions, after_in_parent=_resume_in_parent, after_in_child=_resume_in_child
    )
