"""One statistics record for each shard, kept across jobs under a key made of all that decides its content."""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from calibrant import __version__
from calibrant.errors import CalibrantError
from calibrant.record import StoredFile
from calibrant.sources.reader import SourceFile
from calibrant.spec.data import PREPROCESS_SOURCES, DataOptions
from calibrant.store.base import Store
from calibrant_workers.collection.summary import READING_VERSION, ShardSummary
from calibrant_workers.pipeline.task import Task
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.merging import merge_statistics
from calibrant_workers.stats.record import STATISTICS_FORMAT, dump_statistics, load_record, load_statistics
from calibrant_workers.thread_pool import in_order

PREFIX = "statistics/"
FAN_IN = 128  # The most records that one task adds up.
_READ_AHEAD = 8
_SCREENING_OPTIONS = {"max_bad_share", "keep_outlier_shards"}  # Applied later, to the records as they are.
_CONTENT_HASH = re.compile(r'sha256:\w{64}|"?(?!0{32})[0-9a-f]{32}(-\d+)?"?')


class ShardRecords:
    def __init__(self, store: Store, spec: DataOptions, scope: str, **conditions: Any) -> None:
        """`conditions` is JSON that names the graph, the tensors and the provider.

        Records serve only jobs of the same `scope`, since finding one shows that someone has the same shard.
        """
        conditions |= {"scope": scope} if scope else {}
        options = spec.model_dump(
            mode="json",
            include=set(DataOptions.model_fields) - _SCREENING_OPTIONS,
            exclude={"preprocess": {*PREPROCESS_SOURCES}},
        )
        self._store = store
        versions = __version__, STATISTICS_FORMAT, READING_VERSION
        self._folder = f"{PREFIX}{_digest([*versions, options, conditions])}/"

    def key(self, source: SourceFile) -> str:
        # A hash tells the content wherever the file is; any other version, only at its own address.
        version = f"sha256:{source.sha256}" if source.sha256 else source.version
        place = None if _CONTENT_HASH.fullmatch(version) else source.uri
        suffix = PurePosixPath(source.name).suffix.lower()
        return self._folder + _digest([place, version, source.size, suffix])

    def find(self, source: SourceFile) -> tuple[ShardSummary, Statistics] | None:
        try:
            statistics, notes = load_record(self._store.read(self.key(source)))
        except CalibrantError as error:
            if error.code == "corrupt_object":
                self._store.delete(self.key(source))
            elif error.code != "not_found":
                raise
            return None
        return ShardSummary.model_validate(notes), statistics

    def add(
        self, source: SourceFile, summary: ShardSummary, statistics: Statistics
    ) -> tuple[ShardSummary, Statistics]:
        """Return what the store then holds: if another worker was first, every job uses that record."""
        if self._store.create(self.key(source), dump_statistics(statistics, summary.model_dump(mode="json"))):
            return summary, statistics
        return self.find(source) or (summary, statistics)


def add_up(task: Task, keys: list[str]) -> StoredFile:
    try:
        total = merge_statistics(map(load_statistics, read_all(task, keys)))
    except CalibrantError as error:
        if error.code != "not_found":
            raise
        message = f"statistics were removed from the store while the job ran ({error}); submit it again"
        raise CalibrantError("not_found", message) from None
    return task.save("merged.stats", dump_statistics(total))


def read_all(task: Task, keys: list[str]) -> Iterator[bytes]:
    """Yield the objects in order, with a few fetched ahead."""
    for done, content in enumerate(in_order(task.store.read, keys, _READ_AHEAD)):
        task.progress(done / len(keys))
        yield content


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:40]
