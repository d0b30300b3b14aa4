"""Compiled artifacts on disk, keyed by everything that decides their bytes."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from iree.compiler import version as compiler_version

from ..graph import Error
from ..graph.files import write_atomically

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    chosen = os.environ.get("LOWERDECK_CACHE")
    if chosen:
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lowerdeck")


@cache
def _toolchain_digest() -> bytes:
    """The passes' source stands for lowerdeck's version, so a working copy never meets stale entries."""
    digest = hashlib.sha256(compiler_version.VERSION.encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


def cache_key(bytecode: bytes, settings: Iterable[str]) -> str:
    digest = hashlib.sha256(_toolchain_digest())
    digest.update(repr(list(settings)).encode())
    digest.update(bytecode)
    return digest.hexdigest()


def fetch(key: str) -> bytes | None:
    try:
        entry = (cache_folder() / f"{key}.entry").read_bytes()
    except OSError:
        return None
    checksum, artifact = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return artifact if hashlib.sha256(artifact).digest() == checksum else None


def store(key: str, artifact: bytes) -> None:
    # A cache that cannot be written costs time, and nothing else.
    with suppress(OSError, Error):
        cache_folder().mkdir(parents=True, exist_ok=True)
        write_atomically(cache_folder() / f"{key}.entry", hashlib.sha256(artifact).digest() + artifact)
