"""Checks parsed JSON against the schema, and gives the same tables as the binary reader.

JSON names its fields and its stamp can mislead, so a name from any generation is accepted. The generation
only settles what enum numbers mean.
"""

import difflib
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from ....core.graph import InvalidModel, Unsupported
from ....core.graph.errors import blaming
from . import flatc_json, layouts
from .generations import Stamp, by_stamp, draft_generation
from .layouts import NUMBERS, UNIONS, Generation

_RC0_FIELDS = {"acc_type", "min_val", "max_val", "pad_const", "then_graph", "body_graph"}


def read_json(content: bytes) -> tuple[dict[str, Any], Generation]:
    root = flatc_json.parse(flatc_json.decode_text(content))
    if not isinstance(root, dict):
        raise InvalidModel("a TOSA graph is a JSON object with 'regions' or 'blocks'")
    generation = _generation(root)
    return _table(root, "tosagraph", generation), generation


def _generation(root: dict[str, Any]) -> Generation:
    stamp = Stamp.of(_table(root.get("version") or {}, "version", Generation.V1_0))
    operators = list(_find(root, "operators"))
    if root.get("blocks") is not None:
        if stamp.major <= 0 and 0 < stamp.minor <= Generation.V0_50:
            return by_stamp(stamp)
        if any("npy_filename" in tensor for tensor in _find(root, "tensors")):
            return Generation.V0_22
        return Generation.V0_23 if any("quant_info" in op for op in operators) else Generation.V0_50
    tags = {layouts.table_key(str(operator.get("attribute_type"))) for operator in operators}
    old, new = _tags(Generation.V0_90) | _tags(Generation.RC0), _tags(Generation.V1_0)
    fields = {key for op in operators if isinstance(op.get("attribute"), dict) for key in op["attribute"]}
    if tags & (new - old) or "rounding_mode" in fields:
        return Generation.V1_1 if (stamp.major, stamp.minor) > (1, 0) else Generation.V1_0
    if stamp.major >= 1:
        if tags & (old - new):
            return Generation.DRAFT_2024_12
        if not stamp.draft:
            return by_stamp(stamp)
        numbered = [_numbered(op) for op in operators if str(op.get("op")).isdecimal()]
        return draft_generation(stamp, numbered)
    if fields & _RC0_FIELDS:
        return Generation.RC0
    return max(by_stamp(stamp), Generation.V0_60)


def _numbered(operator: dict[str, Any]) -> tuple[int, int, int]:
    tag, inputs = str(operator.get("attribute_type")), operator.get("inputs")
    count = len(inputs) if isinstance(inputs, list) else 0
    return _integer(operator["op"], "u32"), _integer(tag, "u8") if tag.isdecimal() else 0, count


def _tags(generation: Generation) -> set[str]:
    return {layouts.table_key(member) for member in layouts.enums(generation)["Attribute"]}


