"""The float model's perplexity over this one's, on each text's own next tokens."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant_workers.arrays import Array, Arrays
from calibrant_workers.evaluation.batches import ReferenceBatch
from calibrant_workers.evaluation.metrics.base import LabelError, Scorer
from calibrant_workers.evaluation.metrics.masking import kept_tokens

_TOKENS_AT_ONCE = 32  # A vocabulary's logits are too large to copy several times over.
_MOST_NATS = 500  # Of a token. It stands in for a NaN, and its power is still finite.


@dataclass(frozen=True, eq=False)
class _Result:
    logits: Array
    following: Array  # Each position's next token, or -1.
    kept: Array

    @cached_property
    def totals(self) -> Array:
        """The logarithm of each position's sum of powers."""
        pieces = np.array_split(self.logits, len(self.logits) // _TOKENS_AT_ONCE + 1)
        with np.errstate(all="ignore"):
            return np.concatenate([_log_sum(each.astype(np.float32)) for each in pieces])

    @property
    def nats(self) -> float:
        at = np.flatnonzero(self.following >= 0)
        with np.errstate(all="ignore"):
            return _bounded(self.totals[at] - self.logits[at, self.following[at]])


class Perplexity(Scorer):
    """Counts are the float model's nats, this one's, tokens, the KL divergence and its positions."""

    takes = "logits [N, tokens, vocabulary] for an input `input_ids`"
    counts_trials = False

    def results(self, batch: ReferenceBatch, outputs: Arrays) -> list[_Result]:
        rows, ids = (
            self.rows(batch, outputs),
            batch.inputs.get("decoder_input_ids", batch.inputs.get("input_ids")),
        )
        fits = ids is not None and rows.ndim == 3 and ids.shape == (batch.rows, rows.shape[1])
        if ids is None or not fits or rows.dtype.kind != "f" or ids.max() >= rows.shape[2]:
            raise self.misfit(outputs)
        own = {name: each for name, each in batch.inputs.items() if not name.startswith("encoder_")}
        kept = kept_tokens(ReferenceBatch(own, batch.samples, batch.padding), rows.shape[1], None)
        following = np.full(kept.shape, -1)
        following[:, :-1] = np.where(kept[:, :-1] & kept[:, 1:], ids[: batch.samples, 1:], -1)
        return list(map(_Result, rows, following, kept))

    def answer(self, result: _Result) -> _Result:
        return result

    def truth(self, label: Array, result: _Result) -> None:
        raise LabelError("a text is its own label")

    def count(self, result: _Result, truth: _Result) -> Array:
        tokens, positions = (truth.following >= 0).sum(), truth.kept.sum()
        return np.array(
            [truth.nats, result.nats, tokens, self.distance(truth, result) * positions, positions]
        )

    def distance(self, expected: _Result, actual: _Result) -> float:
        total = 0.0
        for at in np.flatnonzero(expected.kept):
            with np.errstate(all="ignore"):
                wanted, got = (each.logits[at] - each.totals[at] for each in (expected, actual))
                shares = np.exp(wanted)
                total += _bounded(np.where(shares > 0, shares * (wanted - got), 0).sum(keepdims=True))
        return total / max(int(expected.kept.sum()), 1)

    def value(self, counts: Array) -> float:
        return float(100 * np.exp((counts[0] - counts[1]) / counts[2])) if counts[2] else np.nan

    def details(self, counts: Array) -> dict[str, float]:
        of_float, own = np.exp(counts[:2] / counts[2]).round(3).tolist()
        return {
            "perplexity": own,
            "float_perplexity": of_float,
            "kl_divergence": round(counts[3] / counts[4], 6),
        }


def _log_sum(logits: Array) -> Array:
    peaks = logits.max(-1, keepdims=True)
    return np.asarray(np.log(np.exp(logits - peaks).sum(-1)) + peaks[:, 0])


def _bounded(nats: Array) -> float:
    return float(np.nan_to_num(nats, nan=_MOST_NATS).clip(0, _MOST_NATS).sum(dtype=np.float64))
