"""The calibration table of ONNX Runtime's TensorRT provider.

Its schema is `TrtTable { dict: [KeyValue] }` and `KeyValue { key: string; value: string }`, where a value
is the range, not the scale, in decimal.
"""

from collections.abc import Mapping

import flatbuffers

# The provider reads a value with std::stof, which throws on a subnormal number.
_SMALLEST_RANGE = 127 * 2.0**-126


def write_table(ranges: Mapping[str, float]) -> bytes:
    builder = flatbuffers.Builder()
    entries = []
    for name in sorted(ranges, key=str.encode):  # Lookup by key is a binary search.
        key = builder.CreateString(name)
        value = builder.CreateString(repr(max(float(ranges[name]), _SMALLEST_RANGE)))
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(0, key, 0)
        builder.PrependUOffsetTRelativeSlot(1, value, 0)
        entries.append(builder.EndObject())

    builder.StartVector(4, len(entries), 4)
    for entry in reversed(entries):
        builder.PrependUOffsetTRelative(entry)
    vector = builder.EndVector()
    builder.StartObject(1)
    builder.PrependUOffsetTRelativeSlot(0, vector, 0)
    builder.Finish(builder.EndObject())
    return bytes(builder.Output())
