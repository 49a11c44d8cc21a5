"""The index under models/<name>/, from which published engines are found without Redis."""

import difflib
import functools
import logging
from collections.abc import Iterator
from datetime import UTC, datetime

from pydantic import ValidationError

from calibrant.catalog import INDEX_FORMAT, IndexEntry, ModelSummary, PublishedEngine
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.spec.names import tidy_name
from calibrant.store.base import Store

INDEX = "models/"
_CACHED_ENTRIES = 20_000
_log = logging.getLogger(__name__)


def add_entry(store: Store, manifest: Manifest) -> None:
    """List a job's engines under its name. Doing so twice changes nothing."""
    files = {file.path: file for file in manifest.files}
    engines = [
        PublishedEngine(
            **engine.model_dump(include={"target", "gpu", "precision", "runtime", "runtime_version", "os"}),
            **files[engine.path].model_dump(),
            architecture=engine.details.get("architecture"),
            hardware_compatibility=engine.details.get("hardware_compatibility"),
            executed=engine.executed,
            job=manifest.job,
            created_at=manifest.created_at,
        )
        for engine in manifest.engines
        if engine.state == "succeeded" and engine.path is not None
    ]
    if engines:
        entry = IndexEntry(
            name=manifest.name, job=manifest.job, created_at=manifest.created_at, engines=engines
        )
        store.create(entry_key(manifest), entry.model_dump_json(indent=2).encode())


def entry_key(manifest: Manifest) -> str:
    time = datetime.fromisoformat(manifest.created_at).astimezone(UTC)
    return f"{INDEX}{manifest.name}/{time:%Y%m%dT%H%M%S.%fZ}-{manifest.job}.json"


class Index:
    """Reads the index. An entry never changes, so each is fetched once; only listings go to the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read = functools.lru_cache(maxsize=_CACHED_ENTRIES)(functools.partial(read_entry, store))

    def keys(self, name: str | None = None) -> dict[str, list[str]]:
        """Return the keys of one model's entries, or of every model's, newest first."""
        keys: dict[str, list[str]] = {}
        for info in self._store.list(f"{INDEX}{name}/" if name else INDEX):
            model, _, file = info.key.removeprefix(INDEX).partition("/")
            if _is_entry(file):
                keys.setdefault(model, []).append(info.key)
        return {model: found[::-1] for model, found in keys.items()}

    def entries(self, name: str) -> Iterator[IndexEntry]:
        """Yield a model's entries, newest first, reading each only when it is asked for."""
        keys = self.keys(name).get(name) if name and name == tidy_name(name) else None
        if not keys:
            known = ", ".join(difflib.get_close_matches(name[:200], list(self.keys()), n=10, cutoff=0))
            others = f"there are engines for: {known}" if known else "nothing has been published yet"
            raise CalibrantError("model_not_found", f"no engine is published under {name[:200]!r}; {others}")
        return filter(None, map(self._read, keys))

    def models(self) -> list[ModelSummary]:
        return [
            ModelSummary(name=name, versions=len(keys), latest=latest)
            for name, keys in self.keys().items()
            if (latest := next(filter(None, map(self._read, keys)), None))
        ]


def read_entry(store: Store, key: str) -> IndexEntry | None:
    try:
        entry = IndexEntry.model_validate_json(store.read(key))
    except ValidationError:
        _log.warning("index_entry_unreadable", extra={"key": key})
        return None
    except CalibrantError as error:
        if error.code == "not_found":  # Removed since it was listed.
            return None
        raise
    return entry if entry.format <= INDEX_FORMAT else None


def _is_entry(file: str) -> bool:
    # A store at the top of a bucket may share models/ with people's own files.
    return file[:8].isdigit() and file[8:9] == "T" and file.endswith(".json") and "/" not in file
