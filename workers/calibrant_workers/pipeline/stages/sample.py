"""Set the evaluation samples aside, with the float model's outputs for them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from calibrant.artifacts.figures import metric_title
from calibrant.errors import CalibrantError
from calibrant.manifest import QualityReport
from calibrant_workers.evaluation.batches import (
    DEFAULT_BYTES,
    ReferenceBatch,
    fitting,
    take,
    write_batches,
)
from calibrant_workers.evaluation.gate import judge
from calibrant_workers.evaluation.metrics.base import PlannedMetric
from calibrant_workers.evaluation.probing import Probe
from calibrant_workers.evaluation.scoring import Comparison, MetricConfig
from calibrant_workers.graph.default_spans import DefaultSpans, Shapes
from calibrant_workers.pipeline.champion import find_champion
from calibrant_workers.pipeline.samples import float_model, metric_config, read_shards
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task
from calibrant_workers.planning.implied_metrics import ImpliedMetrics

DEFAULT_SAMPLES = 512
_TASK_BYTES = 2 << 30  # A task metric rests on the number of samples, however large each is.
_DECODER_BYTES = 512 << 20  # Every token counts, and has a vocabulary's logits.


def run(task: Task, state: FlowState) -> FlowState:
    if (source := state.evaluation or state.calibration) is None:
        return state
    model, limits = float_model(task, state), task.spec.quality
    signature, path = metric_config(task, state).signature, task.scratch / "reference.batches"
    probe = Probe(model, task.settings, task.scratch, [each.name for each in signature.outputs])
    samples, size = limits.samples or DEFAULT_SAMPLES, _TASK_BYTES if state.plan.metrics else DEFAULT_BYTES
    size = _DECODER_BYTES if state.plan.generation else size
    if not limits.samples:
        samples = fitting(next(probe.run(read_shards(task, state, source, 1))), samples, size)
    drawn = probe.run(read_shards(task, state, source, samples, state.plan.labels))
    batches = take(drawn, source.samples, None if limits.samples else 2 * size)
    first = next(batches)
    implied = ImpliedMetrics(task.spec, signature, model.metadata_props, state.plan.label_facts, first)
    with_itself = Comparison(MetricConfig(signature, limits, implied.candidates(state.plan.metrics)))
    shapes: list[Shapes] = []
    faults: list[str] = []
    sides: list[bool] = []

    def checked() -> Iterator[ReferenceBatch]:
        """The float model against itself shows whether each label fits, and each limit has a figure."""
        for batch in chain([first], batches):
            with_itself.add(batch, batch.outputs)
            shapes.append({name: each.shape for name, each in batch.inputs.items()})
            faults.extend(filter(None, [batch.label_fault]))
            sides.extend([] if batch.side is None else [batch.side])
            yield batch

    counts = write_batches(path, checked())
    profile, report = probe.profile, with_itself.report(task.spec.main_precision, with_intervals=False)
    default = DefaultSpans(state.data_spans, state.plan.inputs, shapes, first.inputs, probe.can_run)
    if not state.plan.profiles:
        default.fit(model, first.outputs, is_needed=bool(task.spec.targets))
    if not report.measured and with_itself.saw_values:
        raise CalibrantError(
            "non_finite_output", "the float model gives no finite output on the evaluation data; check both"
        )
    has_rival = bool(find_champion(task, state.plan, task.spec.baseline))
    settled = implied.settle(with_itself.tallies, next(iter(faults), None), has_rival=has_rival)
    judge(report, limits)
    described = [_described(task, each, report) for each in settled.metrics if not each.figure]
    plan = state.plan.replace(
        metrics=settled.metrics,
        default_limits=settled.defaults,
        provenance=state.plan.provenance | ({"metrics": described} if described else {}),
    )
    return state.warn(*default.warnings, *settled.warnings).replace(
        plan=plan,
        spans=default.spans,
        reference=task.save(path.name, path),
        reference_drawn=samples,
        reference_samples=counts,
        reference_sides=sides,
        activation_profile=task.save("activations.json", profile),
    )


def _described(task: Task, metric: PlannedMetric, of_float: QualityReport) -> dict[str, Any]:
    """With the figure that people compare with their own. The gate's may rest on half of the samples."""
    result = of_float.result_of(metric.spec.type, metric.output, "labels")
    if not result or metric.implied == "float":
        return metric.described
    title, samples = metric_title(result.type), of_float.samples
    task.log(f"the float model has {result.float_value:.2f}% {title} on all {samples:,} samples")
    return metric.described | {"float_value": result.float_value, "samples": samples}
