"""Serving the application over HTTP."""

import gc
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

import uvicorn

from calibrant.errors import CalibrantError, SpecError
from calibrant.system.settings import Settings
from calibrant_api.access import is_loopback
from calibrant_api.app import create_app
from calibrant_api.tokens import Tokens

_GRACE_SECONDS = 10
_IDLE_SECONDS = 75  # Longer than a load balancer keeps a connection, or it would reuse a closed one.


def bind(settings: Settings, host: str, port: int) -> socket.socket:
    """Take the address before anything else is started, since this is what most often fails."""
    if not 0 <= port <= 65_535:
        raise SpecError("invalid_arguments", f"{port} is not a port; use 1 to 65535, or 0 for any free one")
    if not Tokens(settings).required and not is_loopback(host):
        raise SpecError(
            "token_required",
            f"anyone who can reach {host or 'this machine'} could submit jobs; "
            "set CALIBRANT_TOKENS_FILE or CALIBRANT_SUBMIT_TOKENS, or serve on 127.0.0.1",
        )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        raise CalibrantError(
            "address_unavailable",
            f"cannot listen on {host}:{port}: {cause}; choose another with --host or --port",
        ) from None
    # Connections inherit this. Without it, each answer on a kept connection waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(settings: Settings, listener: socket.socket, on_ready: Callable[[], None] | None = None) -> None:
    """Serve until SIGINT or SIGTERM, and then return."""
    server = Server(settings, on_ready)
    gc.freeze()  # A full collection would walk all that was imported, and stall a request.
    server.run([listener])


class Server(uvicorn.Server):
    def __init__(self, settings: Settings, on_ready: Callable[[], None] | None = None) -> None:
        self.app = create_app(settings)
        self._on_ready = on_ready
        config = uvicorn.Config(
            self.app,
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        super().__init__(config)

    def stop(self, number: int | None = None, frame: FrameType | None = None) -> None:
        self.force_exit = self.should_exit and number == signal.SIGINT
        self.should_exit = True
        self.app.state.service.stopping.set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._on_ready:
            self._on_ready()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own would raise the signal again, before the caller has stopped what it started.
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        previous = {number: signal.signal(number, self.stop) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
