"""Removing what is no longer needed.

Whatever an unfinished job reads is spared. Published files go only when asked for, and even then a model
keeps its newest engine of each kind, and every job that an alias names or could roll back to.
"""

import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ValidationError

from calibrant.jobs.ledger import Ledger
from calibrant.jobs.records import Job
from calibrant.record import Record
from calibrant.sources.uploads import FolderListing
from calibrant.spec import uris
from calibrant.spec.job_ids import ISSUED_JOB_ID
from calibrant.store.base import ObjectInfo, Store
from calibrant.store.folder import STAGING
from calibrant.store.index import add_entry
from calibrant.store.published import artifact_key, read_manifest
from calibrant.store.registry import Model, Registry
from calibrant.system.limits import MAX_LISTING_BYTES

_DAY = 86_400
_THREADS = 8
# People may keep their own files in the same bucket, so only keys of Calibrant's making are touched.
_FORMS = {
    uris.UPLOADS: r"[0-9a-f]{64}(\.\d+)?",
    "statistics/": r"[0-9a-f]{40}/[0-9a-f]{40}",
    "work/": f"{ISSUED_JOB_ID.pattern}/.+",
    "jobs/": f"{ISSUED_JOB_ID.pattern}/.+",
    f"{STAGING}/": r"[0-9a-f]{32}",
}


class Policy(Record):
    """How many days each kind of thing is kept."""

    jobs: float
    uploads: float
    statistics: float
    published: float | None = None


class Removed(Record):
    count: int
    size: int = 0


class GarbageCollector:
    def __init__(self, ledger: Ledger | None, store: Store, *, dry_run: bool = False) -> None:
        self._ledger = ledger
        self._store = store
        self._dry_run = dry_run
        self._now = time.time()

    def collect(self, policy: Policy) -> dict[str, Removed]:
        uploads = self._older(uris.UPLOADS, policy.uploads)
        statistics = self._older("statistics/", policy.statistics)
        leftovers = self._older("work/", 1) + self._older(f"{STAGING}/", 1)
        published: dict[str, list[ObjectInfo]] = {}
        for info in self._older("jobs/", None):
            published.setdefault(_job_of(info.key), []).append(info)

        # Asked after the listings, so that a job that was submitted meanwhile is seen.
        active = self._active_jobs()
        needed = self._keys_read_by(active)
        spared = {job.id for job in active} | {_job_of(key) for key in needed if key.startswith("jobs/")}
        if any(job.stage in ("collect", "merge", "sum") for job in active):
            # It may be reusing an old record. The reprieve has a limit, since a busy fleet is never idle.
            statistics = [info for info in statistics if self._age(info) > 2 * policy.statistics + 1]

        expired = set()
        for job, files in published.items():
            age = min(map(self._age, files))
            if job in spared:
                continue
            if not any(info.key == artifact_key(job) for info in files):
                leftovers += files if age > 1 and not self._store.stat(artifact_key(job)) else []
            elif policy.published is not None and age >= policy.published:
                expired.add(job)
        return {
            "job_records": self._remove_records(policy.jobs),
            "uploads": self._remove(info for info in uploads if info.key not in needed),
            "statistics": self._remove(statistics),
            "working_files": self._remove(info for info in leftovers if _job_of(info.key) not in spared),
            "published_files": self._unpublish({job: published[job] for job in expired}),
        }

    def _age(self, info: ObjectInfo) -> float:
        return (self._now - info.modified) / _DAY

    def _older(self, prefix: str, days: float | None) -> list[ObjectInfo]:
        ours = (
            info for info in self._store.scan(prefix) if re.fullmatch(_FORMS[prefix], info.key[len(prefix) :])
        )
        return [info for info in ours if days is None or self._age(info) >= days]

    def _active_jobs(self) -> list[Job]:
        return [self._ledger.get(job) for job in self._ledger.active_jobs()] if self._ledger else []

    def _keys_read_by(self, jobs: list[Job]) -> set[str]:
        keys = set()
        for uri in {text for job in jobs for text in _texts(job.spec)}:
            if upload := uris.parse_upload(uri):
                keys |= {upload.key, *(self._listed_keys(upload) if upload.is_folder else ())}
            elif uri.startswith(uris.JOB):
                keys.add(artifact_key(uri.removeprefix(uris.JOB)))
            elif uri.startswith(uris.STORE):
                keys.add(uri.removeprefix(uris.STORE))
        return keys

    def _listed_keys(self, folder: uris.UploadAddress) -> list[str]:
        info = self._store.stat(folder.key)
        with suppress(ValidationError):  # The job will fail for it, and so needs nothing.
            if info and info.size <= MAX_LISTING_BYTES:
                listing = FolderListing.model_validate_json(self._store.read(folder.key))
                return [uris.UPLOADS + file.sha256 for file in listing.files.values()]
        return []

    def _remove_records(self, days: float) -> Removed:
        if self._ledger is None:
            return Removed(count=0)
        jobs = list(self._ledger.ended_before(datetime.fromtimestamp(max(0, self._now - days * _DAY), UTC)))
        for job in [] if self._dry_run else jobs:
            self._ledger.delete(job)
        return Removed(count=len(jobs))

    def _unpublish(self, expired: dict[str, list[ObjectInfo]]) -> Removed:
        registry = Registry(self._store)
        # Whatever points at a file goes before the file, so that an interruption leaves nothing dangling.
        for model in registry.models() if expired else []:
            for job in _still_wanted(model):
                expired.pop(job, None)
            going = model.keys.keys() & expired
            self._delete(model.keys[job] for job in going)
            # A promotion is written and then looks for the entry, so one of the two sees the other.
            again = registry.find(model.name) if going and not self._dry_run else None
            for job in going & again.standing.held if again else ():
                if manifest := read_manifest(self._store, job):
                    add_entry(self._store, manifest)
                del expired[job]
        self._delete(map(artifact_key, expired))
        return self._remove(info for files in expired.values() for info in files)

    def _remove(self, objects: Iterable[ObjectInfo]) -> Removed:
        sizes = {info.key: info.size for info in objects}
        self._delete(sizes)
        return Removed(count=len(sizes), size=sum(sizes.values()))

    def _delete(self, keys: Iterable[str]) -> None:
        if not self._dry_run:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(self._store.delete, keys))


def _still_wanted(model: Model) -> set[str]:
    """An entry that cannot be read may be a newer release's, so its job stays too."""
    superseded, kinds = set(model.standing.withdrawn), set[str]()
    for entry in model.entries(model.offered):
        own = {engine.kind for engine in entry.engines}
        if own <= kinds:
            superseded.add(entry.job)
        kinds |= own
    return (model.keys.keys() - superseded) | model.standing.held


def _job_of(key: str) -> str:
    return key.split("/")[1]


def _texts(value: object) -> list[str]:
    """Every string in a stored spec. It is not parsed, since another release may have written it."""
    if isinstance(value, dict | list):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)
        ]
    return [value] if isinstance(value, str) else []
