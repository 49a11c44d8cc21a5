"""One job from start to finish, on a stack that lasts as long as the job."""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from calibrant.embedded.builders import builds_at_once
from calibrant.embedded.places import with_store
from calibrant.embedded.stack import Stack, start_stack, this_machine, with_runtime_of
from calibrant.errors import CalibrantError, TransientError
from calibrant.jobs.admission import admit
from calibrant.jobs.records import Event, Job
from calibrant.jobs.steps import CALIBRATE_QUEUE, CONTROL_QUEUE
from calibrant.sources.uploads import StoreUploader, upload_sources
from calibrant.spec import JobSpec
from calibrant.spec.job_ids import new_job_id
from calibrant.store import Store, open_store
from calibrant.store.holds import holding
from calibrant.system.held_folder import held_folder
from calibrant.system.logs import configure_logging
from calibrant.system.retry import Backoff
from calibrant.system.settings import Settings

if TYPE_CHECKING:
    from calibrant.jobs.ledger import Ledger

_OUTAGE_SECONDS = 30
_UNFIT_SECONDS = 10
_RETRY_SECONDS = 0.25  # Someone is watching, and no other machine will come to help.
_WEBHOOK_SECONDS = 15
_KEPT_LOGS = 20

Answer = TypeVar("Answer")


class LocalJob:
    """A job whose stack is running. Its calls ride out a restart of Redis, and raise if a worker gives up."""

    def __init__(
        self, job: str, ledger: "Ledger", store: Store, stack: Stack, log: Path, on_builds: Callable[[], None]
    ) -> None:
        self.id = job
        self.store = store
        self.log = log
        self.default_runtime = stack.settings.default_runtime
        self._ledger = ledger
        self._stack = stack
        self._on_builds: Callable[[], None] | None = on_builds
        self._last_fit = time.monotonic()

    def get(self) -> Job:
        job = self._ask(lambda: self._ledger.get(self.id))
        if not job.ended:
            self._require_a_fit_worker()
        if job.stage == "build" and self._on_builds:
            _quietly(self._on_builds)
            self._on_builds = None
        return job

    def events(self, after: int) -> list[Event]:
        return self._ask(lambda: self._ledger.events(self.id, after))

    def dismiss_workers(self) -> None:
        """Once the job has ended, they can stop while its files are saved."""
        for worker in self._stack.workers:
            worker.ask_to_stop()

    def await_webhook(self) -> Job:
        """Give the webhook a few attempts, since nothing will be left to make more."""
        give_up = time.monotonic() + _WEBHOOK_SECONDS
        while (job := self.get()).webhook and job.webhook.state == "pending" and time.monotonic() < give_up:
            time.sleep(0.1)
        return job

    def _require_a_fit_worker(self) -> None:
        problems = [
            worker.problem for worker in self._ask(self._ledger.workers) if CONTROL_QUEUE in worker.queues
        ]
        if not problems or not all(problems):
            self._last_fit = time.monotonic()
        elif problems[0] and time.monotonic() - self._last_fit > _UNFIT_SECONDS:
            raise CalibrantError(problems[0].code, problems[0].message)

    def _ask(self, call: Callable[[], Answer]) -> Answer:
        backoff = Backoff(seconds=_OUTAGE_SECONDS, longest=0.2)
        while True:
            self._stack.check()
            try:
                return call()
            except TransientError:
                if not backoff.wait():
                    raise


@contextmanager
def local_job(spec: JobSpec, settings: Settings, workers: int = 1) -> Iterator[LocalJob]:
    """Submit a job to workers started for it. On leaving, cancel what is left of it and stop them."""
    machine = this_machine()
    settings = with_runtime_of(machine, with_store(settings))
    assert settings.store_url is not None
    store = open_store(settings.store_url)
    store.check()
    # Named outright, so that a TensorRT that cannot work here costs only the targets that need it.
    settings = settings.replace(queues=[CONTROL_QUEUE, CALIBRATE_QUEUE, *machine.queues])
    if "retry_seconds" not in settings.model_fields_set:
        settings = settings.replace(retry_seconds=_RETRY_SECONDS)
    job_id, private = new_job_id(), settings.redis_url is None
    if private:  # Only this user can submit, so the workers may read whatever this user can.
        settings = settings.replace(allow_local_paths=True, allowed_sources=["s3://"])
    else:
        _join_fleet(settings, store)
        spec = upload_sources(spec, StoreUploader(store))

    with ExitStack() as cleanup:
        cleanup.enter_context(_signals_interrupt())
        if private:  # No gc can see this Redis.
            cleanup.enter_context(holding(store, job_id, spec))
        spec = admit(spec, settings, store)
        folder = cleanup.enter_context(held_folder((settings.scratch or settings.home) / "runs"))
        log = _new_log(settings.home / "logs")
        configure_logging(settings, cleanup.enter_context(closing(logging.FileHandler(log))))
        last = cleanup.enter_context(ExitStack())  # For what has to wait until the workers have stopped.
        stack = cleanup.enter_context(
            start_stack(
                settings.replace(scratch=folder),
                workers=workers,
                machine=machine,
                private=folder,
                log=cleanup.enter_context(log.open("ab")),
            )
        )
        # Imported only now, while the workers are starting.
        from calibrant.jobs.ledger import Ledger
        from calibrant.jobs.reconciler import Reconciler, remove_work

        ledger = cleanup.enter_context(closing(Ledger(stack.settings)))
        queues = {queue for worker in ledger.workers() for queue in worker.queues}
        job, _ = ledger.submit(
            spec, job_id=job_id, submitted_by=os.environ.get("USER"), only_queues={*settings.queues, *queues}
        )
        if private:
            last.callback(_quietly, remove_work, store, job.id)
        cleanup.callback(_quietly, ledger.cancel, job.id)
        cleanup.enter_context(Reconciler(ledger, store, only_job=job.id))

        def add_builders() -> None:
            # The model's weights are among the job's files, wherever they came from.
            largest = max((each.size for each in store.list(f"work/{job.id}/")), default=0)
            for _ in range(workers, builds_at_once(spec, settings, largest) if machine.queues else 0):
                stack.start_worker(stack.settings.replace(queues=machine.queues))

        yield LocalJob(job.id, ledger, store, stack, log, add_builders)


def _join_fleet(settings: Settings, store: Store) -> None:
    from calibrant.jobs.database import Database
    from calibrant.jobs.fleet_store import declare_store

    with closing(Database(settings)) as database:
        declare_store(database, store, settings, may_upgrade=False)  # That would stop the fleet's workers.


def _quietly(call: Callable[..., object], *arguments: object) -> None:
    with suppress(CalibrantError):
        call(*arguments)


def _new_log(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for old in sorted(folder.glob("run-*.log"))[: 1 - _KEPT_LOGS]:
        old.unlink(missing_ok=True)
    return folder / f"run-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}.log"


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Unwind on SIGTERM and on a closed terminal, as on Ctrl-C."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    # A signal that is ignored, as under nohup, stays so.
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
