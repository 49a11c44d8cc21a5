"""Mean cosine similarity to the float model's vectors."""

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import Scorer
from calibrant_workers.evaluation.metrics.masking import kept_tokens


class Embedding(Scorer):
    takes = "float vectors, as [N, width], [N, tokens, width] or [N, width, height, length]"
    counts_trials = False

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        """Each as [vectors, width]."""
        rows = self.rows(batch, outputs)
        if rows.dtype.kind != "f" or rows.ndim not in (2, 3, 4) or rows[0].size < 2:
            raise self.misfit(outputs)
        if rows.ndim == 3 and rows.shape[2] > 1:
            kept = kept_tokens(batch, rows.shape[1], self.spec.mask)
            return [row[tokens] for row, tokens in zip(rows, kept, strict=True)]
        return [row.reshape(len(row), -1).T for row in rows]

    def answer(self, result: Array) -> Array:
        return result

    def truth(self, label: Array, result: Array) -> Array:
        return result

    def count(self, result: Array, truth: Array) -> Array:
        wanted, got = truth.astype(np.float64), result.astype(np.float64)
        with np.errstate(all="ignore"):
            cosines = (wanted * got).sum(1) / np.linalg.norm(wanted, axis=1) / np.linalg.norm(got, axis=1)
        # A zero vector has no direction, and is like only itself.
        cosines = np.where(np.isfinite(cosines), cosines, (wanted == got).all(1))[np.isfinite(wanted).all(1)]
        return np.array([cosines.sum(), len(cosines)])

    def distance(self, expected: Array, actual: Array) -> float:
        total, vectors = self.count(actual, expected)
        return max(float(1 - total / vectors), 0) if vectors else 0
