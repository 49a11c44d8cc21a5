"""Set the evaluation samples aside, with the float model's outputs for them."""

from collections.abc import Iterator

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant_workers.evaluation.batches import (
    DEFAULT_BYTES,
    ReferenceBatch,
    read_batches,
    take,
    write_batches,
)
from calibrant_workers.evaluation.gate import judge
from calibrant_workers.evaluation.probing import Probe
from calibrant_workers.evaluation.scoring import Comparison
from calibrant_workers.graph.default_spans import DefaultSpans, Shapes
from calibrant_workers.pipeline.recipes import float_model
from calibrant_workers.pipeline.samples import fitting, read_shards, yardstick
from calibrant_workers.pipeline.state import FlowState
from calibrant_workers.pipeline.task import Task

DEFAULT_SAMPLES = 512
_TASK_BYTES = 2 << 30  # A task metric rests on the number of samples, however large each is.
_SUSPECT_VALUE = 10


def run(task: Task, state: FlowState) -> FlowState:
    if (source := state.evaluation or state.calibration) is None:
        return state
    model, limits = float_model(task, state), task.spec.quality
    probe, with_itself = Probe(model, task.settings, task.scratch), Comparison(yardstick(task, state))
    samples, size = limits.samples or DEFAULT_SAMPLES, _TASK_BYTES if limits.metrics else DEFAULT_BYTES

    shapes: list[Shapes] = []

    def checked(batches: Iterator[ReferenceBatch]) -> Iterator[ReferenceBatch]:
        """The float model against itself shows whether each label fits, and each limit has a figure."""
        for batch in batches:
            with_itself.add(batch, batch.outputs)
            shapes.append({name: each.shape for name, each in batch.inputs.items()})
            yield batch

    path = task.scratch / "reference.batches"
    if not limits.samples:
        samples = fitting(probe.run(read_shards(task, state, source, 1)), samples, size)
    batches = read_shards(task, state, source, samples, state.plan.labels)
    counts = write_batches(
        path, checked(take(probe.run(batches), samples, None if limits.samples else 2 * size))
    )
    findings, report = probe.findings, with_itself.report(task.spec.main_precision, with_intervals=False)
    first = next(read_batches(path, task.progress))
    default = DefaultSpans(state.data_spans, state.plan.inputs, shapes, first.inputs, probe.can_run)
    if not state.plan.profiles:
        default.fit(model, first.outputs, is_needed=bool(task.spec.targets))
    if not report.measured and with_itself.saw_values:
        raise CalibrantError(
            "non_finite_output", "the float model gives no finite output on the evaluation data; check both"
        )
    judge(report, limits)
    state = state.warn(*default.warnings).replace(
        spans=default.spans,
        reference=task.save(path.name, path),
        reference_samples=counts,
    )
    for result in report.metrics:
        if result.float_value < _SUSPECT_VALUE:
            message = (
                f"the float model has only {result.float_value:.1f}% by metric {result.type}; check that the "
                "labels belong to these samples and classes, and that the samples are prepared as in training"
            )
            state = state.warn(Problem(code="labels_suspect", message=message))
    return state.replace(findings=task.save("findings.json", findings))
