"""Scoring samples by the group, as a query's are, in whatever order and batches they come."""

import operator
from collections import defaultdict
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import Member, ReferenceBatch
from calibrant_workers.evaluation.metrics.base import Scorer


class _Result(NamedTuple):
    member: Member
    own: Array


Counts = list[tuple[_Result, Any]]  # With its label, or with none the float model's _Result.


class ByGroup(Scorer):
    """Keeps each sample's result. The inner scorer's `answer` and `count` get those of a whole group."""

    counts_trials = False

    def __init__(self, inner: Scorer) -> None:
        super().__init__(inner.metric, inner.signature)
        self._inner, self.no_label = inner, inner.no_label

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[_Result]:
        """Of a batch that is made up, and so in no group, none counts."""
        results = self._inner.results(batch, outputs)
        return [_Result(member, np.array(each)) for member, each in zip(batch.members, results, strict=False)]

    def answer(self, result: _Result) -> _Result:
        return result

    def truth(self, label: Array, result: _Result) -> Any:
        return self._inner.truth(label, result.own)

    def count(self, result: _Result, truth: Any) -> Counts:
        return [(result, truth)]

    def value(self, counts: Counts) -> float:
        groups: dict[str, dict[Member, tuple[Array, Any]]] = defaultdict(dict)
        for (member, own), truth in counts:
            groups[member.group][member] = own, truth
        return self._inner.value(reduce(operator.add, map(self._count, groups.values())))

    def _count(self, group: dict[Member, tuple[Array, Any]]) -> Any:
        results, truths = zip(*(group[member] for member in sorted(group)), strict=True)
        if isinstance(truths[0], _Result):
            return self._inner.count(
                _together(results), self._inner.answer(_together([t.own for t in truths]))
            )
        return self._inner.count(_together(results), _together(truths))

    def distance(self, expected: _Result, actual: _Result) -> float:
        return self._inner.distance(expected.own, actual.own)


def _together(rows: Any) -> Any:
    return np.stack(rows) if len({np.shape(each) for each in rows}) == 1 else list(rows)
