"""Delivering webhooks. Each receiver has its own line, so one that never answers holds up only itself."""

import asyncio
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import httpx

from calibrant.errors import CalibrantError
from calibrant.jobs.ledger import Ledger
from calibrant.jobs.webhooks import check_webhook, signed_request

TIMEOUT_SECONDS = 10
_AT_ONCE = {"address": 8, "host": 32, "all": 256}
_LONGEST_PAUSE = 3600

logger = logging.getLogger(__name__)


class Courier:
    """Runs an event loop in a thread, from the first webhook on."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._loop: asyncio.AbstractEventLoop | None = None
        self._closing = asyncio.Event()
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._lines: WeakValueDictionary[tuple[str, str], asyncio.Semaphore] = WeakValueDictionary()

    def send(self, job: str) -> None:
        """Make one attempt soon, unless one is waiting or under way."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_keepalive_connections=0))
            threading.Thread(target=self._run, args=(self._loop,), daemon=True).start()
        self._loop.call_soon_threadsafe(self._start, job)

    def close(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._closing.set)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.set_default_executor(ThreadPoolExecutor(_AT_ONCE["all"]))  # Looking up a name can hang too.
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(self._closing.wait())

    def _start(self, job: str) -> None:
        if job not in self._sending:
            self._sending[job] = asyncio.create_task(self._deliver(job))

    async def _deliver(self, job: str) -> None:
        try:
            url = json.loads(self._ledger.spec(job) or "{}").get("webhook", "")
            host, path = urlsplit(url)[1:3]
            async with self._line("address", host + path), self._line("host", host), self._line("all", ""):
                await self._attempt(job, url)
        except Exception as error:  # It falls due again.
            details = {"chore": "webhook", "job": job, "error": str(error)}
            logger.warning("chore_failed", extra=details, exc_info=not isinstance(error, CalibrantError))
        finally:
            del self._sending[job]

    def _line(self, kind: str, name: str) -> asyncio.Semaphore:
        return self._lines.setdefault((kind, name), asyncio.Semaphore(_AT_ONCE[kind]))

    async def _attempt(self, job_id: str, url: str) -> None:
        settings, job = self._ledger.settings, self._ledger.get(job_id, with_spec=False)
        if not (job.ended and job.webhook and job.webhook.state == "pending"):
            return  # Another server was quicker, or Redis has lost the job's ending.
        try:
            check_webhook(url, settings)
            assert settings.webhook_secret is not None
            error = await self._post(url, *signed_request(job, settings.webhook_secret.get_secret_value()))
        except CalibrantError as refusal:  # Another server, or this one once it is set right, may be allowed.
            error = refusal.message
        attempts = job.webhook.attempts + 1
        state = (
            "delivered" if error is None else "failed" if attempts >= settings.webhook_attempts else "pending"
        )
        pause = min(_LONGEST_PAUSE, settings.retry_seconds * 3 ** min(attempts - 1, 20))
        self._ledger.database.run(
            "record_delivery", job=job_id, state=state, attempts=attempts, error=error, pause=pause
        )
        logger.info("webhook", extra={"job": job_id, "state": state, "attempts": attempts, "error": error})

    async def _post(self, url: str, body: bytes, headers: dict[str, str]) -> str | None:
        """Return what went wrong, in words that leave out the URL, which may hold a secret."""
        # Streamed so that the answer's body is never read. A redirect could lead anywhere.
        request = self._http.stream("POST", url, content=body, headers=headers, follow_redirects=False)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), request as response:
                return None if response.is_success else f"the receiver answered {response.status_code}"
        except (httpx.HTTPError, TimeoutError) as error:
            return f"the receiver could not be reached ({type(error).__name__})"
