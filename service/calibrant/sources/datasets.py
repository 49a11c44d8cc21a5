"""Files that name other files: an Ultralytics dataset's data.yaml, and a list with a path on each line.

Each stands for a folder of its own name. That of a dataset has `train/`, `val/` and `labels/`.
"""

import os
import posixpath
import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from calibrant.errors import CalibrantError
from calibrant.spec import JobSpec, uris
from calibrant.spec.data import AUDIO_SUFFIXES, PICTURE_SUFFIXES, RAW_ADVICE, SHARD_SUFFIXES
from calibrant.spec.documents import read_document
from calibrant.store.local_files import find_files
from calibrant.system.text import decode

PICTURES = 512  # Taken from each split: as many as a job evaluates by default, and enough to calibrate.
_MOST_BYTES = 64 << 20


def is_dataset(uri: str) -> bool:
    return uri.rstrip("/").lower().endswith((".yaml", ".yml"))


def names_files(uri: str, spec: JobSpec) -> bool:
    """Once uploaded, it is a folder. With a tokenizer, a .txt file holds texts."""
    is_text = spec.preprocess and spec.preprocess.tokenizer
    is_list = uri.lower().endswith(".txt") and uri in (*spec.data, *spec.eval_data) and not is_text
    return (is_list or is_dataset(uri)) and not uri.endswith("/") and "*" not in uri


def local_addresses(location: str) -> list[str]:
    is_there = uris.is_local(location) and os.path.exists(location)  # noqa: PTH110 (Path.exists may raise)
    return [*map(str, find_files(location)[1])] if is_there else []


def check_list_size(uri: str, size: int) -> None:
    if size > _MOST_BYTES:
        raise CalibrantError(
            "no_data", f"{uri} is over {_MOST_BYTES >> 20} MiB, so no list of paths; {RAW_ADVICE}"
        )


def read_description(content: bytes, name: str) -> dict[str, Any]:
    try:
        described = read_document(content)
    except CalibrantError as error:
        raise CalibrantError("invalid_dataset", f"{name}: {error}") from None
    if not isinstance(described, dict) or not _validation(described):
        raise CalibrantError("invalid_dataset", f"{name} has no `val`, so it is no dataset of Ultralytics'")
    return described


def is_description(content: bytes) -> bool:
    try:
        return bool(read_description(content, ""))
    except CalibrantError:
        return False


@dataclass(frozen=True)
class NamedFiles:
    """Follows the names in such files, wherever they lie."""

    find: Callable[[str], list[str]]  # The address of a file, or those under a folder, or none.
    read: Callable[[str], bytes]

    def of(self, uri: str, spec: JobSpec) -> dict[str, str]:
        """Addresses, by their paths in the folder that it stands for."""
        if uris.parse_upload(uri):
            raise _invalid(
                uri, "it names files that were not uploaded with it; use `calibrant submit`, or s3://"
            )
        if not is_dataset(uri):
            paths = self._paths_in(uri, SHARD_SUFFIXES | AUDIO_SUFFIXES)
            if not (listed := self._located(uri, paths)):
                raise CalibrantError("not_found", f"{uri} names {paths[0]}, and there is no such file")
            return _by_path(listed)
        described = read_description(self.read(uri), posixpath.basename(uri))
        entries = _validation(described)
        roots = _roots(uri, str(described.get("path") or "."))
        root, found = next(
            ((each, found) for each in roots if (found := self._split(each, entries))), ("", [])
        )
        if not found:
            raise _invalid(
                uri, f"its val, {entries}, has no pictures under {roots[0]}; correct that, or its `path`"
            )
        val = _by_path(_some(found, max(spec.quality.samples or 0, PICTURES)))
        train = _by_path(
            _some(self._split(root, described.get("train") if uri in spec.data else []), PICTURES)
        )
        labels = {posixpath.splitext(path)[0] + ".txt": _label_file(each) for path, each in val.items()}
        present = {
            file for folder in {*map(posixpath.dirname, labels.values())} for file in self.find(folder)
        }
        return (
            {f"train/{path}": each for path, each in train.items()}
            | {f"val/{path}": each for path, each in val.items()}
            | {f"labels/val/{path}": each for path, each in labels.items() if each in present}
            | {"labels/data.yaml": uri}
        )

    def _split(self, root: str, entries: Any) -> list[str]:
        """Each entry is a folder or a list. Either may be of pictures that were never fetched."""
        pictures = []
        for entry in map(str, filter(None, entries if isinstance(entries, list) else [entries])):
            found = next(filter(None, (self.find(_joined(root, each)) for each in _endings(entry))), [])
            if found and entry.lower().endswith(".txt"):
                found = self._located(found[0], self._paths_in(found[0], PICTURE_SUFFIXES))
            pictures += found
        return sorted({each for each in pictures if _suffix(each) in PICTURE_SUFFIXES})

    def _paths_in(self, uri: str, suffixes: frozenset[str]) -> list[str]:
        lines = [line.strip().strip('"') for line in decode(self.read(uri), "replace").splitlines()]
        paths = [line for line in lines if line and not line.startswith("#")]
        if odd := next((each for each in paths if _suffix(each) not in suffixes), None if paths else " "):
            raise CalibrantError(
                "no_data",
                f'{posixpath.basename(uri)} has "{odd:.80}", which is no path of a sample; {RAW_ADVICE}',
            )
        return [each.replace("\\", "/") for each in paths]

    def _located(self, uri: str, paths: list[str]) -> list[str]:
        """A list's paths start from its folder or, as Darknet's do, from one above it. Or they have moved."""
        first, folders = paths[0], _above(uri)
        moves = [(folders[0], first.removesuffix(each)) for each in _endings(first)[1:] if "/" in each]
        for base, old in (*((each, "") for each in folders), *moves):
            if self.find(_joined(base, first.removeprefix(old))):
                return list(dict.fromkeys(_joined(base, each.removeprefix(old)) for each in paths))
        return []


