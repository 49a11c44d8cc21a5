"""The connection to Redis, and the Lua scripts that make every change to the ledger atomic."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from calibrant.errors import TransientError
from calibrant.jobs.connection import TIMEOUT_SECONDS, connection_class
from calibrant.jobs.steps import Step
from calibrant.system.settings import Settings

_LIBRARIES = ("common", "tasks")
_REFUSALS = ("MISCONF", "OOM", "BUSY", "NOREPLICAS", "NOPERM")


class LedgerUnavailableError(TransientError):
    def __init__(self, cause: object) -> None:
        super().__init__("ledger_unavailable", f"Redis cannot be used: {cause}")


def key(*parts: str) -> str:
    return ":".join(("calibrant", *parts))


def encode_step(step: Step) -> dict[str, Any]:
    """Lua rounds numbers and confuses [] with {}, so the step itself travels as text."""
    return {
        "stage": step.stage,
        "queue": step.queue,
        "label": step.label or step.stage,
        "weight": step.weight,
        "optional": step.optional,
        "needs": step.needs or f'a worker that serves the queue "{step.queue}"',
        "body": step.model_dump_json(),
    }


class Database:
    """Connects on first use, and is safe to share between threads."""

    def __init__(self, settings: Settings) -> None:
        pool = redis.ConnectionPool(
            connection_class(settings, probing=True),
            protocol=2,
            decode_responses=True,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            max_connections=10_000,
            # One retry replaces a connection to a Redis that restarted or was demoted. Every script bears it.
            retry=Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
        )
        self._client = redis.Redis.from_pool(pool)
        self._scripts: dict[str, Any] = {}

    @contextmanager
    def connection(self) -> Iterator[Any]:
        """Lend the client, turning an outage into one error."""
        try:
            yield self._client
        except (redis.ConnectionError, redis.TimeoutError, redis.InvalidResponse) as error:
            raise LedgerUnavailableError(error) from error
        except redis.ResponseError as error:
            if type(error) is redis.ResponseError and not str(error).startswith(_REFUSALS):
                raise
            raise LedgerUnavailableError(error) from error

    def run(self, script: str, **arguments: Any) -> Any:
        if script not in self._scripts:
            folder = files("calibrant.jobs") / "lua"
            parts = ((folder / f"{name}.lua").read_text("utf-8") for name in (*_LIBRARIES, script))
            self._scripts[script] = self._client.register_script("\n".join(parts))
        given = {name: value for name, value in arguments.items() if value is not None}
        with self.connection():
            return self._scripts[script](
                args=[json.dumps(given, ensure_ascii=False).encode(errors="replace")]
            )

    def close(self) -> None:
        self._client.close()
