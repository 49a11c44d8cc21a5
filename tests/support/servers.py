"""Real Redis and MinIO servers on loopback. They die with the test process, however it ends."""

import os
import secrets
import shutil
import socket
import subprocess
import time

import pytest

from calibrant.embedded.redis_server import find_redis
from calibrant.errors import CalibrantError
from calibrant.system.tether import tethered


def missing(what):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is not installed")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_for(condition, seconds=60, what=None):
    """Poll until `condition` gives something true, and return that."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"gave up waiting for {what or condition.__qualname__}"
        time.sleep(0.02)
    return result


class Server:
    """A context manager. After `kill`, `start` brings it back on the same port with the same data."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.process = None
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        for _ in range(3):  # Another process may take the port first.
            if self._launch():
                return self
            self.port = free_port()
        raise AssertionError((self.folder / "server.log").read_text())

    def __exit__(self, *_):
        self.kill()

    def start(self):
        wait_for(self._launch, what="the server to start again")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _launch(self):
        command, environment = self._command()
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                tethered(command), cwd=self.folder, env=os.environ | environment, stdout=log, stderr=log
            )
        wait_for(lambda: self.process.poll() is not None or self._answers(), what=command[0])
        return self.process.poll() is None

    def _ask(self, request):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                connection.sendall(request)
                return connection.recv(4096)
        except OSError:
            return b""


class RedisServer(Server):
    def __init__(self, folder, options=()):
        super().__init__(folder)
        self._options = options

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def flush(self):
        assert self._ask(b"FLUSHALL\r\n") == b"+OK\r\n"

    def _command(self):
        try:
            program = find_redis()
        except CalibrantError:
            missing("Redis")
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--appendonly", "yes", "--save", ""]
        return [program, *options, *map(str, self._options)], {}

    def _answers(self):
        mine = f"process_id:{self.process.pid}\r".encode()
        return mine in self._ask(b"INFO server\r\n") and self._ask(b"PING\r\n") == b"+PONG\r\n"


class MinioServer(Server):
    ACCESS_KEY, SECRET_KEY = "testing", "testing-secret"

    def __init__(self, folder, region=""):
        super().__init__(folder)
        self._region = region

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def environment(self):
        """What points boto3 at this server and nowhere else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client(self, service="s3"):
        import boto3

        return boto3.client(
            service,
            endpoint_url=self.endpoint,
            aws_access_key_id=self.ACCESS_KEY,
            aws_secret_access_key=self.SECRET_KEY,
            region_name=self._region or "us-east-1",
        )

    def new_bucket(self):
        bucket = f"test-{secrets.token_hex(4)}"
        client = self.client()
        client.create_bucket(Bucket=bucket)
        client.close()
        return bucket

    def _command(self):
        program = shutil.which("minio") or missing("MinIO")
        command = [
            program,
            "server",
            "--quiet",
            "--address",
            f"127.0.0.1:{self.port}",
            "--certs-dir",
            "certs",
        ]
        return [*command, "data"], {
            "MINIO_ROOT_USER": self.ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": self.SECRET_KEY,
            "MINIO_SITE_REGION": self._region,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }

    def _answers(self):
        return b" 200 " in self._ask(b"GET /minio/health/cluster HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")[:16]


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture
def redis_url(redis_server):
    """An empty Redis."""
    redis_server.flush()
    return redis_server.url


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    with MinioServer(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio_server, monkeypatch):
    """The name of a new bucket, with the environment pointed at its server."""
    for name, value in minio_server.environment.items():
        monkeypatch.setenv(name, value)
    return minio_server.new_bucket()
