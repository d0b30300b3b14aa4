"""Writing a file so that it is either whole or not there."""

import os
import secrets
from pathlib import Path

from .errors import InvalidInput


def write_atomically(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file() and not path.is_dir():
            # A device or a pipe, such as /dev/stdout, must not be replaced.
            path.write_bytes(content)
            return
        destination = path.resolve()
        partial = destination.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            partial.write_bytes(content)
            os.replace(partial, destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
