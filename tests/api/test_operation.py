import threading
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from calibrant_api.service import STORE_READERS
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
            wait_for(lambda: len(waiting) >= STORE_READERS)
            assert api.http.get(f"/v1/jobs/{job}").json()["state"] == "queued"
            assert len(waiting) == STORE_READERS
        finally:
            answered.set()
    assert {listing.result().status_code for listing in listings} == {200}


def test_an_unforeseen_failure_is_logged_and_not_shown(api, monkeypatch, caplog):
    monkeypatch.setattr(api.ledger, "workers", lambda: 1 / 0)
    response = api.http.get("/v1/workers")
    assert problem(response) == (500, "internal_error")
    assert "ZeroDivisionError" in caplog.text
    assert "division" not in response.text
