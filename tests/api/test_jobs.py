import json

import pytest

from tests.support.api import SPEC, problem


def ids(api, **query):
    return [job["id"] for job in api.http.get("/v1/jobs", params=query).json()["jobs"]]


def test_a_job_is_accepted_with_its_defaults_settled(api):
    response = api.http.post("/v1/jobs", json=SPEC)
    assert response.status_code == 202
    job = api.http.get(response.headers["location"]).json()
    assert (job["id"], job["state"], job["name"]) == (response.json()["id"], "queued", "net")
    assert job["spec"]["runtime"] == "tensorrt-rtx"
    assert [wait["queue"] for wait in job["waiting_for"]] == ["control"]


def test_a_spec_may_be_yaml(api):
    body = "model: store://zoo/net.onnx\r\ntargets: t4, l4".encode("utf-16")
    response = api.http.post("/v1/jobs", content=body, headers={"Content-Type": "application/yaml"})
    assert [target["gpu"] for target in response.json()["spec"]["targets"]] == ["t4", "l4"]


def test_a_key_gives_one_job_for_one_spec(api):
    first, again, other = (
        api.http.post("/v1/jobs", json=spec, headers={"Idempotency-Key": "run-7"})
        for spec in (SPEC, SPEC, SPEC | {"method": "max"})
    )
    assert (again.status_code, again.headers["idempotent-replayed"]) == (202, "true")
    assert problem(other) == (409, "idempotency_conflict")
    assert ids(api) == [first.json()["id"]] == [again.json()["id"]]


def test_a_batch_is_checked_whole_and_can_be_repeated(api):
    def send(*specs):
        return api.http.post("/v1/jobs/batch", json={"jobs": specs}, headers={"Idempotency-Key": "nightly"})

    refused = send(SPEC, SPEC | {"targets": ["t44"]})
    assert problem(refused) == (422, "unknown_gpu")
    assert refused.json()["detail"].startswith("jobs[1]: ")
    assert ids(api) == []
    first, again = ([job["id"] for job in send(SPEC, SPEC).json()["jobs"]] for _ in range(2))
    assert first == again == ids(api)[::-1]
    assert len(first) == 2


def test_jobs_are_listed_by_name_label_and_state_in_pages(api):
    a, b, c = (api.submit(name=name, labels={"team": team, "k": "a=b"}) for name, team in ["xv", "yv", "xw"])
    assert api.http.post(f"/v1/jobs/{a}/cancel").json()["state"] == "cancelled"
    assert ids(api, name="x") == [c, a]
    assert ids(api, label=["team=v", "k=a=b"]) == [b, a]
    assert ids(api, label=["team=v", "team=w"]) == []
    assert ids(api, name="x", state="queued") == [c]
    page = api.http.get("/v1/jobs", params={"limit": 2}).json()
    assert [job["id"] for job in page["jobs"]] + ids(api, cursor=page["next_cursor"]) == [c, b, a]


