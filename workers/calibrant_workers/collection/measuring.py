"""Streaming one shard through a collector."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from calibrant.errors import CalibrantError
from calibrant_workers.collection.summary import ShardSummary, Summariser
from calibrant_workers.inference.collector import BatchTooLargeError, Collector, ModelFailedError, Tally
from calibrant_workers.shards.reader import Batch, ShardReader, ShardStream
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.merging import RunningSum
from calibrant_workers.stats.padding import without_padding

OnBatch = Callable[[Batch], None]


class ShardMeter:
    """Measures shards, from any number of threads. With no collector it only reads and summarises them."""

    def __init__(self, reader: ShardReader, collector: Collector | None) -> None:
        self._reader = reader
        self._collector = collector
        self._batch_limit: int | None = None  # Set once memory has run out, so that later shards start lower.

    def measure(self, file: Path | BinaryIO, name: str, on_batch: OnBatch) -> tuple[ShardSummary, Statistics]:
        if self._collector is None:
            return _scan(self._reader.read(file, name), on_batch), {}
        while True:
            limit, largest = self._batch_limit, 0

            def note_size(batch: Batch) -> None:
                nonlocal largest
                largest = max(largest, batch.samples)
                on_batch(batch)

            try:
                with self._collector.tally() as tally:
                    stream = self._reader.read(file, name, limit, tally.allocate)
                    summary, statistics = _count(stream, tally, note_size)
                return summary.replace(reduced_batch=limit), statistics
            except ModelFailedError as error:
                raise self._misfit(largest, name, error) from None
            except BatchTooLargeError as error:
                self._halve(largest, name, error)

    def _misfit(self, size: int, name: str, error: Exception) -> CalibrantError:
        message = f"shard {name}: the model fails on it: {error}"
        if size > 1 and not self._reader.layout.fixed_batch and "(Reshape)" in message:
            message += "; if the export wrote its own batch size into the graph, give that as batch_size"
        return CalibrantError("data_mismatch", message)

    def _halve(self, size: int, name: str, error: Exception) -> None:
        fixed = self._reader.layout.fixed_batch
        if fixed or size <= 1:
            batch = f"the model's fixed batch of {fixed}" if fixed else "a single sample"
            raise CalibrantError(
                "out_of_memory",
                f"shard {name}: the device has too little memory for {batch}; observe fewer tensors, "
                "or calibrate on a worker with more memory",
            ) from error
        self._batch_limit = min(size // 2, self._batch_limit or size)


def _scan(stream: ShardStream, on_batch: OnBatch) -> ShardSummary:
    summariser = Summariser()
    with closing(iter(stream)) as batches:
        for batch in batches:
            on_batch(batch)
            summariser.add(batch)
    return summariser.summary(stream)


def _count(stream: ShardStream, tally: Tally, on_batch: OnBatch) -> tuple[ShardSummary, Statistics]:
    total = RunningSum()

    def count(batch: Batch) -> None:
        on_batch(batch)
        if not batch.padding:
            tally.add(batch.arrays)
            return
        total.add(tally.take())
        tally.add(batch.arrays)
        filled = tally.take()
        tally.add(batch.padding_only().arrays)
        copies, size = tally.take(), batch.samples + batch.padding
        total.add({name: without_padding(filled[name], copies[name], batch.samples, size) for name in filled})

    summary = _scan(stream, count)
    total.add(tally.take())
    return summary, total.total()
