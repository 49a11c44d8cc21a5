"""Choosing which files are shards, and trying some of them against the model.

Every shard is checked in full when it is collected. Trying a few here finds most faults in a second.
"""

from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec.data import PICTURE_SUFFIXES, RAW_ADVICE, SHARD_SUFFIXES
from calibrant_workers.planning.strays import FirstRead, by_series, find_strays
from calibrant_workers.shards.batch import Batch
from calibrant_workers.shards.errors import UnreadableShard
from calibrant_workers.shards.matching import is_side_file
from calibrant_workers.shards.reader import ShardReader, ShardStream
from calibrant_workers.signature import ShapeSpan, join_spans
from calibrant_workers.wording import listing

_TRIED_SHARDS = 8
_TRIED_BYTES = 256 << 20
_MOST_DAMAGED = 64
_PICTURES = "pictures"
# The earlier a format stands here, the less likely a file of it is to be a stray.
_ARRAY_FORMATS = (".npz", ".tar", ".tgz", ".npy", ".safetensors", ".zip", ".gz")


@dataclass
class Data:
    shards: list[SourceFile] = field(default_factory=list)
    strays: set[str] = field(default_factory=set)  # By URI.
    example: Batch | None = None
    spans: dict[str, ShapeSpan] = field(default_factory=dict)  # Of the shards tried.
    has_labels: bool = False
    has_pictures: bool = False
    is_raw: bool = False
    warnings: list[Problem] = field(default_factory=list)
    packed: dict[str, list[SourceFile]] = field(default_factory=dict)  # As planning packed loose files.

    def files_in(self, shard: SourceFile) -> list[SourceFile]:
        """The user's own files, for which a shard stands."""
        return self.packed.get(shard.uri, [shard])

    @property
    def files(self) -> list[SourceFile]:
        return [file for shard in self.shards for file in self.files_in(shard)]


class DataSurvey:
    def __init__(self, sources: Sources, reader: ShardReader, scratch: Path) -> None:
        self._sources, self._reader, self._scratch = sources, reader, scratch

    def survey(self, files: list[SourceFile], where: str) -> Data:
        by_format: dict[str, list[SourceFile]] = defaultdict(list)
        for file in files:
            by_format[_format(file)].append(file)
        main, data = self._find_main(by_format, where)
        data.strays |= {
            file.uri
            for kind, others in by_format.items()
            if kind != main
            for file in self._strays(kind, others, data)
        }
        data.shards = [file for file in files if file.uri not in data.strays]
        if ignored := [file.name for file in files if file.uri in data.strays]:
            message = f"ignored files that hold no input of this model: {listing(ignored)}"
            data.warnings.append(Problem(code="stray_files", message=message))
        if odd := _odd_ones_out(data.shards):
            message = (
                f"files unlike the other shards fit the model, and are used as samples too: {listing(odd)}; "
                "move them away if they are not samples"
            )
            data.warnings.append(Problem(code="mixed_formats", message=message))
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
        reads = self._try_some(spread[:_MOST_DAMAGED], data)
        # A spread over many shards would miss a stray, which is mostly small.
        tried = {read.file.uri for read in reads}
        missed = [
            series[0] for series in by_series(files).values() if tried.isdisjoint(f.uri for f in series)
        ]
        small = sorted((file for file in missed if file.size <= _TRIED_BYTES), key=lambda file: file.size)
        reads += self._try_some(small[:_TRIED_SHARDS], data)
        data.strays = {file.uri for file in find_strays(files, reads)}
        faults = [read.fault for read in reads if read.fault and read.file.uri not in data.strays]
        if misfit := next((fault for fault in faults if not isinstance(fault, UnreadableShard)), None):
            raise misfit
        if len(faults) < len(reads):
            return
        if not is_known:
            raise CalibrantError(
                "no_data",
                f"there are no shards at {where}, only files such as {files[0].name}; "
                f"use .npz, .npy, .safetensors, Polygraphy's .json, .tar, .zip or pictures; {RAW_ADVICE}",
            )
        if len(files) == len(faults):
            others = f"; nor can any of the other {len(files) - 1}" if len(files) > 1 else ""
            raise CalibrantError(faults[0].code, f"{faults[0]}{others}")

    def _try_some(self, files: list[SourceFile], data: Data) -> list[FirstRead]:
        reads: list[FirstRead] = []
        for file in files:
            sizes = [read.file.size for read in reads if not isinstance(read.fault, UnreadableShard)]
            is_settled = any(not read.fault or read.names_an_input for read in reads)
            if len(sizes) >= _TRIED_SHARDS or (
                sizes and is_settled and sum(sizes) + file.size > _TRIED_BYTES
            ):
                break
            reads.append(self._try(file, data))
        return reads

    def _strays(self, kind: str, files: list[SourceFile], data: Data) -> list[SourceFile]:
        """A file of another format than most is a shard only if it fits, or is an array file with damage."""
        if not kind:
            return files
        stray = [
            file
            for file in files[:_TRIED_SHARDS]
            if (fault := self._try(file, data).fault)
            and not (isinstance(fault, UnreadableShard) and kind in (".npz", ".tar"))
        ]
        return files if len(stray) == _TRIED_SHARDS else stray

    def _try(self, file: SourceFile, data: Data) -> FirstRead:
        fault = None
        try:
            with self._sources.open(file, self._scratch, whole=False) as opened:
                stream = self._reader.read(opened, file.name, batch_size=1)
                with closing(iter(stream)) as batches:
                    self._note(next(batches, None), stream, data)
        except CalibrantError as error:
            if error.code not in ("data_mismatch", "unreadable_shard"):
                raise
            fault = error
        names_an_input = not self._reader.inputs.keys().isdisjoint(stream.ranks)
        least = max(2, *(len(tensor.shape or ()) - 1 for tensor in self._reader.inputs.values()))
        return FirstRead(file, fault, names_an_input, max(stream.ranks.values(), default=least) < least)

    @staticmethod
    def _note(batch: Batch | None, stream: ShardStream, data: Data) -> None:
        data.example = data.example or batch
        data.spans = join_spans([data.spans, stream.spans])
        data.has_labels |= stream.has_labels
        data.has_pictures |= stream.has_pictures
        for name, key in stream.renamed.items():
            message = f'the shards have no array named "{name}", so "{key}", the only one that fits, is used'
            if (warning := Problem(code="array_renamed", message=message)) not in data.warnings:
                data.warnings.append(warning)


def _odd_ones_out(shards: list[SourceFile]) -> list[str]:
    """Name the lone arrays and pictures among shards of another format: only a shape vouches for them."""
    sizes: Counter[str] = Counter()
    for file in shards:
        sizes[_format(file)] += file.size
    doubtful = {".npy", _PICTURES} - {kind for kind, _ in sizes.most_common(1)}
    return [
        file.name for file, *others in by_series(shards).values() if not others and _format(file) in doubtful
    ]


def is_picture(file: SourceFile) -> bool:
    return _format(file) == _PICTURES


def _format(file: SourceFile) -> str:
    """Return "" for a file that is no shard by its name."""
    path = PurePosixPath(file.name.lower())
    if path.suffix not in SHARD_SUFFIXES or is_side_file(path.name):
        return ""
    return _PICTURES if path.suffix in PICTURE_SUFFIXES else path.suffix
