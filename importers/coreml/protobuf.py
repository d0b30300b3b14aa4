"""Just enough of the protobuf wire format to read a model's description without its schema's classes."""

from collections import defaultdict

from ...core.graph import InvalidModel

_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Message:
    def __init__(self, data: bytes) -> None:
        self._fields: dict[int, list[int | bytes]] = defaultdict(list)
        offset = 0
        while offset < len(data):
            tag, offset = read_varint(data, offset)
            number, wire_type = tag >> 3, tag & 7
            if wire_type == _VARINT:
                value, offset = read_varint(data, offset)
                self._fields[number].append(value)
                continue
            size, offset = (
                read_varint(data, offset)
                if wire_type == _BYTES
                else (_FIXED_WIDTHS.get(wire_type, -1), offset)
            )
            if not 0 <= size <= len(data) - offset:
                raise InvalidModel("the model description is damaged")
            self._fields[number].append(data[offset : offset + size])
            offset += size

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def messages(self, number: int) -> list["Message"]:
        return [Message(value) for value in self._blobs(number)]

    def message(self, number: int) -> "Message":
        return Message(b"".join(self._blobs(number)))

    def text(self, number: int) -> str:
        return b"".join(self._blobs(number)[-1:]).decode("utf-8", "replace")

    def integer(self, number: int) -> int:
        return [0, *self.integers(number)][-1]

    def integers(self, number: int) -> list[int]:
        """A repeated field, packed or not."""
        values = []
        for stored in self._fields.get(number, ()):
            if isinstance(stored, int):
                values.append(stored)
                continue
            offset = 0
            while offset < len(stored):
                value, offset = read_varint(stored, offset)
                values.append(value)
        return values

    def _blobs(self, number: int) -> list[bytes]:
        return [value for value in self._fields.get(number, ()) if isinstance(value, bytes)]


def read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """The signed 64-bit value at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return (value + (1 << 63)) % (1 << 64) - (1 << 63), offset + index + 1
    raise InvalidModel("the model description is damaged")
