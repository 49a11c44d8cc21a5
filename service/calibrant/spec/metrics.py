"""Task metrics: the figures by which people decide a release."""

import difflib
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from calibrant.record import Options
from calibrant.spec.data import LABEL_NAMES
from calibrant.spec.fields import AnyCase, Percent, Source, Text

DetectionFormat = Literal["yolo", "yolov5", "detr", "rt-detr", "ssd", "nms"]

PLUGIN_GROUP = "calibrant.metrics"  # Of entry points.
METRIC_SOURCES = ("labels", "charset")
_COMMON = {"type", "output", "min", "max_drop"}
_LABELLED = {"labels", "label_key", "against"}
_OWN_FIELDS = {
    "classification": _LABELLED | {"threshold"},
    "detection": _LABELLED
    | {"format", "boxes", "scores", "classes", "count", "min_score", "nms_iou", "categories"}
    | {"class_count", "background", "box_units", "box_form"},
    "segmentation": _LABELLED | {"threshold", "class_axis", "ignore"},
    "embedding": {"mask"},
    "tokens": _LABELLED | {"mask", "threshold"},
    "ctc": _LABELLED | {"blank", "charset"},
    "ranking": _LABELLED | {"group", "mask"},
    "perplexity": set(),
    "transcription": _LABELLED | {"language"},
}
_OTHER_NAMES = {
    "map": "detection",
    "miou": "segmentation",
    "cer": "ctc",
    "wer": "transcription",
    "ppl": "perplexity",
    "ndcg": "ranking",
    "cosine": "embedding",
    "accuracy": "classification",
}


def unknown_metric(kind: str, plugins: Collection[str]) -> str:
    known = [*_OWN_FIELDS, *sorted(plugins)]
    likeliest = _OTHER_NAMES.get(kind) or difflib.get_close_matches(kind, known, n=1, cutoff=0)[0]
    return (
        f'there is no metric "{kind}"; did you mean "{likeliest}"? There are {", ".join(known)}, '
        f"and others are installed on the workers as entry points of {PLUGIN_GROUP}"
    )


class Metric(Options):
    """In percent, higher being better. With neither `min` nor `max_drop`, it is only reported."""

    type: Annotated[str, Field(pattern=r"^[a-z][\w.-]{0,63}$"), AnyCase] = Field(
        description=f"{', '.join(_OWN_FIELDS)}, or a plug-in that the workers have"
    )
    output: Text | None = Field(None, description="By default the first")
    min: Percent | None = None
    max_drop: Percent | None = Field(None, description="The most points under the float model's value")
    labels: Source | None = Field(
        None, description="COCO JSON, YOLO labels, mask pictures, transcripts or an .npy file"
    )
    label_key: Text | None = Field(None, description="The array in each shard; by default the job's")
    against: Literal["labels", "float"] | None = Field(
        None, description="By default labels, if there are any"
    )

    group: Text | None = Field(None, description="The array or column that says which query a row belongs to")

    threshold: float | None = Field(None, description="Above it, a single score means class 1")
    class_axis: Literal[1, -1] | None = None
    ignore: int | None = Field(None, description="The label of pixels that do not count; by default 255")
    mask: Text | None = Field(None, description="The input that says which tokens count")
    blank: int = 0
    charset: Source | None = Field(None, description="One character a line, or a vocab.json")
    language: Text | None = Field(None, description="Such as en; by default detected")
    format: Annotated[DetectionFormat, AnyCase] | None = None
    boxes: Text | None = None
    scores: Text | None = None
    classes: Text | None = None
    count: Text | None = None
    class_count: int | None = Field(None, ge=1, description="Of YOLO's rows after the box, the class scores")
    background: Literal["first", "last", "none"] | None = Field(None, description="SSD's class for no object")
    box_units: Literal["pixels", "unit"] | None = Field(None, description="`unit` runs from 0 to 1")
    box_form: Literal["corners", "centre"] = Field(
        "corners", description="With `nms`; `centre` has width and height"
    )
    min_score: float = Field(0.25, ge=0, le=1, description="Of the float detections that stand for labels")
    nms_iou: float = Field(0.7, gt=0, le=1)
    categories: Literal["by_id", "in_order"] | None = Field(None, description="How classes map to COCO's")
    options: dict[str, JsonValue] = Field({}, description="For a plug-in")

    @model_validator(mode="before")
    @classmethod
    def _from_type(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        known = _COMMON | _OWN_FIELDS.get(self.type, _LABELLED | {"options", "group"})
        if foreign := sorted(self.model_dump(exclude_defaults=True).keys() - known):
            raise ValueError(f'"{self.type}" takes no {foreign[0]}, only {", ".join(sorted(known))}')
        if sum(map(bool, (self.labels, self.label_key, self.against == "float"))) > 1:
            raise ValueError("give only one of labels, label_key and `against: float`")
        if self.type == "ranking" and not self.group:
            raise ValueError(
                "ranking needs `group`: the array or column that says which query a row belongs to"
            )
        return self

    @property
    def is_plugin(self) -> bool:
        return self.type not in _OWN_FIELDS

    @property
    def has_limit(self) -> bool:
        return self.min is not None or self.max_drop is not None

    @property
    def sources(self) -> dict[str, str]:
        return {field: uri for field in METRIC_SOURCES if (uri := getattr(self, field))}

    def label_keys(self, of_job: str | None) -> tuple[str, ...]:
        """The arrays in a shard that may hold its labels."""
        if self.labels or self.against == "float" or self.type in ("embedding", "perplexity"):
            return ()
        return (key,) if (key := self.label_key or of_job) else LABEL_NAMES
