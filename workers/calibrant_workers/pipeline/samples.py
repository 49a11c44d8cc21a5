"""A job's float model, its samples, and how they are judged."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter

import onnx_ir as ir

from calibrant.record import StoredFile
from calibrant.spec.data import DataOptions
from calibrant.spec.quality import Quality
from calibrant_workers.collection.collected import Collected, ShardList
from calibrant_workers.evaluation.batches import ReferenceBatch, StoredBatches
from calibrant_workers.evaluation.default_limits import with_defaults
from calibrant_workers.evaluation.drawing import draw_groups, draw_samples
from calibrant_workers.evaluation.labels.finding import LabelPlan, Labels
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.evaluation.scoring import MetricConfig
from calibrant_workers.graph.files import load_model
from calibrant_workers.inference.providers import describe_provider
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.shards.batch import Batch, packed
from calibrant_workers.shards.reader import ShardReader

_LEAST_BATCHES = 6  # Halves and races go by batches.
_GRAPH_OVERHEAD = 2  # A simulated graph, or one whose tensors are watched, takes more memory than collection.


def limits_of(task: Task, state: FlowState) -> Quality:
    return with_defaults(task.spec.quality, state.plan.default_limits)


def metric_config(task: Task, state: FlowState) -> MetricConfig:
    plan = state.plan
    signature = Signature.measured(plan.inputs, plan.measured_outputs or plan.outputs, bool(plan.generation))
    return MetricConfig(signature, limits_of(task, state), plan.metrics)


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
    finding = Labels(task.load(labels, LabelPlan) if labels else LabelPlan(), sources, task.scratch)
    reader = ShardReader(
        state.plan.inputs, options, batch_scale=scale, scaled_up_to=largest, traces=True, group=finding.group
    )

    def read(number: int, wanted: Collection[int]) -> Iterator[Batch]:
        with sources.open(shard := kept.shards[number], task.scratch) as file:
            for batch in reader.read(file, shard.name).only(wanted, kept.samples[number]):
                task.progress(0)
                yield replace(batch, origins=tuple(replace(each, shard=number) for each in batch.origins))

    if finding.group:
        groups = (
            finding.member(shard, origin).group
            for number, shard in enumerate(kept.shards)
            for batch in read(number, range(kept.samples[number]))
            for origin in batch.origins
        )
        draws = draw_groups(groups, kept.samples, samples, is_exact=bool(task.spec.quality.samples))
    else:
        draws = draw_samples(kept.samples, samples)
    for side, of_side in groupby(draws, key=itemgetter(2)):
        for batch in packed(each for number, wanted, _ in of_side for each in read(number, wanted)):
            yield replace(finding.attach(kept.shards, batch), side=side)


def evaluation_samples(task: Task, state: FlowState) -> StoredBatches:
    assert state.reference is not None
    return StoredBatches(
        task.fetch(state.reference), state.reference_samples, task.progress, state.reference_sides
    )


def float_model(task: Task, state: FlowState) -> ir.Model:
    """It serves the next tasks too, with what is known of its weights, so only a clone may be changed."""
    return task.cache.loaded(task.fetch_model(state.plan.model), load_model)
