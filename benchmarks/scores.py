"""Task metrics in percent, with the float model's answers as the truth. They share no code with Calibrant's.

Each takes the shards, and for each shard the float model's outputs and the quantized model's.
"""

import contextlib
import io
import itertools

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from rapidfuzz.distance import Levenshtein
from scipy.special import softmax

MIN_SCORE = 0.25


def top_one(shards, expected, actual):
    """Of each sample, or of each token."""
    before, after = (
        np.concatenate([batch[0].argmax(-1).ravel() for batch in outputs]) for outputs in (expected, actual)
    )
    return 100 * np.mean(before == after)


def cosine(shards, expected, actual):
    def directions(shard, batch):
        vectors = batch[0].astype(np.float64)
        if vectors.ndim == 3:  # One for each token or frame, which an encoder's user averages.
            vectors = np.einsum(
                "ntw,nt->nw", vectors, shard.get("attention_mask", np.ones(vectors.shape[:2]))
            )
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    before, after = (np.concatenate(list(map(directions, shards, each))) for each in (expected, actual))
    return 100 * (before * after).sum(1).mean()


def mean_iou(shards, expected, actual):
    """Of foreground and background, from a map of probabilities."""
    before, after = (
        np.concatenate([batch[0].ravel() > 0.5 for batch in outputs]) for outputs in (expected, actual)
    )
    classes = [(before, after), (~before, ~after)]
    return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in classes if (a | b).any()])


def ctc(shards, expected, actual):
    def decoded(outputs):
        rows = [row for batch in outputs for row in batch[0].argmax(-1).tolist()]
        return [[each for each, _ in itertools.groupby(row) if each] for row in rows]

    edits = sum(map(Levenshtein.distance, decoded(expected), decoded(actual)))
    return 100 - 100 * edits / sum(map(len, decoded(expected)))


def detr(shards, expected, actual):
    def detections(outputs):
        logits, boxes = (np.concatenate(each).astype(np.float64) for each in zip(*outputs, strict=True))
        scores = softmax(logits, -1)[..., :-1]
        boxes[..., :2] -= boxes[..., 2:] / 2
        return [
            {"image_id": at[0], "category_id": int(scores[at].argmax())}
            | {"score": scores[at].max(), "bbox": boxes[at].tolist()}
            for at in np.ndindex(scores.shape[:2])
        ]

    found, truth = detections(expected), COCO()
    sure = [each for each in found if each["score"] >= MIN_SCORE]
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in {each["image_id"] for each in found}],
        "categories": [{"id": number} for number in range(expected[0][0].shape[-1])],
        "annotations": [each | {"id": n, "iscrowd": 0, "area": 1} for n, each in enumerate(sure, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(detections(actual)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


TASKS = {
    "classification": ("top-1", top_one),
    "tokens": ("next token", top_one),
    "embedding": ("cosine", cosine),
    "segmentation": ("mean IoU", mean_iou),
    "ctc": ("100 - CER", ctc),
    "detr": ("mAP", detr),
}
