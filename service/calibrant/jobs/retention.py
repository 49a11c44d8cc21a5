"""Removing what is no longer needed.

Whatever an unfinished job reads is spared. Published files go only when asked for, and even then a model
keeps its newest engine of each kind, and every job that an alias names or could roll back to.
Listing a large store takes long, so everything is looked at again just before it goes.
"""

import re
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

from calibrant.jobs.in_use import InUse
from calibrant.jobs.ledger import Ledger
from calibrant.record import Record
from calibrant.sources.uploads import RECEIPT
from calibrant.spec import uris
from calibrant.spec.job_ids import ISSUED_JOB_ID
from calibrant.store.base import ObjectInfo, Store
from calibrant.store.folder import STAGING
from calibrant.store.holds import HOLDS
from calibrant.store.index import add_entry
from calibrant.store.published import artifact_key, read_manifest
from calibrant.store.registry import Model, Registry
from calibrant.store.verifications import UNVERIFIED

_DAY = 86_400
_UNVERIFIED_DAYS = 90  # No worker has had the GPU.
_THREADS = 8
_BETWEEN_LOOKS = 64
# People may keep their own files in the same bucket, so only keys of Calibrant's making are touched.
_FORMS = {
    uris.UPLOADS: rf"[0-9a-f]{{64}}(\.\d+|{re.escape(RECEIPT)}[0-9a-f]{{32}})?",
    "statistics/": r"[0-9a-f]{40}/[0-9a-f]{40}",
    "work/": f"{ISSUED_JOB_ID.pattern}/.+",
    "jobs/": f"{ISSUED_JOB_ID.pattern}/.+",
    UNVERIFIED: rf"[\w-]+/[\d.]+/sm\d+/{ISSUED_JOB_ID.pattern}",
    HOLDS: ISSUED_JOB_ID.pattern,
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
        self._in_use = InUse(ledger, store)

    def collect(self, policy: Policy) -> dict[str, Removed]:
        uploads = self._older(uris.UPLOADS, policy.uploads)
        statistics = self._older("statistics/", policy.statistics)
        leftovers = [info for prefix in ("work/", HOLDS, f"{STAGING}/") for info in self._older(prefix, 1)]
        leftovers += self._older(UNVERIFIED, _UNVERIFIED_DAYS)
        published: dict[str, list[ObjectInfo]] = {}
        for info in self._older("jobs/", None):
            published.setdefault(_job_of(info.key), []).append(info)

        expired = {}
        for job, files in published.items():
            age = min(map(self._age, files))
            if not any(info.key == artifact_key(job) for info in files):
                leftovers += files if age > 1 else []
            elif policy.published is not None and age >= policy.published:
                expired[job] = files

        def may_be_reused(info: ObjectInfo) -> bool:
            """The reprieve has a limit, since a busy fleet is never idle."""
            return self._in_use.statistics and self._age(info) <= 2 * policy.statistics + 1

        def is_published(info: ObjectInfo) -> bool:
            return info.key.startswith("jobs/") and bool(self._store.stat(artifact_key(_job_of(info.key))))

        self._remove([info for info in uploads if RECEIPT in info.key])  # They count as no files.
        return {
            "job_records": self._remove_records(policy.jobs),
            "uploads": self._remove([info for info in uploads if RECEIPT not in info.key]),
            "statistics": self._remove(statistics, may_be_reused),
            "working_files": self._remove(leftovers, is_published),
            "published_files": self._unpublish(expired),
        }

    def _age(self, info: ObjectInfo) -> float:
        return (self._now - info.modified) / _DAY

    def _older(self, prefix: str, days: float | None) -> list[ObjectInfo]:
        ours = (
            info for info in self._store.scan(prefix) if re.fullmatch(_FORMS[prefix], info.key[len(prefix) :])
        )
        return [info for info in ours if days is None or self._age(info) >= days]

    def _remove_records(self, days: float) -> Removed:
        if self._ledger is None:
            return Removed(count=0)
        jobs = list(self._ledger.ended_before(datetime.fromtimestamp(max(0, self._now - days * _DAY), UTC)))
        return Removed(count=len(jobs) if self._dry_run else sum(map(self._ledger.delete, jobs)))

    def _unpublish(self, expired: dict[str, list[ObjectInfo]]) -> Removed:
        registry = Registry(self._store)
        listed: dict[str, tuple[str, str]] = {}
        for model in registry.models() if expired else []:
            for job in _still_wanted(model):
                expired.pop(job, None)
            listed |= {job: (model.name, key) for job, key in model.keys.items()}
        gone = []
        # Whatever points at a file goes before the file, so that an interruption leaves nothing dangling.
        for job, files in expired.items():
            self._in_use.look()
            if artifact_key(job) not in self._in_use and (
                job not in listed or self._unlist(registry, job, *listed[job])
            ):
                self._delete([artifact_key(job)])
                self._delete(info.key for info in files)
                gone += files
        return _total(gone)

    def _unlist(self, registry: Registry, job: str, name: str, key: str) -> bool:
        """A promotion is written and then looks for the entry, so one of the two sees the other."""
        if not (model := registry.find(name)) or job in _still_wanted(model):
            return False
        self._delete([key])
        if (model := registry.find(name)) and job in model.standing.held:
            if manifest := read_manifest(self._store, job):
                add_entry(self._store, manifest)
            return False
        if model and model.verified:
            left = {each.sha256 for entry in model.entries(model.keys) for each in entry.engines}
            self._delete(
                info.key for sha256 in model.verified.keys() - left for info in model.verified[sha256]
            )
        return True

    def _remove(
        self, objects: list[ObjectInfo], is_spared: Callable[[ObjectInfo], bool] | None = None
    ) -> Removed:
        def remove(info: ObjectInfo) -> ObjectInfo | None:
            if info.key in self._in_use or (is_spared and is_spared(info)):
                return None
            if (present := self._store.stat(info.key)) is None or present.modified > info.modified:
                return None
            if not self._dry_run:
                self._store.delete(info.key)
            return info

        gone: list[ObjectInfo] = []
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(objects), _BETWEEN_LOOKS):
                self._in_use.look()
                gone += filter(None, pool.map(remove, objects[start : start + _BETWEEN_LOOKS]))
        return _total(gone)

    def _delete(self, keys: Iterable[str]) -> None:
        if not self._dry_run:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(self._store.delete, keys))


def _total(objects: list[ObjectInfo]) -> Removed:
    return Removed(count=len(objects), size=sum(info.size for info in objects))


def _still_wanted(model: Model) -> set[str]:
    """An entry that cannot be read may be a newer release's, so its job stays too."""
    superseded, kinds = set(model.standing.withdrawn), set[object]()
    for entry in model.entries(model.offered):
        own = {(engine.kind, engine.hardware_compatibility) for engine in entry.engines}
        if own <= kinds:
            superseded.add(entry.job)
        kinds |= own
    return (model.keys.keys() - superseded) | model.standing.held


def _job_of(key: str) -> str:
    return key.split("/")[1]