def _find(table: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
    """The operators or tensors of every block, in a file whose structure is not yet checked."""
    for name in ("regions", "blocks", key):
        items = table.get(name)
        for item in items if isinstance(items, list) else ():
            if isinstance(item, dict):
                yield from [item] if name == key else _find(item, key)


@cache
def _field_types(table: str) -> dict[str, list[str]]:
    """Every type that each field has had, newest first."""
    merged: dict[str, list[str]] = {}
    for generation in reversed(Generation):
        for name, field_type in layouts.tables(generation).get(table, {}).items():
            merged.setdefault(name, []).append(field_type)
    return merged


@cache
def _names(enum: str) -> frozenset[str]:
    names = {name for generation in Generation for name in layouts.enums(generation).get(enum, ())}
    return frozenset({layouts.member_table(enum, name) for name in names} if enum in UNIONS else names)


def _table(value: Any, table: str, generation: Generation) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidModel("expected an object")
    known = _field_types(table)
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if key not in known:
            raise InvalidModel(f"unknown key {key!r}{_hint(key, known)}")
        field_types = known[key]
        if item is None or field_types[0] == "tag":
            continue
        field_type = next(
            (field_type for field_type in field_types if (field_type[0] == "[") != isinstance(item, str)),
            field_types[0],
        )
        if field_type[0] == "[" and field_type[1].isupper():
            fields[key] = _tables(item, key, layouts.table_key(field_type[1:-1]), generation)
            continue
        with blaming(key):
            if field_type in UNIONS:
                fields[key] = _table(
                    item, _member(value.get(f"{key}_type"), field_type, generation), generation
                )
            else:
                fields[key] = _value(item, field_type, generation)
    return fields


def _tables(items: Any, key: str, table: str, generation: Generation) -> list[dict[str, Any]]:
    if not isinstance(items, list):
        raise InvalidModel(f"{key}: expected a list of objects")
    tables = []
    for index, item in enumerate(items):
        label = item.get("name", item.get("op")) if isinstance(item, dict) else None
        with blaming(f"{key}[{index}]" + (f" ({label!r})" if isinstance(label, str) else "")):
            tables.append(_table(item, table, generation))
    return tables


def _member(tag: Any, union: str, generation: Generation) -> str:
    if not isinstance(tag, str):
        raise InvalidModel("its type is not given")
    if tag[:1].isdecimal():
        return layouts.member_table(union, _enum(tag, union, generation))
    if tag != "NONE" and layouts.table_key(tag) not in _names(union):
        raise Unsupported(f"unknown type {tag!r}")
    return layouts.table_key(tag)


def _value(item: Any, field_type: str, generation: Generation) -> Any:
    if field_type[0] == "[":
        return _vector(item, field_type[1:-1], generation)
    if field_type[0].isupper() and not _names(field_type):
        return _table(item, layouts.table_key(field_type), generation)
    if not isinstance(item, str):
        raise InvalidModel(f"expected a single value ({field_type})")
    if field_type in ("string", "opaque"):
        return item
    if field_type == "bool":
        return item == "true" if item in ("true", "false") else bool(_integer(item, "u8"))
    if field_type == "f32":
        return _float(item)
    return _integer(item, field_type) if field_type in NUMBERS else _enum(item, field_type, generation)


def _vector(items: Any, field_type: str, generation: Generation) -> Any:
    if isinstance(items, np.ndarray) and field_type in NUMBERS:
        narrow = items.astype(NUMBERS[field_type])
        if field_type != "f32" and (narrow != items).any():
            raise InvalidModel(f"{items[narrow != items][0]} does not fit {field_type}")
        return narrow
    if not isinstance(items, list):
        raise InvalidModel(f"expected a list of {field_type}")
    values = [_value(item, field_type, generation) for item in items]
    return np.array(values, NUMBERS[field_type]) if field_type in NUMBERS else values


def _integer(text: str, field_type: str) -> int:
    try:
        number = int(text, 16 if "x" in text.lower() else 10)
    except ValueError:
        raise InvalidModel(f"{text[:40]!r} is not a whole number") from None
    bounds = np.iinfo(NUMBERS[field_type])
    if not bounds.min <= number <= bounds.max:
        raise InvalidModel(f"{text[:40]} does not fit {field_type}")
    return number


def _float(text: str) -> float:
    try:
        number = float.fromhex(text) if "x" in text.lower() else float(text)
    except (ValueError, OverflowError):
        raise InvalidModel(f"{text[:40]!r} is not a number") from None
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _enum(text: str, enum: str, generation: Generation) -> str:
    if text[:1].isdecimal() or text[:1] in ("+", "-"):
        return layouts.enum_name(generation, enum, _integer(text, "u32"))
    # Unknown operators and element types are gathered later, so that all of them are reported at once.
    if text not in _names(enum) and enum not in ("Op", "DType"):
        raise InvalidModel(f"unknown {enum} {text!r}{_hint(text, _names(enum))}")
    return text


def _hint(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:80], list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
