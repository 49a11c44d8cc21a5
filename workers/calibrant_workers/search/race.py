"""Giving up a candidate once a few samples have shown that it is behind the leader."""

import math
from dataclasses import dataclass

import numpy as np

_FIRST_SAMPLES = 8
_FIRST_BATCHES = 2
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Split:
    """Where a candidate stands after a leg."""

    rank: tuple[bool, float, float]
    sqnr_db: tuple[float, ...]  # Of each sample so far, if the outputs have a row for each.

    def is_beaten_by(self, leader: "Split", patience: float) -> bool:
        """From `patience` samples on, any lead counts. Before, it must be more than chance."""
        count = len(self.sqnr_db)
        if self.rank >= leader.rank or count < _FIRST_SAMPLES or count != len(leader.sqnr_db):
            return False
        leads = np.subtract(leader.sqnr_db, self.sqnr_db)
        return count >= patience or bool(
            leads.mean() > _STANDARD_ERRORS * leads.std(ddof=1) / math.sqrt(count)
        )


def legs(batch_sizes: list[int]) -> list[int]:
    """The number of batches in each leg. Each is as long as all before it."""
    first = max(int(np.searchsorted(np.cumsum(batch_sizes), _FIRST_SAMPLES)) + 1, _FIRST_BATCHES)
    lengths: list[int] = []
    while left := len(batch_sizes) - sum(lengths):
        lengths.append(min(sum(lengths) or first, left))
    return lengths
