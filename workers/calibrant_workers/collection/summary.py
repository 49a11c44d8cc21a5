"""What collection learns of a shard besides its statistics."""

import math
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from calibrant.record import Record
from calibrant.sources.reader import SourceFile
from calibrant_workers.shards.reader import Batch, ShardStream
from calibrant_workers.signature import ShapeSpan
from calibrant_workers.stats.masks import LEAST_MASK

READING_VERSION = 2  # Raise it when the same shard and options come to give other samples.
_MOST_NAMED_SAMPLES = 100


class ShardSummary(Record):
    """It depends on the shard's content alone, never on its name, so that any job can reuse it."""

    samples: int = 0  # The usable ones.
    bad_samples: int = 0
    left_out: list[tuple[int, str]] = []  # The first bad samples, by index, with the reasons.
    digest: str = ""  # Of the usable samples as the model gets them.
    peaks: dict[str, float] = {}  # The largest |x| of each float input, masks aside.
    all_zero: bool = True
    spans: dict[str, ShapeSpan] = {}
    reduced_batch: int | None = None  # The batch size that fitted, after memory ran out.


class ShardResult(Record):
    source: SourceFile
    summary: ShardSummary = ShardSummary()
    unreadable: str | None = None  # The reason.
    record: str | None = None  # The key of its statistics.
    reused: bool = False


class Summariser:
    def __init__(self) -> None:
        self._samples = 0
        self._hashes: dict[str, xxhash.xxh3_128] = {}
        self._peaks: dict[str, float] = {}
        self._all_zero = True

    def add(self, batch: Batch) -> None:
        self._samples += batch.samples
        for name, array in batch.arrays.items():
            real = array[: batch.samples] if name in batch.batched else array
            # A stream for each input, so that the digest does not depend on the batch size.
            self._hashes.setdefault(name, xxhash.xxh3_128()).update(real.reshape(-1).view(np.uint8).data)
            if real.dtype.kind == "f" and real.size:
                self._peaks[name] = max(self._peaks.get(name, 0.0), _peak(real))
            self._all_zero = self._all_zero and not self._peaks.get(name) and not real.any()

    def summary(self, stream: ShardStream) -> ShardSummary:
        parts = [self._hashes[name].digest() for name in sorted(self._hashes)]
        return ShardSummary(
            samples=self._samples,
            bad_samples=len(stream.left_out),
            left_out=stream.left_out[:_MOST_NAMED_SAMPLES],
            digest=xxhash.xxh3_128_hexdigest(b"".join([*parts, self._samples.to_bytes(8)])),
            peaks=self._peaks,
            all_zero=self._all_zero,
            spans=stream.spans,
        )


def _peak(values: NDArray[Any]) -> float:
    if values.dtype == np.float16:
        values = values.astype(np.float32)  # NumPy compares halves slowly.
    low, high = float(values.min()), float(values.max())
    could_be_mask = high <= 0 and low <= -LEAST_MASK
    if could_be_mask and (math.isinf(low) or ((values == 0) | (values == low)).all()):
        return 0.0
    return max(high, -low)
