import logging
import re

import pytest

from calibrant.errors import CalibrantError, SpecError
from calibrant.system.settings import Settings
from calibrant_api.server import bind
from tests.support.api import SPEC, problem

OPEN = {"/healthz", "/readyz", "/metrics"}


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def guarded(start_api):
    return start_api(read_tokens=["reader"], submit_tokens=["writer", "spare"], token="own")


def test_every_route_needs_its_scope(guarded, caplog):
    caplog.set_level(logging.DEBUG, "calibrant_api")
    paths = guarded.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - OPEN for method in paths[path]]
    assert len(routes) > 12
    for method, template in routes:
        path = re.sub(r"{\w+}", "x", template) + "?token=writer"
        for headers in ({}, bearer("write"), bearer("writer2"), {"Authorization": b"Bearer \xe9"}):
            response = guarded.http.request(method, path, headers=headers, content=b"{")
            assert problem(response) == (401, "unauthorized"), path
            assert response.headers["www-authenticate"] == "Bearer"
        writes = method != "get"
        assert (guarded.http.request(method, path, headers=bearer("reader")).status_code == 403) == writes
        if writes and "/models/" in path and "/verifications" not in path:
            assert problem(guarded.http.request(method, path, headers=bearer("own"))) == (403, "forbidden")
    for token in ("writer", "spare", "own"):
        assert guarded.http.post("/v1/jobs", json=SPEC, headers=bearer(token)).status_code == 202
    assert {guarded.http.get(path).status_code for path in OPEN} == {200}
    logged = [vars(record) for record in caplog.records if record.name.startswith("calibrant")]
    assert logged
    assert "writer" not in str(logged)


def test_without_tokens_only_this_machine_is_served(api):
    for host in ("example.com", "localhost.example.com", "127.0.0.1.example.com:80", "[", ""):
        assert problem(api.http.get("/v1/jobs", headers={"Host": host})) == (403, "foreign_host")
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        assert problem(api.http.post("/v1/jobs", json=SPEC, headers={"Origin": origin})) == (
            403,
            "foreign_origin",
        )
    for headers in ({"Origin": api.url}, {"Host": "localhost:8000"}, {"Host": "[::1]:8000"}):
        assert api.http.get("/v1/jobs", headers=headers).json()["jobs"] == []


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "example.com"])
def test_without_tokens_only_loopback_is_bound(host):
    with pytest.raises(SpecError, match="CALIBRANT_SUBMIT_TOKENS"):
        bind(Settings(), host, 0)


def test_a_port_in_use_is_explained(api):
    with pytest.raises(CalibrantError, match=r"in use.*--port"):
        bind(Settings(), "127.0.0.1", api.port)


def test_a_request_never_reads_the_servers_files_whatever_the_settings(start_api):
    api = start_api(allow_local_paths=True)
    assert problem(api.http.post("/v1/jobs", json={"model": __file__})) == (422, "source_not_allowed")


def test_a_webhooks_secret_path_is_kept_but_not_shown(start_api):
    api = start_api(webhook_hosts=["127.0.0.1"], webhook_secret="s")
    job = api.submit(webhook="http://127.0.0.1:9/hooks/secret?key=secret")
    assert api.client.job(job).status().spec["webhook"] == "http://127.0.0.1:9/***"
    assert api.ledger.get(job).spec["webhook"].endswith("/hooks/secret?key=secret")
