"""The Celery side of a worker: it takes one token at a time, and holds it while the worker has work."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from celery.worker import state
from celery.worker.control import control_command, ok

from calibrant.jobs.dispatch import WAKE_TASK, broker_queue, create_celery
from calibrant.jobs.records import Worker
from calibrant.system.settings import Settings
from calibrant_workers.fleet.child import POLL_SECONDS

Token = Future[list[str]]  # Settled with the tasks that it led to, which Celery's monitors show.

logger = logging.getLogger(__name__)


class TaskQueue:
    """Celery runs in a thread, so that the main one keeps the signals and the child."""

    def __init__(self, settings: Settings, worker: Worker, stop: Callable[[], None]) -> None:
        self._tokens: queue.SimpleQueue[Token] = queue.SimpleQueue()
        self._closed: Token = Future()

        def shutdown(*_: object, **__: object) -> Any:
            """Hand the task back and exit, as on SIGTERM."""
            stop()
            return ok("stopping")

        control_command()(shutdown)  # Celery's own would end only its thread.
        self._thread = threading.Thread(target=self._consume, args=(settings, worker), daemon=True)
        self._thread.start()

    def take(self, seconds: float) -> Token | None:
        """Wait for a token. No other is taken from the broker until this one is settled."""
        try:
            return self._tokens.get(timeout=seconds)
        except queue.Empty:
            return None

    def close(self) -> None:
        self._closed.set_result([])
        state.should_stop = 0
        self._thread.join(0.3)  # Time to say goodbye to the monitors, but not to wait out a blocking read.

    def _consume(self, settings: Settings, worker: Worker) -> None:
        app = create_celery(settings)

        def wake() -> list[str]:
            token: Token = Future()
            self._tokens.put(token)
            return wait([token, self._closed], return_when=FIRST_COMPLETED).done.pop().result()

        app.task(name=WAKE_TASK, shared=False)(wake)
        app.set_default()  # Which is how the pool's thread finds it.
        while not self._closed.done():
            try:
                # A thread of its own holds the token, so that a busy worker still answers pings.
                controller = app.WorkController(
                    hostname=f"calibrant@{worker.id}",
                    queues=[broker_queue(name) for name in worker.queues],
                    pool_cls="threads",
                    concurrency=1,
                    without_mingle=True,
                    without_gossip=True,
                )
                # Only when its loop turns does Celery notice that the thread is free for another token.
                controller.timer.call_repeatedly(POLL_SECONDS, bool)
                controller.start()
            except Exception:
                logger.exception("consumer_failed")
            wait([self._closed], settings.tick_seconds)
