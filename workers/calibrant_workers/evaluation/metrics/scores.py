"""Class scores, which lie along the last axis as logits or as probabilities."""

import numpy as np

from calibrant_workers.arrays import Array


def decide(scores: Array, threshold: float | None = None) -> Array:
    """A single score is a yes or no, or if it is an integer, the class itself."""
    if scores.shape[-1] > 1:
        return np.asarray(scores.argmax(-1))
    single = scores[..., 0]
    return np.asarray(single > (threshold or 0) if scores.dtype.kind == "f" else single, np.int64)


def class_count(scores: Array) -> int | None:
    return max(int(scores.shape[-1]), 2) if scores.dtype.kind in "fb" else None


def divergence(expected: Array, actual: Array) -> float:
    """The mean squared Hellinger distance between two sets of scores, from 0 to 1."""
    if not expected.size:
        return 0
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual))
    wanted, got = expected.astype(np.float32), actual.astype(np.float32)
    with np.errstate(all="ignore"):
        in_range = wanted.min() >= 0 and wanted.max() <= 1
        if wanted.shape[-1] == 1:
            wanted, got = (np.concatenate([in_range * (1 - each), each], -1) for each in (wanted, got))
        if not in_range:
            wanted, got = softmax(wanted), softmax(got)
        squares = np.square(np.sqrt(wanted) - np.sqrt(got.clip(0))).sum(-1) / 2
    return float(np.nan_to_num(squares, nan=1, posinf=1).mean())


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))
