"""Run a group of shards through the model. Each gets a statistics record, and the group their sum."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

from calibrant.record import StoredFile
from calibrant.sources.reader import SourceFile
from calibrant_workers.collection.collected import CollectedGroup, ShardList
from calibrant_workers.collection.grouping import group_shards
from calibrant_workers.collection.measuring import ShardMeter
from calibrant_workers.collection.summary import ShardResult, ShardSummary
from calibrant_workers.inference.device import choose_device
from calibrant_workers.inference.providers import describe_provider, warm_collector
from calibrant_workers.pipeline.shard_records import ShardRecords
from calibrant_workers.pipeline.state import FlowState, MergeRequest
from calibrant_workers.pipeline.task import Order, Task
from calibrant_workers.pipeline.warm_up import start_warming_up
from calibrant_workers.resources import thread_count
from calibrant_workers.shards.reader import Batch, ShardReader, UnreadableShard
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.merging import RunningSum
from calibrant_workers.stats.record import dump_statistics

_STORE_THREADS = 8


class ShardGroup(Order):
    shards: StoredFile  # A ShardList.


def split(task: Task, state: FlowState) -> list[ShardGroup]:
    def order(number: int, group: list[SourceFile]) -> ShardGroup:
        listed = task.save(f"group-{number}.json", ShardList(shards=group))
        label = group[0].name + (f" and {len(group) - 1} more" if len(group) > 1 else "")
        return ShardGroup(label=label, weight=len(group), shards=listed)

    request = state.to_collect[0]
    shards = task.load(request.shards, ShardList).shards
    groups = group_shards(shards, task.calibrators(), scan_only=not request.tensors)
    with ThreadPoolExecutor(_STORE_THREADS) as pool:
        return list(pool.map(order, range(len(groups)), groups))


def run(task: Task, state: FlowState, order: ShardGroup) -> StoredFile:
    shards = task.load(order.shards, ShardList).shards
    group = _Group(task, state, shards)
    group.for_each(group.reuse, shards, _STORE_THREADS)
    if missing := [source for source in shards if source.uri not in group.results]:
        meter, concurrency = _open_meter(task, state, group.provider["batch_scale"])
        group.for_each(lambda source: group.measure(source, meter), missing, concurrency)
    collected = CollectedGroup(
        results=[group.results[source.uri] for source in shards],
        total=task.save("sum.stats", dump_statistics(group.sum.total())),
        provider=group.provider,
    )
    return task.save("group.json", collected)


def join(task: Task, state: FlowState, results: list[StoredFile]) -> FlowState:
    return state.replace(to_merge=MergeRequest(keys=[stored.key for stored in results]))


def _open_meter(task: Task, state: FlowState, batch_scale: int) -> tuple[ShardMeter, int]:
    """Return it with the number of shards to read at once."""
    request, options = state.to_collect[0], task.spec.reading_with(state.plan.preprocess)
    reader = ShardReader(state.plan.inputs, options, batch_scale=batch_scale)
    if not request.tensors:
        return ShardMeter(reader, None), min(thread_count(task.settings), _STORE_THREADS)
    if task.spec.method == "auto" and choose_device(task.settings) == "cuda":
        start_warming_up()
    collector = warm_collector(task.fetch_model(request.model), request.tensors, task.settings)
    return ShardMeter(reader, collector), collector.concurrency


class _Group:
    """The shards of one task, worked on by several threads."""

    def __init__(self, task: Task, state: FlowState, shards: list[SourceFile]) -> None:
        request = state.to_collect[0]
        self.provider = describe_provider(task.settings)
        self.results: dict[str, ShardResult] = {}
        self.sum = RunningSum()
        self._task = task
        self._sources = task.sources
        self._records = ShardRecords(
            task.store,
            task.spec.reading_with(state.plan.preprocess),
            task.cache_scope,
            graph=sorted(file.sha256 for file in request.model.files.values()) if request.tensors else None,
            inputs=[tensor.model_dump() for tensor in state.plan.inputs],
            tensors=sorted(request.tensors),
            provider=self.provider,
        )
        self._shard_count = len(shards)
        self._shares: dict[str, float] = {}  # How much of each shard is done.
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def for_each(
        self, work: Callable[[SourceFile], None], shards: list[SourceFile], concurrency: int
    ) -> None:
        with ThreadPoolExecutor(concurrency, thread_name_prefix="shard") as pool:
            try:
                list(pool.map(work, shards))
            except BaseException:
                self._stopping.set()
                raise

    def reuse(self, source: SourceFile) -> None:
        if found := self._records.find(source):
            self._add(source, *found, reused=True)

    def measure(self, source: SourceFile, meter: ShardMeter) -> None:
        bytes_read = 0

        def on_batch(batch: Batch) -> None:
            nonlocal bytes_read
            if self._stopping.is_set():
                raise CancelledError
            self._report(source, min(bytes_read / max(source.size, 1), 0.95))
            bytes_read += sum(array.nbytes for array in batch.arrays.values())

        try:
            with self._sources.open(source, self._task.scratch) as file:
                measured = meter.measure(file, source.name, on_batch)
        except UnreadableShard as error:
            self.results[source.uri] = ShardResult(source=source, unreadable=error.reason)
            self._report(source, 1)
        else:  # Only now is it certain that the file did not change while it was read.
            self._add(source, *self._records.add(source, *measured), reused=False)

    def _add(self, source: SourceFile, summary: ShardSummary, statistics: Statistics, reused: bool) -> None:
        record = self._records.key(source)
        self.results[source.uri] = ShardResult(source=source, summary=summary, record=record, reused=reused)
        self.sum.add(statistics)
        self._report(source, 1)

    def _report(self, source: SourceFile, share: float) -> None:
        with self._lock:
            self._shares[source.uri] = share
            self._task.progress(sum(self._shares.values()) / self._shard_count)
