"""The few samples whose results changed most."""

from dataclasses import dataclass

import numpy as np

from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import Scorer
from calibrant_workers.evaluation.noise import DB_LIMIT
from calibrant_workers.evaluation.scoring import BatchScores
from calibrant_workers.evaluation.task_tally import Scored
from calibrant_workers.signature import PAST

_KEPT = 8


@dataclass(frozen=True)
class Change:
    name: str
    sqnr_db: float | None
    lost: float  # Points of the first metric, on this sample alone.
    scored: Scored | None
    picture: Array | None  # The model's input, if it could be one.


class MostChanged:
    """By the first metric where there is one, and otherwise by signal to noise."""

    def __init__(self, scorer: Scorer | None) -> None:
        self.scorer = None if scorer and scorer.spec.group else scorer  # A sample alone has no value by it.
        self.changes: list[Change] = []

    def add(self, batch: ReferenceBatch, scores: BatchScores) -> None:
        arrays = (each for name, each in batch.inputs.items() if not name.startswith(PAST))
        pictures = next((each for each in arrays if each.ndim == 4 and len(each) == batch.rows), None)
        for row, name in enumerate(batch.names):
            scored, db = (
                scores.scored[0][row] if self.scorer else None,
                scores.sqnr_db[row] if scores.sqnr_db else None,
            )
            if scored.distance if scored else db is not None and db < DB_LIMIT:
                picture = None if pictures is None else pictures[row]
                self.changes.append(Change(name, db, self._lost(scored), scored, picture))
        self.changes.sort(
            key=lambda each: (-each.lost, -each.scored.distance if each.scored else each.sqnr_db)
        )
        del self.changes[_KEPT:]

    def _lost(self, scored: Scored | None) -> float:
        if not (scored and self.scorer):
            return 0
        before = 100 if scored.float_counts is None else self.scorer.value(scored.float_counts)
        return round(float(np.nan_to_num(before - self.scorer.value(scored.counts))), 6)
