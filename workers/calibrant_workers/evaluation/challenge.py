"""Champion and challenger: two graphs' figures on the same samples, and how far the second may fall."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from calibrant.artifacts.figures import metric_title
from calibrant.manifest import BaselineFigure
from calibrant.spec.quality import Quality
from calibrant_workers.evaluation.intervals import Estimate
from calibrant_workers.evaluation.scoring import Comparison

DEFAULT_DROP = 1


@dataclass(frozen=True)
class Figure:
    type: str
    output: str
    against: Literal["labels", "float"]
    estimate: Estimate
    trials: float
    max_drop: float | None


@dataclass(frozen=True)
class Showing:
    """How one graph did."""

    graph: str
    figures: dict[object, Figure]


def showing(graph: str, comparison: Comparison) -> Showing:
    """Agreement with the float model is the last resort, since it says least about the task."""
    figures: dict[object, Figure] = {}
    for number, task in enumerate(comparison.tasks):
        if found := task.estimate():
            spec = task.scorer.spec
            figures[number] = Figure(
                spec.type, task.scorer.metric.output, task.against, *found, spec.max_drop
            )
    covered = {each.output for each in figures.values() if each.against == "labels"}
    for output, top1 in comparison.top1("accuracy").items():
        if output not in covered and (found := top1.estimate("accuracy")):
            figures["accuracy", output] = Figure("accuracy", output, "labels", *found, None)
    for output, top1 in {} if figures else comparison.top1("agreement").items():
        if found := top1.estimate("agreement"):
            figures["agreement", output] = Figure("agreement", output, "float", *found, None)
    return Showing(graph, figures)


def contest(champion: Showing, challenger: Showing, limits: Quality) -> Iterator[tuple[BaselineFigure, str]]:
    """Yield each figure, and words for a drop that is past its limit.

    A limit of the user's is held as it stands. The default one is missed only by more than chance explains.
    """
    for key, own in challenger.figures.items():
        if (theirs := champion.figures.get(key)) is None:
            continue
        limit = own.max_drop if limits.max_baseline_drop is None else limits.max_baseline_drop
        paired = len(theirs.estimate.without_each) == len(own.estimate.without_each)
        interval = (theirs.estimate - own.estimate).interval(-100, 100, own.trials) if paired else None
        drop, most = (
            round(theirs.estimate.value - own.estimate.value, 3),
            DEFAULT_DROP if limit is None else limit,
        )
        is_chance = interval is not None and bool(interval[0] <= 0)
        figure = BaselineFigure(
            type=own.type,
            output=own.output,
            against=own.against,
            graph=challenger.graph,
            value=round(own.estimate.value, 3),
            baseline_graph=champion.graph,
            baseline_value=round(theirs.estimate.value, 3),
            drop_interval=interval,
            passed=drop <= most or (limit is None and is_chance),
        )
        words = (
            f'{metric_title(own.type)} of output "{own.output}" falls from {figure.baseline_value:.2f}% to '
            f"{figure.value:.2f}% in {challenger.graph}, by more than {most:g}"
        ) + ", which chance could explain" * is_chance
        yield figure, words if drop > most else ""
