"""A proxy on loopback that stands before a test's own S3 server and fails on demand."""

import http.client
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultyProxy(ThreadingHTTPServer):
    """Set `fault` to a function of the method and path. It returns None, a status, "drop" or "no answer"."""

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.clear()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def clear(self):
        self.fault = lambda method, path: None
        self.injected = 0

    def inject(self, fault, method, part, times=10**9):
        """Fail the first requests of a method whose path holds `part`."""
        lock = threading.Lock()

        def decide(asked, path):
            with lock:
                if asked != method or part not in path or self.injected >= times:
                    return None
                self.injected += 1
                return fault

        self.fault = decide


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError, http.client.HTTPException):
            super().handle()

    def log_message(self, *_):
        pass

    def _forward(self):
        request = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}[fault]
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return self._answer(fault, [("Content-Length", len(body))], body)
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.upstream)) as upstream:
            upstream.request(self.command, self.path, request, dict(self.headers))
            response = upstream.getresponse()
            body = response.read()
        self.close_connection = fault is not None
        if fault == "no answer":
            return None
        headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(body)))
        return self._answer(response.status, headers, body[: len(body) // 2] if fault else body)

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _forward  # noqa: N815
