"""Boxes from YOLO's label files: one for each picture that has objects, with an object on each line."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import PurePosixPath

import numpy as np

from calibrant.record import Record
from calibrant.sources.datasets import is_dataset, read_description
from calibrant.sources.reader import SourceFile
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.labels.files import as_text, unreadable
from calibrant_workers.evaluation.metrics.base import LabelError
from calibrant_workers.evaluation.metrics.class_names import in_order, key
from calibrant_workers.shards.batch import Origin

_UNKNOWN = -1  # A class that the model lacks. Its objects do not count.
_FORM = "a class, and then a box's centre, width and height, or an outline's points, from 0 to 1"


class OwnClasses(Record):
    """What a detector says of itself."""

    names: list[str] = []
    has_keypoints: bool = False


class YoloBoxes:
    def __init__(self, files: list[SourceFile], read: Callable[[SourceFile], bytes], own: OwnClasses) -> None:
        self._read, self._has_keypoints = read, own.has_keypoints
        self._by_stem: dict[str, list[SourceFile]] = defaultdict(list)
        self._numbers: dict[float, int] = {}
        for file in files:
            if file.name.lower().endswith(".txt"):
                self._by_stem[PurePosixPath(file.name).stem].append(file)
            elif is_dataset(file.name):
                described = read_description(read(file), file.name)
                self._has_keypoints |= "kpt_shape" in described
                self._numbers = _renumbering(described.get("names"), own.names)

    def file_for(self, picture: str) -> SourceFile | None:
        """The one of its name, in the folders that are most like its own. Those at the top may differ."""
        folders = _folders(picture)
        depths = {
            file: sum(map(str.__eq__, folders, own))
            for file in self._by_stem.get(PurePosixPath(picture).stem, ())
            if all(map(str.__eq__, folders[:-1], (own := _folders(file.name))[:-1]))
        }
        best = [file for file, depth in depths.items() if depth == max(depths.values())]
        if len(best) > 1:
            raise LabelError(f"it is ambiguous whether {best[0].name} or {best[1].name} is its label file")
        return next(iter(best), None)

    def find(self, shard: SourceFile, origin: Origin) -> Array:
        if (placing := origin.placing) is None:
            raise LabelError("YOLO's labels go with pictures; beside arrays, keep the boxes in the shards")
        file = self.file_for(origin.name)
        lines = enumerate(as_text(self._read(file), file).split("\n") if file else (), 1)
        rows = {self._row(line, number, file) for number, line in lines if file and line.strip()}
        boxes = np.array(sorted(row for row in rows if row[4] != _UNKNOWN), np.float64).reshape(-1, 6)
        boxes[:, :4] = boxes[:, :4] * np.tile(placing.size, 2) + np.tile(placing.corner, 2)
        return boxes

    def _row(self, line: str, number: int, file: SourceFile) -> tuple[float, ...]:
        """Corners, class, and that it is no crowd. A confidence or keypoints may follow a box."""
        try:
            kind, *rest = map(float, line.split())
        except ValueError:
            kind, rest = -1, []
        is_outline = len(rest) >= 6 and len(rest) % 2 == 0 and not self._has_keypoints
        points = np.array(rest if is_outline else rest[:4])
        if len(points) < 4 or kind < 0 or kind % 1 or not ((points >= -0.01) & (points <= 1.01)).all():
            raise unreadable(file, f'line {number} is "{line.strip():.60}", where it takes {_FORM}')
        points = points.reshape(-1, 2)
        ends = (
            (points.min(0), points.max(0))
            if is_outline
            else (points[0] - points[1] / 2, points[0] + points[1] / 2)
        )
        return *ends[0], *ends[1], self._numbers.get(kind, kind), 0


def _folders(name: str) -> list[str]:
    """From the innermost, and without those that tell pictures from labels."""
    return [each for each in reversed(PurePosixPath(name).parent.parts) if each not in ("images", "labels")]


def _renumbering(names: object, own: list[str]) -> dict[float, int]:
    """By name, once a name has another number in the model. Otherwise they may be other spellings."""
    try:
        given, known = [*map(key, in_order(names))], [*map(key, own)]
    except ValueError:
        return {}
    moved = [name for n, name in enumerate(given) if name in known and known[n : n + 1] != [name]]
    # Numbers as names may only count from another start.
    if not moved or (all(map(str.isdecimal, moved)) and not {*given} <= {*known}):
        return {}
    return {n: known.index(name) if name in known else _UNKNOWN for n, name in enumerate(given)}
