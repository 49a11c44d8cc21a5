"""A picture's or clip's class, by the folder that it lies in."""

import posixpath
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

import numpy as np

from calibrant.sources.reader import SourceFile
from calibrant_workers.arrays import Array
from calibrant_workers.evaluation.labels.files import ByName
from calibrant_workers.shards.batch import Origin

_ANY_FILE = "file"


class ClassFolders:
    def __init__(self, classes: Mapping[str, str]) -> None:
        self._by_name = ByName(((f"{path}/{_ANY_FILE}", name) for path, name in classes.items()), "label_key")

    def find(self, shard: SourceFile, origin: Origin) -> Array:
        return np.array(self._by_name.find(f"{posixpath.dirname(origin.name)}/{_ANY_FILE}"))


def class_folders(names: Iterable[str]) -> dict[str, str]:
    """For each file's folder: the first part in which they differ, or else the last. "" above that depth."""
    paths = {name.rpartition("/")[0]: PurePosixPath(name).parent.parts for name in names}
    depth = len(posixpath.commonprefix(list(paths.values()))) - (len(paths) == 1)
    return {path: parts[depth] if 0 <= depth < len(parts) else "" for path, parts in paths.items()}
