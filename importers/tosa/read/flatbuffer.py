"""Reads FlatBuffers tables. Every offset and count is checked, and byte vectors are views, not copies."""

import struct
from typing import Any

import numpy as np

from ....core.graph import InvalidModel
from . import layouts
from .layouts import NUMBERS, UNIONS, Generation

_SCALARS = {
    field_type: struct.Struct(f"<{code}")
    for field_type, code in zip(("bool", "u8", "u16", "i32", "u32", "u64", "f32", "opaque"), "?BHiIQfI")
}


class FlatBuffer:
    """Positions are byte offsets in the file."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self._strings: dict[int, str] = {}
        # Offsets may point at the same data many times over. A valid file's bytes are read only a few times.
        self._allowance = 16 * len(content) + 4096

    def scalar(self, position: int, field_type: str) -> Any:
        layout = _SCALARS[field_type]
        self._check(position, layout.size)
        return layout.unpack_from(self.content, position)[0]

    def follow(self, position: int) -> int:
        return position + int(self.scalar(position, "u32"))

    def slot(self, table: int, slot: int) -> int | None:
        """Where a field is stored, or None if it is absent."""
        vtable = table - self.scalar(table, "i32")
        entry = 4 + 2 * slot
        distance = self.scalar(vtable + entry, "u16") if entry + 2 <= self.scalar(vtable, "u16") else 0
        return table + distance if distance else None

    def field(self, table: int, slot: int, field_type: str) -> Any:
        position = self.slot(table, slot)
        return 0 if position is None else self.scalar(position, field_type)

    def length(self, table: int, slot: int) -> int:
        position = self.slot(table, slot)
        return 0 if position is None else int(self.scalar(self.follow(position), "u32"))

    def children(self, table: int, slot: int) -> list[int]:
        """The positions of a vector's tables."""
        position = self.slot(table, slot)
        return [] if position is None else [self.follow(entry) for entry in self._entries(position)]

    def numbers(self, position: int, field_type: str) -> np.ndarray:
        start = self.follow(position)
        count, dtype = self.scalar(start, "u32"), np.dtype(NUMBERS[field_type])
        self._check(start + 4, count * dtype.itemsize)
        self._spend(count)
        return np.frombuffer(self.content, dtype, count, start + 4)

    def string(self, position: int) -> str:
        start = self.follow(position)
        if start not in self._strings:
            self._strings[start] = self.numbers(position, "u8").tobytes().decode(errors="backslashreplace")
        return self._strings[start]

    def table(self, position: int, name: str, generation: Generation) -> dict[str, Any]:
        """The fields that are present, with enums by name. Slots past the known ones are ignored."""
        fields = {}
        for slot, (key, field_type) in enumerate(layouts.tables(generation).get(name, {}).items()):
            field = self.slot(position, slot)
            if field is None or field_type == "tag":
                continue
            if field_type in UNIONS:
                member = layouts.enum_name(generation, field_type, self.field(position, slot - 1, "u8"))
                fields[key] = self.table(
                    self.follow(field), layouts.member_table(field_type, member), generation
                )
            else:
                fields[key] = self._value(field, field_type, generation)
        return fields

    def _value(self, position: int, field_type: str, generation: Generation) -> Any:
        if field_type in _SCALARS:
            return self.scalar(position, field_type)
        if field_type == "string":
            return self.string(position)
        if field_type[0] == "[":
            if field_type[1:-1] in NUMBERS:
                return self.numbers(position, field_type[1:-1])
            return [self._value(entry, field_type[1:-1], generation) for entry in self._entries(position)]
        if field_type in layouts.enums(generation):
            return layouts.enum_name(generation, field_type, self.scalar(position, "u32"))
        return self.table(self.follow(position), layouts.table_key(field_type), generation)

    def _entries(self, position: int) -> range:
        first, count = self.follow(position) + 4, len(self.numbers(position, "u32"))
        self._spend(8 * count)
        return range(first, first + 4 * count, 4)

    def _check(self, position: int, size: int) -> None:
        if position < 0 or position + size > len(self.content):
            raise InvalidModel(
                f"the file is damaged or cut short: it has {len(self.content)} bytes, "
                f"and refers to {size} at offset {position}"
            )

    def _spend(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise InvalidModel("the file is damaged: its offsets lead to far more data than it holds")
