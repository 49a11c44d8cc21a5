"""Showing a job as it runs, on standard error: bars on a terminal, and plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing

from calibrant.cli.terminal import plain, say
from calibrant.jobs.records import Event, Job, StageProgress

_REMINDER_SECONDS = 10


def follow(
    get_job: Callable[[], Job], get_events: Callable[[int], list[Event]], poll_seconds: float = 0.1
) -> Job:
    """Show a job until it ends, and return it. `get_events` takes the id of the last event seen."""
    last_event = 0
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with closing(_Bars() if is_terminal else _Lines()) as display:
        while True:
            job = get_job()
            for event in get_events(last_event):
                last_event = event.id
                # The summary has the ending and the errors, and says each of them once.
                if event.kind not in ("state", "error"):
                    display.note(event, (event.time - job.created_at).total_seconds())
            display.update(job)
            if job.ended:
                return job
            time.sleep(poll_seconds)


def describe_count(stage: StageProgress) -> str:
    return f"{int(stage.done):,}/{stage.total:,}" if stage.total > 1 else ""


class _Lines:
    def __init__(self) -> None:
        self._last_line = time.monotonic()

    def note(self, event: Event, seconds: float) -> None:
        stage = event.stage or ""
        message = event.message.removeprefix(stage).lstrip(",: ") if event.kind == "stage" else event.message
        self._say(f"{seconds:6.1f}s  {stage:<11} {message}".rstrip())

    def update(self, job: Job) -> None:
        running = [stage for stage in job.progress if stage.state == "running"]
        if running and time.monotonic() - self._last_line > _REMINDER_SECONDS:
            shares = ", ".join(f"{stage.stage} {stage.done / max(stage.total, 1):.0%}" for stage in running)
            self._say(f"{'':21}{shares}")

    def close(self) -> None:
        pass

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        say(line)


class _Bars:
    def __init__(self) -> None:
        from rich.console import Console  # Not worth its import time anywhere but on a terminal.
        from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

        self._bars = Progress(
            SpinnerColumn(finished_text=" "),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self._rows: dict[str, TaskID] = {}
        self._bars.start()

    def note(self, event: Event, seconds: float) -> None:
        if event.kind != "stage":  # The bars show that.
            style = "dim" if event.kind == "log" else "yellow"
            self._bars.console.out(plain(event.message), style=style, highlight=False)

    def update(self, job: Job) -> None:
        for stage in job.progress:
            if stage.stage not in self._rows:
                self._rows[stage.stage] = self._bars.add_task(plain(stage.stage), status="")
            outcome = {"done": f"{stage.seconds:.1f} s", "running": ""}.get(stage.state, stage.state)
            failed = f"{stage.failed} failed" if stage.failed and stage.state != "failed" else ""
            status = "  ".join(filter(None, [describe_count(stage), outcome, failed]))
            self._bars.update(self._rows[stage.stage], completed=stage.done, total=stage.total, status=status)

    def close(self) -> None:
        self._bars.stop()
