"""Starting the parts of the embedded stack, keeping them alive, and stopping them in order."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import IO

from calibrant.embedded.places import server_folder, with_redis, with_store
from calibrant.embedded.redis_server import RedisServer
from calibrant.embedded.workers import WorkerProcess, gpus_in_turn
from calibrant.errors import CalibrantError
from calibrant.hardware.machine import Machine
from calibrant.system.held_folder import lock_folder
from calibrant.system.settings import Settings

_STOP_SECONDS = 8

logger = logging.getLogger(__name__)


@dataclass
class Stack:
    settings: Settings  # With the addresses of Redis and the store.
    start_worker: Callable[[Settings], None]
    workers: list[WorkerProcess]
    failure: CalibrantError | None = None  # Why a part is down for good.

    def check(self) -> None:
        if self.failure:
            raise self.failure


def this_machine() -> Machine:
    machine: Machine = import_module("calibrant_workers.engines.probe").probe_machine()
    return machine


def with_runtime_of(machine: Machine, settings: Settings) -> Settings:
    """Default to the runtime that the machine can build for, unless the operator has chosen one."""
    if "default_runtime" in settings.model_fields_set:
        return settings
    return settings.replace(default_runtime=machine.default_runtime)


@contextmanager
def start_stack(
    settings: Settings,
    *,
    workers: int,
    machine: Machine | None = None,
    private: Path | None = None,
    log: IO[bytes] | None = None,
    on_failure: Callable[[], None] = lambda: None,
) -> Iterator[Stack]:
    """Start `workers` workers, spread over the machine's GPUs, and Redis unless the settings name one.

    Redis keeps its data under CALIBRANT_HOME for the next time, unless it is given a `private` folder.
    """
    settings = with_store(settings)
    redis = None
    processes: list[WorkerProcess] = []
    with ExitStack() as cleanup:
        if settings.redis_url is None:
            redis = RedisServer(private or cleanup.enter_context(_sole_server(settings)))
            settings = with_redis(settings, redis.url)
        gpus = gpus_in_turn(machine)
        stack = Stack(settings, lambda own: processes.append(WorkerProcess(own, log, next(gpus))), processes)
        stopping = threading.Event()

        def keep_alive() -> None:
            try:
                while not stopping.wait(0.1):
                    if redis and not redis.alive:
                        logger.warning("redis_replaced")
                        redis.start()
                    for process in processes:
                        process.revive()
            except CalibrantError as error:
                stack.failure = error
                on_failure()
            finally:
                stopped.wait()  # What this thread started would be killed when it ends.

        stopped = threading.Event()
        try:
            for _ in range(workers):  # First, since their imports take longer than Redis's start.
                stack.start_worker(settings)
            if redis:
                redis.start()
            threading.Thread(target=keep_alive, daemon=True).start()
            yield stack
        finally:
            with _undisturbed():
                stopping.set()
                _stop_workers(processes)
                if redis:
                    redis.stop(keep_data=private is None)
                stopped.set()


@contextmanager
def _sole_server(settings: Settings) -> Iterator[Path]:
    folder = server_folder(settings)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = lock_folder(folder)
    if descriptor is None:
        raise CalibrantError(
            "already_running",
            f"another `calibrant serve`, or a `calibrant gc`, is using {settings.home}; "
            "stop it, or set another CALIBRANT_HOME",
        )
    try:
        yield folder
    finally:
        os.close(descriptor)


def _stop_workers(processes: list[WorkerProcess]) -> None:
    for process in processes:
        process.ask_to_stop()
    give_up = time.monotonic() + _STOP_SECONDS
    for process in processes:
        process.wait(max(0, give_up - time.monotonic()))


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keep a second Ctrl-C from cutting the clean-up short."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
