"""Leasing tasks and seeing each attempt through, whatever the child, the store or Redis does."""

import logging
import shutil
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from calibrant.errors import SpecError
from calibrant.hardware.machine import Machine
from calibrant.jobs.database import LedgerUnavailableError
from calibrant.jobs.fleet_store import FleetStore, fleet_store
from calibrant.jobs.leases import Lease, Leases, OtherStoreError, new_ticket
from calibrant.jobs.ledger import Ledger
from calibrant.jobs.steps import CONTROL_QUEUE
from calibrant.record import Problem
from calibrant.system.retry import Backoff
from calibrant.system.settings import MIB
from calibrant_workers.fleet.child import POLL_SECONDS, Child
from calibrant_workers.fleet.child_pool import ChildPool
from calibrant_workers.fleet.presence import Presence
from calibrant_workers.fleet.protocol import Assignment, Checkup, Fault, Report, Request, Verifying
from calibrant_workers.fleet.supervision import Supervisor, Unsent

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
        self._supervisor = Supervisor(ledger.settings, self._leases, presence, stopping)
        self._children = children
        self._presence = presence
        self._health = presence.health
        self._scratch = folder / "attempt"
        self._stopping = stopping
        self._queues = list(presence.worker.queues)
        self._checkup = Checkup(scratch=str(self._scratch))
        self._own_store = ""
        self._has_backlog = False
        self._fleet_store: FleetStore | None = None

    def drain(self) -> list[str]:
        """Run tasks until none is ready or the worker is unfit, and name the last of them."""
        tasks: deque[str] = deque(maxlen=_NAMED_TASKS)
        while not self._stopping():
            lease = self._claim() if self._health.is_fit else None
            # After the claim, so that the next step of a chain stays with this worker's warm child.
            if lease or tasks:
                self._ledger.dispatcher.top_up()
            if lease is None:
                break
            self._presence.keep_up(lease)
            (self._start_again if lease.step.is_outdated else self._attempt)(lease)
            tasks.append(f"{lease.job}/{lease.task}")
        return list(tasks)

    def examine(self, lease: Lease | None = None) -> Report | None:
        """Have a checkup, for as long as the worker is unfit with what made it so in mind."""
        child = self._children.warm()
        child.send(Request(subject=self._checkup.replace(job=lease and lease.job)), {})
        report = self._supervisor.wait(child, lease, Unsent())
        if report is None or report.problem:
            self._children.retire()  # The next one reads credentials and imports afresh.
        if report:
            self._health.examined(report.problem or self._compare_stores(report.store, lease))
        else:
            self._health.doubt()
        return report

    def verify(self) -> None:
        """Verify one job's engines that have never run, if this GPU can."""
        worker = self._presence.worker
        order = Verifying(machine=Machine.model_validate(worker.details), worker=worker.host)
        if not order.machine.gpu or self._queues == [CONTROL_QUEUE]:
            return
        kind = f"{order.machine.gpu.capability} {order.machine.tensorrt} {order.machine.tensorrt_rtx}"
        if not self._has_backlog and not self._persist(
            partial(self._leases.take_turn, f"verify {kind}"), None
        ):
            return
        self._has_backlog = False
        if (found := self._ask(order)) and found.note:
            self._children.retire()  # The runtimes cannot share a process, and timing needs the whole GPU.
            self._has_backlog = bool(self._ask(order.replace(note=found.note)))
            self._children.retire()

    def _ask(self, order: Verifying) -> Report | None:
        (child := self._children.warm()).send(Request(subject=order), {})
        report = self._supervisor.wait(child, None, Unsent())
        if report and not report.problem:
            return report
        self._children.retire()
        if report and report.problem:
            details = {"chore": "verify", "note": order.note, "error": report.problem.message}
            logger.warning("chore_failed", extra=details | {"traceback": report.traceback})
        return None

    def _compare_stores(self, identity: str, lease: Lease | None) -> Problem | None:
        # The last one known stands in while Redis has lost it.
        self._fleet_store = (
            self._persist(partial(fleet_store, self._ledger.database), lease) or self._fleet_store
        )
        self._own_store = identity
        try:
            if self._fleet_store:
                self._fleet_store.require(identity, self._settings)
        except SpecError as error:
            return error.problem
        return None

    def _claim(self) -> Lease | None:
        # Control tasks are short and unblock others, so they go first. Otherwise the queues take turns.
        queues = sorted(self._queues, key=lambda queue: queue != CONTROL_QUEUE)
        claim = partial(self._leases.claim, self._presence.worker.id, queues, new_ticket(), self._own_store)
        try:
            lease = self._persist(claim, None)
        except OtherStoreError:
            self._health.doubt()
            return None
        if lease:
            self._queues.sort(key=lambda queue: queue == lease.step.queue)
        return lease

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
        unsent, report = Unsent(), None
        if assignment := self._persist(lambda: self._assign(lease, child), lease):
            child.send(Request(subject=assignment), context)
            report = self._supervisor.wait(child, lease, unsent)
        context |= {"seconds": round(time.monotonic() - started, 3), "peak_mib": child.peak_memory // MIB}
        if report is None or report.traceback:
            self._children.retire()
        if unsent:
            self._persist(lambda: self._leases.heartbeat(lease, 1, unsent.lines, unsent.activity), lease)
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._settle(lease, report, context)

    def _assign(self, lease: Lease, child: Child) -> Assignment | None:
        submission = None
        if child.job != lease.job and (submission := self._ledger.submission(lease.job)) is None:
            return None  # Cancelled and deleted since the claim.
        child.job = lease.job
        return Assignment(
            job=lease.job,
            task=lease.task,
            attempt=lease.attempt,
            ticket=lease.ticket,
            step=lease.step,
            inputs=lease.inputs,
            submission=submission,
            scratch=str(self._scratch),
            calibrators=lease.calibrators,
        )

    def _settle(self, lease: Lease, report: Report | None, context: dict[str, object]) -> None:
        event, record = "task_handed_back", partial(self._leases.hand_back, lease)
        if report and report.outcome:
            self._health.succeeded(lease.step.stage)
            event, record = "task_succeeded", partial(self._leases.finish, lease, report.outcome)
        elif report and report.problem:
            context |= {
                "code": report.problem.code,
                "error": report.problem.message,
                "traceback": report.traceback,
            }
            event, record = "task_failed", self._apportion(lease, report.problem, report.fault) or record
        counted = self._persist(record, lease)
        level = logging.WARNING if event == "task_failed" else logging.INFO
        logger.log(level, event if counted else "task_taken_away", extra=context)

    def _apportion(self, lease: Lease, problem: Problem, fault: Fault) -> "partial[bool] | None":
        """Return what to tell the ledger. No failure is held against a job before a checkup has passed."""
        leases, stage = self._leases, lease.step.stage
        self._checkup = self._checkup.replace(stage=stage, code=None if fault == "job" else problem.code)
        if (finding := self.examine(lease)) is None:
            return None
        if not self._health.is_fit:
            self._presence.show(lease)
            return partial(leases.retry, lease, self._health.problem or problem, "outage")
        if finding.published and stage in ("publish", "promote"):
            return partial(leases.retry, lease, problem, "outage", published=True)
        if finding.published:
            return partial(leases.skip_to_publishing, lease)
        if fault == "lost_files":
            return partial(leases.start_again, lease, problem)
        if fault == "job":
            return partial(leases.fail, lease, problem)
        self._health.failed(stage, problem)
        return partial(leases.retry, lease, problem, fault)

    def _persist(self, call: Callable[[], Answer], lease: Lease | None) -> Answer | None:
        """Repeat a call to the ledger until Redis is back. Give None if the worker has to stop first."""

        def sleep(seconds: float) -> None:
            until = time.monotonic() + seconds
            while time.monotonic() < until and not self._stopping():
                time.sleep(POLL_SECONDS)
                self._presence.show(lease)

        backoff = Backoff(longest=self._settings.tick_seconds / 2)
        while True:
            try:
                return call()
            except LedgerUnavailableError as error:
                if not backoff.failures:
                    logger.warning("ledger_unavailable", extra={"error": error.message})
            if self._stopping():
                return None
            backoff.wait(sleep)
