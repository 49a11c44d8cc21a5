"""Champion and challenger: two graphs' figures on the same samples, and how far the second may fall."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from calibrant.artifacts.figures import metric_title
from calibrant.manifest import BaselineFigure
from calibrant.spec.quality import Quality
from calibrant_workers.evaluation.intervals import Estimate
from calibrant_workers.evaluation.scoring import Comparison

DEFAULT_DROP = 1
_UNSEEN_DROP = 5  # Beyond the limit, the most that the samples may leave open. It takes 50 that all agree.


@dataclass(frozen=True)
class Figure:
    type: str
    output: str
    against: Literal["labels", "float", "baseline"]
    estimate: Estimate
    trials: float
    max_drop: float | None
    is_by_chance: bool


@dataclass(frozen=True)
class Showing:
    """How one graph did."""

    graph: str
    figures: dict[int, Figure]

    @property
    def labelled(self) -> "Showing":
        return replace(
            self, figures={key: each for key, each in self.figures.items() if each.against == "labels"}
        )

    def against_baseline(self, graph: str) -> tuple["Showing", "Showing"]:
        """Where the champion's answers were the truth: its own perfect figures, and these."""
        own = {key: replace(each, against="baseline") for key, each in self.figures.items()}
        perfect = {
            key: replace(each, estimate=Estimate(100, np.full_like(each.estimate.without_each, 100)))
            for key, each in own.items()
        }
        return Showing(graph, perfect), Showing(self.graph, own)


@dataclass(frozen=True)
class Ruling:
    figure: BaselineFigure
    words: str  # For a drop that is past its limit.
    doubt: str | None  # Why it does not show that the challenger is as good.


def showing(graph: str, comparison: Comparison) -> Showing:
    """Agreement is the last resort, since it says least about the task."""
    figures = {
        number: Figure(
            each.name,
            each.scorer.metric.output,
            each.against,
            *found,
            each.scorer.spec.max_drop,
            each.is_by_chance,
        )
        for number, each in enumerate(comparison.tallies)
        if (found := each.estimate(with_interval=True))
    }
    covered = {
        each.output for each in figures.values() if each.against == "labels" and each.type != "accuracy"
    }
    figures = {
        n: each for n, each in figures.items() if each.type != "accuracy" or each.output not in covered
    }
    return Showing(graph, {n: each for n, each in figures.items() if each.type != "agreement"} or figures)


def contest(champion: Showing, challenger: Showing, limits: Quality) -> Iterator[Ruling]:
    """A user's limit is held as it stands. The default one is missed only by more than chance explains.

    Answers that differ from the champion's may be better, so they miss only `max_baseline_drop`.
    """
    for key, own in challenger.figures.items():
        if (theirs := champion.figures.get(key)) is None:
            continue
        limit = own.max_drop if limits.max_baseline_drop is None else limits.max_baseline_drop
        paired = len(theirs.estimate.without_each) == len(own.estimate.without_each)
        interval = (theirs.estimate - own.estimate).interval(-100, 100, own.trials) if paired else None
        drop = round(theirs.estimate.value - own.estimate.value, 3)
        most = DEFAULT_DROP if limit is None else limit
        is_chance = interval is not None and bool(interval[0] <= 0)
        only_differs = own.against == "baseline" and limits.max_baseline_drop is None
        figure = BaselineFigure(
            type=own.type,
            output=own.output,
            against=own.against,
            graph=challenger.graph,
            value=round(own.estimate.value, 3),
            baseline_graph=champion.graph,
            baseline_value=round(theirs.estimate.value, 3),
            drop_interval=interval,
            passed=drop <= most or (limit is None and is_chance) or only_differs,
        )
        title = f'{metric_title(own.type)} of output "{own.output}"'
        words = (
            f"{title} falls from {figure.baseline_value:.2f}% to {figure.value:.2f}% in {challenger.graph}, "
            f"by more than {most:g}"
        ) + ", which chance could explain" * is_chance
        doubt = None
        if drop > most:
            doubt = (
                f"{title} is {figure.value:.2f}% against its answers; give labels" if only_differs else words
            )
        elif theirs.is_by_chance:
            doubt = (
                f"it has only {figure.baseline_value:.2f}% on these samples, so they are not what it is fed"
            )
        elif limit is None and (interval is None or interval[1] > most + _UNSEEN_DROP):
            doubt = f"too few samples decide the {title} to rule out a fall; give more eval_data"
        yield Ruling(figure, words if drop > most and not only_differs else "", doubt)
