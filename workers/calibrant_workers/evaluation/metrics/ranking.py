"""NDCG@10 as scikit-learn has it: a label is the gain, ties share their places, and no gain scores 0."""

from collections.abc import Sequence

import numpy as np

from calibrant.spec.metrics import Metric
from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.intervals import percent
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer
from calibrant_workers.evaluation.metrics.layouts import SCORE_OPS
from calibrant_workers.evaluation.metrics.masking import kept_tokens
from calibrant_workers.shards.errors import DamageError, MisfitError
from calibrant_workers.shards.values import cell_numbers
from calibrant_workers.signature import OutputSpec

_PLACES = 10
_MOST_SCORES = 2  # For no and yes. Anything wider is a vector.


class Ranking(Scorer):
    """`answer` and `count` take a whole group. Of vectors, its first is the query's."""

    takes = "one score a sample, two for no and yes, or vectors as [N, width] or [N, tokens, width]"
    counts_trials = False
    no_label = np.array(np.nan)

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[Array]:
        """Each a score, or a vector."""
        rows = self.rows(batch, outputs)
        if rows.dtype.kind != "f" or rows.ndim > 3 or not rows.size:
            raise self.misfit(outputs)
        output = self.declared(self.metric.output)
        if rows.ndim > 1 and rows.shape[-1] > _MOST_SCORES and _holds_scores(output):
            raise self.misfit(
                outputs, "it holds more than two scores a sample; export only the one that ranks"
            )
        if rows.ndim == 3 and rows.shape[2] > _MOST_SCORES:
            kept = kept_tokens(batch, rows.shape[1], self.spec.mask)
            return [row[tokens].mean(0, np.float32) for row, tokens in zip(rows, kept, strict=True)]
        if (flat := rows.reshape(len(rows), -1).astype(np.float32)).shape[1] <= _MOST_SCORES:
            return list(flat[:, -1] - flat[:, :-1].sum(1))
        if rows.ndim == 3:
            raise self.misfit(outputs)
        return list(flat)

    def answer(self, result: Array) -> Array:
        """The float model's first place gains 10, and its tenth 1."""
        scores = _scores(result)
        above = len(scores) - np.searchsorted(np.sort(scores), scores, side="right")
        return np.concatenate([[np.nan] * (result.ndim - 1), np.maximum(_PLACES - above, 0)])

    def truth(self, label: Array, result: Array) -> Array:
        try:
            gain = cell_numbers(label.item()).item()
        except (ValueError, DamageError, MisfitError):
            raise LabelError(
                f"it is {label.tolist()!r:.100}, where one number for its relevance is needed"
            ) from None
        return np.array(gain if 0 <= gain < np.inf else np.nan)

    def count(self, result: Array, truth: Array) -> Array:
        gains = truth[result.ndim - 1 :]
        scores, gains = (each[~np.isnan(gains)] for each in (_scores(result), gains))
        if len(gains) < 2:
            return np.zeros(3)
        discounts = (np.arange(len(gains)) < _PLACES) / np.log2(np.arange(len(gains)) + 2)
        _, tie, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
        reached = np.repeat(np.bincount(tie, gains) / sizes, sizes) @ discounts
        ideal = np.sort(gains)[::-1] @ discounts
        return np.array([reached / ideal if ideal else 0, 1, np.ptp(gains) > 0])

    def value(self, counts: Array) -> float:
        """Where no group's gains differ, every order scores alike, and any model would pass."""
        total, groups, graded = counts
        return percent(total, groups if graded else 0)

    def distance(self, expected: Array, actual: Array) -> float:
        scale = np.square(expected).sum() if expected.ndim else 1
        return float(np.nan_to_num(np.square(expected - actual).sum() / (scale or 1), nan=1, posinf=1))


def _holds_scores(output: OutputSpec) -> bool:
    """As those of grades or classes, which are no vector to compare with a query's."""
    return output.last_op in SCORE_OPS[:2] or output.is_named("logit|prob|score")


def _scores(results: Array) -> Array:
    if results.ndim > 1:
        vectors = results / np.linalg.norm(results, axis=1, keepdims=True).clip(1e-30)
        results = (vectors[1:] * vectors[0]).sum(1)
    return np.nan_to_num(results, nan=-np.inf)


def ranks_vectors(metrics: Sequence[Metric], outputs: Sequence[OutputSpec]) -> bool:
    """Whether the model embeds each text alone, where a reranker reads a pair."""
    named = [each.output or outputs[0].name for each in metrics if each.type == "ranking"]
    ranked = [each for each in outputs if each.name in named and len(each.shape or ()) > 1]
    return any(
        each.size(-1) > _MOST_SCORES or (not each.size(-1) and each.is_named("embed|hidden|pool"))
        for each in ranked
    )
