"""Choosing which of a job's files are raw data, and putting shards made of them in their place."""

import hashlib
import json
import posixpath
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.record import Problem
from calibrant.sources.reader import SourceFile, Sources
from calibrant.spec import JobSpec
from calibrant.spec.data import (
    AUDIO_SUFFIXES,
    NUMBER_SUFFIXES,
    PICTURE_SUFFIXES,
    SHARD_SUFFIXES,
    Preprocess,
)
from calibrant.system.settings import MIB
from calibrant_workers.evaluation.metrics.base import Signature
from calibrant_workers.evaluation.metrics.ranking import ranks_vectors
from calibrant_workers.raw.feeding import Feeder
from calibrant_workers.raw.packing import Sample, pack
from calibrant_workers.raw.processor_config import from_config
from calibrant_workers.raw.samples import RawReader
from calibrant_workers.shards.errors import DamageError, MisfitError
from calibrant_workers.shards.matching import is_side_file
from calibrant_workers.thread_pool import in_order
from calibrant_workers.wording import listing

Keep = Callable[[Path], str]  # Puts a file where the job's other tasks find it, and returns its address.

_MOST_CONFIG_BYTES = 256 * MIB
_MOST_BYTES = 8192 * MIB
_MOST_NAMED = 8
_READ_AHEAD = 8
_LOOSE = ("audio", "pictures")  # A file of these kinds is one sample.


@dataclass(frozen=True)
class Converted:
    files: list[SourceFile]
    warnings: list[Problem] = field(default_factory=list)
    packed: dict[str, list[SourceFile]] = field(default_factory=dict)  # Each shard's loose files, by its URI.
    is_raw: bool = False


