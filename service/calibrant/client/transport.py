"""HTTP requests that ride out a restarting server, and refusals as exceptions."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from calibrant import __version__
from calibrant.client.deadline import Deadline
from calibrant.errors import CalibrantError, SpecError
from calibrant.record import FROM_SERVER
from calibrant.spec.parsing import check_structure
from calibrant.system.retry import Backoff

Body = TypeVar("Body", bound=BaseModel)

_FIRST_CONTACT_SECONDS = 1.5  # A server that has never answered is more likely absent than restarting.
_CONNECT_SECONDS = 10
_LAST_ANSWER_SECONDS = 2  # What a request gets even at the very end of a wait.
_PASSING = (502, 503, 504)
_SPEC_FAULTS = (400, 413, 422)
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_BODY_ATTEMPTS = 5


class ApiError(CalibrantError):
    """The server refused a request, or could not be reached, in which case `status` is None."""

    def __init__(self, code: str, message: str, status: int | None = None, details: Any = None) -> None:
        super().__init__(code, message)
        self.status = status
        self.details: dict[str, Any] = details or {}  # The whole problem document.


class _SpecRefusedError(ApiError, SpecError):
    pass


def segment(text: str) -> str:
    """Quote text so that it stays one part of a URL's path."""
    return quote(text, safe="", errors="replace").replace(".", "%2E") or "%20"


def _query(params: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in params.items() if value is not None}
    check_structure(given)  # A command line can hold bytes that are not text.
    return given


class Transport:
    def __init__(self, url: str, token: str | None, timeout: float, outage_seconds: float) -> None:
        try:
            base = httpx.URL(url if "://" in url else f"http://{url}")
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise SpecError("invalid_setting", "CALIBRANT_URL is not a URL such as http://127.0.0.1:8000")
        if token and not re.fullmatch(r"[!-~]+", token):
            raise SpecError(
                "invalid_setting", "CALIBRANT_TOKEN holds spaces or characters that are not ASCII"
            )
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._timeout = timeout
        self._outage_seconds = outage_seconds
        self._has_answered = False
        headers = {"User-Agent": f"calibrant/{__version__}"}
        # httpx drops the Authorization header when a redirect leaves the server, as one to S3 does.
        self._http = httpx.Client(
            base_url=base,
            headers=headers | ({"Authorization": f"Bearer {token}"} if token else {}),
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            trust_env=base.host not in _LOOPBACK,
        )

    def close(self) -> None:
        self._http.close()

    def call(self, method: str, path: str, kind: type[Body], **options: Any) -> Body:
        response = self.send(method, path, **options)
        try:
            return kind.model_validate_json(response.content, context=FROM_SERVER)
        except ValidationError:
            raise ApiError(
                "unexpected_answer", f"{self.url} does not answer as a Calibrant server; check CALIBRANT_URL"
            ) from None

    def send(
        self,
        method: str,
        path: str,
        *,
        body: Callable[[], Iterator[bytes] | bytes] | None = None,
        stream: bool = False,
        deadline: Deadline | None = None,
        **options: Any,
    ) -> httpx.Response:
        """Send a request until it is answered. Every request of this API is safe to repeat."""
        patience = (
            self._outage_seconds if self._has_answered else min(self._outage_seconds, _FIRST_CONTACT_SECONDS)
        )
        backoff = Backoff(seconds=patience)
        if "params" in options:
            options["params"] = _query(options["params"])
        while True:
            if deadline:
                seconds = min(self._timeout, max(deadline.seconds_left, _LAST_ANSWER_SECONDS))
                options["timeout"] = httpx.Timeout(seconds, connect=min(seconds, _CONNECT_SECONDS))
            request = self._http.build_request(method, path, content=body() if body else None, **options)
            try:
                response = self._http.send(request, stream=stream, follow_redirects=method == "GET")
                if response.is_success:
                    self._has_answered = True
                    return response
                with closing(response):
                    response.read()
                failure = self._refusal(response)
                if response.status_code not in _PASSING:
                    raise failure
            except httpx.RequestError as error:
                failure = self._unreachable(error)
            if deadline:
                deadline.check(failure)
            if not backoff.wait(deadline.sleep if deadline else time.sleep):
                raise failure

    def download(self, path: str) -> Iterator[bytes]:
        """Yield a file's bytes. After a dropped connection, carry on from where it stopped."""
        position, backoff = 0, Backoff(tries=_BODY_ATTEMPTS)
        while True:
            headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={position}-"} if position else {})
            with closing(self.send("GET", path, stream=True, headers=headers)) as response:
                skip = 0 if response.status_code == httpx.codes.PARTIAL_CONTENT else position
                try:
                    for chunk in response.iter_bytes():
                        fresh, skip = chunk[skip:], max(0, skip - len(chunk))
                        position += len(fresh)
                        yield fresh
                    return
                except httpx.RequestError as error:
                    if not backoff.wait():
                        message = f"the download keeps breaking off, last after {position:,} bytes: {error}"
                        raise ApiError("download_failed", message) from None

    def _unreachable(self, error: httpx.RequestError) -> ApiError:
        cause = str(error) or type(error).__name__
        if error.request.url.netloc != self._http.base_url.netloc:
            return self._store_failure(error.request.url, cause)
        return ApiError(
            "server_unreachable",
            f"cannot reach {self.url} ({cause}); start `calibrant serve`, or set CALIBRANT_URL",
        )

    def _refusal(self, response: httpx.Response) -> ApiError:
        status = response.status_code
        answer = f"answered {status} {response.reason_phrase}"
        if response.url.netloc != self._http.base_url.netloc:
            return self._store_failure(response.url, f"it {answer}", status)
        try:
            problem = response.json()
            code, message = str(problem["code"]), str(problem["detail"])
        except (ValueError, KeyError, TypeError):
            return ApiError("unexpected_answer", f"{self.url} {answer}; check CALIBRANT_URL", status)
        return (_SpecRefusedError if status in _SPEC_FAULTS else ApiError)(code, message, status, problem)

    @staticmethod
    def _store_failure(link: httpx.URL, cause: str, status: int | None = None) -> ApiError:
        # Only the host is named, since the rest of a presigned link is a credential.
        return ApiError(
            "download_failed",
            f"cannot download from the store at {link.netloc.decode()} ({cause}); "
            "if clients cannot reach it, the operator can set CALIBRANT_PROXY_DOWNLOADS=true",
            status,
        )
