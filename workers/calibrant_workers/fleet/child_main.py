"""The supervised child, in which every stage runs. Native code may abort or hang here and do no harm."""

import faulthandler
import gc
import math
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path

from calibrant.errors import printable
from calibrant.jobs.records import Submission
from calibrant.jobs.steps import Activity
from calibrant.spec import JobSpec
from calibrant.store import Store, open_store
from calibrant.system.settings import Settings
from calibrant_workers.fleet.checkup import examine
from calibrant_workers.fleet.faults import LONGEST_LINE, explain
from calibrant_workers.fleet.lazy_imports import import_lazily
from calibrant_workers.fleet.protocol import Assignment, Checkup, Report, Request, Verifying
from calibrant_workers.pipeline.driver import load_stage, run_step
from calibrant_workers.pipeline.file_cache import FileCache
from calibrant_workers.pipeline.task import Task
from calibrant_workers.resources import return_memory

_REPORT_SECONDS = 0.1
_parse_spec = lru_cache(maxsize=1)(JobSpec.model_validate_json)


class RequestHandler:
    def __init__(self, settings: Settings, channel: socket.socket) -> None:
        self._settings = settings
        self._channel = channel
        self._sending = threading.Lock()
        self._reported = 0.0
        self._submission: Submission | None = None
        self._cache = FileCache(settings.scratch_root / "cache", settings.cache_size)

    @cached_property
    def _store(self) -> Store:
        assert self._settings.store_url is not None
        return open_store(self._settings.store_url)

    def serve(self) -> None:
        for line in self._channel.makefile("rb"):
            modules = len(sys.modules)
            report = self._answer(Request.model_validate_json(line).subject)
            return_memory()
            if len(sys.modules) > modules:
                gc.freeze()  # Numba and others load late, and would slow the collection after every task.
            self._send(report)

    def _answer(self, subject: Assignment | Checkup | Verifying | str) -> Report:
        try:
            if isinstance(subject, Assignment):
                return self._run(subject)
            if isinstance(subject, Checkup):
                return examine(subject, self._settings, self._store)
            if isinstance(subject, Verifying):
                return self._verify(subject)
            if subject == "device":
                return self._check_device()
            _release_session()
            return Report()
        except Exception as error:
            stage = subject.step.stage if isinstance(subject, Assignment) else getattr(subject, "stage", None)
            report = explain(error, stage or "checkup", self._settings.scratch_root)
        finally:
            self._cache.release()
        if report.problem and report.problem.code == "disk_full":
            self._cache.evict(down_to=0)
        return report

    def _check_device(self) -> Report:
        from calibrant_workers.inference.check import check_device

        found = check_device(self._settings)
        if "reason" in found:
            print(f"calibrating on the CPU: {found['reason']}")
        return Report(device=found.get("device"), problem=found.get("error"))

    def _verify(self, order: Verifying) -> Report:
        from calibrant_workers.fleet.verifying import find_unverified, verify_job

        if order.note is None:
            return Report(note=find_unverified(order.machine, self._store))
        verify_job(order, self._settings, self._store, lambda: self._progress(0))
        return Report()

    def _run(self, assignment: Assignment) -> Report:
        self._submission = submission = assignment.submission or self._submission
        assert submission is not None
        scratch = Path(assignment.scratch)
        scratch.mkdir(parents=True, exist_ok=True)
        task = Task(
            job=assignment.job,
            id=assignment.task,
            attempt=assignment.attempt,
            ticket=assignment.ticket,
            spec=_parse_spec(submission.spec),
            settings=self._settings,
            store=self._store,
            scratch=scratch,
            cache=self._cache,
            calibrators=lambda: assignment.calibrators,
            submitted_by=submission.submitted_by,
            boundary=submission.boundary,
            progress=self._progress,
            log=lambda line: self._send(Report(log=printable(line[:LONGEST_LINE]))),
            on_step=lambda step, seconds: self._send(Report(activity=Activity(step=step, seconds=seconds))),
        )
        if assignment.step.stage not in ("collect", "merge", "sum"):
            _release_session()
        load_stage(self._settings, assignment.step.stage)
        self._send(Report(progress=0))
        outcome = run_step(task, assignment.step, assignment.inputs)
        outcome.model_dump_json()  # So that a value that cannot be sent is this task's error.
        return Report(outcome=outcome)

    def _progress(self, share: float) -> None:
        if time.monotonic() - self._reported > _REPORT_SECONDS:
            self._reported = time.monotonic()
            self._send(Report(progress=min(max(float(share), 0), 1) if math.isfinite(share) else 0))

    def _send(self, report: Report) -> None:
        with self._sending:
            self._channel.sendall(report.model_dump_json().encode() + b"\n")


def _release_session() -> None:
    if providers := sys.modules.get("calibrant_workers.inference.providers"):
        providers.release_collector()


def main(descriptor: str, *warm_stages: str) -> None:
    faulthandler.enable()
    with suppress(OSError):  # When memory runs out, the kernel should pick this process, not the worker.
        Path("/proc/self/oom_score_adj").write_text("1000")
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    settings = Settings.load()
    import_lazily()
    sys.setswitchinterval(0.001)  # Threads in native code come back for the GIL often, and wait that long.
    for stage in warm_stages:
        with suppress(Exception):  # It will happen again, and be reported, in the task that needs the stage.
            load_stage(settings, stage)
    with suppress(ConnectionError):
        RequestHandler(settings, channel).serve()


if __name__ == "__main__":
    main(*sys.argv[1:])
