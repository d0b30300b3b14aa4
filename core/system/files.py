"""Reading a file within a limit, and writing one so that it is either whole or not there."""

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from ..graph.errors import InvalidInput, InvalidModel
from .limits import FILE_BYTES, Limit

PARTIAL_SUFFIX = ".partial"
_PIECE_BYTES = 16 << 20
# One set for each command under way: the files that it has read.
_inputs: list[set[str]] = []
# The files that the model being loaded is read from. Each thread may be loading its own.
_sources: ContextVar[set[Path]] = ContextVar("sources")


@contextmanager
def noting_sources() -> Iterator[set[Path]]:
    token = _sources.set(set())
    try:
        yield _sources.get()
    finally:
        _sources.reset(token)


def sha256_of(paths: Iterable[Path]) -> str:
    """That of one file. Of several, that of their own, sorted, one a line."""
    digests = []
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    listing = "".join(f"{digest}\n" for digest in sorted(digests))
    return digests[0] if len(digests) == 1 else hashlib.sha256(listing.encode()).hexdigest()


@contextmanager
def protecting_inputs() -> Iterator[None]:
    """Inside, no file that was read is written. A model may name files that its user never did."""
    _inputs.append(set())
    try:
        yield
    finally:
        _inputs.pop()


def _note_input(path: Path) -> None:
    _sources.get(set()).add(Path(os.path.realpath(path)))
    for read in _inputs:
        read.add(os.path.realpath(path))


def refuse_if_input(path: Path) -> None:
    if any(os.path.realpath(path) in read for read in _inputs):
        raise InvalidInput(f"{path} is an input of this command, and will not be overwritten")


def read_file(path: Path, limit: Limit = FILE_BYTES) -> bytes:
    """The caller names the file in errors, with `blaming`."""
    _note_input(path)
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            limit.check(size, f"its size, {size:,} bytes,")
            pieces = [file.read(size)]
            # A pipe tells no size, and a device may never end.
            while piece := file.read(_PIECE_BYTES if size != len(pieces[0]) else 1):
                pieces.append(piece)
                size += len(piece)
                limit.check(size, "its size")
            return b"".join(pieces)
    except OSError as error:
        raise InvalidInput(f"cannot read it: {error.strerror}") from None


def inside(folder: Path, name: str) -> Path:
    """The file that a model names, which may not lie outside the model's folder."""
    try:
        path = (folder / name).resolve()
        if not path.is_relative_to(folder.resolve()):
            advice = "; copy the model with `cp -rL`" if (folder / name).is_symlink() else ""
            raise InvalidModel(f"the file name {name!r} leads out of the model's folder{advice}")
        if path.exists() and not path.is_file():
            raise InvalidModel(f"{name!r} is not a file")
    except (OSError, ValueError, RuntimeError) as error:
        raise InvalidModel(f"{name!r} is not a usable file name: {error}") from None
    _note_input(path)
    return path


def write_atomically(path: Path, *pieces: bytes | memoryview) -> None:
    try:
        if path.exists() and not path.is_file():
            # A device or a pipe, such as /dev/stdout, must not be replaced.
            with path.open("wb") as file:
                file.writelines(pieces)
            return
        refuse_if_input(path)
        destination = Path(os.path.realpath(path))
        partial = destination.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
        try:
            with partial.open("xb") as file:
                if destination.exists():
                    shutil.copymode(destination, partial)
                file.writelines(pieces)
                file.flush()
                # Some file systems only now find that the disk is full.
                os.fsync(file.fileno())
            os.replace(partial, destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"cannot make the folder {path}: {error.strerror}") from None
