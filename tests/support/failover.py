"""Real Redis servers in pairs, behind one address or watched by Sentinel, and a way to lose writes."""

import secrets
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress

import redis

from tests.support.servers import RedisServer, wait_for


class StableAddress(socketserver.ThreadingTCPServer):
    """As with a managed Redis's name, a new `upstream` leaves open connections where they are."""

    daemon_threads, block_on_close, request_queue_size = True, False, 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.upstream, self.port = upstream, self.server_address[1]
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Forwarder(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            threading.Thread(target=_pump, args=(upstream, self.request), daemon=True).start()
            _pump(self.request, upstream)


def _pump(source, sink):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while content := source.recv(1 << 16):
            sink.sendall(content)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


def command(server, *words):
    with redis.Redis("127.0.0.1", server.port, decode_responses=True, protocol=2) as client:
        return client.execute_command(*words)


class RedisPair(ExitStack):
    """A primary and its replica behind `url`."""

    def __init__(self, folder):
        super().__init__()
        options = ["--repl-diskless-sync-delay", "0"]
        self.primary, self.replica = (self.enter_context(RedisServer(folder / n, options)) for n in "ab")
        self._address = self.enter_context(StableAddress(self.primary.port))
        self.url = f"redis://127.0.0.1:{self._address.port}/0"
        self._follow()

    def cut(self):
        """From now until `fail_over`, the primary's writes are lost."""
        self.wait_for_replica()
        command(self.replica, "REPLICAOF", "NO", "ONE")

    def fail_over(self):
        self.primary, self.replica = self.replica, self.primary
        self._address.upstream = self.primary.port
        self._follow()

    def wait_for_replica(self):
        mark = secrets.token_hex(4)
        command(self.primary, "SET", "mark", mark)

        def has_it():
            with suppress(redis.RedisError):
                return command(self.replica, "GET", "mark") == mark

        wait_for(has_it)

    def _follow(self):
        command(self.replica, "REPLICAOF", "127.0.0.1", self.primary.port)


class Sentinel(RedisServer):
    NAME, PASSWORD = "MyPrimary", "of-the-sentinel"

    def __init__(self, folder, primary):
        super().__init__(folder)
        self.address = f"127.0.0.1:{self.port}"
        self._lines = [
            f"sentinel monitor {self.NAME} 127.0.0.1 {primary.port} 1",
            f"sentinel down-after-milliseconds {self.NAME} 500",
            f"sentinel failover-timeout {self.NAME} 2000",
        ]

    def secure(self):
        """Wait until it knows of a replica, and from then on ask for a password."""
        wait_for(lambda: command(self, "SENTINEL", "REPLICAS", self.NAME))
        command(self, "ACL", "SETUSER", "default", "resetpass", f">{self.PASSWORD}")

    def _command(self):
        (self.folder / "sentinel.conf").write_text("\n".join(self._lines))
        program = super()._command()[0][0]
        return [program, "sentinel.conf", "--sentinel", "--bind", "127.0.0.1", "--port", str(self.port)], {}


def make_certificate(folder):
    """Return the paths of a self-signed certificate for 127.0.0.1, and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*request.split(), *options], check=True, capture_output=True)
    return certificate, key


@contextmanager
def losing_writes(ledger):
    """On leaving, put Redis back as it was on entering, all at once."""
    with redis.Redis.from_url(ledger.settings.redis_url, protocol=2) as client:
        dump = "local all = {} for i, k in ipairs(redis.call('KEYS', 'calibrant:*')) do "
        dump += "all[i] = {k, redis.call('PTTL', k), redis.call('DUMP', k)} end return all"
        kept = client.eval(dump, 0)
        yield
        with client.pipeline() as together:
            together.flushdb()
            for key, milliseconds, value in kept:
                together.restore(key, max(milliseconds, 0), value)
            together.execute()
