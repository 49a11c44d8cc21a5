"""Artifacts, uploads, and engines by name."""

import hashlib
import os
import re

import pytest

from calibrant.record import Problem
from tests.support.api import engine, problem, publish

JSON = {"Accept": "application/json"}


def test_only_what_the_manifest_lists_is_served(api):
    job = api.submit()
    base = f"/v1/jobs/{job}/artifacts"
    assert problem(api.http.get(base)) == (404, "not_published")
    api.finish(engines=[engine()], files={'triton/é "x"/config.pbtxt': b"<script>"})
    api.store.write(f"jobs/{job}/unlisted", b"x")
    assert api.http.get(base).content == api.http.get(f"{base}/manifest.json").content
    for file in api.http.get(base).json()["files"]:
        response = api.http.get(f"{base}/{file['path']}")
        assert hashlib.sha256(response.content).hexdigest() == file["sha256"]
        assert response.headers["content-disposition"].startswith("attachment")
    for path in ("unlisted", "engines", "..%2F..%2Fmodels", "%2Fetc%2Fhostname", "%00"):
        assert problem(api.http.get(f"{base}/{path}")) == (404, "not_found")
    assert problem(api.http.get("/v1/jobs/%2E%2E/artifacts")) == (404, "job_not_found")


@pytest.mark.parametrize("proxy", [False, True])
def test_downloads_from_s3_are_redirects_unless_proxied(start_api, bucket, proxy, tmp_path):
    api = start_api(store_url=f"s3://{bucket}/root", proxy_downloads=proxy, token="secret")
    job = publish(api.store, engines=[engine()], files={"report.html": b"<p>"}).job
    api.http.headers["Authorization"] = "Bearer secret"
    for path in (f"/v1/jobs/{job}/artifacts/engines/sm75/model.plan", "/v1/models/net/engine?gpu=t4"):
        response = api.http.get(path, follow_redirects=True)
        assert response.text == f"{job} engines/sm75/model.plan"
        assert ("X-Amz-Signature" in str(response.url)) != proxy
        assert ("authorization" in response.request.headers) == proxy
    report = api.http.get(f"/v1/jobs/{job}/artifacts/report.html")
    assert (report.status_code, report.headers["content-security-policy"][:8]) == (200, "sandbox ")


def test_uploads_are_stored_by_content(api):
    sha256, other = hashlib.sha256(b"shard").hexdigest(), "0" * 64

    def missing():
        return api.http.post("/v1/uploads/missing", json={"sha256": [sha256, other]}).json()["sha256"]

    assert problem(api.http.post(f"/v1/uploads?sha256={other}", content=b"shard")) == (
        400,
        "checksum_mismatch",
    )
    assert problem(api.http.post("/v1/uploads?name=../x", content=b"shard")) == (422, "invalid_path")
    assert problem(api.http.post("/v1/uploads", files={"file": b"shard"})) == (415, "unsupported_media_type")
    assert missing() == [sha256, other]
    for name in ("0.npz", "1.npz"):
        upload = api.http.post(f"/v1/uploads?name={name}", content=b"shard").json()
        assert upload == {"uri": f"store://uploads/{sha256}/{name}", "sha256": sha256, "size": 5}
    assert [info.key for info in api.store.list("")] == [f"uploads/{sha256}"]
    assert missing() == [other]
    os.utime(api.store.root / "uploads" / sha256, (0, 0))
    assert missing() == [sha256, other]  # It could be collected before the job reads it.


@pytest.fixture
def jobs(api):
    half = engine("t4", precision="fp16", path="engines/sm75-fp16/model.plan")
    broken = engine("v100", state="failed", path=None, error=Problem(code="x", message="x"))
    history = {
        "old": [
            engine("t4"),
            half,
            engine("rtx3080"),
            engine("l4", runtime="tensorrt-rtx", runtime_version="1.7.1"),
        ],
        "portable": [
            engine("a100", runtime_version="10.8.0", details={"hardware_compatibility": "ampere_plus"})
        ],
        "windows": [engine("t4", os="windows", details={"architecture": "x86_64"})],
        "new": [engine("t4", runtime_version="10.40.0"), broken],
    }
    for job, engines in history.items():
        publish(api.store, job, engines)
    publish(api.store, "other", [engine("v100")], name="net2")


