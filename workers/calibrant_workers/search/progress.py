"""How far the search for one precision has come."""

import math
from typing import Self

from calibrant.manifest import QualityReport
from calibrant.record import Record, StoredFile

_UPSET_DB = 3  # Less happens by chance, since FP16 rounds every sample's noise anew.


class Trial(Record):
    """How one recipe did on the evaluation samples."""

    label: str
    recipe: StoredFile
    method: str
    float_layers: int
    quality: QualityReport
    passed: bool
    is_sure: bool  # No limit lies within its figure's confidence interval.
    margin_db: float  # Of the output that is nearest to its limit.
    closeness: float | None  # To the float model, in what the task's limits rest on, in dB.
    dropped: bool = False  # It fell behind or had no clear lead. Its figures are of the samples until then.

    @property
    def score_db(self) -> float:
        return self.margin_db if self.closeness is None else self.closeness

    @property
    def least_db(self) -> float:
        """The low end of its confidence interval, since a few hard samples may hold most of the error."""
        if interval := self.quality.intervals.get("sqnr_db"):
            return interval[0]
        return math.inf if self.quality.sqnr_db is None else self.quality.sqnr_db

    @property
    def rank(self) -> tuple[bool, float, float]:
        return self.passed, min(self.margin_db, 0), self.score_db


class Progress(Record):
    phase: int = 0  # The next one.
    best: StoredFile | None = None  # A Recipe.
    plain_method: str | None = None  # The best for the model as it is, which ranges.json reports.
    trials: list[Trial] = []
    tuned: list[StoredFile] = []  # A TuneResult for each group of layers.
    tuning_samples: int = 0
    tuning_batches: tuple[StoredFile, int] | None = None  # Those samples, and the number of their batches.
    renamed: dict[str, str] = {}  # The name of each smoothed tensor in the smoothed model.
    rounds_fp16: bool = False  # The race has been run again, on the graphs as they are built.
    findings: StoredFile | None = None  # Of the winning recipe's float model.
    sensitivity: dict[str, float] = {}  # The worst output's dB with one layer alone quantized, worst first.
    missed: list[str] = []  # The keys of the figures that recovery works toward.
    recovery: list[Trial] | None = None  # None until the gate has been missed.
    last_resort: StoredFile | None = None  # The recipe to fall back on if recovery's choice misses the gate.

    @property
    def has_chosen(self) -> bool:
        """Whether evaluation samples had a say."""
        return len(self.trials) > 1 or self.recovery is not None

    @property
    def best_trial(self) -> Trial | None:
        return next((each for each in self.trials if each.recipe == self.best), None)

    @property
    def best_db(self) -> float | None:
        return best.quality.sqnr_db if (best := self.best_trial) else None

    def rivals(self, built_db: float | None) -> list[Trial]:
        """The candidates that may beat the winner, if FP16 has cost it much of its figure.

        Where one value fills a tensor, as a background does, FP16 can tip all of it into the next code.
        """
        best, is_settled = self.best_trial, self.rounds_fp16 or self.recovery is not None
        if is_settled or built_db is None or best is None or built_db >= best.least_db - _UPSET_DB:
            return []
        others = (each for each in self.trials if each.recipe != self.best)
        ahead = (each for each in others if (each.quality.sqnr_db or built_db) > built_db)
        return sorted(ahead, key=lambda trial: trial.rank, reverse=True)

    def with_trials(self, trials: list[Trial]) -> Self:
        if self.recovery is not None:
            return self.replace(recovery=self.recovery + trials)
        trials = self.trials + trials
        best = max((trial for trial in trials if not trial.dropped), key=lambda trial: trial.rank)
        return self.replace(trials=trials, best=best.recipe, plain_method=self.plain_method or best.method)