def _validation(described: dict[str, Any]) -> Any:
    return described.get("val") or described.get("validation")


def _endings(path: str) -> list[str]:
    """It, and then with ever fewer of its first folders, which Roboflow, CVAT and other machines put there.

    `images` alone may hold every split.
    """
    parts = path.replace("\\", "/").rstrip("/").split("/")
    starts = (
        n for n in range(1, len(parts)) if parts[n] and (parts[n:] != ["images"] or parts[n - 1] == "..")
    )
    return [path, *("/".join(parts[start:]) for start in starts)]


def _roots(uri: str, path: str) -> list[str]:
    """Ultralytics looks from where it runs, and in a folder `datasets`. Or the dataset has been moved."""
    here, *above = _above(uri)
    near = [each for base in (here, *above[:1]) for each in (base, _joined(base, "datasets"))]
    return list(dict.fromkeys([*(_joined(each, path) for each in near if path != "."), here]))


def _above(uri: str) -> list[str]:
    root, path = _split_root(uri)
    return [root + str(each) for each in PurePosixPath(path).parents]


def _joined(folder: str, path: str) -> str:
    path = path.replace("\\", "/")
    if not uris.is_local(path):
        return path.rstrip("/")
    root, start = _split_root("" if path.startswith("/") else folder)
    return root + posixpath.normpath(posixpath.join(start, path))


def _split_root(uri: str) -> tuple[str, str]:
    """A bucket is no part of the path, so that `..` never leads to another."""
    root = found[0] if (found := re.match(f"{uris.S3}[^/]+|{uris.STORE[:-1]}", uri)) else ""
    return root, uri.removeprefix(root) or "/"


def _label_file(picture: str) -> str:
    """In `labels` for the last `images`, or else beside it."""
    return posixpath.splitext("/labels/".join(picture.rsplit("/images/", 1)))[0] + ".txt"


def _some(files: list[str], most: int) -> list[str]:
    return sorted(random.Random(0).sample(files, min(most, len(files))))


def _by_path(files: list[str]) -> dict[str, str]:
    """From the folder that holds them all."""
    shared = posixpath.commonprefix(files).rpartition("/")[0]
    return {each.removeprefix(f"{shared}/"): each for each in files}


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()


def _invalid(uri: str, cause: str) -> CalibrantError:
    return CalibrantError("invalid_dataset", f"{posixpath.basename(uri)} cannot be used: {cause}")
