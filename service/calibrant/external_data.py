"""Which files an ONNX model keeps its weights in, found without ONNX by walking the protobuf's fields."""

import mmap
from collections.abc import Iterator
from pathlib import Path

# For each message that can lead to a tensor: the field numbers that do, and what they hold.
_LEADS_TO = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1
_KEY, _VALUE = 1, 2
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def external_data_locations(model: Path) -> list[str]:
    """Return the locations as the model writes them. A damaged model has none; planning refuses it."""
    try:
        with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return sorted(set(_locations(data)))
    except (ValueError, IndexError):
        return []


def _locations(data: mmap.mmap) -> Iterator[str]:
    pending = [("model", slice(0, len(data)))]
    while pending:
        kind, span = pending.pop()
        if kind == "tensor":
            yield from _tensor_locations(data, span)
            continue
        for number, value in _fields(data, span):
            if number in _LEADS_TO[kind] and isinstance(value, slice):
                pending.append((_LEADS_TO[kind][number], value))


def _tensor_locations(data: mmap.mmap, span: slice) -> list[str]:
    locations, is_external = [], False
    for number, value in _fields(data, span):
        if number == _DATA_LOCATION:
            is_external = value == _EXTERNAL
        elif number == _EXTERNAL_DATA and isinstance(value, slice):
            entry = {field: data[text] for field, text in _fields(data, value) if isinstance(text, slice)}
            if entry.get(_KEY) == b"location":
                locations.append(entry.get(_VALUE, b"").decode())
    return locations if is_external else []


def _fields(data: mmap.mmap, span: slice) -> Iterator[tuple[int, int | slice]]:
    """Yield each field's number, with its value if it is an integer and otherwise with where it lies."""
    position = span.start
    while position < span.stop:
        tag, position = _varint(data, position)
        number, wire_type = tag >> 3, tag & 7
        if wire_type in _FIXED_WIDTHS:
            position += _FIXED_WIDTHS[wire_type]
            continue
        value, position = _varint(data, position)
        if number and wire_type == _VARINT:
            yield number, value
        elif number and wire_type == _DELIMITED and position + value <= span.stop:
            yield number, slice(position, position + value)
            position += value
        else:
            raise ValueError("not a protobuf")


def _varint(data: mmap.mmap, position: int) -> tuple[int, int]:
    value = 0
    for offset in range(10):
        byte = data[position + offset]
        value |= (byte & 0x7F) << (7 * offset)
        if byte < 0x80:
            return value, position + offset + 1
    raise ValueError("not a protobuf")
