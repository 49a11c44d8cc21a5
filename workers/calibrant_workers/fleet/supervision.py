"""Waiting for a child's answer, while keeping the lease and watching for a hang or too much memory."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from calibrant.jobs.database import LedgerUnavailableError
from calibrant.jobs.leases import Lease, Leases
from calibrant.jobs.steps import Activity
from calibrant.system.settings import MIB, Settings
from calibrant_workers.fleet.child import POLL_SECONDS, Child
from calibrant_workers.fleet.child_pool import is_build
from calibrant_workers.fleet.presence import Presence
from calibrant_workers.fleet.protocol import Report

_IMPORT_SECONDS = 60  # A new child's imports do not count as silence.
_MAX_UNSENT_LINES = 1000


@dataclass
class Unsent:
    """What a child has said that the ledger has not had yet."""

    lines: list[str] = field(default_factory=list)
    activity: Activity | None = None

    def __bool__(self) -> bool:
        return bool(self.lines or self.activity)


class Supervisor:
    def __init__(
        self, settings: Settings, leases: Leases, presence: Presence, stopping: Callable[[], bool]
    ) -> None:
        self._settings = settings
        self._leases = leases
        self._presence = presence
        self._stopping = stopping

    def wait(self, child: Child, lease: Lease | None, unsent: Unsent) -> Report | None:
        """Return the child's last report, or None if the task was taken away or the worker is stopping."""
        progress = 0.0
        renewed = time.monotonic()
        heard = renewed + _IMPORT_SECONDS
        while True:
            for report in child.receive(POLL_SECONDS):
                if report.last:
                    return report
                heard = time.monotonic()
                progress = progress if report.progress is None else report.progress
                unsent.activity = report.activity or unsent.activity
                if report.log is not None and len(unsent.lines) < _MAX_UNSENT_LINES:
                    unsent.lines.append(report.log)
            if self._stopping():
                return None
            if failure := self._police(child, lease, time.monotonic() - heard):
                return failure
            if time.monotonic() - renewed >= self._settings.tick_seconds / (4 if unsent else 1):
                try:
                    if lease and not self._leases.heartbeat(lease, progress, unsent.lines, unsent.activity):
                        return None
                    unsent.lines, unsent.activity = [], None
                except LedgerUnavailableError:
                    pass  # Carry on: the result still counts if nobody else has been given the task.
                self._presence.show(lease)
                renewed = time.monotonic()

    def _police(self, child: Child, lease: Lease | None, silence: float) -> Report | None:
        setting = "build_stall_seconds" if lease and is_build(lease.step) else "stall_seconds"
        if silence > (patience := getattr(self._settings, setting)):
            child.ask_for_stacks()
            cause = f"it showed no progress for {patience:g} s (CALIBRANT_{setting.upper()})"
            return child.failure("child_hung", cause)
        memory, limit = child.measure_memory(), self._settings.child_memory_limit
        if limit and memory > limit:
            cause = f"it needed over {limit // MIB} MiB of memory (CALIBRANT_CHILD_MEMORY_LIMIT)"
            return child.failure("out_of_memory", cause)
        return None
