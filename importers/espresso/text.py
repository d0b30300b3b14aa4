"""The JSON of `.net` and `.shape` files: compressed or plain, in any Unicode encoding, comments allowed."""

import json
import re
import struct
from pathlib import Path
from typing import Any

import lzfse

from ...graph import InvalidInput, InvalidModel, Unsupported, errors
from .limits import MAX_TEXT_BYTES

PBZE = b"pbze"
_STRING = r'"(?:[^"\\]|\\.)*+(?:"|\\?\Z)'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])", re.DOTALL)


def read_bytes(path: Path, limit: int | None = None) -> bytes:
    try:
        if limit is not None and path.stat().st_size > limit:
            raise Unsupported(f"{path.name} is larger than {limit} bytes")
        return path.read_bytes()
    except OSError as error:
        raise InvalidInput(f"cannot read {path.name}: {error.strerror}") from None


def read_object(path: Path) -> dict[str, Any]:
    data = read_bytes(path, MAX_TEXT_BYTES)
    with errors.blaming(path.name):
        document = _parse(_decompress(data) if data.startswith(PBZE) else data)
        if not isinstance(document, dict):
            raise InvalidModel("not a JSON object")
        return document


def decode(data: bytes, errors: str = "strict") -> str:
    return data.decode(json.detect_encoding(data), errors)


def _parse(data: bytes) -> Any:
    try:
        text = decode(data)
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            return json.loads(_TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text)))
    except ValueError as error:
        raise InvalidModel(f"not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidModel("the JSON is nested too deeply") from None


def _blanked(match: re.Match[str]) -> str:
    """Strings stay. The rest turns to spaces, so that an error still names the right line and column."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])


def _decompress(data: bytes) -> bytes:
    chunks, offset, total = [], 12, 0
    while offset < len(data):
        start = offset + 16
        raw_size, stored_size = _unpack(">QQ", data, offset)
        offset = start + stored_size
        total += raw_size
        if offset > len(data):
            raise InvalidModel("the pbze data is cut short")
        if total > MAX_TEXT_BYTES:
            raise Unsupported(f"the pbze data unpacks to more than {MAX_TEXT_BYTES} bytes")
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
