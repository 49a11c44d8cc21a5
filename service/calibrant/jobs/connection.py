"""Connections that find Redis's primary, and leave one that has been demoted.

The ledger and Celery both use them, so that one URL means the same to both.
"""

import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import Sentinel

from calibrant.errors import SpecError
from calibrant.system.settings import Settings

TIMEOUT_SECONDS = 5
_SENTINEL_SECONDS = 1
_SENTINEL_PORT = 26379
_TRUSTED_SECONDS = 2
_ADDRESS = ("host", "port", "path", "db", "username", "password", "ssl")
# These say how a client reads and pools, which the ledger and Celery each settle for themselves.
_NOT_OF_A_CONNECTION = (
    "decode_responses",
    "encoding",
    "encoding_errors",
    "protocol",
    "max_connections",
    "timeout",
)


def connection_class(settings: Settings, *, probing: bool = False) -> Any:
    """Return a redis-py connection class that takes its address from the settings, whatever it is given.

    A demoted primary still answers reads, with what it knew then. With `probing`, it is found out.
    """
    options = connection_options(settings)
    base: Any = options.pop("connection_class", redis.Connection)
    sentinel = _sentinel(settings, options, base is redis.SSLConnection)
    primary = urlsplit(settings.require_redis_url()).netloc.rpartition("@")[2]  # With its case.

    class Connection(base):  # type: ignore[misc]
        _trusted_until = 0.0

        def __init__(self, **given: Any) -> None:
            super().__init__(
                **{name: given[name] for name in given if not name.startswith(_ADDRESS)} | options
            )

        def connect(self) -> None:
            if probing and self._sock and time.monotonic() > self._trusted_until:
                with suppress(redis.ConnectionError, redis.ResponseError):
                    self._probe()
            super().connect()

        def _probe(self) -> None:
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS
            self.send_command("DEL", "calibrant:nothing")
            self.read_response()

        def _connect(self) -> Any:
            if sentinel:
                self.host, self.port = sentinel.discover_master(primary)
            return super()._connect()

        def read_response(self, *arguments: Any, **named: Any) -> Any:
            try:
                response = super().read_response(*arguments, **named)
            except redis.ResponseError as error:
                self._leave_a_replica(error)
                raise
            for each in response if isinstance(response, list) else ():  # A transaction's errors are results.
                if isinstance(each, redis.ResponseError):
                    self._leave_a_replica(each)
            return response

        def _leave_a_replica(self, error: redis.ResponseError) -> None:
            words = ("read only replica", "instance state changed", "Link with MASTER is down")
            if any(each in str(error) for each in words):
                self.disconnect()
                raise redis.ConnectionError("it is a replica, and not the primary") from None

    try:
        Connection()
    except (TypeError, redis.RedisError) as error:
        raise _wrong(f"redis-py does not take its query ({error})") from None
    return Connection


def connection_options(settings: Settings) -> dict[str, Any]:
    try:
        options = parse_url(settings.require_redis_url())  # type: ignore[no-untyped-call]
    except ValueError as error:
        raise _wrong(f"{error}; Sentinel's addresses go in CALIBRANT_REDIS_SENTINELS") from None
    return {name: value for name, value in options.items() if name not in _NOT_OF_A_CONNECTION}


def _sentinel(settings: Settings, options: dict[str, Any], is_encrypted: bool) -> Any:
    if not settings.redis_sentinels:
        return None
    try:
        parts = [urlsplit(f"//{address}") for address in settings.redis_sentinels]
        addresses = [(each.hostname or "", each.port or _SENTINEL_PORT) for each in parts]
    except ValueError:
        raise SpecError("invalid_setting", "CALIBRANT_REDIS_SENTINELS is a list of host:port") from None
    password = settings.redis_sentinel_password
    reaching = {name: value for name, value in options.items() if name.startswith("ssl_")} | {
        "ssl": is_encrypted,
        "password": password and password.get_secret_value(),
        "protocol": 2,
        "socket_timeout": _SENTINEL_SECONDS,
        "socket_connect_timeout": _SENTINEL_SECONDS,
        "retry": Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,)),
    }
    return Sentinel(addresses, sentinel_kwargs=reaching)


def _wrong(cause: str) -> SpecError:
    return SpecError("invalid_setting", f"CALIBRANT_REDIS_URL: {cause}")
