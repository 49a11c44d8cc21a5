"""Giving each evaluation sample its name and, for each metric that has labels, its label."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from calibrant.errors import CalibrantError
from calibrant.record import Record
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec.data import PICTURE_SUFFIXES
from calibrant.spec.metrics import Metric
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.batches import Member, ReferenceBatch
from calibrant_workers.evaluation.labels.coco import CocoBoxes
from calibrant_workers.evaluation.labels.files import read_bytes, unreadable
from calibrant_workers.evaluation.labels.folders import ClassFolders
from calibrant_workers.evaluation.labels.lists import NamedList, OrderedList, read_list
from calibrant_workers.evaluation.labels.masks import MaskPictures
from calibrant_workers.evaluation.labels.yolo import OwnClasses, YoloBoxes
from calibrant_workers.evaluation.metrics.base import JOB_LABELS, LabelError
from calibrant_workers.shards.batch import Batch, Origin

_ROW = re.compile(r"((?:the query in |window \d+ of )?(?:line|row) \d+(?: at token \d+)?)\.\w+")


class LabelPlace(Record):
    """Where one metric's labels are, and what planning found that reading them needs."""

    spec: Metric
    keys: list[str] = []  # Of arrays in the shards.
    files: list[SourceFile] = []
    classes: int | None = None  # Of a detector.
    example: str = ""  # One sample's name.
    encoding: str | None = None  # Of a list.
    own: OwnClasses = OwnClasses()
    folders: dict[str, str] = {}  # The class of the files in each.


class LabelPlan(Record):
    places: dict[int, LabelPlace] = {}  # By metric, and under JOB_LABELS.
    starts: dict[str, int] = {}  # The position of each shard's first sample, where a list goes by order.
    group: str | None = None  # The array that says which samples are scored together.


class InShards:
    def __init__(self, keys: list[str]) -> None:
        self._keys = keys

    def find(self, shard: SourceFile, origin: Origin) -> Array | None:
        label = next((origin.labels[key] for key in self._keys if key in origin.labels), None)
        if isinstance(label, str):
            raise LabelError(label)
        return label


class Labels:
    def __init__(self, plan: LabelPlan, sources: Sources, scratch: Path) -> None:
        self._read = partial(read_bytes, sources, scratch=scratch)
        self.group = plan.group
        self.finders = {number: self._open(place, plan.starts) for number, place in plan.places.items()}

    def attach(self, shards: Sequence[SourceFile], batch: Batch) -> ReferenceBatch:
        names = [sample_name(shards[origin.shard], origin) for origin in batch.origins]
        truths: dict[int, list[Array | None]] = {number: [] for number in self.finders}
        fault = None
        for name, origin in zip(names, batch.origins, strict=True):
            for number, finder in self.finders.items():
                try:
                    truths[number].append(finder.find(shards[origin.shard], origin))
                except LabelError as error:
                    if number != JOB_LABELS:
                        raise no_label(name, error) from None
                    truths[number].append(None)
                    fault = fault or no_label(name, error).message
        members = [self.member(shards[origin.shard], origin) for origin in batch.origins if self.group]
        return ReferenceBatch(
            batch.arrays,
            batch.samples,
            batch.padding,
            names=names,
            truths=truths,
            members=members,
            label_fault=fault,
        )

    def member(self, shard: SourceFile, origin: Origin) -> Member:
        group = origin.labels.get(
            self.group or "", f'it has no "{self.group}"; `group` names an array or a column'
        )
        if isinstance(group, str) or group.size != 1:
            cause = group if isinstance(group, str) else f'its "{self.group}" has {group.size} values'
            raise CalibrantError("label_mismatch", f"{sample_name(shard, origin)} is in no group: {cause}")
        return Member(str(group.item()), shard.name, origin.index)

    def _open(
        self, place: LabelPlace, starts: dict[str, int]
    ) -> InShards | ClassFolders | CocoBoxes | YoloBoxes | MaskPictures | NamedList | OrderedList:
        if place.folders:
            return ClassFolders(place.folders)
        if not place.files:
            return InShards(place.keys)
        kind, file = place.spec.type, place.files[0]
        if kind == "detection" and any(each.name.lower().endswith(".txt") for each in place.files):
            return YoloBoxes(place.files, self._read, place.own)
        masks = [each for each in place.files if PurePosixPath(each.name).suffix.lower() in PICTURE_SUFFIXES]
        if masks and kind not in ("classification", "ctc", "detection", "tokens", "transcription"):
            return MaskPictures(masks, self._read)
        is_json = file.name.lower().endswith(".json")
        if masks or len(place.files) > 1 or is_json != (kind == "detection"):
            forms = {
                "detection": "one COCO .json file, or a folder of YOLO's .txt files",
                "segmentation": "mask pictures",
            }
            raise unreadable(
                file, f"metric {kind} takes {forms.get(kind, 'one .txt, .tsv, .csv or .npy file')}"
            )
        if kind == "detection":
            return CocoBoxes(self._read(file), file, place.spec, place.classes)
        return read_list(self._read(file), file, place.example, starts, place.encoding)


def sample_name(shard: SourceFile, origin: Origin) -> str:
    if shard.content_sha256 and origin.name:  # Planning made it, of loose files or of a table's rows.
        table, row = shard.name.rpartition("/")[0], _ROW.fullmatch(origin.name)
        return f"{row[1]} of {table}" if row else origin.name.removesuffix(".npz")
    if origin.name == shard.name and not origin.index:
        return shard.name
    return (
        f"{origin.name if origin.name not in ('', shard.name) else f'sample {origin.index}'} of {shard.name}"
    )


def no_label(name: str, error: LabelError) -> CalibrantError:
    return CalibrantError("label_mismatch", f"no label fits {name}: {error}")
