"""The syntax of flatc's JSON: bare or quoted keys, comments, trailing commas, hexadecimal numbers.

Every scalar comes back as text, because flatc lets any of them be quoted and only the schema knows its type.
"""

import json
import re
from typing import Any, NoReturn

import numpy as np

from ....core.graph import InvalidModel
from ....core.system.limits import NESTING
from ....core.system.text import decode

_GAP = re.compile(r"(?:\s++|//[^\n\r]*+|/\*.*?\*/)*+", re.DOTALL)
_TOKEN = re.compile(
    _GAP.pattern + r"""([{}\[\]:,]|[\w.+-]++|"(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'|\Z)""", re.DOTALL
)
# Nearly all of a large file is lists of plain integers, which numpy reads in one call.
_INTEGERS = re.compile(r"((?:\s*+-?\d{1,18}+\s*+,)*+\s*+-?\d{1,18}+)\s*+,?\s*+\]", re.ASCII)
_ESCAPE = re.compile(rb"\\(?:x(\w\w)|((?:u\w{4})(?:\\u\w{4})*)|(.))", re.DOTALL)
_ESCAPED = dict(zip(b"ntrbf\"'\\/", b"\n\t\r\b\f\"'\\/"))


def decode_text(content: bytes, errors: str = "strict") -> str:
    try:
        return decode(content, errors)
    except UnicodeDecodeError as error:
        raise InvalidModel(f"byte {error.start} is not valid {error.encoding} text") from None


def parse(text: str) -> Any:
    """Dicts, lists, int64 arrays, strings, and None for `null`."""
    parser = _Parser(text)
    value = parser.value(parser.next(), 0)
    if token := parser.next():
        parser.unexpected(token, "the end of the file")
    return value


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.position = 0
        self.most_levels = NESTING.value

    def next(self) -> str:
        match = _TOKEN.match(self.text, self.position)
        if match is None:
            self.position = _GAP.match(self.text, self.position).end()  # type: ignore[union-attr]
            self.fail(f"cannot read {self.text[self.position : self.position + 20]!r}")
        self.position = match.end()
        return match[1]

    def value(self, token: str, depth: int) -> Any:
        if depth > self.most_levels:
            self.fail(f"nested beyond {NESTING}")
        if token == "{":
            return self.table(depth + 1)
        if token == "[":
            return self.vector(depth + 1)
        return None if token == "null" else self.scalar(token, "a value")

    def table(self, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        token = self.next()
        while token != "}":
            key = self.scalar(token, "a key")
            if key in fields:
                self.fail(f"the key {key!r} is repeated")
            if (token := self.next()) != ":":
                self.unexpected(token, "':'")
            fields[key] = self.value(self.next(), depth)
            token = self.after_item("}")
        return fields

    def vector(self, depth: int) -> Any:
        if integers := _INTEGERS.match(self.text, self.position):
            self.position = integers.end()
            return np.fromstring(integers[1], np.int64, sep=",")
        items = []
        token = self.next()
        while token != "]":
            items.append(self.value(token, depth))
            token = self.after_item("]")
        return items

    def after_item(self, closer: str) -> str:
        token = self.next()
        if token == ",":
            return self.next()
        if token != closer:
            self.unexpected(token, f"',' or '{closer}'")
        return token

    def scalar(self, token: str, wanted: str) -> str:
        if token in "{}[]:,":
            self.unexpected(token, wanted)
        if token[0] not in "\"'":
            return token
        if "\\" not in token:
            return token[1:-1]
        try:
            return _ESCAPE.sub(_unescaped, token[1:-1].encode()).decode(errors="backslashreplace")
        except (KeyError, ValueError):
            self.fail(f"bad escape in the string {token[:60]!r}")

    def unexpected(self, token: str, wanted: str) -> NoReturn:
        actual = repr(token[:40]) if token else "the end of the file (is it cut short?)"
        self.fail(f"expected {wanted}, found {actual}")

    def fail(self, cause: str) -> NoReturn:
        line = self.text.count("\n", 0, self.position) + 1
        raise InvalidModel(f"not valid JSON: line {line}: {cause}")


def _unescaped(match: re.Match[bytes]) -> bytes:
    byte, code_units, letter = match.groups()
    if byte:
        return bytes([int(byte, 16)])
    if code_units:
        return str(json.loads(b'"\\' + code_units + b'"')).encode()
    return bytes([_ESCAPED[letter[0]]])
