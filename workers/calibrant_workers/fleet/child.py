"""The worker's handle on its child. No call here blocks for longer than it is told to."""

import logging
import os
import selectors
import signal
import socket
import subprocess
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from calibrant.record import Problem
from calibrant.system.logs import redact
from calibrant.system.settings import Settings
from calibrant.system.tether import python_module, tethered
from calibrant_workers.fleet.protocol import Report, Request

POLL_SECONDS = 0.05
_TAIL_LINES = 20
_LONGEST_LINE = 500
# The child shares out the cores itself, and threads of BLAS would only spin beside its own.
_ENVIRONMENT = {"PYTHONUNBUFFERED": "1", "OPENBLAS_NUM_THREADS": "1"}
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # Each session touches its weights' memory anew.

logger = logging.getLogger(__name__)


class Child:
    def __init__(self, settings: Settings, temporary: Path, warm_stages: Sequence[str] = ()) -> None:
        self.job: str | None = None  # Whose spec it holds.
        self.peak_memory = 0  # The most measured since the last request.
        self._context: dict[str, object] = {}
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)
        self._unsent, self._unread, self._unlogged = b"", bytearray(), b""
        self._channel, theirs = socket.socketpair()
        command = python_module("calibrant_workers.fleet.child_main", str(theirs.fileno()), *warm_stages)
        environment = _HUGE_PAGES | os.environ | settings.environment() | _ENVIRONMENT
        with theirs:
            self._process = subprocess.Popen(
                tethered(command),
                env=environment | {"TMPDIR": str(temporary)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # So that whatever it starts can be killed with it.
            )
        assert self._process.stdout is not None
        self._output = self._process.stdout
        self._selector = selectors.DefaultSelector()
        for stream in (self._channel, self._output):
            os.set_blocking(stream.fileno(), False)
            self._selector.register(stream, selectors.EVENT_READ)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def measure_memory(self) -> int:
        try:
            memory = int(psutil.Process(self.pid).memory_info().rss)
        except psutil.Error:
            return 0
        self.peak_memory = max(self.peak_memory, memory)
        return memory

    def ask(self, request: Request, patience: float, stopping: Callable[[], bool] = bool) -> Report | None:
        """Wait for the answer to a question, or give None if it does not come in time."""
        self.send(request, {})
        give_up = time.monotonic() + patience
        while time.monotonic() < give_up and not stopping():
            for report in self.receive(POLL_SECONDS):
                if report.last:
                    return report
        return None

    def send(self, request: Request, context: dict[str, object]) -> None:
        """Start a request. `context` goes into the log with whatever the child prints meanwhile."""
        while self._read_output():  # What the last task printed must not end up in another job's error.
            pass
        self._log_lines([self._unlogged])
        self._context, self._unlogged = context, b""
        self._tail.clear()
        self.peak_memory = 0
        self.measure_memory()
        self._unsent = request.model_dump_json().encode() + b"\n"
        self._write()

    def receive(self, seconds: float) -> list[Report]:
        """Wait for reports. If the child has died, the last one says how."""
        closed = False
        for key, events in self._selector.select(seconds):
            if key.fileobj is self._output:
                self._read_output()
            elif events & selectors.EVENT_READ:
                closed = self._read_channel()
            else:
                self._write()
        whole, _, self._unread = self._unread.rpartition(b"\n")
        reports = [Report.model_validate_json(line) for line in whole.split(b"\n") if line]
        if not reports and (closed or not self.alive):
            return [self._obituary()]
        return reports

    def failure(self, code: str, cause: str) -> Report:
        """Kill the child, and describe the failure with the end of what it printed."""
        self.kill()
        tail = "".join(f"\n  {line}" for line in self._tail)
        message = f"{cause}. The end of its log:{tail}" if tail else f"{cause}, and printed nothing"
        return Report(problem=Problem(code=code, message=redact(message)), fault="crash")

    def ask_for_stacks(self) -> None:
        """Abort the child, which makes it print where it was."""
        self._process.send_signal(signal.SIGABRT)
        self._await_exit()

    def kill(self) -> None:
        if self._output.closed:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # A process stuck in a driver cannot be waited for.
            self._process.wait(3)
        while self._read_output():
            pass
        self._log_lines([self._unlogged])
        self._selector.close()
        self._channel.close()
        self._output.close()

    def _await_exit(self) -> None:
        give_up = time.monotonic() + 1
        while self.alive and time.monotonic() < give_up:
            self._read_output()
            time.sleep(0.01)

    def _obituary(self) -> Report:
        self._await_exit()
        status = self._process.returncode or 0
        if status == -signal.SIGKILL:
            return self.failure("out_of_memory", "its process was killed, most likely for lack of memory")
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return self.failure("child_crashed", f"its process died ({how})")

    def _write(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            self._unsent = self._unsent[self._channel.send(self._unsent) :]
        self._selector.modify(
            self._channel, selectors.EVENT_READ | selectors.EVENT_WRITE * bool(self._unsent)
        )

    def _read_channel(self) -> bool:
        """Return whether the child has closed its end."""
        try:
            data = self._channel.recv(1 << 20)
        except ConnectionError:
            return True
        self._unread += data
        return not data

    def _read_output(self) -> bool:
        try:
            data = os.read(self._output.fileno(), 1 << 16)
        except BlockingIOError:
            return False
        *lines, rest = (self._unlogged + data).split(b"\n")
        self._unlogged = rest[: 1 << 16]
        self._log_lines(lines)
        return bool(data)

    def _log_lines(self, lines: list[bytes]) -> None:
        for line in filter(None, (line.decode(errors="replace").rstrip() for line in lines)):
            # Builders repeat one warning for every layer, and Python lists every extension after a crash.
            if line[:_LONGEST_LINE] not in list(self._tail)[-2:] and not line.startswith(
                "Extension modules: "
            ):
                logger.info("child_output", extra=self._context | {"line": line})
                self._tail.append(line[:_LONGEST_LINE])
