"""A worker's life, from the checks at its start to handing work back when it is told to stop.

This process imports no numerical library. All that happens in the child.
"""

import logging
import os
import secrets
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from calibrant import __version__
from calibrant.errors import CalibrantError
from calibrant.jobs.records import Worker
from calibrant.jobs.steps import CALIBRATE_QUEUE, CONTROL_QUEUE, TASK_FORMAT
from calibrant.spec.metrics import PLUGIN_GROUP
from calibrant.system.held_folder import held_folder
from calibrant.system.liveness import workers_folder
from calibrant.system.settings import Settings
from calibrant_workers.engines.probe import probe_machine
from calibrant_workers.fleet.child import POLL_SECONDS, Child
from calibrant_workers.fleet.child_pool import ChildPool
from calibrant_workers.fleet.protocol import Request
from calibrant_workers.fleet.queues import choose_queues

_REST_SECONDS = 60
_DEVICE_CHECK_SECONDS = 300

logger = logging.getLogger(__name__)


class Stop:
    """True once a signal or Celery has asked the worker to stop."""

    def __init__(self) -> None:
        self._asked = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.ask)

    def __call__(self) -> bool:
        return self._asked

    def ask(self, *_: object) -> None:
        self._asked = True


def work(settings: Settings) -> None:
    """Take tasks until SIGTERM or SIGINT."""
    stopping = Stop()
    with held_folder(workers_folder(settings)) as folder:
        children = ChildPool(settings, folder)
        try:
            plans = CONTROL_QUEUE in (settings.queues or [CONTROL_QUEUE])
            child = children.warm(*(["plan", "collect"] if plans else []))
            with ThreadPoolExecutor(1) as pool:  # The child's imports, the driver's start and ours overlap.
                probing = pool.submit(probe_machine)
                import_module("calibrant_workers.fleet.task_queue")
            queues = choose_queues(settings.queues, machine := probing.result())
            may_use_gpu = settings.device == "auto" and machine.gpu and CALIBRATE_QUEUE in queues
            if settings.device == "cuda" or may_use_gpu:
                children.settle_device(_find_device(child, stopping))
            host, now = socket.gethostname(), datetime.now(UTC)
            worker = Worker(
                id=f"{host}-{os.getpid()}-{secrets.token_hex(2)}",
                host=host,
                pid=os.getpid(),
                version=__version__,
                task_format=TASK_FORMAT,
                queues=queues,
                device=children.device,
                details=machine.model_dump(exclude_none=True),
                metrics=sorted(entry_points(group=PLUGIN_GROUP).names),
                started_at=now,
                seen_at=now,
            )
            _serve(worker, settings, children, folder, stopping)
        finally:
            children.retire()


def _find_device(child: Child, stopping: Stop) -> str:
    report = child.ask(Request(subject="device"), _DEVICE_CHECK_SECONDS, stopping)
    if report is None and not stopping():
        raise CalibrantError("cuda_unavailable", f"CUDA did not start in {_DEVICE_CHECK_SECONDS} s")
    if report and report.problem:
        raise CalibrantError("cuda_unavailable", report.problem.message)
    return (report and report.device) or "cpu"


def _serve(worker: Worker, settings: Settings, children: ChildPool, folder: Path, stopping: Stop) -> None:
    # Imported only now, while the child is busy with its own imports.
    from calibrant.jobs.leases import Leases
    from calibrant.jobs.ledger import Ledger
    from calibrant_workers.fleet.presence import Presence
    from calibrant_workers.fleet.runner import Runner
    from calibrant_workers.fleet.task_queue import TaskQueue

    ledger = Ledger(settings)
    presence = Presence(worker, Leases(settings, ledger.database), settings, folder)
    runner = Runner(ledger, children, presence, folder, stopping)
    task_queue = TaskQueue(settings, worker, stopping.ask)
    logger.info(
        "worker_started", extra={"worker": worker.id, "queues": worker.queues, "device": worker.device}
    )
    last_task = last_look = time.monotonic()
    try:
        while not stopping():
            # Announcing also shows ready tasks, so a broker connection that is down only slows the worker.
            overlooked = presence.show(None)
            if presence.health.is_due:
                runner.examine()
                continue
            if not presence.health.is_fit:  # Celery keeps one token for it, which the reconciler replaces.
                time.sleep(POLL_SECONDS)
                continue
            token = task_queue.take(0 if overlooked else POLL_SECONDS)
            if tasks := runner.drain() if token or overlooked else []:
                last_task = time.monotonic()
            if token:
                token.set_result(tasks)
            elif time.monotonic() - max(last_task, last_look) > settings.lease_seconds / 3:
                runner.verify()
                last_look = time.monotonic()
            if time.monotonic() - last_task > _REST_SECONDS:
                children.rest()
    finally:
        presence.leave()
        task_queue.close()
        ledger.dispatcher.top_up()
        logger.info("worker_stopped", extra={"worker": worker.id})
