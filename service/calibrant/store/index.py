"""The index under models/<name>/, from which published engines are found without Redis."""

import logging
import re
from datetime import UTC, datetime

from pydantic import ValidationError

from calibrant.catalog import INDEX_FORMAT, IndexEntry, PublishedEngine
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.store.base import Store

INDEX = "models/"
# A store at the top of a bucket may share models/ with people's own files.
ENTRY_FILE = re.compile(r"(\d{8}T\d{6}\.\d{6}Z)-([^/]+)\.json")
# Empty files, by which a listing shows each runtime and GPU that a model has ever had an engine for.
BUILT_FILE = re.compile(r"built/([\w-]+)\.(\w+)")
_log = logging.getLogger(__name__)


def entry_of(manifest: Manifest) -> IndexEntry:
    files = {file.path: file for file in manifest.files}
    engines = [
        PublishedEngine(
            **engine.model_dump(include={"target", "gpu", "precision", "runtime", "runtime_version", "os"}),
            **files[engine.path].model_dump(),
            architecture=engine.details.get("architecture"),
            hardware_compatibility=engine.details.get("hardware_compatibility"),
            speedup=engine.details.get("speedup"),
            executed=engine.executed,
            job=manifest.job,
            created_at=manifest.created_at,
            part=engine.part,
        )
        for engine in manifest.engines
        if engine.state == "succeeded" and engine.path is not None
    ]
    return IndexEntry(name=manifest.name, job=manifest.job, created_at=manifest.created_at, engines=engines)


def add_entry(store: Store, manifest: Manifest) -> None:
    """List a job's engines under its name. Doing so twice changes nothing."""
    if (entry := entry_of(manifest)).engines:
        for kind in {
            (engine.runtime, "ampere_plus" if engine.is_portable else engine.target)
            for engine in entry.engines
        }:
            store.create(f"{INDEX}{manifest.name}/built/{'.'.join(kind)}", b"")
        store.create(entry_key(manifest), entry.model_dump_json(indent=2).encode())


def entry_key(manifest: Manifest) -> str:
    time = datetime.fromisoformat(manifest.created_at).astimezone(UTC)
    return f"{INDEX}{manifest.name}/{time:%Y%m%dT%H%M%S.%fZ}-{manifest.job}.json"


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
