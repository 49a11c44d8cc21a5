"""The stored form of statistics.

    "CALSTATS", a format number (uint32), then one zlib stream, whose checksum guards all of:
        the length of the header (uint32), and the header in JSON;
        for every occupied bin, tensor after tensor: its distance from the bin before, then its count.

Each of those two columns is stored as byte planes, least significant first, which compress well.
"""

import json
import struct
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, FiniteFloat, ValidationError
from zlib_ng import zlib_ng

from calibrant.errors import CalibrantError
from calibrant_workers.stats.bins import BIN_COUNT, Bins
from calibrant_workers.stats.histogram import Statistics, TensorStats

STATISTICS_FORMAT = 1
_MAGIC = b"CALSTATS"
_NUMBER = struct.Struct("<I")
_SCALARS = ("min", "max", "nan", "posinf", "neginf")
_Count = Annotated[int, Field(ge=0, lt=2**63)]


class _Tensor(BaseModel):
    name: str
    bins: Annotated[int, Field(ge=0, le=BIN_COUNT)]
    min: FiniteFloat | None
    max: FiniteFloat | None
    nan: _Count
    posinf: _Count
    neginf: _Count


class _Header(BaseModel):
    tensors: list[_Tensor]
    planes: tuple[Annotated[int, Field(ge=1, le=3)], Annotated[int, Field(ge=1, le=8)]]
    notes: dict[str, Any]


def dump_statistics(statistics: Statistics, notes: dict[str, Any] | None = None) -> bytes:
    """Equal statistics give equal bytes. `notes` is any JSON that should travel with them."""
    tensors = sorted(statistics.items())
    filled = [stats for _, stats in tensors if len(stats.bins)]
    steps = _to_planes(_steps(filled))
    counts = _to_planes(np.concatenate([np.empty(0, np.int64), *(stats.counts for stats in filled)]))
    header = {
        "tensors": [
            {"name": name, "bins": len(stats.bins)} | {key: getattr(stats, key) for key in _SCALARS}
            for name, stats in tensors
        ],
        "planes": [len(steps), len(counts)],
        "notes": notes or {},
    }
    text = json.dumps(header, allow_nan=False, separators=(",", ":")).encode()
    packer = zlib_ng.compressobj(level=1, strategy=zlib_ng.Z_RLE)
    body = [packer.compress(part) for part in (_NUMBER.pack(len(text)), text, *steps, *counts)]
    return b"".join([_MAGIC, _NUMBER.pack(STATISTICS_FORMAT), *body, packer.flush()])


def load_statistics(content: bytes) -> Statistics:
    return load_record(content)[0]


def load_record(content: bytes) -> tuple[Statistics, dict[str, Any]]:
    """Return the statistics and the notes that were stored with them."""
    try:
        return _parse(_unpack(content))
    except (RecursionError, ValueError, struct.error, zlib_ng.error) as error:  # type: ignore[misc]
        cause = "its header is wrong" if isinstance(error, ValidationError) else error
        raise CalibrantError("corrupt_object", f"a statistics record is damaged ({cause})") from error


def _parse(body: bytes) -> tuple[Statistics, dict[str, Any]]:
    start = _NUMBER.size + _NUMBER.unpack_from(body)[0]
    header = _Header.model_validate(json.loads(body[_NUMBER.size : start]))
    shape = (sum(header.planes), sum(entry.bins for entry in header.tensors))
    step_planes, count_planes = np.split(
        np.frombuffer(body, np.uint8, offset=start).reshape(shape), header.planes[:1]
    )
    steps, counts = _from_planes(step_planes, "<i4"), _from_planes(count_planes, "<i8")
    statistics, end = {}, 0
    for entry in header.tensors:
        span = slice(end, end := end + entry.bins)
        if steps[span].sum() >= BIN_COUNT or (entry.bins and None in (entry.min, entry.max)):
            raise ValueError(f'the bins of "{entry.name}" are wrong')
        scalars = {key: getattr(entry, key) for key in _SCALARS}
        statistics[entry.name] = TensorStats(steps[span].cumsum(dtype=np.int32), counts[span], **scalars)
    return statistics, header.notes


def _unpack(content: bytes) -> bytes:
    start = len(_MAGIC) + _NUMBER.size
    if not content.startswith(_MAGIC) or len(content) < start:
        raise CalibrantError("corrupt_object", "this is not a statistics record")
    (version,) = _NUMBER.unpack_from(content, len(_MAGIC))
    if version > STATISTICS_FORMAT:
        raise CalibrantError(
            "unknown_format",
            f"a statistics record has format {version} but this release reads up to {STATISTICS_FORMAT}; "
            "upgrade Calibrant on every worker",
        )
    return zlib_ng.decompress(content[start:])


def _steps(tensors: list[TensorStats]) -> Bins:
    """Return each bin's distance from the one before it in the same tensor, or from 0."""
    steps = np.diff(np.concatenate([np.zeros(1, np.int32), *(stats.bins for stats in tensors)]))
    starts = np.cumsum([0, *(len(stats.bins) for stats in tensors)])[:-1]
    steps[starts] = [stats.bins[0] for stats in tensors]
    return steps


def _to_planes(column: NDArray[Any]) -> list[bytes]:
    width = max(1, (int(column.max(initial=0)).bit_length() + 7) // 8)
    return [(column >> 8 * plane).astype(np.uint8).tobytes() for plane in range(width)]


def _from_planes(planes: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    digits = np.zeros((planes.shape[1], np.dtype(dtype).itemsize), np.uint8)
    for position, plane in enumerate(planes):
        digits[:, position] = plane
    return digits.view(dtype).reshape(-1)
