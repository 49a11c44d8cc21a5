"""Choosing which files are shards, and trying some of them against the model.

Every shard is checked in full when it is collected. Trying a few here finds most faults in a second.
"""

import re
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.spec.data import PICTURE_SUFFIXES, SHARD_SUFFIXES
from calibrant.store.sources import SourceFile, Sources
from calibrant_workers.shards.batch import Batch
from calibrant_workers.shards.errors import UnreadableShard
from calibrant_workers.shards.reader import ShardReader
from calibrant_workers.signature import ShapeSpan, join_spans
from calibrant_workers.wording import listing

_TRIED_SHARDS = 8
_TRIED_BYTES = 256 << 20
_MOST_DAMAGED = 64
_PICTURES = "pictures"
_LABEL_FILE = re.compile(r"(?<![a-z])labels?[\W\d_]*\.npy$")
# The earlier a format stands here, the less likely a file of it is to be a stray.
_ARRAY_FORMATS = (".npz", ".tar", ".tgz", ".npy", ".safetensors", ".zip", ".gz")


@dataclass
class Data:
    shards: list[SourceFile] = field(default_factory=list)
    example: Batch | None = None
    spans: dict[str, ShapeSpan] = field(default_factory=dict)  # Of the shards tried.
    has_labels: bool = False
    warnings: list[Problem] = field(default_factory=list)


class DataSurvey:
    def __init__(self, sources: Sources, reader: ShardReader, scratch: Path) -> None:
        self._sources, self._reader, self._scratch = sources, reader, scratch

    def survey(self, locations: list[str]) -> Data:
        files = self._sources.expand(locations)
        by_format: dict[str, list[SourceFile]] = defaultdict(list)
        for file in files:
            by_format[_format(file)].append(file)
        main, data = self._find_main(by_format, ", ".join(locations))
        stray = {
            file.uri
            for kind, others in by_format.items()
            if kind != main
            for file in self._strays(kind, others, data)
        }
        data.shards = [file for file in files if file.uri not in stray]
        if ignored := [file.name for file in files if file.uri in stray]:
            message = f"ignored files that hold no input of this model: {listing(ignored)}"
            data.warnings.append(Problem(code="stray_files", message=message))
        return data

    def _find_main(self, by_format: dict[str, list[SourceFile]], where: str) -> tuple[str, Data]:
        """Return the format that has to fit. If none does, the likeliest one's fault is the job's."""
        faults = []
        for kind in self._likely_formats(by_format):
            data = Data()
            try:
                self._try_main(by_format[kind], data, where, is_known=bool(kind))
            except CalibrantError as error:
                if error.code != "data_mismatch":
                    raise
                faults.append(error)
            else:
                return kind, data
        raise faults[0]

    def _likely_formats(self, by_format: dict[str, list[SourceFile]]) -> list[str]:
        def amount(kind: str) -> tuple[int, int]:
            return len(by_format[kind]), sum(file.size for file in by_format[kind])

        if self._reader.spec.preprocess and _PICTURES in by_format:
            return [_PICTURES]
        if arrays := [kind for kind in _ARRAY_FORMATS if kind in by_format]:
            return list(dict.fromkeys([max(arrays, key=amount), arrays[0]]))
        others = [kind for kind in by_format if kind]
        return sorted(others, key=amount, reverse=True) or [""]

    def _try_main(self, files: list[SourceFile], data: Data, where: str, *, is_known: bool) -> None:
        step = max(len(files) // _TRIED_SHARDS, 1)
        spread = [file for offset in range(step) for file in files[offset::step]]
        damaged: list[UnreadableShard] = []
        sound = size = 0
        for file in spread[:_MOST_DAMAGED]:
            if sound >= _TRIED_SHARDS or (sound and size + file.size > _TRIED_BYTES):
                return
            try:
                self._try(file, data)
                sound, size = sound + 1, size + file.size
            except UnreadableShard as error:
                damaged.append(error)
        if sound:
            return
        if not is_known:
            raise CalibrantError(
                "no_data",
                f"there are no shards at {where}, only files such as {files[0].name}; "
                "use .npz, .npy, .safetensors, Polygraphy's .json, .tar, .zip or pictures",
            )
        if len(files) == len(damaged):
            others = f"; nor can any of the other {len(files) - 1}" if len(files) > 1 else ""
            raise CalibrantError(damaged[0].code, f"{damaged[0]}{others}")

    def _strays(self, kind: str, files: list[SourceFile], data: Data) -> list[SourceFile]:
        """A file of another format than most is a shard only if it fits, or is an array file with damage."""
        if not kind:
            return files
        stray = []
        for file in files[:_TRIED_SHARDS]:
            try:
                self._try(file, data)
            except UnreadableShard:
                if kind not in (".npz", ".tar"):
                    stray.append(file)
            except CalibrantError as error:
                if error.code != "data_mismatch":
                    raise
                stray.append(file)
        return files if len(stray) == _TRIED_SHARDS else stray

    def _try(self, file: SourceFile, data: Data) -> None:
        with self._sources.local_copy(file, self._scratch) as path:
            stream = self._reader.read(path, file.name, batch_size=1)
            with closing(iter(stream)) as batches:
                batch = next(batches, None)
        data.example = data.example or batch
        data.spans = join_spans([data.spans, stream.spans])
        data.has_labels |= batch is not None and batch.labels is not None
        for name, key in stream.renamed.items():
            message = f'the shards have no array named "{name}", so "{key}", the only one that fits, is used'
            if (warning := Problem(code="array_renamed", message=message)) not in data.warnings:
                data.warnings.append(warning)


def _format(file: SourceFile) -> str:
    """Return "" for a file that is no shard by its name."""
    path = PurePosixPath(file.name.lower())
    if path.suffix not in SHARD_SUFFIXES or _LABEL_FILE.search(path.name):
        return ""
    return _PICTURES if path.suffix in PICTURE_SUFFIXES else path.suffix
