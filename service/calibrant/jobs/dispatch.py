"""Celery delivers tokens that say only "there is work on this queue".

The ledger decides which task a woken worker gets. So a token that is lost, late or repeated changes
nothing but how soon a task starts.
"""

import logging
import threading
from typing import Any
from urllib.parse import urlsplit

from calibrant.jobs.connection import TIMEOUT_SECONDS, connection_class, connection_options
from calibrant.jobs.database import Database, key
from calibrant.system.settings import Settings

WAKE_TASK = "calibrant.wake"

logger = logging.getLogger(__name__)


def broker_queue(queue: str) -> str:
    return key("tokens", queue)


def create_celery(settings: Settings) -> Any:
    from celery import Celery  # Slow to import, and not needed to read the ledger.

    url = _broker_url(settings)
    app = Celery("calibrant", set_as_current=False, fixups=[])
    app.conf.update(
        # CELERY_BROKER_URL would override broker_url, but not these two.
        broker_read_url=url,
        broker_write_url=url,
        broker_transport=_transport(settings),
        broker_transport_options={
            "socket_timeout": TIMEOUT_SECONDS,
            "socket_connect_timeout": TIMEOUT_SECONDS,
            "max_retries": 1,
            "interval_start": 0,
            # A lost token is replaced anyway, and a failed acknowledgement would leave its worker deaf.
            "ack_emulation": False,
        },
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,
        task_ignore_result=True,
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0},
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_send_task_events=True,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app


def _broker_url(settings: Settings) -> str:
    """Kombu knows other parameters than redis-py does, so it is left none to interpret."""
    url, database = urlsplit(settings.require_redis_url()), connection_options(settings).get("db", 0)
    if url.scheme == "unix":
        return f"redis+socket://{url.netloc}{url.path}?virtual_host={database}"
    return f"redis://{url.netloc}/{database}"


def _transport(settings: Settings) -> Any:
    from kombu.transport import redis

    channel = type("Channel", (redis.Channel,), {"connection_class": connection_class(settings)})
    return type("Transport", (redis.Transport,), {"Channel": channel})


class Dispatcher:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database
        self._celery: Any = None
        self._lock = threading.Lock()

    def top_up(self) -> None:
        """Send tokens where ready tasks outnumber them. The reconciler makes up for a failure."""
        try:
            for queue, missing in self._database.run("shortfall"):
                self._send(queue, missing)
        except Exception as error:
            logger.warning("dispatch_failed", extra={"error": str(error)})

    def _send(self, queue: str, tokens: int) -> None:
        with self._lock:
            self._celery = self._celery or create_celery(self._settings)
            for _ in range(tokens):
                self._celery.send_task(WAKE_TASK, queue=broker_queue(queue), ignore_result=True)

    def close(self) -> None:
        if self._celery is not None:
            self._celery.close()
