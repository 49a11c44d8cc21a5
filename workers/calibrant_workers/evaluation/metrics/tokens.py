"""Top-1 for each token that the attention mask keeps."""

from typing import NamedTuple

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer, class_numbers
from calibrant_workers.evaluation.metrics.masking import kept_tokens
from calibrant_workers.evaluation.metrics.scores import class_count, decide, divergence

_SHOWN_TOKENS = 48


class _Result(NamedTuple):
    scores: Array
    kept: Array


class Tokens(Scorer):
    takes = "scores [N, tokens, classes], or class numbers [N, tokens]"

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[_Result]:
        rows = self.rows(batch, outputs)
        rows = rows if rows.dtype.kind == "f" else rows[..., np.newaxis]
        if rows.ndim != 3:
            raise self.misfit(outputs)
        return list(map(_Result, rows, kept_tokens(batch, rows.shape[1], self.spec.mask)))

    def answer(self, result: _Result) -> Array:
        return np.where(result.kept, decide(result.scores, self.spec.threshold), -1)

    def truth(self, label: Array, result: _Result) -> Array:
        if label.size != len(result.kept):
            raise LabelError(f"it has {label.size} values, but the output has {len(result.kept)} tokens")
        return np.where(result.kept, class_numbers(label.ravel(), class_count(result.scores)), -1)

    def count(self, result: _Result, truth: Array) -> Array:
        return np.array([(self.answer(result) == truth)[truth >= 0].sum(), (truth >= 0).sum()])

    def distance(self, expected: _Result, actual: _Result) -> float:
        return divergence(expected.scores[expected.kept], actual.scores[expected.kept])

    def words(self, answer: Array) -> str:
        return " ".join(map(str, answer[answer >= 0][:_SHOWN_TOKENS]))
