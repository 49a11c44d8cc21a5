"""Giving up a candidate once a few samples have shown that it is behind the leader."""

import math
from dataclasses import dataclass

import numpy as np

_FIRST_SAMPLES = 8
_FIRST_BATCHES = 2
_STANDARD_ERRORS = 2
_CHANCE_DB = 4  # How far one sample's noise moves between graphs that are as good as each other.


@dataclass(frozen=True)
class Split:
    """Where a candidate stands after a leg."""

    rank: tuple[bool, float, float]
    sqnr_db: tuple[float, ...]  # Of each sample so far, if the outputs have a row for each.

    def is_beaten_by(self, leader: "Split") -> bool:
        """By more than chance, going by the samples' own figures."""
        count = len(self.sqnr_db)
        if self.rank >= leader.rank or count < _FIRST_SAMPLES or count != len(leader.sqnr_db):
            return False
        leads = np.subtract(leader.sqnr_db, self.sqnr_db)
        return bool(leads.mean() > _STANDARD_ERRORS * leads.std(ddof=1) / math.sqrt(count))

    def unseats(self, leader: "Split") -> bool:
        """The leader is the likelier one, so it gives way only to a clear lead."""
        if self.rank[:2] != leader.rank[:2] or not self.sqnr_db:
            return self.rank > leader.rank
        chance = _STANDARD_ERRORS * _CHANCE_DB / math.sqrt(len(self.sqnr_db))
        return self.rank[2] > leader.rank[2] + chance or leader.is_beaten_by(self)

    def drops_out(self, leader: "Split", patience: float) -> bool:
        return not self.unseats(leader) if len(self.sqnr_db) >= patience else self.is_beaten_by(leader)


def legs(batch_sizes: list[int]) -> list[int]:
    """The number of batches in each leg. Each is as long as all before it."""
    first = max(int(np.searchsorted(np.cumsum(batch_sizes), _FIRST_SAMPLES)) + 1, _FIRST_BATCHES)
    lengths: list[int] = []
    while left := len(batch_sizes) - sum(lengths):
        lengths.append(min(sum(lengths) or first, left))
    return lengths
