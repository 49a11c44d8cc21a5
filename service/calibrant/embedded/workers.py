"""Worker processes on this machine."""

import json
import logging
import os
import subprocess
import time
from collections.abc import Iterator
from itertools import cycle, repeat
from typing import IO

from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Machine
from calibrant.system.settings import Settings
from calibrant.system.tether import python_module, tethered

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_EARLY_SECONDS = 10
_MAX_EARLY_DEATHS = 5

logger = logging.getLogger(__name__)


def gpus_in_turn(machine: Machine | None) -> Iterator[str | None]:
    """A GPU for each worker. Unlike ones would build for other targets, and give other last bits."""
    numbers = (machine and machine.like_gpus) or []
    visible = os.environ.get(_VISIBLE, "").split(",")
    names = [visible[number].strip() if visible[0] else str(number) for number in numbers]
    return cycle(names) if len(names) > 1 else repeat(None)


class WorkerProcess:
    """A `calibrant worker` that is started again if it dies."""

    def __init__(self, settings: Settings, log: IO[bytes] | None, gpu: str | None = None) -> None:
        self._environment = os.environ | settings.environment() | ({_VISIBLE: gpu} if gpu else {})
        self._log = log
        self._early_deaths = 0
        self._is_wanted = True
        self._start()

    def revive(self) -> None:
        """Replace the process if it has died. Raise if it refused to start, or dies every time."""
        status = self._process.poll()
        if status is None or not self._is_wanted:
            return
        refusal = _refusal(self._process.communicate()[0])
        self._early_deaths = (
            self._early_deaths + 1 if time.monotonic() < self._started + _EARLY_SECONDS else 0
        )
        if refusal:
            raise refusal
        if status > 0 and self._early_deaths >= _MAX_EARLY_DEATHS:
            raise CalibrantError(
                "unusable_worker", f"a worker keeps ending with status {status}; see its log"
            )
        logger.warning("worker_replaced", extra={"worker_pid": self._process.pid, "status": status})
        self._start()

    def ask_to_stop(self) -> None:
        self._is_wanted = False
        self._process.terminate()

    def wait(self, seconds: float) -> None:
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.stdout:
            self._process.stdout.close()

    def _start(self) -> None:
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            tethered(python_module("calibrant", "worker", "--json")),
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )


def _refusal(output: bytes) -> CalibrantError | None:
    try:
        return CalibrantError(**json.loads(output)["error"])
    except (ValueError, KeyError, TypeError):
        return None
