"""The gate: the one place where figures meet limits, whoever measured them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from calibrant.artifacts.figures import metric_title
from calibrant.errors import CalibrantError
from calibrant.manifest import Interval, MetricResult, OutputQuality, QualityReport, Tolerance
from calibrant.record import Problem
from calibrant.spec.metrics import Metric
from calibrant.spec.quality import Gate, Quality
from calibrant_workers.evaluation.default_limits import applied, drops_of
from calibrant_workers.evaluation.intervals import three_of

NO_SAMPLES = "the job has no data to compare on; give eval_data"
_MOST_MISSES = 4
_MOST_BY_CHANCE = 10  # Points, or three whole samples where that is more.


@dataclass(frozen=True)
class Check:
    """One figure against one limit."""

    key: str
    margin: float  # In the figure's own unit; negative for a miss.
    is_sure: bool  # The limit lies outside the figure's confidence interval.
    words: str  # The figure and its limit.

    @property
    def is_sqnr(self) -> bool:
        return self.key.startswith("sqnr_db ")


@dataclass(frozen=True)
class Verdict:
    quality: QualityReport
    checks: list[Check] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    @property
    def missed(self) -> list[Check]:
        return [check for check in self.checks if check.margin < 0]

    @property
    def misses(self) -> list[str]:
        """A model may have a hundred outputs, which the manifest lists."""
        words = [check.words for check in self.missed]
        more = len(words) - _MOST_MISSES
        return [*words[:_MOST_MISSES], f"and {more} more limits are missed"] if more > 1 else words


def figure_key(figure: str, output: str) -> str:
    return f"{figure} {output}"


def judge(quality: QualityReport, limits: Quality) -> Verdict:
    """Raise `gate_uncheckable` for a limit of the user's that no figure answers."""
    if not quality.measured:
        message = f"the {quality.precision} model was not measured: {quality.reason}"
        if limits.sets_limit:
            raise CalibrantError("gate_uncheckable", f"a quality limit is set, but {message}")
        return Verdict(quality, warnings=[Problem(code="quality_unmeasured", message=message)])
    if unchecked := list(_unchecked(quality, limits)):
        raise CalibrantError("gate_uncheckable", "; ".join(unchecked))
    checks = checks_of(quality, limits)
    passed = all(check.margin >= 0 for check in checks)
    return Verdict(quality.replace(passed=passed, limits=applied(limits)), checks)


def checks_of(quality: QualityReport, limits: Quality) -> list[Check]:
    """For a part of the samples, which need not give every limit a figure."""
    of_metrics = [check for metric in limits.metrics for check in _metric_checks(quality, metric)]
    of_defaults = [check for each in drops_of(limits) if (check := _default_check(quality, each))]
    return [*of_metrics, *of_defaults, *_output_checks(quality.outputs, limits)]


def sqnr_limits(outputs: Mapping[str, OutputQuality], limits: Quality) -> dict[str, float]:
    """Indices follow from scores, so beside those they are gated only on request. A list needs a list."""
    scores = [output for output in outputs.values() if not output.categorical]
    found = {}
    for name, output in outputs.items():
        if (own := limits.outputs.get(name, Gate()).min_sqnr_db) is not None:
            found[name] = own
        elif not output.categorical or not any(each.is_list or not output.is_list for each in scores):
            found[name] = limits.min_sqnr_db
    return found


def _output_checks(outputs: Mapping[str, OutputQuality], limits: Quality) -> Iterator[Check]:
    least_db = sqnr_limits(outputs, limits)
    for name, output in outputs.items():
        own, key = limits.outputs.get(name, Gate()), figure_key("sqnr_db", name)
        if output.non_finite:
            words = (
                f'output "{name}" has {output.non_finite} NaN or infinite values that the float model has not'
            )
            yield Check(key, min(output.sqnr_db - least_db.get(name, 0), -1), True, words)
        elif name in least_db:
            part = f' in its part "{min(output.parts, key=output.parts.__getitem__)}"' if output.parts else ""
            words = f'output "{name}" is at {output.sqnr_db:.2f} dB{part}'
            yield _check(key, output.sqnr_db, output.intervals.get("sqnr_db"), least_db[name], words, " dB")
        for figure in ("agreement", "accuracy"):
            value, limit = getattr(output, figure), getattr(own, f"min_{figure}")
            limit = getattr(limits, f"min_{figure}") if limit is None else limit
            if value is not None and limit is not None:
                words = f'output "{name}" has {value:g}% top-1 {figure}'
                yield _check(figure_key(figure, name), value, output.intervals.get(figure), limit, words, "%")


