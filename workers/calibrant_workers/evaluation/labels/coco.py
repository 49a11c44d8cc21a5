"""Boxes from a COCO annotation file, moved to where each picture lies in the model's input."""

import json
from collections import defaultdict

import numpy as np
from pydantic import Field, ValidationError

from calibrant.record import Record
from calibrant.sources.reader import SourceFile
from calibrant.spec.metrics import Metric
from calibrant.spec.parsing import explain
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.labels.files import ByName, as_text, unreadable
from calibrant_workers.evaluation.metrics.base import LabelError
from calibrant_workers.shards.batch import Origin


class _Image(Record):
    id: int | str
    file_name: str
    width: float | None = Field(None, gt=0)
    height: float | None = Field(None, gt=0)


class _Annotation(Record):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool = False


class _Category(Record):
    id: int


class _Coco(Record):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class CocoBoxes:
    def __init__(self, content: bytes, file: SourceFile, spec: Metric, classes: int | None) -> None:
        try:
            coco = _Coco.model_validate_json(as_text(content, file))
        except (ValidationError, json.JSONDecodeError) as error:
            cause = (
                explain(error.errors(include_input=False)[:1])
                if isinstance(error, ValidationError)
                else error
            )
            raise unreadable(file, f"it is no COCO annotation file ({cause})") from None
        ids = sorted({each.id for each in coco.categories} | {each.category_id for each in coco.annotations})
        used = {each.category_id for each in coco.annotations}
        first = int(spec.background == "first")
        if (
            classes == len(ids) + first - 1 and 0 in {*ids} - used
        ):  # Roboflow adds a parent of all categories.
            ids = ids[1:]
        in_order = spec.categories == "in_order" or (not spec.categories and classes == len(ids) + first)
        if not spec.categories and classes is None and ids != list(range(len(ids))):
            raise unreadable(
                file,
                "it is ambiguous whether the model gives its category ids, or numbers them from 0; "
                "set the metric's `categories` to by_id or in_order",
            )
        numbers = {each: number if in_order else each for number, each in enumerate(ids, first)}
        if classes and max(numbers.values(), default=0) >= classes:
            raise unreadable(
                file,
                f"it has {len(ids)} categories up to id {ids[-1]}, and the model {classes} classes; "
                "keep only the model's own",
            )
        self._boxes: dict[str, list[list[float]]] = defaultdict(list)
        for each in coco.annotations:
            left, top, width, height = each.bbox
            row = [left, top, left + width, top + height, numbers[each.category_id], each.iscrowd]
            self._boxes[str(each.image_id)].append(row)
        self.by_name = ByName(((image.file_name, image) for image in coco.images), file.name)

    def find(self, shard: SourceFile, origin: Origin) -> Array:
        if (placing := origin.placing) is None:
            raise LabelError("COCO boxes go with pictures; beside arrays, keep the boxes in the shards")
        image = self.by_name.find(origin.name)
        labelled = np.array([image.width or placing.original[0], image.height or placing.original[1]])
        if np.ptp(np.log(labelled / placing.original)) > 0.02:
            size, own = (" x ".join(f"{side:g}" for side in each) for each in (labelled, placing.original))
            raise LabelError(f"its boxes are for a picture of {size}, but it is {own}")
        rows = np.array(self._boxes[str(image.id)], np.float64).reshape(-1, 6)
        rows[:, :4] = rows[:, :4] * np.tile(placing.size / labelled, 2) + np.tile(placing.corner, 2)
        return rows
