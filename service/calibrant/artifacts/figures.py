"""A manifest's figures as people read them: quality, the task's own first, and what an engine is made of."""

from dataclasses import dataclass
from typing import Any

from calibrant.manifest import Engine, Interval, Manifest, QualityReport

_TITLES = {
    "classification": "top-1",
    "detection": "mAP",
    "segmentation": "mean IoU",
    "embedding": "cosine similarity",
    "tokens": "top-1 by token",
    "ctc": "character accuracy",
    "ranking": "NDCG@10",
    "perplexity": "perplexity ratio",
    "transcription": "word accuracy",
    "agreement": "top-1 agreement",
}
_PERPLEXITIES = (
    "{perplexity:.2f} where the float model has {float_perplexity:.2f}, KL divergence {kl_divergence:.3g}"
)
_TRUTHS = {
    "labels": "on labels",
    "float": "against their float model",
    "baseline": "against that job's answers",
}


@dataclass(frozen=True)
class Figure:
    title: str
    value: float
    unit: str
    interval: Interval | None
    digits: int = 1
    against: str = ""

    @property
    def shown(self) -> str:
        return f"{self.value:.{self.digits}f}{self.unit}"

    @property
    def details(self) -> str:
        ends = [f"{end:.{self.digits}f}" for end in self.interval or ()]
        span = ends and f"{' to '.join(ends)}{self.unit} at 95% confidence"
        return ", ".join(filter(None, (span or "", self.against)))


def metric_title(kind: str) -> str:
    return _TITLES.get(kind, kind)


def headline(report: QualityReport) -> list[Figure]:
    figures, kinds = [], [result.type for result in report.metrics]
    for result in report.metrics:
        title = metric_title(result.type) + f' of "{result.output}"' * (kinds.count(result.type) > 1)
        against = f"on labels, where the float model has {result.float_value:.2f}%"
        against = against if result.against == "labels" else "against the float model's answers"
        if result.type == "perplexity" and result.details:
            against = _PERPLEXITIES.format_map(result.details)
        figures.append(Figure(title, result.value, "%", result.interval, 2, against))
    for name, title, unit in (
        ("sqnr_db", "signal to noise", " dB"),
        ("agreement", "top-1 agreement", "%"),
        ("accuracy", "accuracy", "%"),
    ):
        if (value := getattr(report, name)) is not None:
            figures.append(Figure(title, value, unit, report.intervals.get(name)))
    return figures


def speed_words(speedup: dict[str, Any]) -> str:
    if not speedup["value"]:
        return "an unknown speed, since its kernels or their sizes could not be read"
    return f"{speedup['value']:.2f} times FP16's speed, {speedup['basis']}"


def engine_facts(engine: Engine) -> list[str]:
    """Nothing for an engine of the first release."""
    details, facts = engine.details, []
    if others := details.get("also_for"):
        facts.append(f"also for {', '.join(others)}")
    for profile in details.get("profiles", ()):
        ends = {
            name: ["x".join(map(str, each[end])) for end in ("min", "max")] for name, each in profile.items()
        }
        words = [f"{name} {low} to {high}" for name, (low, high) in ends.items()]
        caches = [each for each in words if each.startswith("past_key_values.")][1:]
        words = [each for each in words if each not in caches] + [f"{len(caches)} more caches"] * bool(caches)
        facts.append(f"takes {', '.join(words)}")
    if isinstance(kernels := details.get("kernels"), dict):
        kinds = {"products": kernels["products"], "attention": kernels["attention"]}
        counts = [
            f"{kind} {', '.join(f'{count} in {dtype}' for dtype, count in by_type.items())}"
            for kind, by_type in kinds.items()
            if by_type
        ]
        moved = [] if kernels["mib_moved"] is None else [f"{kernels['mib_moved']:,} MiB moved"]
        facts.append("; ".join([f"{kernels['total']} kernels", *counts, *moved]))
    elif kernels:
        facts.append("kernels unknown")
    if "speedup" in details and engine.precision != "fp16":
        facts.append(speed_words(details["speedup"]))
    if "quality" in details:
        figures = headline(QualityReport.model_validate(details["quality"]))
        facts.append(
            ", ".join([f"from {details['graph']}", *(f"{each.shown} {each.title}" for each in figures)])
        )
    return [*facts, details["reason"]] if "reason" in details else facts


def baseline_facts(manifest: Manifest) -> list[str]:
    if not (report := manifest.baseline) or not report.job:
        return []
    verdict = (
        "falls short of"
        if not report.passed
        else "is not shown to match"
        if report.doubt
        else "holds up against"
    )
    lines = [f"{verdict} {manifest.name}@{report.alias} ({report.job}) on {report.samples:,} samples"]
    for each in report.figures:
        truth = _TRUTHS[each.against]
        lines.append(
            f'{metric_title(each.type)} of "{each.output}" {truth}: from {each.baseline_value:.2f}% '
            f"to {each.value:.2f}% in {each.graph}"
        )
    return lines
