"""Leasing tasks and seeing each attempt through, whatever the child or Redis does."""

import logging
import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from calibrant.embedded.places import is_embedded_store, uses_embedded_store
from calibrant.errors import SpecError
from calibrant.jobs.database import LedgerUnavailableError
from calibrant.jobs.leases import Lease, Leases, new_ticket
from calibrant.jobs.ledger import Ledger
from calibrant.jobs.steps import CONTROL_QUEUE, in_every_format, in_format, without_format
from calibrant.system.settings import MIB
from calibrant_workers.fleet.child import POLL_SECONDS, Child
from calibrant_workers.fleet.child_pool import ChildPool, is_build
from calibrant_workers.fleet.presence import Presence
from calibrant_workers.fleet.protocol import Assignment, Report, Request

_IMPORT_SECONDS = 60  # A new child's imports do not count as silence.
_MAX_UNSENT_LINES = 1000
_NAMED_TASKS = 25

Answer = TypeVar("Answer")
logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        ledger: Ledger,
        children: ChildPool,
        presence: Presence,
        folder: Path,
        stopping: Callable[[], bool],
    ) -> None:
        self._settings = ledger.settings
        self._ledger = ledger
        self._leases = Leases(ledger.settings, ledger.database)
        self._children = children
        self._presence = presence
        self._scratch = folder / "attempt"
        self._stopping = stopping
        self._queues = in_every_format(presence.worker.queues)

    def drain(self) -> list[str]:
        """Run tasks until none is ready, and name the last of them."""
        tasks: deque[str] = deque(maxlen=_NAMED_TASKS)
        while not self._stopping():
            lease = self._claim()
            # After the claim, so that the next step of a chain stays with this worker's warm child.
            self._ledger.dispatcher.top_up()
            if lease is None:
                break
            self._require_store(lease)
            (self._start_again if lease.step.is_outdated else self._attempt)(lease)
            tasks.append(f"{lease.job}/{lease.task}")
        return list(tasks)

    def _claim(self) -> Lease | None:
        ticket = new_ticket()
        # Control tasks are short and unblock others, so they go first. Otherwise the queues take turns.
        queues = sorted(self._queues, key=lambda queue: without_format(queue) != CONTROL_QUEUE)
        lease = self._persist(lambda: self._leases.claim(self._presence.worker.id, queues, ticket), None)
        if lease:
            served = in_format(lease.step.queue, lease.step.format)
            self._queues.sort(key=lambda queue: queue == served)
        return lease

    def _require_store(self, lease: Lease) -> None:
        """A worker that was told of Redis but not of the store would fail every job of the fleet."""
        if not uses_embedded_store(self._settings):
            return  # Named stores are not compared, since one folder can be mounted at different paths.
        url = self._persist(lambda: self._leases.store_url(lease.job), lease)
        if url and not is_embedded_store(self._settings, url):
            self._persist(lambda: self._leases.hand_back(lease), lease)
            raise SpecError(
                "invalid_setting",
                f"the jobs in this Redis keep their files in {url}, not in {self._settings.store_url}; "
                "set CALIBRANT_STORE_URL as the server has it",
            )

    def _start_again(self, lease: Lease) -> None:
        if self._persist(lambda: self._leases.start_again(lease), lease):
            logger.info(
                "job_started_again", extra={"job": lease.job, "task": lease.task, "attempt": lease.attempt}
            )

    def _attempt(self, lease: Lease) -> None:
        context: dict[str, object] = {"job": lease.job, "task": lease.task, "attempt": lease.attempt}
        started = time.monotonic()
        child = self._children.child_for(lease.step)
        logger.info("task_started", extra=context | {"child": child.pid})
        lines: list[str] = []
        report = None
        if assignment := self._persist(lambda: self._assign(lease, child), lease):
            child.send(Request(subject=assignment), context)
            report = self._supervise(lease, child, lines)
        context |= {"seconds": round(time.monotonic() - started, 3), "peak_mib": child.peak_memory // MIB}
        if report is None or report.traceback:
            self._children.retire()
        if lines:
            self._persist(lambda: self._leases.heartbeat(lease, 1, lines), lease)
        self._settle(lease, report, context)
        shutil.rmtree(self._scratch, ignore_errors=True)
        if report and report.problem and report.problem.code == "disk_full":
            self._pause(3 * self._settings.retry_seconds, None)  # A worker with more room should try next.

    def _assign(self, lease: Lease, child: Child) -> Assignment | None:
        spec = None
        if child.job != lease.job and (spec := self._ledger.spec(lease.job)) is None:
            return None  # Cancelled and deleted since the claim.
        submitted_by = spec and self._leases.submitter(lease.job)
        child.job = lease.job
        return Assignment(
            job=lease.job,
            task=lease.task,
            attempt=lease.attempt,
            step=lease.step,
            inputs=lease.inputs,
            spec=spec,
            submitted_by=submitted_by,
            scratch=str(self._scratch),
            calibrators=lease.calibrators,
        )

    def _supervise(self, lease: Lease, child: Child, lines: list[str]) -> Report | None:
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
                if report.log is not None and len(lines) < _MAX_UNSENT_LINES:
                    lines.append(report.log)
            if self._stopping():
                return None
            if failure := self._police(lease, child, time.monotonic() - heard):
                return failure
            if time.monotonic() - renewed >= self._settings.tick_seconds / (4 if lines else 1):
                try:
                    if not self._leases.heartbeat(lease, progress, lines):
                        return None
                    lines.clear()
                except LedgerUnavailableError:
                    pass  # Carry on: the result still counts if nobody else has been given the task.
                self._presence.show(lease)
                renewed = time.monotonic()

    def _police(self, lease: Lease, child: Child, silence: float) -> Report | None:
        setting = "build_stall_seconds" if is_build(lease.step) else "stall_seconds"
        if silence > (patience := getattr(self._settings, setting)):
            child.ask_for_stacks()
            cause = f"it showed no progress for {patience:g} s (CALIBRANT_{setting.upper()})"
            return child.failure("child_hung", cause)
        memory, limit = child.measure_memory(), self._settings.child_memory_limit
        if limit and memory > limit:
            cause = f"it needed over {limit // MIB} MiB of memory (CALIBRANT_CHILD_MEMORY_LIMIT)"
            return child.failure("out_of_memory", cause)
        return None

    def _settle(self, lease: Lease, report: Report | None, context: dict[str, object]) -> None:
        leases = self._leases
        if report and (outcome := report.outcome):
            event, counted = "task_succeeded", self._persist(lambda: leases.finish(lease, outcome), lease)
        elif report and report.fault == "too_old":
            event, counted = "task_passed_on", self._persist(lambda: leases.pass_on(lease), lease)
        elif report and (problem := report.problem):
            record = {
                "final": leases.fail,
                "crash": leases.retry_after_crash,
                "interruption": leases.retry_after_interruption,
            }[report.fault]
            context |= {"code": problem.code, "error": problem.message, "traceback": report.traceback}
            event, counted = "task_failed", self._persist(lambda: record(lease, problem), lease)
        else:
            event, counted = "task_handed_back", self._persist(lambda: leases.hand_back(lease), lease)
        level = logging.WARNING if event == "task_failed" else logging.INFO
        logger.log(level, event if counted else "task_taken_away", extra=context)

    def _persist(self, call: Callable[[], Answer], lease: Lease | None) -> Answer | None:
        """Repeat a call to the ledger until Redis is back. Give None if the worker has to stop first."""
        warned = False
        while True:
            try:
                return call()
            except LedgerUnavailableError as error:
                if not warned:
                    logger.warning("ledger_unavailable", extra={"error": error.message})
                warned = True
            if self._stopping():
                return None
            self._pause(self._settings.tick_seconds / 2, lease)

    def _pause(self, seconds: float, lease: Lease | None) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._stopping():
            time.sleep(POLL_SECONDS)
            self._presence.show(lease)
