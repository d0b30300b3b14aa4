"""The number of dispatches, which only IREE knows, and only after the reflection strings are written.

So they hold a blank, which is filled in the finished file. A second run of IREE would slow every compile.
"""

import io
import json
import struct
import zipfile
import zlib
from pathlib import Path

BLANK = -999_999_999
_ENTRY = b'"dispatches": %-10d'
# Where a zip archive keeps the checksum of an entry: in its header, and again in the directory.
_HEADER_CHECKSUM, _DIRECTORY_CHECKSUM = 14, 16


def counting_flags(statistics: Path) -> list[str]:
    return [
        "--iree-scheduling-dump-statistics-format=json",
        f"--iree-scheduling-dump-statistics-file={statistics}",
    ]


def read_count(statistics: Path) -> int | None:
    """None where IREE started after scheduling, or a user's flag sent the figures elsewhere."""
    try:
        return int(json.loads(statistics.read_text())["stream-aggregate"]["execution"]["dispatch-count"])
    except (OSError, ValueError, LookupError):
        return None


def fill_in(artifact: bytes, count: int | None) -> bytes:
    blank = _ENTRY % BLANK
    filled = b'"dispatches": null'.ljust(len(blank)) if count is None else _ENTRY % count
    patched = bytearray(artifact.replace(blank, filled, 1))
    if patched.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(artifact)) as archive:
            checksum = zlib.crc32(archive.read(archive.infolist()[0]).replace(blank, filled, 1))
            for offset in (_HEADER_CHECKSUM, archive.start_dir + _DIRECTORY_CHECKSUM):
                struct.pack_into("<I", patched, offset, checksum)
    return bytes(patched)
