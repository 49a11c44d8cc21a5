"""The limits of a job that sets none."""

from collections.abc import Sequence
from typing import Any

from calibrant.manifest import AppliedLimits, MetricResult, Tolerance
from calibrant.spec.quality import Quality

_ON_LABELS = 1
# Against the float model any change is a loss. Each is about twice the most that a model of the zoo loses,
# but for the last three, which rest on two models each.
_ON_FLOAT = {
    "classification": 3,
    "segmentation": 3,
    "embedding": 1,
    "ctc": 10,
    "tokens": 15,
    "detection": 25,
    "ranking": 4,
    "perplexity": 15,
    "transcription": 10,
}
_WITHOUT_TASK_DB = 20


class DefaultLimits(Quality):
    drops: list[Tolerance] = []

    @property
    def sets_limit(self) -> bool:
        return False


def default_limits(results: Sequence[tuple[str, MetricResult]]) -> AppliedLimits:
    """`results` are the float model's by each metric that may decide, after the name of its task."""
    drops = [
        Tolerance(type=each.type, output=each.output, against=each.against, max_drop=most)
        for task, each in results
        if (most := _ON_LABELS if each.against == "labels" else _ON_FLOAT.get(task))
    ]
    least_db = Quality().min_sqnr_db if drops else _WITHOUT_TASK_DB
    return AppliedLimits(source="default", min_sqnr_db=least_db, drops=drops)


def with_defaults(given: Quality, defaults: AppliedLimits | None) -> Quality:
    if defaults is None:
        return given
    fields: dict[str, Any] = dict(given) | {"min_sqnr_db": defaults.min_sqnr_db, "drops": defaults.drops}
    return DefaultLimits.model_construct(**fields)


def drops_of(limits: Quality) -> list[Tolerance]:
    return limits.drops if isinstance(limits, DefaultLimits) else []


def applied(limits: Quality) -> AppliedLimits:
    """As the manifest has them."""
    source = "given" if limits.sets_limit else "default"
    kept = {"min_agreement", "min_accuracy", "outputs"}
    others = limits.model_dump(mode="json", include=kept, exclude_defaults=True)
    shown = {"type", "output", "min", "max_drop"}
    if metrics := [
        each.model_dump(include=shown, exclude_none=True) for each in limits.metrics if each.has_limit
    ]:
        others["metrics"] = metrics
    return AppliedLimits(source=source, min_sqnr_db=limits.min_sqnr_db, drops=drops_of(limits), others=others)
