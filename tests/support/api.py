"""The real API on loopback, in the test's own process, with a real Redis and no workers.

Tests play the worker's part: `publish` writes what a job would, and `finish` ends one in the ledger.
"""

import hashlib
import shutil
import threading
from contextlib import ExitStack
from datetime import UTC, datetime

import httpx
import pytest

from calibrant.client import Client
from calibrant.hardware.gpu_names import parse_gpu
from calibrant.jobs.leases import Leases, new_ticket
from calibrant.jobs.steps import CONTROL_QUEUE, Ending, Outcome, Step
from calibrant.manifest import Engine, Manifest, ManifestFile, QualityReport
from calibrant.spec.job_ids import new_job_id
from calibrant.store.index import add_entry
from calibrant.store.published import artifact_key
from calibrant.system.settings import Settings
from tests.support.servers import wait_for

SPEC = {"model": "store://zoo/net.onnx", "data": "store://sets/calib/"}


def engine(gpu="t4", **fields):
    target = f"sm{parse_gpu(gpu)}"
    usual = {"precision": "int8", "runtime": "tensorrt", "runtime_version": "10.4.0.26", "os": "linux"}
    return Engine(
        **{"gpu": gpu, "target": target, "state": "succeeded", "path": f"engines/{target}/model.plan"}
        | usual
        | fields
    )


def make_job(job=None, engines=(), files=(), **fields):
    """Return a manifest and its files' contents. Each engine's content names its job and its path."""
    job = job or new_job_id()
    contents = (
        {"ranges.json": b"{}"} | {e.path: f"{job} {e.path}".encode() for e in engines if e.path} | dict(files)
    )
    listing = [
        ManifestFile(path=path, sha256=hashlib.sha256(content).hexdigest(), size=len(content))
        for path, content in contents.items()
    ]
    usual = {
        "name": "net",
        "state": "succeeded",
        "created_at": datetime.now(UTC).isoformat(),
        "quality": QualityReport(precision="int8", measured=True, passed=True, sqnr_db=31.26, samples=32),
        "warnings": [],
        "provenance": {},
    }
    return Manifest(job=job, files=listing, engines=list(engines), **usual | fields), contents


def publish(store, *arguments, **fields):
    manifest, contents = make_job(*arguments, **fields)
    for path, content in contents.items():
        store.write(artifact_key(manifest.job, path), content)
    store.create(artifact_key(manifest.job), manifest.model_dump_json().encode())
    add_entry(store, manifest)
    return manifest


class Api(ExitStack):
    def __init__(self, folder, redis_url, port=0, **settings):
        from calibrant_api.server import Server, bind

        super().__init__()
        self.settings = Settings(
            **{"home": folder, "redis_url": redis_url, "store_url": str(folder / "store")} | settings
        )
        listener = bind(self.settings, "127.0.0.1", port)
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        server = self.server = Server(self.settings)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        self.callback(thread.join)
        self.callback(server.stop)
        wait_for(lambda: server.started or not thread.is_alive())
        self.store, self.ledger = server.app.state.service.store, server.app.state.service.ledger
        self.leases = Leases(self.settings, self.ledger.database)
        self.http = self.enter_context(
            httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=30)
        )
        self.client = self.enter_context(Client(self.url))

    def submit(self, **fields):
        response = self.http.post("/v1/jobs", json=SPEC | fields)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def claim(self):
        return wait_for(lambda: self.leases.claim("test", [CONTROL_QUEUE], new_ticket()))

    def finish(self, lease=None, **fields):
        """Publish the next job, once there is one, and end it."""
        lease = lease or self.claim()
        self.leases.finish(lease, Outcome(then=Step(stage="publish", queue=CONTROL_QUEUE)))
        manifest = publish(self.store, lease.job, name=self.ledger.get(lease.job).name, **fields)
        self.leases.finish(self.claim(), Outcome(ending=Ending(state=manifest.state, error=manifest.error)))
        return manifest

    def finish_soon(self, **fields):
        threading.Thread(target=self.finish, kwargs=fields, daemon=True).start()


def problem(response):
    """Return the status and code of what has to be a problem document."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = response.json()
    assert document["status"] == response.status_code
    assert document["title"]
    assert document["detail"]
    return response.status_code, document["code"]


@pytest.fixture(scope="session")
def shared_api(tmp_path_factory, redis_server):
    with Api(tmp_path_factory.mktemp("api"), redis_server.url) as started:
        yield started


@pytest.fixture
def api(shared_api, redis_url, monkeypatch):
    """A server with default settings and nothing in it, which the command line will find."""
    shutil.rmtree(shared_api.store.root, ignore_errors=True)
    monkeypatch.setenv("CALIBRANT_URL", shared_api.url)
    return shared_api


@pytest.fixture
def start_api(tmp_path, redis_url):
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Api(tmp_path, **{"redis_url": redis_url} | settings))