def _metric_checks(quality: QualityReport, metric: Metric) -> Iterator[Check]:
    if not (result := quality.result_of(metric.type, metric.output, _against(metric))):
        return
    key = figure_key(result.type, result.output)
    words = f'{metric_title(result.type)} ({result.type}) of output "{result.output}" is {result.value:.2f}%'
    if result.against == "labels":
        words += f" against the float model's {result.float_value:.2f}%"
    if metric.min is not None:
        yield _check(key, result.value, result.interval, metric.min, words, "%")
    if metric.max_drop is not None:
        drop, span = round(result.float_value - result.value, 3), result.drop_interval
        is_sure = span is not None and not span[0] <= metric.max_drop < span[1]
        words += f", a drop of {drop:.2f} points where max_drop is {metric.max_drop:g}"
        yield Check(key, metric.max_drop - drop, is_sure, words)


def _default_check(quality: QualityReport, allowed: Tolerance) -> Check | None:
    """One ruined sample widens an interval by more than it loses, so chance excuses only so much."""
    if not (result := _result(quality, allowed)):
        return None
    drop, span = round(result.float_value - result.value, 3), result.drop_interval
    words = (
        f'{metric_title(result.type)} of output "{result.output}" is {result.value:.2f}% against the float '
        f"model's {result.float_value:.2f}%, and by default may lose {allowed.max_drop:g} beyond chance"
    )
    chance = max(_MOST_BY_CHANCE, three_of(max(quality.samples, 1)))
    margin = allowed.max_drop - max(span[0] if span else 0, drop - chance)
    return Check(
        figure_key(result.type, result.output), margin, drop <= allowed.max_drop or margin < 0, words
    )


def _result(quality: QualityReport, of: Tolerance) -> MetricResult | None:
    if of.type not in ("accuracy", "agreement"):
        return quality.result_of(of.type, of.output, of.against)
    if (output := quality.outputs.get(of.output)) is None or (value := getattr(output, of.type)) is None:
        return None
    result = MetricResult(**of.model_dump(exclude={"max_drop"}), value=value, float_value=100)
    if of.type == "accuracy":
        return result.replace(
            float_value=output.float_accuracy, drop_interval=output.intervals.get("accuracy_drop")
        )
    span = output.intervals.get("agreement")
    return result.replace(drop_interval=span and (100 - span[1], 100 - span[0]))


def _check(key: str, value: float, span: Interval | None, limit: float, words: str, unit: str) -> Check:
    is_sure = span is not None and not span[0] < limit <= span[1]
    return Check(
        key, value - limit, is_sure, f"{words}, {'under' if value < limit else 'for'} {limit:g}{unit}"
    )


def _unchecked(quality: QualityReport, limits: Quality) -> Iterator[str]:
    gates: list[tuple[str | None, Gate | Quality]] = [(None, limits), *limits.outputs.items()]
    for name, gate in gates:
        measured = [figures for output, figures in quality.outputs.items() if name in (None, output)]
        where = f' of output "{name}"' if name else ""
        if gate.min_sqnr_db is not None and not measured:
            yield f"min_sqnr_db{where} needs a finite value in the float model's output"
        if gate.min_agreement is not None and all(figures.agreement is None for figures in measured):
            yield f"min_agreement{where} needs an output with two classes or more"
        if gate.min_accuracy is not None and all(figures.accuracy is None for figures in measured):
            yield f"min_accuracy{where} needs one class label a sample in the shards; see label_key"
    for metric in limits.metrics:
        result = quality.result_of(metric.type, metric.output, _against(metric))
        if metric.has_limit and result is None:
            yield nothing_counted(metric)
        elif result and metric.max_drop is not None and result.float_value <= metric.max_drop < 100:
            yield (
                f"the float model itself has only {result.float_value:.2f}% by metric {metric.type}, so "
                "any model would meet max_drop; check that the labels belong to these samples and classes"
            )


def nothing_counted(metric: Metric) -> str:
    advice = {
        "detection": "; lower its min_score, or give labels",
        "ranking": f'; some rows with one "{metric.group}" have to differ in relevance, '
        "and a negative label counts as none",
    }.get(metric.type, "")
    named = f'; check that they have "{metric.label_key}"' * bool(metric.label_key)
    return f"metric {metric.type} found nothing to count in the evaluation samples{named}{advice}"


def _against(metric: Metric) -> str | None:
    return "labels" if metric.labels or metric.label_key else metric.against
