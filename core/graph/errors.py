"""Every error that a user's input can cause, with the exit status that it earns."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that a user's input can cause."""

    exit_status = 2


class InvalidModel(Error):
    """The file is damaged, or its graph breaks a rule of its format."""


class InvalidInput(Error):
    """An array, a name, a path or an option does not fit."""


class UndefinedResult(Error):
    """The inputs break a requirement of the graph, so no result is the right one."""


class Unsupported(Error):
    """The model is valid, but lowerdeck cannot run it."""

    exit_status = 3


class NoDevice(Error):
    """This machine has no device that runs the target."""

    exit_status = 3


class BackendError(Error):
    """The compiler or the device failed."""

    exit_status = 4


@contextmanager
def blaming(culprit: object) -> Iterator[None]:
    """Put the file or op at fault in front of any error raised inside, so that rules need not know it."""
    try:
        yield
    except Error as error:
        if not str(error).startswith(f"{culprit}: "):
            error.args = (f"{culprit}: {error}",)
        raise
