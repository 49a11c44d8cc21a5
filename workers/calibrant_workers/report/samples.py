"""Showing a changed sample: its answers in words, and its picture with the boxes or pixels that changed."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from calibrant.artifacts.figures import metric_title
from calibrant.record import Record
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.changes import Change
from calibrant_workers.evaluation.metrics.base import Scorer
from calibrant_workers.evaluation.metrics.segmentation import enlarged
from calibrant_workers.signature import is_channels_last

_SIDE = 360
_FLOAT_COLOUR, _CHANGED_COLOUR = (40, 220, 90), (255, 50, 50)
_MOST_CHARACTERS = 400


class ChangedSample(Record):
    name: str
    change: str
    texts: dict[str, str]  # The answers and the label, by whose they are.
    picture: str | None  # A data: URL.


def show(change: Change, scorer: Scorer | None, precision: str) -> ChangedSample:
    figures = [] if change.sqnr_db is None else [f"{change.sqnr_db:.1f} dB"]
    picture, texts = None if change.picture is None else _as_picture(change.picture), {}
    if scorer and (scored := change.scored):
        before, after = scorer.answer(scored.expected), scorer.answer(scored.actual)
        answers = {"Float": before, precision.upper(): after}
        answers |= {} if scored.float_counts is None else {"Label": scored.truth}
        texts = {whose: scorer.words(answer)[:_MOST_CHARACTERS] for whose, answer in answers.items()}
        figures = [f"{-change.lost:+.3g} points of {metric_title(scorer.spec.type)}"] * bool(
            change.lost
        ) + figures
        if picture and scorer.spec.type == "segmentation" and before.ndim == 2:
            changed = enlarged(before != after, picture.size[::-1])
            picture.paste(_CHANGED_COLOUR, mask=Image.fromarray(changed))
    if picture:
        scale = _SIDE / max(picture.size)
        picture = picture.resize([max(round(side * scale), 1) for side in picture.size])
        if scorer and change.scored and scorer.spec.type == "detection":
            _draw_boxes(picture, before, scale, _FLOAT_COLOUR, width=4)
            _draw_boxes(picture, after, scale, _CHANGED_COLOUR, width=2)
    texts = texts if any(texts.values()) else {}
    return ChangedSample(
        name=change.name, change=", ".join(figures), texts=texts, picture=picture and _as_url(picture)
    )


def _as_picture(sample: Array) -> Image.Image | None:
    """Each channel is stretched over its own range, which undoes a mean and a deviation nearly enough."""
    pixels = sample if is_channels_last((1, *sample.shape)) else np.moveaxis(sample, 0, -1)
    if pixels.shape[2] not in (1, 3) or not pixels.size or not np.isfinite(pixels).all():
        return None
    pixels = pixels.astype(np.float32) - pixels.min((0, 1))
    levels = (pixels / np.maximum(pixels.max((0, 1)), 1e-30) * 255).astype(np.uint8)
    return Image.fromarray(levels.repeat(3 // levels.shape[2], 2))


def _draw_boxes(
    picture: Image.Image, boxes: Array, scale: float, colour: tuple[int, ...], width: int
) -> None:
    draw = ImageDraw.Draw(picture)
    for left, top, right, bottom, _, number in boxes.tolist():
        corners = np.clip(
            np.array([left, top, right, bottom]) * scale, 0, np.tile(picture.size, 2) - 1
        ).tolist()
        draw.rectangle(corners, outline=colour, width=width)
        draw.text((corners[0] + 6, corners[1] + 2 + 5 * (4 - width)), f"{number:g}", colour)


def _as_url(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
