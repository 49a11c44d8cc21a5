"""Setting a job's model and samples up for the search."""

from contextlib import closing
from functools import partial

import numpy as np
import onnx_ir as ir

from calibrant.system.settings import Settings
from calibrant_workers.collection.collected import Collected, ShardList
from calibrant_workers.collection.measuring import ShardMeter
from calibrant_workers.graph.files import save_model
from calibrant_workers.graph.profiles import growth, resolve_profiles
from calibrant_workers.inference.providers import describe_provider, open_collector
from calibrant_workers.pipeline.samples import evaluation_samples, float_model, metric_config, read_shards
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.quantization.activation_profile import ActivationProfile
from calibrant_workers.search.bench import Bench, CalibrationSet, Monitor
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.stats.histogram import Statistics
from calibrant_workers.stats.merging import merge_statistics
from calibrant_workers.thread_pool import in_order

_MOST_COLLECTED = 8192  # Samples, since one worker reads them all.


def bench_for(task: Task, state: FlowState) -> Bench:
    plan, collected = state.plan, state.calibration
    calibration = None
    if collected:
        draw, collect = (
            partial(read_shards, task, state, collected),
            partial(_collect, task, state, collected),
        )
        calibration = CalibrationSet(collected.samples, task.statistics(collected), draw, collect)
    profiles = resolve_profiles(plan.profiles, plan.inputs, state.spans) if state.spans else []
    return Bench(
        float_model(task, state),
        task.spec,
        metric_config(task, state),
        task.settings,
        task.scratch,
        Monitor(task.progress, task.log, task.on_step),
        calibration,
        evaluation_samples(task, state) if state.reference else None,
        task.load(state.activation_profile, ActivationProfile)
        if state.activation_profile
        else ActivationProfile(),
        plan.imported_ranges,
        plan.already_quantized,
        growth(profiles, state.data_spans),
        {name: each.opt for profile in profiles[:1] for name, each in profile.items()},
    )


def _collect(
    task: Task,
    state: FlowState,
    collected: Collected,
    model: ir.Model,
    tensors: list[str],
    settings: Settings,
) -> Statistics:
    """The shards are in the order of their hashes, so the first are as good as any."""
    kept, sources = task.load(collected.kept, ShardList), task.sources
    shards = kept.shards[: np.searchsorted(np.cumsum(kept.samples), _MOST_COLLECTED) + 1]
    options, scale = task.spec.reading_with(state.plan.preprocess), describe_provider(settings)["batch_scale"]
    save_model(model, path := task.scratch / "collected.onnx")
    with closing(open_collector(path, tensors, settings)) as collector:
        meter = ShardMeter(ShardReader(state.plan.inputs, options, batch_scale=scale), collector)

        def measure(number: int) -> Statistics:
            shard = shards[number]
            with sources.open(shard, task.scratch) as file:
                return meter.measure(file, shard.name, lambda _: task.progress(number / len(shards)))[1]

        return merge_statistics(in_order(measure, range(len(shards)), collector.concurrency))
