import threading
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from calibrant.jobs.fleet_store import declare_store
from calibrant_api.threads import on_store
from tests.support.api import problem
from tests.support.servers import wait_for


def test_metrics_count_jobs_tasks_and_requests(api):
    job = api.submit()
    api.finish()
    api.submit()
    api.http.get(f"/v1/jobs/{job}")
    text = api.http.get("/metrics").text
    samples = {
        (sample.name.removeprefix("calibrant_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert samples["jobs_submitted_total",] == 2
    assert samples["jobs", "queued"] == samples["jobs_ended_total", "succeeded"] == 1
    assert samples["queue_tasks", "control", "queued"] == samples["tasks_total", "succeeded", "publish"] == 1
    assert samples["http_requests_total", "GET", "/v1/jobs/{id}", "200"] >= 1
    assert job not in text


def test_readiness_follows_the_store(start_api, minio_server, bucket):
    api, s3 = start_api(store_url=f"s3://{bucket}"), minio_server.client()
    assert api.http.get("/readyz").status_code == 200
    s3.delete_bucket(Bucket=bucket)
    response = api.http.get("/readyz")
    assert problem(response) == (503, "not_ready")
    assert response.json()["detail"].startswith("the store ")
    assert bucket not in response.text
    s3.create_bucket(Bucket=bucket)
    assert api.http.get("/readyz").status_code == 200
    s3.close()


def test_a_silent_store_does_not_hold_up_job_status(api, monkeypatch):
    job, waiting, answered = api.submit(), [], threading.Event()

    def silent(visible):
        waiting.append(None)
        answered.wait()
        return []

    monkeypatch.setattr(api.server.app.state.service.registry, "models", silent)
    with ThreadPoolExecutor(60) as pool:
        listings = [pool.submit(api.http.get, "/v1/models") for _ in range(60)]
        try:
            wait_for(lambda: len(waiting) >= on_store.threads)
            assert api.http.get(f"/v1/jobs/{job}").json()["state"] == "queued"
            assert len(waiting) == on_store.threads
        finally:
            answered.set()
    assert {listing.result().status_code for listing in listings} == {200}


def test_uploads_to_a_silent_store_hold_up_nothing_that_needs_only_redis(api, monkeypatch):
    job, waiting, answered = api.submit(), [], threading.Event()
    monkeypatch.setattr(api.store, "write", lambda *_: (waiting.append(None), answered.wait()))
    with ThreadPoolExecutor(60) as pool:
        uploads = [pool.submit(api.http.post, "/v1/uploads", content=b"%d" % n) for n in range(60)]
        try:
            wait_for(lambda: waiting and len(api.server.server_state.tasks) >= 60)
            paths = (f"/v1/jobs/{job}", "/v1/jobs", "/v1/workers", "/metrics", "/readyz", "/", "/v1/models")
            assert {api.http.get(path).status_code for path in paths} == {200}
            assert api.submit()
        finally:
            answered.set()
    assert {upload.result().is_success for upload in uploads} == {True}


def test_an_event_stream_never_fetches_the_spec(api, monkeypatch):
    job = api.submit(data=[f"store://sets/{number:0200}.npz" for number in range(5000)])

    def sent():
        with api.ledger.database.connection() as redis:
            return redis.info("stats")["total_net_output_bytes"]

    before = sent()
    api.finish_soon()
    assert '"state":"succeeded"' in api.http.get(f"/v1/jobs/{job}/events").text
    assert sent() - before < 1.5 * 5000 * 200, "more than the one time that the test's own worker asks"


def test_a_server_on_another_store_is_not_ready(start_api, tmp_path):
    first = start_api()
    declare_store(first.ledger.database, first.store, first.settings)
    second = start_api(store_url=str(tmp_path / "typo"))
    assert (first.http.get("/readyz").status_code, problem(second.http.get("/readyz"))) == (
        200,
        (503, "not_ready"),
    )


def test_an_unforeseen_failure_is_logged_and_not_shown(api, monkeypatch, caplog):
    monkeypatch.setattr(api.ledger, "workers", lambda: 1 / 0)
    response = api.http.get("/v1/workers")
    assert problem(response) == (500, "internal_error")
    assert "ZeroDivisionError" in caplog.text
    assert "division" not in response.text
