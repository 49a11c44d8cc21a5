"""Real `calibrant worker` and `calibrant serve` processes for tests and benchmarks."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from calibrant.jobs.ledger import Ledger
from calibrant.jobs.reconciler import Reconciler
from calibrant.spec import JobSpec
from calibrant.store import open_store
from calibrant.system.settings import Settings
from calibrant.system.tether import python_module, tethered
from tests.support.servers import RedisServer, wait_for

ROOT = Path(__file__).parents[2]
QUICK = {"lease_seconds": 3, "retry_seconds": 0.05, "stage_package": "tests.support.stages"}


def calibrant_command(*arguments):
    return tethered(python_module("calibrant", *map(str, arguments)))


def environment_for(settings):
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | settings.environment() | {"PYTHONPATH": os.pathsep.join(paths)}


def scripted(gate=None, spec=(), **script):
    """A job for the stand-in stages. See tests.support.stages.act for what a script can say."""
    labels = {"script": json.dumps(script)} | ({"gate": str(gate.folder)} if gate else {})
    return JobSpec(model="s3://unused/model.onnx", name="scripted", labels=labels, **dict(spec))


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Gate:
    """Where tasks wait, so that a test can act while one is in the middle of its work."""

    def __init__(self, folder):
        self.folder = folder / f"gate-{secrets.token_hex(2)}"
        self.folder.mkdir()

    def labels(self, stage):
        return {"gate": str(self.folder), "gated": stage}

    def arrival(self, attempt=1, seconds=90):
        """Wait for an attempt to arrive, and return the pids of its child and its worker."""
        found = wait_for(lambda: sorted(self.folder.glob(f"*.{attempt}.here")), seconds, f"attempt {attempt}")
        return tuple(map(int, found[0].read_text().split()))

    def open(self):
        (self.folder / "open").touch()


class Fleet(ExitStack):
    """Processes that share a Redis and a store. Leaving the context kills them."""

    def __init__(self, folder, redis_url, store_url=None, **settings):
        super().__init__()
        self.folder = folder
        self.processes = {}
        store_url = store_url or str(folder / "store")
        self.settings = Settings(home=folder, redis_url=redis_url, store_url=store_url, **QUICK | settings)
        self.store = open_store(store_url)
        self.ledger = self.enter_context(closing(Ledger(self.settings)))

    def reconcile(self):
        """Run a reconciler in this process, for a fleet that has no server."""
        self.enter_context(Reconciler(self.ledger, self.store))
        return self

    def start(self, *arguments, environment=(), stdout=None, wrapper=(), **settings):
        log = self.folder / f"{arguments[0]}-{len(self.processes)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*wrapper, *calibrant_command(*arguments)],
                env=environment_for(self.settings.replace(**settings)) | dict(environment),
                stdout=stdout or file,
                stderr=file,
            )
        process.log = log
        self.processes[process.pid] = process
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def start_workers(self, count=1, *arguments, **options):
        """Return the processes once the ledger shows them."""
        workers = [self.start("worker", *arguments, **options) for _ in range(count)]

        def all_announced():
            for worker in workers:
                assert worker.poll() is None, worker.log.read_text()
            return {worker.pid for worker in workers} <= {worker.pid for worker in self.ledger.workers()}

        wait_for(all_announced)
        return workers

    def start_server(self, port=0, **options):
        """Return a process with its address in `url`. It has no workers of its own."""
        server = self.start("serve", "--port", port, "--workers", 0, stdout=subprocess.PIPE, **options)
        line = server.stdout.readline().decode()
        assert line, server.log.read_text()
        server.url = line.split()[-1]
        return server

    def submit(self, spec):
        return self.ledger.submit(spec)[0].id

    def wait(self, job, seconds=120):
        return wait_for(lambda: (found := self.ledger.get(job)).ended and found, seconds, f"job {job} to end")

    def run(self, spec):
        return self.wait(self.submit(spec))

    def upload_conv_job(self, folder, seed=0, shards=4, **spec):
        """Put a tiny model and its shards in the store. Another seed reuses no statistics."""
        from tests.support.models import conv_model, write_conv_shards

        self.store.write(f"in/{seed}/model.onnx", conv_model(seed).SerializeToString())
        for shard in write_conv_shards(folder / "calib", shards).iterdir():
            self.store.write(f"in/{seed}/calib/{shard.name}", shard)
        inputs = f"{self.settings.store_url}/in/{seed}"
        return JobSpec(
            **{"model": f"{inputs}/model.onnx", "data": f"{inputs}/calib/", "method": "max"} | spec
        )

    def read(self, job, path):
        return self.store.read(f"jobs/{job}/{path}")

    def problems(self):
        """Why workers take no work, by their pids."""
        return {worker.pid: worker.problem for worker in self.ledger.workers() if worker.problem}

    def retries(self, job):
        return [event.code for event in self.ledger.events(job) if event.kind == "retry"]


class SmallDisk:
    """A scratch disk that exists only in one worker's own namespace. Pass `options` to start that worker."""

    def __init__(self, folder, size):
        self._folder = folder
        folder.mkdir()
        mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
        self.options = {"wrapper": ["unshare", "-rm", "sh", "-c", mount, str(folder)], "scratch": folder}
        self.works = not subprocess.run(
            ["env", *self.options["wrapper"], "true"], capture_output=True
        ).returncode

    def fill(self, worker):
        """Return the file that takes up all the room."""
        filler = Path(f"/proc/{worker.pid}/root{self._folder}/filler")
        with suppress(OSError), filler.open("wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass
        return filler


def small_disk(folder, size):
    if not (disk := SmallDisk(folder / "small", size)).works:
        pytest.skip("this machine does not let a process mount a small disk of its own")
    return disk


def log_lines(process):
    return [json.loads(line) for line in process.log.read_text().split("\n")[:-1]]


@pytest.fixture
def fleet(tmp_path, redis_url, bucket):
    """Redis, a bucket and a reconciler, with no workers yet."""
    with Fleet(tmp_path, redis_url, f"s3://{bucket}/calibrant") as started:
        yield started.reconcile()


@pytest.fixture(scope="module")
def shared_fleet(tmp_path_factory, minio_server):
    """The same for a whole module, whose tests leave it as they found it."""
    folder = tmp_path_factory.mktemp("fleet")
    with pytest.MonkeyPatch.context() as patch, RedisServer(folder / "redis") as redis:
        for name, value in minio_server.environment.items():
            patch.setenv(name, value)
        with Fleet(folder, redis.url, f"s3://{minio_server.new_bucket()}/calibrant") as started:
            started.redis = redis
            yield started.reconcile()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path)