@pytest.mark.parametrize(
    ("body", "expected", "hint"),
    [
        (SPEC | {"trgets": []}, (422, "invalid_spec"), '"targets"'),
        (SPEC | {"targets": ["rtx3O80"]}, (422, "unknown_gpu"), "rtx3080"),
        (SPEC | {"name": "../x"}, (422, "invalid_spec"), "name"),
        (SPEC | {"model": "/etc/hostname"}, (422, "source_not_allowed"), "calibrant submit"),
        (SPEC | {"calib": "relative.cache"}, (422, "source_not_allowed"), "local path"),
        (SPEC | {"model_files": {"w": "/etc/hostname"}}, (422, "source_not_allowed"), "local path"),
        (SPEC | {"model_files": {"../w": "store://w"}}, (422, "invalid_path"), "outside"),
        (SPEC | {"data": "s3://other/"}, (422, "source_not_allowed"), "CALIBRANT_ALLOWED_SOURCES"),
        (SPEC | {"data": "store://../x"}, (422, "invalid_source"), ".."),
        (SPEC | {"webhook": "http://127.0.0.1:9/"}, (422, "webhook_not_allowed"), "CALIBRANT_WEBHOOK_HOSTS"),
        (SPEC | {"labels": {"k": "\ud800"}}, (422, "invalid_spec"), "Unicode"),
        (SPEC | {"deadline_seconds": float("inf")}, (422, "invalid_spec"), "deadline_seconds"),
        (SPEC | {"model": "job://nothing", "data": []}, (422, "invalid_source"), "nothing"),
        (SPEC | {"calib": "store://zoo/"}, (422, "invalid_source"), "folder"),
        (SPEC | {"data": [], "exports": "trt-cache"}, (422, "no_data"), "exporting"),
        (SPEC | {"targets": {"gpu": "t4", "version": "10.4"}}, (422, "invalid_target"), "runtime: tensorrt"),
        ([SPEC], (422, "invalid_spec"), "mapping"),
        (b"", (400, "invalid_json"), "not JSON"),
        (b"\xff\xfe\x00", (400, "invalid_json"), "not JSON"),
        (b"[" * 1_000_000, (400, "too_deep"), "32 levels"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_that_the_spec_alone_shows_is_refused(api, body, expected, hint):
    response = api.http.post("/v1/jobs", content=body if isinstance(body, bytes) else json.dumps(body))
    assert problem(response) == expected
    assert hint in response.json()["detail"]
    assert ids(api) == []


def test_every_other_refusal_is_a_problem_document_too(api):
    for method, path, expected in [
        ("GET", "/v1/jobs/nothing", (404, "job_not_found")),
        ("GET", "/v1/jobs/nothing/events", (404, "job_not_found")),
        ("POST", "/v1/jobs/nothing/cancel", (404, "job_not_found")),
        ("GET", "/v1/jobs?state=done", (422, "invalid_request")),
        ("GET", "/v1/jobs?label=x", (422, "invalid_request")),
        ("GET", "/v1/jobs?cursor=x", (400, "invalid_cursor")),
        ("GET", "/v2", (404, "not_found")),
        ("PUT", "/v1/jobs", (405, "method_not_allowed")),
    ]:
        assert problem(api.http.request(method, path)) == expected


def test_limits(start_api):
    api = start_api(max_body_size=500, max_upload_size=10, max_shards=2, max_queued_jobs=1, max_batch_jobs=2)
    post = api.http.post
    assert problem(post("/v1/jobs", content=b" " * 501)) == (413, "too_large")
    assert problem(post("/v1/jobs", content=iter([b" " * 300] * 2))) == (413, "too_large")
    assert problem(post("/v1/uploads", content=iter([b"x" * 11]))) == (413, "too_large")
    assert problem(post("/v1/jobs", json=SPEC | {"data": ["store://a"] * 3})) == (422, "too_many_shards")
    assert problem(post("/v1/jobs/batch", json={"jobs": [SPEC] * 3})) == (413, "too_large")
    full = post("/v1/jobs/batch", json={"jobs": [SPEC] * 2})
    assert problem(full) == (429, "queue_full")
    assert full.json()["submitted"] == ids(api)
    assert full.headers["retry-after"]
    assert list(api.store.list("")) == []


def messages(lines):
    message = {}
    for line in lines:
        if line:
            message.update([line.split(": ", 1)])
        else:
            yield message | {"data": json.loads(message["data"])}
            message = {}


def test_events_stream_live_and_can_be_resumed(api):
    job = api.submit()
    with api.http.stream("GET", f"/v1/jobs/{job}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        stream = messages(response.iter_lines())
        assert next(stream)["data"]["state"] == "queued"
        lease = api.claim()
        assert any(each.get("event") == "progress" and each["data"]["state"] == "running" for each in stream)
        api.leases.heartbeat(lease, 0.5, ["two\nlines"])
        api.finish(lease)
        events = [each for each in stream if "id" in each]
    assert "two\nlines" in [event["data"]["message"] for event in events]
    assert events[-1]["data"]["state"] == "succeeded"
    resumed = api.http.get(f"/v1/jobs/{job}/events", headers={"Last-Event-ID": events[-2]["id"]})
    assert list(messages(resumed.iter_lines())) == events[-1:]


def test_a_watcher_does_not_hold_up_the_servers_exit(start_api):
    api = start_api()
    with api.http.stream("GET", f"/v1/jobs/{api.submit()}/events") as response:
        lines = response.iter_lines()
        assert next(lines) == "event: progress"
        api.server.stop()
        assert any("queued" in line for line in list(lines))  # A stream that was cut would raise.
