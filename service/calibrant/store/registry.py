"""Models as the store has them: their versions, aliases and history."""

import difflib
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from itertools import chain
from operator import attrgetter
from typing import TypeVar

from calibrant.catalog import IndexEntry, ModelSummary, Version
from calibrant.errors import CalibrantError
from calibrant.manifest import Manifest
from calibrant.releases import Release
from calibrant.spec.job_ids import submitted_at
from calibrant.spec.names import tidy_name
from calibrant.store.base import ObjectInfo, Store
from calibrant.store.index import BUILT_FILE, ENTRY_FILE, INDEX, read_entry
from calibrant.store.published import read_manifest
from calibrant.store.release_log import LOG_FILE, Standing, UnreadableReleaseError, log_file, read_standing
from calibrant.store.succession import lineage
from calibrant.store.verifications import VERIFIED_FILE, read_verification

_CACHED_ENTRIES = 20_000
_CACHED_STANDINGS = 2000
_RELIST_SECONDS = 600  # In case a release that is not the last has been removed by hand.
_THREADS = 8

Item = TypeVar("Item")
Found = TypeVar("Found")
Visible = Callable[[str], bool]


class Registry:
    """Each file under models/ is fetched once, unless a listing shows that it has changed."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.entry = functools.lru_cache(_CACHED_ENTRIES)(functools.partial(read_entry, store))
        self.version = functools.lru_cache(_CACHED_ENTRIES)(self._version)
        self.lineage = functools.lru_cache(_CACHED_ENTRIES)(self._lineage)
        self.verification = functools.lru_cache(_CACHED_ENTRIES)(functools.partial(read_verification, store))
        self._polled: dict[str, Model] = {}
        # By its ETag too, since a store that is restored from a backup gives out the later numbers again.
        self.standing = functools.lru_cache(_CACHED_STANDINGS)(self._standing)

    def models(self, visible: Visible = bool) -> list["Model"]:
        return [model for model in self._listed(INDEX) if visible(model.name)]

    def find(self, name: str) -> "Model | None":
        return next(self._listed(f"{INDEX}{name}/"), None) if name and name == tidy_name(name) else None

    def model(self, name: str, visible: Visible = bool) -> "Model":
        if model := self.find(name):
            return model
        names = [model.name for model in self.models(visible)]
        known = ", ".join(difflib.get_close_matches(name[:200], names, n=10, cutoff=0))
        others = f"there are engines for: {known}" if known else "nothing has been published yet"
        raise CalibrantError("model_not_found", f"no engine is published under {name[:200]!r}; {others}")

    def polled(self, name: str, visible: Visible = bool) -> "Model":
        """A model whose releases are up to date, though its versions may not be.

        Deployers poll aliases, so while there is no new release two lookups stand in for the whole listing.
        """
        model = self._polled.get(name)
        if (
            model is None
            or time.monotonic() - model.listed_at > _RELIST_SECONDS
            or not model.has_latest_release()
        ):
            model = self._polled[name] = self.model(name, visible)
        return model

    def summaries(self, visible: Visible) -> list[ModelSummary]:
        return _gathered(Model.summary, self.models(visible))

    def _listed(self, prefix: str) -> Iterator["Model"]:
        files: dict[str, dict[str, ObjectInfo]] = defaultdict(dict)
        for info in self.store.list(prefix):
            name, _, file = info.key.removeprefix(INDEX).partition("/")
            files[name][file] = info
        return (model for name in files if (model := Model(self, name, files[name])).keys)

    def _standing(self, info: ObjectInfo) -> Standing:
        return read_standing(self.store, info.key)

    def _manifest(self, job: str) -> Manifest | None:
        try:
            return read_manifest(self.store, job)
        except CalibrantError as error:
            if error.code != "unreadable_manifest":
                raise
            return None

    def _lineage(self, job: str) -> tuple[str, ...]:
        """An earlier release recorded only the nearest job."""
        *nearer, farthest = lineage(manifest) if (manifest := self._manifest(job)) else [job]
        return (*nearer, *self.lineage(farthest)) if nearer else (job,)

    def _version(self, key: str) -> Version | None:
        if (entry := self.entry(key)) is None:
            return None
        published = datetime.fromisoformat(entry.created_at)
        version = Version(**dict(entry), submitted_at=submitted_at(entry.job, published))
        if (manifest := self._manifest(entry.job)) is None:
            return version
        return version.replace(
            submitted_by=manifest.submitted_by,
            state=manifest.state,
            labels=manifest.provenance.get("spec", {}).get("labels", {}),
            quality=manifest.quality.replace(outputs={}),
        )


class Model:
    """One name, as one listing of the store showed it."""

    def __init__(self, registry: Registry, name: str, files: dict[str, ObjectInfo]) -> None:
        self.name = name
        self.listed_at = time.monotonic()
        self._registry = registry
        self._log: dict[int, ObjectInfo] = {}
        self.built: set[tuple[str, str]] = set()  # Runtimes and targets.
        self.verified: dict[str, list[ObjectInfo]] = defaultdict(list)  # By an engine's SHA-256.
        entries = []
        for file, info in files.items():
            if found := LOG_FILE.fullmatch(file):
                self._log[int(found[1])] = info
            elif found := BUILT_FILE.fullmatch(file):
                self.built.add((found[1], found[2]))
            elif found := VERIFIED_FILE.fullmatch(file):
                self.verified[found[1]].append(info)
            elif found := ENTRY_FILE.fullmatch(file):
                with suppress(ValueError):
                    entries.append(
                        (submitted_at(found[2], datetime.fromisoformat(found[1])), found[2], info.key)
                    )
        entries.sort(reverse=True)
        self.keys = {job: key for _, job, key in entries}  # Of index entries, the latest submission first.
        self.places = {job: f"{when:%Y%m%dT%H%M%S%f}{job}" for when, job, _ in entries}  # They sort alike.
        self.last_number = max(self._log, default=0)

    @functools.cached_property
    def standing(self) -> Standing:
        return self._registry.standing(self._log[self.last_number]) if self._log else Standing()

    def has_latest_release(self) -> bool:
        last, stat = self._log.get(self.last_number), self._registry.store.stat
        if last is None or stat(f"{INDEX}{self.name}/{log_file(self.last_number + 1)}"):
            return False
        is_unchanged = (present := stat(last.key)) is not None and present.version == last.version
        # A listing that a promotion overtook may have the release, and lack its job.
        return is_unchanged and self.keys.keys() >= {*self.standing.named.values()}

    @property
    def offered(self) -> Iterator[str]:
        """The jobs that are not withdrawn, newest first."""
        return (job for job in self.keys if not self.withdrawn_with(job))

    def withdrawn_with(self, job: str) -> str | None:
        """The job itself, or one whose graphs it was built from."""
        withdrawn = self.standing.withdrawn
        if job in withdrawn or not withdrawn:
            return job if withdrawn else None
        return next((each for each in self._registry.lineage(job) if each in withdrawn), None)

    def resolve(self, alias: str) -> str:
        if job := self.standing.named.get(alias):
            return job
        known = ", ".join(self.standing.named)
        others = f"it has {known}" if known else f"set one with `calibrant promote {self.name} JOB`"
        raise CalibrantError("alias_not_found", f'"{self.name}" has no alias "{alias}"; {others}')

    def require(self, job: str) -> str:
        if job not in self.keys:
            raise CalibrantError(
                "job_not_found",
                f'no job {job[:80]!r} has engines under "{self.name}"; '
                f"`calibrant download {self.name} --list` shows those that have",
            )
        return job

    def rollback_target(self, alias: str) -> str | None:
        present, *earlier = self.standing.aliases[alias]
        others = (job for job in earlier if job != present and job in self.keys)
        return next((job for job in others if not self.withdrawn_with(job)), None)

    def entries(self, jobs: Iterable[str]) -> Iterator[IndexEntry]:
        """Each is read only when it is asked for."""
        return filter(None, (self._registry.entry(self.keys[job]) for job in jobs))

    def version(self, job: str) -> Version | None:
        if (version := self._registry.version(self.keys[job])) is None:
            return None
        files = {info for engine in version.engines for info in self.verified.get(engine.sha256, ())}
        results = filter(None, map(self._registry.verification, files))
        return version.replace(
            aliases=self.standing.aliases_of(job),
            withdrawn=bool(self.withdrawn_with(job)),
            verifications=sorted(results, key=attrgetter("time"), reverse=True),
        )

    def versions(self, jobs: list[str]) -> list[Version]:
        return _gathered(self.version, jobs)

    def summary(self) -> ModelSummary | None:
        """One model's damaged release must not hide the others."""
        error = None
        try:
            aliases = self.standing.named
        except UnreadableReleaseError as fault:
            aliases, error, self.standing = {}, fault.problem, Standing()
        if (latest := next(filter(None, map(self.version, chain(self.offered, self.keys))), None)) is None:
            return None
        return ModelSummary(
            name=self.name, versions=len(self.keys), latest=latest, aliases=aliases, error=error
        )

    def releases(self, numbers: Iterable[int]) -> list[Release]:
        def read(info: ObjectInfo) -> Release | None:
            with suppress(UnreadableReleaseError):
                return self._registry.standing(info).release
            return None

        return _gathered(read, [self._log[number] for number in numbers if number in self._log])


def _gathered(read: Callable[[Item], Found | None], items: list[Item]) -> list[Found]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return [found for found in pool.map(read, items) if found is not None]
