"""Text from files: in any Unicode encoding on the way in, and never a terminal's codes on the way out."""

import json
import re
from typing import Any

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_STRING = r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)'
_COMMENT = re.compile(rf"({_STRING})|//[^\n\r]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])", re.DOTALL)


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n")


def decode(data: bytes, errors: str = "strict") -> str:
    """UTF-8, -16 or -32, with or without a byte-order mark."""
    return data.decode(json.detect_encoding(data), errors)


def parse_json(data: bytes) -> Any:
    """Comments and trailing commas are allowed. Raises ValueError."""
    text = decode(data)
    try:
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            return json.loads(_TRAILING_COMMA.sub(_blanked, _COMMENT.sub(_blanked, text)))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _blanked(match: re.Match[str]) -> str:
    """Strings stay. The rest turns to spaces, so that an error still names the right line and column."""
    return match[1] or re.sub(r"[^\n]", " ", match[0])
