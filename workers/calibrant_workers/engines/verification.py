"""Run a new engine on every profile, compare it with the float model, and time it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant.hardware.targets import Precision
from calibrant.manifest import MetricResult, OutputQuality
from calibrant.record import Record
from calibrant.runtime.runner import EngineRunner
from calibrant.spec.quality import Gate, Quality
from calibrant.spec.shapes import Profile
from calibrant_workers.arrays import Arrays
from calibrant_workers.engines.feeds import at_optimum, fit
from calibrant_workers.engines.inspection import layer_precisions
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.gate import Verdict, checks_of, judge
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.evaluation.scoring import Comparison, MetricConfig

# The gate is for all samples together. One profile's few may be this much worse by chance.
_PROFILE_ALLOWANCE_DB = 3


@dataclass(frozen=True)
class Reference:
    batches: Callable[[], Iterable[ReferenceBatch]] | None
    float_model: Callable[[Arrays], Arrays]


class ProfileRun(Record):
    samples: int  # Evaluation samples within the profile. With none, `sqnr_db` is of a resized one.
    sqnr_db: float | None
    latency_ms: float  # At the `opt` shapes.


class Execution(Record):
    profiles: list[ProfileRun]
    sqnr_db: float | None
    outputs: dict[str, OutputQuality]
    metrics: list[MetricResult]
    layer_precisions: dict[str, int]
    misses: list[str]


def verify_engine(
    runner: EngineRunner,
    profiles: Sequence[Profile],
    metric_config: MetricConfig,
    precision: Precision,
    reference: Reference,
) -> Execution:
    """With no batches, the engine is only shown to run, and to give finite results."""
    overall, inputs = Comparison(metric_config), metric_config.signature.inputs
    eased = MetricConfig(metric_config.signature, _for_one_profile(metric_config.limits))
    runs, misses = [], []
    for index, profile in enumerate(profiles or [{}]):
        runner.use_profile(index)
        own = Comparison(eased)
        example = _compare(runner, profile, metric_config.signature, reference, [own, overall])
        missed = Verdict(report := own.report(precision), checks_of(report, eased.limits)).misses
        misses += [f"in profile {index + 1}, {miss}" for miss in missed]

        feeds = at_optimum(profile, inputs, example)
        actual = runner.run(feeds)
        latency = round(runner.latency_ms(), 4)
        misses += [f"in profile {index + 1}, {miss}" for miss in _non_finite(feeds, actual, reference)]
        if reference.batches and not report.samples:  # Unlike the real data, so it is recorded and not gated.
            own.add(ReferenceBatch(feeds, 1, outputs=reference.float_model(feeds)), actual)
        runs.append(ProfileRun(samples=report.samples, sqnr_db=own.sqnr_db, latency_ms=latency))
    report = overall.report(precision)
    return Execution(
        profiles=runs,
        sqnr_db=report.sqnr_db,
        outputs=report.outputs,
        metrics=report.metrics,
        layer_precisions=layer_precisions(runner),
        misses=(judge(report, metric_config.limits).misses if report.measured else []) or misses,
    )


def _compare(
    runner: EngineRunner,
    profile: Profile,
    signature: Signature,
    reference: Reference,
    comparisons: Sequence[Comparison],
) -> Arrays | None:
    """Run the samples that fit the profile, and return some real inputs, within it if any are."""
    example = None
    for whole in reference.batches() if reference.batches else ():
        example = example or whole.inputs
        for batch in fit(whole, profile, signature.inputs, signature.outputs):
            example = batch.inputs
            batch = replace(batch, outputs=batch.outputs or reference.float_model(batch.inputs))
            actual = runner.run(batch.inputs)
            for comparison in comparisons:
                comparison.add(batch, actual)
    return example


def _non_finite(feeds: Arrays, actual: Arrays, reference: Reference) -> list[str]:
    """Made-up inputs may give the model itself such values, and a mask is infinite on purpose."""

    def counts(outputs: Arrays) -> dict[str, int]:
        return {name: int((~np.isfinite(array)).sum()) for name, array in outputs.items()}

    if not any((found := counts(actual)).values()):
        return []
    try:
        allowed = counts(reference.float_model(feeds))
    except Exception:  # ONNX Runtime cannot run a plugin, and its errors share no base class.
        allowed = {name: int(np.isinf(array).sum()) for name, array in actual.items()}
    return [
        f'output "{name}" has {count - allowed[name]} NaN or infinite values that the model has not'
        for name, count in found.items()
        if count > allowed[name]
    ]


def _for_one_profile(gate: Quality) -> Quality:
    def eased(limits: Gate | Quality) -> dict[str, Any]:
        return (
            {} if limits.min_sqnr_db is None else {"min_sqnr_db": limits.min_sqnr_db - _PROFILE_ALLOWANCE_DB}
        )

    return Quality(**eased(gate), outputs={name: Gate(**eased(own)) for name, own in gate.outputs.items()})