@pytest.mark.usefixtures("jobs")
def test_the_newest_engine_that_fits(api):
    for query, expected in [
        ("gpu=Tesla T4&runtime=&version=&os=", "new engines/sm75"),
        ("gpu=7.5&version=10.4", "windows engines/sm75"),
        ("gpu=t4&version=10.4&os=Linux", "old engines/sm75"),
        ("gpu=t4&version=10.4.0.26&architecture=aarch64", "old engines/sm75"),
        ("gpu=t4&os=Windows&architecture=AMD64", "windows engines/sm75"),
        ("gpu=t4&precision=fp16", "old engines/sm75-fp16"),
        ("gpu=a10&version=10.4", "old engines/sm86"),
        ("gpu=h100", "portable engines/sm80"),
        ("gpu=l4&runtime=tensorrt-rtx", "old engines/sm89"),
    ]:
        assert api.http.get(f"/v1/models/net/engine?{query}").text == f"{expected}/model.plan", query
    described = api.http.get("/v1/models/net/engine?gpu=t4", headers=JSON).json()
    assert described["sha256"] == hashlib.sha256(b"new engines/sm75/model.plan").hexdigest()
    models = api.http.get("/v1/models").json()["models"]
    assert [(m["name"], m["versions"], m["latest"]["job"]) for m in models] == [
        ("net", 4, "new"),
        ("net2", 1, "other"),
    ]


@pytest.mark.usefixtures("jobs")
def test_a_refusal_lists_what_exists(api):
    for query in ("gpu=v100", "gpu=t4&version=11", "gpu=t4&runtime=tensorrt-rtx", "gpu=a10&os=windows"):
        response = api.http.get(f"/v1/models/net/engine?{query}")
        assert problem(response) == (404, "no_engine")
        assert re.search(r"sm86.*int8.*tensorrt.*10\.4\.0\.26.*linux.*rtx3080", response.json()["detail"])
        assert len(response.json()["available"]) == 7
    assert problem(api.http.get("/v1/models/net/engine?gpu=l4")) == (409, "ambiguous_runtime")
    assert problem(api.http.get("/v1/models/net/engine?gpu=t5")) == (422, "unknown_gpu")
    assert problem(api.http.get("/v1/models/net/engine?gpu=t4&version=new")) == (422, "invalid_request")
    for name in ("nett", "%2E%2E"):
        response = api.http.get(f"/v1/models/{name}/engine?gpu=t4")
        assert problem(response) == (404, "model_not_found")
        assert "net2" in response.json()["detail"]


def test_published_files_are_served_without_redis(start_api, tmp_path):
    api = start_api(redis_url=f"unix://{tmp_path}/gone.sock")
    job = publish(api.store, engines=[engine()]).job
    api.store.write("models/net/20990101T000000.000000Z-damaged.json", b"{")
    assert api.client.download_engine("net", "t4", tmp_path / "net.plan").job == job
    assert api.client.job(job).download(tmp_path / "out").job == job
    assert problem(api.http.get(f"/v1/jobs/{job}")) == (503, "ledger_unavailable")
    assert problem(api.http.get("/readyz")) == (503, "not_ready")
    assert api.http.get("/healthz").status_code == 200
    assert "calibrant_ledger_up 0.0" in api.http.get("/metrics").text


@pytest.mark.parametrize("has_both", [False, True])
def test_finding_an_engine_without_a_runtime_reads_a_few_of_many_versions(api, monkeypatch, has_both):
    publish(api.store, engines=[engine(runtime="tensorrt-rtx" if has_both else "tensorrt")])
    newest = [publish(api.store, engines=[engine()]).job for _ in range(60)][-1]
    read, keys = api.store.read, []
    monkeypatch.setattr(api.store, "read", lambda key: (keys.append(key), read(key))[1])
    answer = api.http.get("/v1/models/net/engine?gpu=t4", headers={"Accept": "application/json"})
    if has_both:
        assert problem(answer) == (409, "ambiguous_runtime")
    else:
        assert (answer.json()["job"], len(keys) < 20) == (newest, True)


def test_only_a_tensorrt_rtx_engine_is_served_to_another_operating_system(api):
    publish(api.store, engines=[engine(), engine("rtx3080", runtime="tensorrt-rtx", runtime_version="1.7")])
    assert api.client.find_engine("net", "rtx3080", os="windows").runtime == "tensorrt-rtx"
    assert problem(api.http.get("/v1/models/net/engine?gpu=t4&os=windows")) == (404, "no_engine")
