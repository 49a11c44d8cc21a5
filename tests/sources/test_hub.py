"""hf:// addresses, against a hub on loopback that answers as Hugging Face's does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from calibrant.errors import CalibrantError
from calibrant.sources.reader import Sources
from calibrant.spec import uris
from calibrant.spec.names import name_from_location
from calibrant.store.folder import FolderStore
from calibrant.system.settings import Settings
from tests.support.generative import decoder, language_model, write_texts
from tests.support.pipeline import run_job

COMMIT = "c0ffee00" * 5


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        self.server.tokens.add(self.headers.get("Authorization"))
        if path in (
            f"/api/models/acme/tiny-1.5/revision/{each}" for each in ("main", "refs%2Fpr%2F1", COMMIT)
        ):
            siblings = [
                {"rfilename": name, "size": len(each), "lfs": {"sha256": hashlib.sha256(each).hexdigest()}}
                for name, each in files.items()
            ]
            self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif path.startswith(start := f"/acme/tiny-1.5/resolve/{COMMIT}/"):
            self.answer(302, Location=f"/blobs/{path.removeprefix(start)}")
        elif (name := path.removeprefix("/blobs/")) in files:
            self.answer(200, files[name][:: -1 if self.server.garbles else 1])
        else:
            self.answer(404)

    def answer(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = language_model(tmp_path / "repository", **{"onnx/model": decoder()})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.rglob("*.*")}
        server.tokens, server.garbles = set(), False
        url = f"http://127.0.0.1:{server.server_port}"
        server.settings = Settings(
            home=tmp_path / "home", hub_url=url, allowed_sources=["hf://acme/tiny-1.5"]
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("address", ["", "/", "@refs%2Fpr%2F1", f"@{COMMIT}/onnx/model.onnx"])
def test_a_job_reads_a_repository_or_its_file_at_one_commit(hub, tmp_path, address):
    settings = hub.settings.replace(allow_local_paths=True)
    data = {"precision": "fp16", "data": [] if address.endswith(".onnx") else write_texts(tmp_path / "t.txt")}
    manifest, _ = run_job(tmp_path, settings=settings, model=f"hf://acme/tiny-1.5{address}", **data)
    assert manifest.provenance["model"]["uri"] == f"hf://acme/tiny-1.5@{COMMIT}/onnx/model.onnx"
    assert (manifest.name, manifest.quality.measured, hub.tokens) == ("tiny-1.5", bool(data["data"]), {None})


def test_a_server_reads_only_what_its_operator_names(hub, tmp_path):
    for allowed, uri in {
        None: "hf://acme/tiny-1.5/config.json",
        "hf://acme/tiny": "hf://acme/tiny-1.5",
    }.items():
        settings = hub.settings.replace(allowed_sources=[allowed] if allowed else [], store_url="s3://bucket")
        with pytest.raises(CalibrantError) as raised:
            Sources(FolderStore(tmp_path), settings).folder(uri)
        assert raised.value.code == "source_not_allowed"
    assert not hub.tokens


@pytest.mark.parametrize(
    "uri", ["hf://acme", "hf://acme/../x", "hf://a/b/../c", "hf://a/b@x%2F..%2Fy", "hf://a/b?c"]
)
def test_an_odd_address_is_refused(uri):
    with pytest.raises(CalibrantError) as raised:
        uris.check_form(uri)
    assert raised.value.code == "invalid_source"


@pytest.mark.parametrize(
    ("path", "code"),
    [("@v9/config.json", "not_found"), ("/other.json", "not_found"), ("/config.json", "corrupt_object")],
)
def test_what_is_missing_or_damaged_is_not_read(hub, tmp_path, path, code):
    hub.garbles = True
    sources = Sources(FolderStore(tmp_path), Settings(**dict(hub.settings) | {"hub_token": "secret"}))
    with pytest.raises(CalibrantError) as raised:
        sources.local_copy(sources.pin(f"hf://acme/tiny-1.5{path}"), tmp_path).__enter__()
    assert (raised.value.code, hub.tokens) == (code, {"Bearer secret"})


def test_a_folder_names_its_model_with_any_dots():
    assert {*map(name_from_location, ["/m/lm-1.7B/", "s3://b/lm-1.7B/onnx/", "hf://a/lm-1.7B@v2"])} == {
        "lm-1.7B"
    }
