"""Everything that happens because time passes. Any number of reconcilers may run at once.

Each chore has a thread of its own, so that a slow store or receiver holds up none of the others.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from calibrant.errors import CalibrantError
from calibrant.jobs.courier import Courier
from calibrant.jobs.database import LedgerUnavailableError, key
from calibrant.jobs.fleet_store import declare_store
from calibrant.jobs.ledger import Ledger
from calibrant.store.base import Store
from calibrant.store.index import add_entry
from calibrant.store.published import read_manifest

_SWEEP_SECONDS = 300
_WEBHOOK_SECONDS = 40
_WEBHOOKS_AT_A_TIME = 500

logger = logging.getLogger(__name__)


class Reconciler:
    """A context manager that reconciles in background threads. A guest in a fleet has an `only_job`."""

    def __init__(self, ledger: Ledger, store: Store, only_job: str | None = None) -> None:
        self._ledger = ledger
        self._store = store
        self._only_job = only_job
        self._settings = ledger.settings
        self._stopping = threading.Event()
        self._last_outage = time.monotonic()
        self._courier = Courier(ledger)
        tick = self._settings.tick_seconds
        chores = {
            self._declare: 3 * tick,
            self._reconcile: tick,
            self._sweep: tick,
            self._send_webhooks: tick,
        }
        self._threads = [
            threading.Thread(target=self._repeat, args=each, daemon=True) for each in chores.items()
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        give_up = time.monotonic() + 1  # A chore cut short falls due again.
        for thread in self._threads:
            thread.join(max(0, give_up - time.monotonic()))
        self._courier.close()

    def _repeat(self, chore: Callable[[], bool | None], seconds: float) -> None:
        """Run a chore at intervals, and again at once for as long as it finds work."""
        busy, failing = True, False
        while not self._stopping.wait(0 if busy else seconds):
            try:
                busy, failing = bool(chore()), False
            except Exception as error:
                if isinstance(error, LedgerUnavailableError):
                    self._last_outage = time.monotonic()
                if not failing:
                    expected = isinstance(error, CalibrantError)
                    details = {"chore": chore.__name__.lstrip("_"), "error": str(error)}
                    logger.warning("chore_failed", extra=details, exc_info=not expected)
                busy, failing = False, True

    def _declare(self) -> None:
        declare_store(self._ledger.database, self._store, self._settings, may_upgrade=not self._only_job)

    def _reconcile(self) -> None:
        # After an outage every lease looks expired, so let the workers renew theirs first.
        settled = time.monotonic() - self._last_outage > 3 * self._settings.tick_seconds
        lost = self._ledger.database.run(
            "reconcile", expire_leases=settled, max_interruptions=self._settings.max_interruptions
        )
        for job, task, worker in lost:
            logger.warning("lease_expired", extra={"job": job, "task": task, "worker": worker})
        self._ledger.dispatcher.top_up()

    def _sweep(self) -> bool:
        for job in self._take_due("sweeps", _SWEEP_SECONDS, 1):
            self._correct(job)
            remove_work(self._store, job, lambda: self._ledger.is_active(job))  # noqa: B023
            with self._ledger.database.connection() as redis:
                redis.zrem(key("due", "sweeps"), job)
            return True
        return False

    def _correct(self, job: str) -> None:
        """A job may have been given up or cancelled by a ledger that had lost word of its publication."""
        with self._ledger.database.connection() as redis:
            is_known = redis.hexists(key("job", job), "published")
        if not is_known and (manifest := read_manifest(self._store, job)):
            add_entry(self._store, manifest)
            error = manifest.error and manifest.error.model_dump()
            if self._ledger.database.run("correct", job=job, state=manifest.state, error=error):
                logger.warning("job_corrected", extra={"job": job, "state": manifest.state})

    def _send_webhooks(self) -> bool:
        jobs = self._take_due("webhooks", _WEBHOOK_SECONDS, _WEBHOOKS_AT_A_TIME)
        for job in jobs:
            self._courier.send(job)
        return bool(jobs)

    def _take_due(self, chore: str, seconds: float, limit: int) -> list[str]:
        return list(
            self._ledger.database.run(
                "take_due", chore=chore, seconds=seconds, limit=limit, only=self._only_job
            )
        )


def remove_work(store: Store, job: str, is_active: Callable[[], bool] = bool) -> None:
    """Remove what an ended job's attempts wrote. It can come back to life, if Redis loses its ending."""
    for info in list(store.list(f"work/{job}/")):
        if is_active():
            return
        store.delete(info.key)
