"""A worker's signs of life: its record in the ledger, and its folder for the probes."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from calibrant.jobs.database import LedgerUnavailableError
from calibrant.jobs.leases import Lease, Leases
from calibrant.jobs.records import Worker
from calibrant.system.liveness import show_life
from calibrant.system.settings import Settings
from calibrant_workers.fleet.health import Health


class Presence:
    def __init__(self, worker: Worker, leases: Leases, settings: Settings, folder: Path) -> None:
        self.worker = worker
        self.health = Health(settings)
        self._leases = leases
        self._folder = folder
        self._interval = settings.lease_seconds / 3
        self._due = 0.0
        self._shown: object = None

    def show(self, lease: Lease | None) -> bool:
        """Announce the worker if that is due, or its state has changed. Return whether tasks wait for it."""
        state = (lease and lease.ticket, self.health.is_fit, self.health.problem)
        if state == self._shown and time.monotonic() < self._due:
            return False
        show_life(self._folder, self.health.is_fit, self.health.problem)
        busy = {"job": lease.job, "task": lease.task, "stage": lease.step.stage} if lease else {}
        record = self.worker.replace(seen_at=datetime.now(UTC), problem=self.health.problem, **busy)
        try:
            news = self._leases.announce(record)
        except LedgerUnavailableError:
            self._due, self._shown = time.monotonic() + self._interval / 5, state
            return False
        self._due, self._shown = time.monotonic() + self._interval, state
        for stage in news.outdone_in:
            self.health.outdone(stage)
        return news.ready_tasks > 0

    def keep_up(self, lease: Lease | None) -> None:
        """Announce the worker only if that is due, since a task may take less time than that does."""
        if time.monotonic() >= self._due:
            self.show(lease)

    def leave(self) -> None:
        with suppress(LedgerUnavailableError):
            self._leases.leave(self.worker)
