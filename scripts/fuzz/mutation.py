"""Changes to a file that keep most of its form, so that they get past the first checks."""

import re
from random import Random

_TOKEN = re.compile(rb'"[^"\n]{0,80}"|[\w.+-]+')
_ODD_VALUES = (
    b"0 1 2 3 5 -1 -2 7 255 65536 2147483647 2147483648 -2147483649 18446744073709551616 "
    b'0.5 1e39 1e999 NaN true null "" "x" "a,b" "../x" "\\u0000" "\\ud800" '
    b'[] [1] [[1]] [-1,0] ["x"] [null] [{}] {} {"a":1}'
).split()
_ODD_NUMBERS = (0, 1, 2, 4, 8, 0x7F, 0xFF, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1)


def mutated(data: bytes, random: Random) -> bytes:
    is_text = b"\0" not in data[:256] and not data.startswith(b"PK")
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        data = _as_text(data, random) if is_text else _as_binary(data, random)
    return data


def _as_text(data: bytes, random: Random) -> bytes:
    one, other = (_TOKEN.search(data, _token_start(data, random)) for _ in range(2))
    if not one or not other:
        return _as_binary(data, random)
    start, end = one.span()
    choice = random.random()
    if choice < 0.15:
        # Leave out a field or an item.
        start, end = max(data.rfind(b",", 0, start), 0), max(data.find(b",", end), end)
        return data[:start] + data[end:]
    if choice < 0.85 and (
        field := re.compile(rb"\s*:\s*(\[[^\[\]]*\]|\"[^\"]*\"|[\w.+-]+)").match(data, end)
    ):
        start, end = field.span(1)
    return data[:start] + (other[0] if random.random() < 0.4 else random.choice(_ODD_VALUES)) + data[end:]


def _token_start(data: bytes, random: Random) -> int:
    at = random.randrange(len(data) + 1)
    return max(data.rfind(mark, 0, at) for mark in (b",", b"{", b"[")) + 1


def _as_binary(data: bytes, random: Random) -> bytes:
    # Tables and headers tend to stand at the start.
    at = random.randrange(min(len(data), random.choice((64, 512, 1 << 30))) + 1)
    choice = random.random()
    if choice < 0.05:
        return data[:at]
    if choice < 0.5:
        return data[:at] + random.randbytes(1) + data[at + 1 :]
    width = random.choice((1, 2, 4, 8))
    at -= at % width
    old = int.from_bytes(data[at : at + width], "little")
    number = random.choice((*_ODD_NUMBERS, old + 1, old - 1, old + 4, old - 4, 2 * old)) % 256**width
    return data[:at] + number.to_bytes(width, "little") + data[at + width :]
