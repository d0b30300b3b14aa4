"""The JSON of `.net` and `.shape` files: compressed or plain, in any Unicode encoding, comments allowed."""

import struct
from pathlib import Path
from typing import Any

import lzfse

from ....core.graph import InvalidModel
from ....core.graph.errors import blaming
from ....core.system.files import read_file
from ....core.system.limits import NESTING, NET_BYTES
from ....core.system.text import parse_json

PBZE = b"pbze"


def read_object(path: Path) -> dict[str, Any]:
    with blaming(path.name):
        data = read_file(path, NET_BYTES)
        try:
            document = parse_json(_decompress(data) if data.startswith(PBZE) else data)
        except ValueError as error:
            raise InvalidModel(f"not valid JSON: {error}") from None
        if not isinstance(document, dict):
            raise InvalidModel("not a JSON object")
        NESTING.check(_depth(document), "the JSON's nesting")
        return document


def _depth(document: Any) -> int:
    depth, level = 0, [document]
    while level:
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]
        depth += 1
    return depth


def _decompress(data: bytes) -> bytes:
    chunks, offset, total = [], 12, 0
    while offset < len(data):
        start = offset + 16
        raw_size, stored_size = _unpack(">QQ", data, offset)
        offset = start + stored_size
        total += raw_size
        if offset > len(data):
            raise InvalidModel("the pbze data is cut short")
        NET_BYTES.check(total, "its unpacked size")
        payload = data[start:offset]
        chunks.append(payload if raw_size == stored_size else _decompress_chunk(payload, raw_size))
    return b"".join(chunks)


def _decompress_chunk(payload: bytes, raw_size: int) -> bytes:
    # The library takes no limit, and grows its buffer for as long as the stream has not ended.
    if _declared_size(payload) == raw_size:
        try:
            chunk: bytes = lzfse.decompress(payload)
        except (lzfse.error, MemoryError):
            chunk = b""
        if len(chunk) == raw_size:
            return chunk
    raise InvalidModel("a pbze chunk is damaged")


def _declared_size(stream: bytes) -> int | None:
    """What the block headers of an LZFSE stream add up to, if they lead to its end mark."""
    offset = total = 0
    while (magic := stream[offset : offset + 4]) != b"bvx$":
        if magic == b"bvx-":
            (raw_size,) = _unpack("<I", stream, offset + 4)
            offset += 8 + raw_size
        elif magic == b"bvxn":
            raw_size, stored_size = _unpack("<II", stream, offset + 4)
            offset += 12 + stored_size
        elif magic == b"bvx2":
            raw_size, literals, matches, header = _unpack("<IQQI", stream, offset + 4)
            offset += max(header, 32) + (literals >> 20 & 0xFFFFF) + (matches >> 40 & 0xFFFFF)
        else:
            return None
        total += raw_size
    return total


def _unpack(layout: str, data: bytes, offset: int) -> tuple[int, ...]:
    if offset + struct.calcsize(layout) > len(data):
        raise InvalidModel("the pbze data is cut short")
    return struct.unpack_from(layout, data, offset)
