"""Scoring arrays without a model, and scoring a model's file without Calibrant."""

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from calibrant.spec import JobSpec
from calibrant.spec.metrics import Metric
from calibrant.spec.quality import Quality
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.gate import judge
from calibrant_workers.evaluation.metrics.base import JOB_LABELS, PlannedMetric, Signature
from calibrant_workers.evaluation.scoring import Comparison, MetricConfig
from calibrant_workers.planning.implied_metrics import ImpliedMetrics, LabelFacts
from calibrant_workers.signature import OutputSpec


def compared(expected, actual, labels=None, padding=0, rows=None, entries_axis=None, **gate):
    """Return the verdict on one batch of outputs, which are given by name."""
    expected, actual = ({name: np.asarray(v) for name, v in each.items()} for each in (expected, actual))
    samples = (rows or len(next(iter(expected.values())))) - padding
    truths = {} if labels is None else {JOB_LABELS: list(map(np.asarray, labels))}
    batch = ReferenceBatch({}, samples, padding, expected, names=["a sample"] * samples, truths=truths)
    signature, spec = _signature(expected, entries_axis), JobSpec(model="m.onnx", quality=gate)
    metrics = ImpliedMetrics(spec, signature, {}, LabelFacts(), batch).candidates([])
    comparison = Comparison(MetricConfig(signature, spec.quality, metrics))
    comparison.add(batch, actual)
    return judge(comparison.report("int8"), Quality(**gate))


def measured(metric, expected, actual, labels=None, inputs=None, charset=(), rows=None):
    """Return one task metric's result. An output that is given alone is "y"."""
    expected, actual = (
        each if isinstance(each, dict) else {"y": np.asarray(each)} for each in (expected, actual)
    )
    planned = PlannedMetric(
        spec=Metric.model_validate(metric), output=next(iter(expected)), charset=list(charset)
    )
    comparison = Comparison(MetricConfig(_signature(expected, None), Quality(), [planned]))
    samples = rows or len(next(iter(expected.values())))
    truths = {} if labels is None else {0: [np.asarray(label) for label in labels]}
    names = [f"sample {row}" for row in range(samples)]
    comparison.add(
        ReferenceBatch(inputs or {}, samples, outputs=expected, names=names, truths=truths), actual
    )
    return comparison.tasks[0].result(with_interval=True)


def run_in_numpy(path, **feeds):
    """ONNX's reference implementation, which stores every FP16 value as one."""
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(onnx.load(path)).run(None, feeds)


def one_hot(numbers, classes):
    return np.eye(classes, dtype=np.float32)[np.asarray(numbers)]


def _signature(outputs, entries_axis):
    specs = [
        OutputSpec(name=name, dtype=array.dtype.name, shape=None, entries_axis=entries_axis)
        for name, array in outputs.items()
    ]
    return Signature([], specs)
