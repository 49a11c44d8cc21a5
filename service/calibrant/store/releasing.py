"""Promoting, rolling back and withdrawing."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Self

from calibrant.errors import CalibrantError, TransientError
from calibrant.manifest import Manifest
from calibrant.record import Problem
from calibrant.releases import Release
from calibrant.spec.job_ids import JOB_ID
from calibrant.store.index import INDEX, entry_key
from calibrant.store.published import artifact_key, read_manifest
from calibrant.store.registry import Model, Registry, Visible
from calibrant.store.release_log import log_file
from calibrant.store.succession import failures, obstacles, require_proof
from calibrant.system.retry import Backoff

MAX_ALIASES = 100
_ATTEMPTS = 100

Force = bool | str  # Whether to override every obstacle, or the code of the one to.
Guard = Callable[[Model, str], None]  # Raises unless the alias may be moved from where it is.


def expecting(job: str | None) -> Guard:
    """None stands for any job, and "" for an alias that does not exist."""

    def guard(model: Model, alias: str) -> None:
        present = model.standing.named.get(alias, "")
        if job not in (None, present):
            raise CalibrantError(
                "alias_moved",
                f"{model.name}@{alias} names {present or 'no job'} now, and not {job or 'none'}; "
                "look at that change before making this one",
            )

    return guard


@dataclass(frozen=True)
class Releaser:
    """Makes one change to one model. Made again under the same `request`, it gives the first result."""

    registry: Registry
    name: str
    submitted_by: str | None
    note: str | None = None
    request: str | None = None
    visible: Visible = bool

    def noting(self, note: str | None) -> Self:
        return replace(self, note=note)

    def promote(
        self, alias: str, job: str, guard: Guard, *, force: Force = False, require_verified: bool = False
    ) -> Release:
        manifest = self._promotable(job)

        def decide(model: Model) -> Release | None:
            previous = model.standing.named.get(alias)
            if model.require(job) == previous:
                return None
            guard(model, alias)
            if cause := model.withdrawn_with(job):
                raise self._withdrawn(job, cause)
            if previous is None and len(model.standing.aliases) >= MAX_ALIASES:
                raise CalibrantError("not_promotable", f"a model may have {MAX_ALIASES} aliases; remove one")
            version = model.version(job)
            if require_verified and version:
                require_proof(version)
            return self._move("promote", model, alias, job, force, failures(version) if version else ())

        release = self._append(decide) or self._release("promote", alias=alias, job=job, previous=job)
        # gc removes the entry and then looks at the aliases, so one of the two sees the other.
        if self.registry.store.stat(entry_key(manifest)) is None:
            undoing = Releaser(self.registry, self.name, self.submitted_by, "gc was removing the job")
            with suppress(CalibrantError):
                undo = partial(undoing.rollback, force=True) if release.previous else undoing.unalias
                undo(alias, expecting(job))
            raise CalibrantError("not_promotable", f"gc is removing the files of job {job}; run it again")
        return release

    def rollback(self, alias: str, guard: Guard, *, to: str | None = None, force: bool = False) -> Release:
        """`to` is the job that the caller takes it to go back to."""

        def decide(model: Model) -> Release:
            present = model.resolve(alias)
            guard(model, alias)
            if (job := model.rollback_target(alias)) is None:
                raise CalibrantError(
                    "nothing_to_roll_back",
                    f"{self.name}@{alias} named no job before {present} that is still on offer; "
                    "promote the job that you want",
                )
            if to not in (None, job):
                raise CalibrantError(
                    "alias_moved",
                    f"{self.name}@{alias} would go back to {job} now, and not to {to}; see its history",
                )
            return self._move("rollback", model, alias, job, force)

        release = self._append(decide)
        assert release is not None
        return release

    def unalias(self, alias: str, guard: Guard) -> Release:
        def decide(model: Model) -> Release:
            present = model.resolve(alias)
            guard(model, alias)
            return self._release("unalias", alias=alias, previous=present)

        release = self._append(decide)
        assert release is not None
        return release

    def withdraw(self, job: str, *, undo: bool = False) -> Release:
        release = self._release("restore" if undo else "withdraw", job=job)

        def decide(model: Model) -> Release | None:
            if (model.require(job) in model.standing.withdrawn) != undo:
                if undo and (cause := model.withdrawn_with(job)):
                    raise self._withdrawn(job, cause)
                return None
            named = model.standing.named.items()
            if not undo and (
                aliases := [alias for alias, each in named if job in self.registry.lineage(each)]
            ):
                raise CalibrantError(
                    "job_in_use",
                    f"deployers get job {job}, or engines built from it, as {self.name}@{aliases[0]}; "
                    "first roll that alias back, promote another job to it, or remove it",
                )
            return release

        return self._append(decide) or release

    def _move(
        self, action: str, model: Model, alias: str, job: str, force: Force, known: Iterable[Problem] = ()
    ) -> Release:
        previous, earlier = model.standing.named.get(alias), model.standing.aliases.get(alias, [])
        before, after = (each and read_manifest(self.registry.store, each) for each in (previous, job))
        self._require_engines(model, job)
        found = [
            *known,
            *(obstacles(before, after, served_before=job in earlier) if before and after else ()),
        ]
        if barring := [each for each in found if force not in (True, each.code)]:
            raise CalibrantError(
                barring[0].code,
                f"{self.name}@{alias} stays as it is, since job {job} may fail those who pull it: "
                f"{'; '.join(each.message for each in barring)}. If they are ready for that, force it",
            )
        return self._release(
            action, alias=alias, job=job, previous=previous, forced=bool(found), warnings=found
        )

    def _require_engines(self, model: Model, job: str) -> None:
        for engine in (each for entry in model.entries([job]) for each in entry.engines):
            stored = self.registry.store.stat(key := artifact_key(job, engine.path))
            if stored is None or stored.size != engine.size:
                raise CalibrantError(
                    "not_promotable",
                    f"{key}, the engine for {engine.gpu}, is gone from the store or damaged; "
                    f"restore it, or build it again from the model job://{job}",
                )

    def _withdrawn(self, job: str, cause: str) -> CalibrantError:
        origin = f", since it was built from job {cause}" * (cause != job)
        return CalibrantError(
            "not_promotable",
            f"job {job} is withdrawn{origin}; undo that with `calibrant withdraw {self.name} {cause} --undo`",
        )

    def _append(self, decide: Callable[[Model], Release | None]) -> Release | None:
        """A change that loses a race is decided again, on what the winner left."""
        request = self.request and hashlib.sha256(self.request.encode()).hexdigest()[:24]
        backoff = Backoff(tries=_ATTEMPTS, longest=0.2)
        while True:
            model = self.registry.model(self.name, self.visible)
            if request in model.standing.requests:
                return model.releases([model.standing.requests[request]])[0]
            if (release := decide(model)) is None:
                return None
            number = model.last_number + 1
            release = release.replace(number=number, time=datetime.now(UTC))
            content = model.standing.after(release, request).model_dump_json(indent=2).encode()
            if self.registry.store.create(f"{INDEX}{self.name}/{log_file(number)}", content):
                return release
            if not backoff.wait():
                raise TransientError(
                    "store_unavailable", f'too many changes to "{self.name}" at once; try again'
                )

    def _release(self, action: str, **fields: Any) -> Release:
        who = {"name": self.name, "submitted_by": self.submitted_by, "note": self.note or None}
        return Release(action=action, time=datetime.now(UTC), **who | fields)

    def _promotable(self, job: str) -> Manifest:
        manifest = read_manifest(self.registry.store, job) if JOB_ID.fullmatch(job) else None
        if manifest is None or manifest.name != self.name:
            raise CalibrantError(
                "job_not_found",
                f"no job {job[:80]!r} has published under {self.name[:200]!r}; "
                "check the id and the name, or wait until the job has ended",
            )
        if not any(engine.path for engine in manifest.engines):
            cause = "it failed" if manifest.error else f"build some from the model job://{job}"
            raise CalibrantError("not_promotable", f"job {job} published no engine: {cause}")
        return manifest
