"""The samples that a job sets aside. Of its evaluation samples, some choose while the others report."""

from collections.abc import Iterable, Iterator
from itertools import compress, pairwise
from types import ModuleType
from typing import Literal

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from calibrant.record import StoredFile
from calibrant.spec.data import DataOptions
from calibrant.spec.quality import Quality
from calibrant_workers.collection.collected import Collected, ShardList
from calibrant_workers.evaluation.batches import Arrays, ReferenceBatch, read_batches
from calibrant_workers.evaluation.default_limits import with_defaults
from calibrant_workers.evaluation.labels.finding import LabelPlan, Labels
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.evaluation.scoring import Yardstick
from calibrant_workers.evaluation.seeding import seed_random_nodes
from calibrant_workers.graph.files import save_model
from calibrant_workers.inference.device_arrays import run_on_device
from calibrant_workers.inference.providers import describe_provider
from calibrant_workers.inference.session import open_session
from calibrant_workers.inference.sharing import batches_and_threads
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.thread_pool import in_order

Part = Literal["all", "choosing"]
LEAST_TO_SPLIT = 64
_LEAST_SHARDS = 16
_LEAST_BATCHES = 6  # Halves and races go by batches.
_GRAPH_OVERHEAD = 2  # A simulated graph, or one whose tensors are watched, takes more memory than collection.


def limits_of(task: Task, state: FlowState) -> Quality:
    return with_defaults(task.spec.quality, state.plan.default_limits)


def yardstick(task: Task, state: FlowState) -> Yardstick:
    plan = state.plan
    return Yardstick(
        Signature(plan.inputs, plan.measured_outputs or plan.outputs), limits_of(task, state), plan.metrics
    )


def read_shards(
    task: Task,
    state: FlowState,
    collected: Collected,
    samples: int,
    labels: StoredFile | None = None,
    options: DataOptions | None = None,
) -> Iterator[ReferenceBatch]:
    """Draw so many samples at random, since a file is often sorted, or all from one camera."""
    sources, kept = task.sources, task.load(collected.kept, ShardList)
    scale = max(describe_provider(task.settings)["batch_scale"] // _GRAPH_OVERHEAD, 1)
    largest = min(samples, sum(kept.samples)) // _LEAST_BATCHES
    options = options or task.spec.reading_with(state.plan.preprocess)
    reader = ShardReader(state.plan.inputs, options, batch_scale=scale, scaled_up_to=largest, traces=True)
    finding = Labels(task.load(labels, LabelPlan) if labels else LabelPlan(), sources, task.scratch)
    starts = np.cumsum([0, *kept.samples])
    # The shards are in the order of their hashes, so the first few are as good as any.
    pool = starts[
        min(max(int(np.searchsorted(starts, samples)), min(samples, _LEAST_SHARDS)), len(kept.shards))
    ]
    drawn = np.random.default_rng(0).choice(pool, min(samples, pool), replace=False)
    for shard, (start, stop) in zip(kept.shards, pairwise(starts), strict=True):
        if start < pool and (wanted := {*(drawn[(start <= drawn) & (drawn < stop)] - start).tolist()}):
            with sources.open(shard, task.scratch) as file:
                for batch in reader.read(file, shard.name).only(wanted, int(stop - start)):
                    task.progress(0)
                    yield finding.attach(shard, batch)


def fitting(batches: Iterator[ReferenceBatch], samples: int, size: int) -> int:
    """How many samples like the first to draw, so that the draw is not cut short by its size."""
    first = next(batches)
    return min(samples, -(-size * first.rows // max(first.size, 1)))


def stored_batches(task: Task, stored: StoredFile) -> Iterator[ReferenceBatch]:
    return read_batches(task.fetch(stored), task.progress)


def reference_batches(task: Task, state: FlowState, part: Part) -> Iterator[ReferenceBatch]:
    assert state.reference is not None
    batches = zip(stored_batches(task, state.reference), choosing_batches(state), strict=True)
    return (batch for batch, chooses in batches if part == "all" or chooses)


def choosing_sizes(state: FlowState) -> list[int]:
    return list(compress(state.reference_samples, choosing_batches(state)))


def choosing_batches(state: FlowState) -> list[bool]:
    """About half of the samples choose, or all of them, where too few would be left for the figures."""
    halves, choosing = [0, 0], []
    for count in state.reference_samples:
        choosing.append(halves[0] <= halves[1])
        halves[not choosing[-1]] += count
    can_split = sum(halves) >= LEAST_TO_SPLIT and min(halves) >= LEAST_TO_SPLIT // 3
    return [chooses or not can_split for chooses in choosing]


def activations(
    task: Task, model: ir.Model, names: list[str], batches: Iterable[ReferenceBatch], xp: ModuleType = np
) -> Iterator[Arrays]:
    """Run only as much of the model as these tensors need."""
    front, path = model.clone(), task.scratch / "front.onnx"
    values = ir.convenience.create_value_mapping(front.graph)
    front.graph.outputs.clear()
    front.graph.outputs.extend(values[name] for name in names)
    RemoveUnusedNodesPass()(front)
    seed_random_nodes(front)
    save_model(front, path, apart=True)
    concurrency, threads = batches_and_threads(task.settings)
    session = open_session(path, task.settings, threads=threads)
    feeds = (batch.inputs for batch in batches)
    if xp is not np:
        return run_on_device(session, names, feeds)
    return in_order(lambda each: dict(zip(names, session.run(names, each), strict=True)), feeds, concurrency)
