"""Everything that happens because time passes. Any number of reconcilers may run at once."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from calibrant.errors import CalibrantError
from calibrant.jobs import webhooks
from calibrant.jobs.database import LedgerUnavailableError, key
from calibrant.jobs.ledger import Ledger
from calibrant.store.base import Store

_WEBHOOK_SENDERS = 4  # So that one slow receiver does not hold up the rest.
_SWEEP_SECONDS = 300

logger = logging.getLogger(__name__)


class Reconciler:
    """A context manager that reconciles in background threads."""

    def __init__(self, ledger: Ledger, store: Store) -> None:
        self._ledger = ledger
        self._store = store
        self._settings = ledger.settings
        self._stopping = threading.Event()
        self._last_outage = time.monotonic()
        chores = [self._reconcile, self._sweep_next, *[self._send_next_webhook] * _WEBHOOK_SENDERS]
        self._threads = [
            threading.Thread(target=self._repeat, args=(chore,), daemon=True) for chore in chores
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

    def _repeat(self, chore: Callable[[], bool]) -> None:
        """Run a chore every tick, and again at once for as long as it finds work."""
        busy, failing = False, False
        while not self._stopping.wait(0 if busy else self._settings.tick_seconds):
            try:
                busy, failing = chore(), False
            except Exception as error:
                if isinstance(error, LedgerUnavailableError):
                    self._last_outage = time.monotonic()
                if not failing:
                    expected = isinstance(error, CalibrantError)
                    details = {"chore": chore.__name__.lstrip("_"), "error": str(error)}
                    logger.warning("chore_failed", extra=details, exc_info=not expected)
                busy, failing = False, True

    def _reconcile(self) -> bool:
        # After an outage every lease looks expired, so let the workers renew theirs first.
        settled = time.monotonic() - self._last_outage > 3 * self._settings.tick_seconds
        lost = self._ledger.database.run(
            "reconcile", expire_leases=settled, max_interruptions=self._settings.max_interruptions
        )
        for job, task, worker in lost:
            logger.warning("lease_expired", extra={"job": job, "task": task, "worker": worker})
        self._ledger.dispatcher.top_up()
        return False

    def _sweep_next(self) -> bool:
        for job in self._take_due("sweeps", _SWEEP_SECONDS):
            remove_work(self._store, job)
            with self._ledger.database.connection() as redis:
                redis.zrem(key("due", "sweeps"), job)
            return True
        return False

    def _send_next_webhook(self) -> bool:
        for job in self._take_due("webhooks", 4 * webhooks.TIMEOUT_SECONDS):
            webhooks.deliver(self._ledger, job)
            return True
        return False

    def _take_due(self, chore: str, seconds: float) -> list[str]:
        return list(self._ledger.database.run("take_due", chore=chore, seconds=seconds, limit=1))


def remove_work(store: Store, job: str) -> None:
    """Remove what an ended job's attempts wrote. Whatever it published has been copied elsewhere."""
    for info in list(store.list(f"work/{job}/")):
        store.delete(info.key)