class RawData:
    def __init__(
        self,
        sources: Sources,
        signature: Signature,
        spec: JobSpec,
        scratch: Path,
        keep: Keep,
        feeder: Callable[[], Feeder] | None = None,
    ) -> None:
        self._feeder = feeder
        self._sources, self._inputs, self._scratch, self._keep = sources, signature.inputs, scratch, keep
        self._parts_pairs = ranks_vectors(spec.quality.metrics, signature.outputs)
        if (steps := spec.preprocess) and steps.config:
            spec = spec.model_copy(update={"preprocess": from_config(*self._whole(steps.config), steps)})
        self._spec, self.preprocess = spec, spec.preprocess
        self._tokenizer = self._whole(steps.tokenizer) if steps and steps.tokenizer else None

    def convert(self, sets: list[list[SourceFile]]) -> list[Converted]:
        """A set with no raw data stays as it is."""
        return [
            self._convert(raw, files) if (raw := self._raw_among(files)) else Converted(files)
            for files in sets
        ]

    def described(self, *, has_pictures: bool) -> dict[str, Any]:
        """For the provenance, by which a later job sees whether it is fed alike."""
        steps = self.preprocess or (Preprocess() if has_pictures else None)
        found: dict[str, Any] = {
            "preprocess": steps and steps.model_copy(update={"config": None}).model_dump(mode="json")
        }
        if self._tokenizer:
            # These two are left over from its last use, and differ from one saving to the next.
            kept = json.loads(self._tokenizer[0]) | {"truncation": None, "padding": None}
            found["tokenizer_sha256"] = hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()
        return found

    def _raw_among(self, files: list[SourceFile]) -> list[SourceFile]:
        """Those of the kind that takes the most room, unless there are shards that the spec may mean."""
        steps, wanted = self.preprocess or Preprocess(), self._spec.raw_suffixes
        rivals = {".npz"}
        if not (steps.tokenizer or steps.sample_rate):
            wanted |= PICTURE_SUFFIXES
            kinds = Counter(map(_kind, files))
            if kinds["pictures"] or kinds["audio"] or any(each.tokens for each in self._inputs):
                wanted -= NUMBER_SUFFIXES  # Such a table describes the files, or holds texts.
            # Then a .json file is likelier a dataset's description than Polygraphy's.
            is_described = self.preprocess or kinds["pictures"] > kinds[".json"]
            rivals = {*SHARD_SUFFIXES} - wanted - ({".json"} if is_described else set())
        sizes: Counter[str] = Counter()
        for file in files:
            if _suffix(file) in rivals and not is_side_file(posixpath.basename(file.name)):
                return []
            if _suffix(file) in wanted:
                sizes[_kind(file)] += file.size
        raw = [file for main, _ in sizes.most_common(1) for file in files if _kind(file) == main]
        if sizes["pictures"] > _MOST_BYTES:
            return []  # Too many for one worker to pack, and each can be a shard by itself.
        return sorted(raw, key=lambda file: file.name)

    def _convert(self, raw: list[SourceFile], files: list[SourceFile]) -> Converted:
        _check_size(sum(file.size for file in raw), _MOST_BYTES, raw)
        is_loose = _kind(raw[0]) in _LOOSE
        with _naming(raw[0]):
            reader = RawReader(
                self._inputs,
                self._spec,
                self._tokenizer,
                has_numbers=self._has_numbers(raw[0]),
                parts_pairs=self._parts_pairs,
                feeder=self._feeder() if self._feeder else None,
            )
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        paths = (folder / f"{folder.name}-{number}.tar" for number in count())
        made, size = Converted([], is_raw=True), 0
        usable: list[SourceFile] = []  # Loose files, since the last shard.
        # A table's shards do not depend on the other files, so their statistics serve again.
        for group in [raw] if is_loose else [[file] for file in raw]:
            title = posixpath.commonpath([file.name for file in group]) or _kind(group[0])
            samples = self._loose(reader, group, usable) if is_loose else self._rows(reader, group[0])
            for number, path in enumerate(pack(samples, paths, ends_by_name=is_loose), 1):
                size += path.stat().st_size
                if _kind(group[0]) != "pictures":  # They are packed as they are.
                    _check_size(size, _MOST_BYTES, raw)
                digest = hashlib.sha256(path.read_bytes()).hexdigest()
                named = {"name": f"{title}/part-{number:04d}.tar", "content_sha256": digest}
                made.files.append(shard := self._sources.pin(self._keep(path)).replace(**named))
                if usable:
                    made.packed[shard.uri], usable[:] = usable[:], []
        made.warnings.extend(self._judge(reader, raw))
        used = {file.uri for file in raw}
        if ignored := [file.name for file in files if file.uri not in used]:
            message = f"ignored files of another kind: {listing(ignored)}"
            made.warnings.append(Problem(code="stray_files", message=message))
        return made

    def _has_numbers(self, file: SourceFile) -> bool:
        steps = self.preprocess or Preprocess()
        if steps.tokenizer or steps.sample_rate or any(each.tokens for each in self._inputs):
            return False
        is_flat = all(len(each.shape or ()) < 3 for each in self._inputs)  # Or Parquet holds pictures.
        return _suffix(file) in NUMBER_SUFFIXES or (_suffix(file) == ".parquet" and is_flat)

    def _loose(
        self,
        reader: RawReader,
        files: list[SourceFile],
        usable: list[SourceFile],
    ) -> Iterator[Sample]:
        """Adds each sample's file to `usable`."""
        for file, content in zip(files, in_order(self._content, files, _READ_AHEAD), strict=True):
            with _naming(file):
                for sample in reader.from_file(content, file.name):
                    usable.append(file)
                    yield sample

    def _rows(self, reader: RawReader, file: SourceFile) -> Iterator[Sample]:
        with _naming(file), self._sources.local_copy(file, self._scratch) as path:
            yield from reader.from_table(path, file.name)

    def _judge(self, reader: RawReader, raw: list[SourceFile]) -> list[Problem]:
        bad, limit = reader.left_out, self._spec.max_bad_share
        named = ", ".join(bad[:_MOST_NAMED]) + f" and {len(bad) - _MOST_NAMED:,} more" * (
            len(bad) > _MOST_NAMED
        )
        if len(bad) == reader.seen:
            where = listing([file.name for file in raw], 3)
            raise CalibrantError("no_data", f"there is no usable sample in {where}{f': {named}' * bool(bad)}")
        if len(bad) / reader.seen > limit:
            share = f"{len(bad):,} of {reader.seen:,} samples are bad, and max_bad_share allows {limit:.0%}"
            raise CalibrantError("too_much_bad_data", f"{share}: {named}")
        return [Problem(code="sample_left_out", message=f"left out {named}")] * bool(bad)

    def _whole(self, uri: str) -> tuple[bytes, str]:
        file = self._sources.pin(uri)
        _check_size(file.size, _MOST_CONFIG_BYTES, [file])
        return self._content(file), file.name

    def _content(self, file: SourceFile) -> bytes:
        with self._sources.local_copy(file, self._scratch) as path:
            return path.read_bytes()


@contextmanager
def _naming(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except MisfitError as error:
        raise CalibrantError(error.code, f"{file.name}: {error}") from None
    except DamageError as error:
        raise CalibrantError("unreadable_shard", f"{file.name} cannot be read: {str(error)[:300]}") from None


def _suffix(file: SourceFile) -> str:
    return PurePosixPath(file.name).suffix.lower()


def _kind(file: SourceFile) -> str:
    suffix = _suffix(file)
    return "audio" if suffix in AUDIO_SUFFIXES else "pictures" if suffix in PICTURE_SUFFIXES else suffix


def _check_size(size: int, limit: int, files: list[SourceFile]) -> None:
    if size > limit:
        names = listing([file.name for file in files], 3)
        message = f"{names} come to over {limit // MIB:,} MiB; a few hundred samples are enough"
        raise CalibrantError("shard_too_large", message)
