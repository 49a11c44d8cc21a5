"""What unfinished jobs need of the store, for gc to spare."""

import json
from contextlib import suppress

from pydantic import ValidationError

from calibrant.jobs.database import key
from calibrant.jobs.ledger import Ledger
from calibrant.sources.uploads import RECEIPT, FolderListing
from calibrant.spec import uris
from calibrant.store.base import Store
from calibrant.store.holds import live_holds
from calibrant.system.limits import MAX_LISTING_BYTES

_COLLECTING = {"collect", "merge", "sum"}


class InUse:
    """It only grows, so each look costs only the jobs that are new."""

    def __init__(self, ledger: Ledger | None, store: Store) -> None:
        self.statistics = False  # Whether a job may be reusing old records.
        self._ledger = ledger
        self._store = store
        self._read: set[str] = set()
        self._jobs: set[str] = set()
        self._keys: set[str] = set()

    def __contains__(self, stored: str) -> bool:
        folder, _, rest = stored.partition("/")
        return not self._keys.isdisjoint((stored, stored.partition(RECEIPT)[0])) or (
            folder in ("jobs", "work", "holds") and rest.split("/")[0] in self._jobs
        )

    def look(self) -> None:
        for hold in live_holds(self._store):
            self.statistics = True
            self._add(hold.job, hold.sources)
        if self._ledger is None:
            return
        active = self._ledger.active_jobs()
        for job in set(active) - self._read:
            self._add(job, _texts(json.loads(self._ledger.spec(job) or "null")))
        if not self.statistics:
            with self._ledger.database.connection() as redis, redis.pipeline(transaction=False) as pipeline:
                for job in active:
                    pipeline.hget(key("job", job), "stage")
                self.statistics = not _COLLECTING.isdisjoint(pipeline.execute())

    def _add(self, job: str, sources: list[str]) -> None:
        for uri in set(sources) if job not in self._read else ():
            if upload := uris.parse_upload(uri):
                self._keys |= {upload.key, *(self._listed_keys(upload) if upload.is_folder else ())}
            elif uri.startswith((uris.JOB, f"{uris.STORE}jobs/")):
                self._jobs.add(uri.removeprefix(uris.JOB).removeprefix(f"{uris.STORE}jobs/").split("/")[0])
            elif uri.startswith(uris.STORE):
                self._keys.add(uri.removeprefix(uris.STORE))
        self._read.add(job)
        self._jobs.add(job)

    def _listed_keys(self, folder: uris.UploadAddress) -> list[str]:
        info = self._store.stat(folder.key)
        with suppress(ValidationError):  # The job will fail for it, and so needs nothing.
            if info and info.size <= MAX_LISTING_BYTES:
                listing = FolderListing.model_validate_json(self._store.read(folder.key))
                return [uris.UPLOADS + file.sha256 for file in listing.files.values()]
        return []


def _texts(value: object) -> list[str]:
    """Every string in a stored spec. It is not parsed, since another release may have written it."""
    if isinstance(value, dict | list):
        return [
            text for item in (value.values() if isinstance(value, dict) else value) for text in _texts(item)
        ]
    return [value] if isinstance(value, str) else []
