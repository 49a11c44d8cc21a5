"""What happens around every request: the caller's check, protective headers, a log line and metrics."""

import logging
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from calibrant.errors import CalibrantError
from calibrant_api.access import check_local_caller
from calibrant_api.metrics import Metrics
from calibrant_api.problems import problem_response
from calibrant_api.service import Service

_log = logging.getLogger(__name__)
_DEFAULT_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Gateway:
    def __init__(self, app: ASGIApp, service: Service, metrics: Metrics) -> None:
        self._app = app
        self._service = service
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, answered = time.perf_counter(), False

        async def respond(message: Message) -> None:
            nonlocal answered
            if message["type"] == "http.response.start":
                answered = True
                headers = MutableHeaders(scope=message)
                for name, value in _DEFAULT_HEADERS.items():
                    headers.setdefault(name, value)
                self._record(scope, message["status"], time.perf_counter() - started)
            await send(message)

        try:
            if not self._service.tokens.required:
                check_local_caller(Headers(scope=scope), self._service.settings)
            await self._app(scope, receive, respond)
        except Exception as error:
            if answered:
                raise  # The server drops the connection, which tells the client that the body is cut short.
            if not isinstance(error, CalibrantError):
                _log.exception("request_failed", extra={"method": scope["method"], "path": scope["path"]})
                error = CalibrantError("internal_error", "the server failed; its log has the details")
            await problem_response(error)(scope, receive, respond)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.observe_request(scope["method"], route, status, seconds)
        # Polling would drown all else. The query is never logged, since people put secrets there.
        level = logging.DEBUG if scope["method"] == "GET" and status < 400 else logging.INFO
        fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
        if job := scope.get("path_params", {}).get("id"):
            fields["job"] = job[:64]
        _log.log(level, "request", extra=fields | {"seconds": round(seconds, 4)})
