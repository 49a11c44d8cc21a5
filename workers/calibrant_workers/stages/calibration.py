"""The result of one round of collection."""

from typing import Any

from calibrant.record import Record, StoredFile
from calibrant_workers.signature import ShapeSpan


class LeftOut(Record):
    shard: str
    sample: int | None = None  # None when the whole shard is left out.
    reason: str


class Calibration(Record):
    statistics: StoredFile  # The merged record.
    kept: StoredFile  # A ShardList, ordered by a hash of each shard's usable samples.
    samples: int
    shards: int
    reused_shards: int
    left_out: list[LeftOut]
    spans: dict[str, ShapeSpan]
    providers: list[dict[str, Any]]
