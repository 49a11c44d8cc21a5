"""An HTTP relay to a test's own server, which spoils the answers that it is told to."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Relay(ThreadingHTTPServer):
    """`faults` has an entry for each coming request: None, a status to answer with, a function to call first,
    "drop" (send half the body), "flip" (change a byte) or "lose" (pass the request on, and never answer).
    """

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = port
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.faults = []
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # A client that gives up on a spoilt answer is what is being tested.


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        self.close_connection = True
        self.server.requests.append((self.command, self.path, self.headers))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.answer(fault, [("Content-Length", "0")], b"")
        if callable(fault):
            fault()
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        content = response.read()
        connection.close()
        if fault == "drop":
            content = content[: len(content) // 2]
        if fault == "flip":
            content = bytes([content[0] ^ 1]) + content[1:]
        return None if fault == "lose" else self.answer(response.status, response.getheaders(), content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in [*headers, ("Connection", "close")]:
            if name.lower() != "transfer-encoding":
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
