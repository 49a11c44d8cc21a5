import re
import threading

import pytest

import calibrant
from calibrant.record import Problem
from tests.support.api import SPEC, engine, publish
from tests.support.relay import Relay

PLAN = "engines/sm75/model.plan"


@pytest.fixture
def relay(api):
    with Relay(api.port) as started, calibrant.Client(started.url) as started.client:
        yield started


def test_one_call_uploads_waits_and_downloads(api, tmp_path):
    (tmp_path / "calib").mkdir()
    for name in ("net.onnx", "calib/0.npz"):
        (tmp_path / name).write_text(name)
    api.finish_soon(engines=[engine()])
    with calibrant.Client() as client:
        manifest = client.run(
            tmp_path / "net.onnx", data=tmp_path / "calib", targets=["t4"], out=tmp_path / "out"
        )
        assert (tmp_path / "out" / PLAN).read_text() == f"{manifest.job} {PLAN}"

        (tmp_path / "calib/1.npz").write_text("1" * 1000)
        sent = []
        handle = client.submit(
            model=tmp_path / "net.onnx", data=tmp_path / "calib", on_upload=lambda *p: sent.append(p)
        )
    listing = api.store.stat(f"uploads/{api.ledger.get(handle.id).spec['data'][0].split('/')[3]}")
    assert sent[-1] == (1000 + listing.size,) * 2  # Only the new shard, and the folder's new listing.


def test_a_file_past_the_limit_is_refused_before_it_is_sent(start_api, tmp_path):
    (tmp_path / "net.onnx").write_bytes(b"x" * 11)
    with pytest.raises(calibrant.SpecError, match=r"net\.onnx is over"):
        start_api(max_upload_size=10).client.submit(tmp_path / "net.onnx", on_upload=pytest.fail)


def test_a_failed_job_is_not_an_http_error_and_still_brings_its_report(api, tmp_path):
    api.finish_soon(state="failed", error=Problem(code="gate", message="6 dB"), files={"report.html": b"why"})
    with pytest.raises(calibrant.JobFailedError, match="6 dB") as caught:
        api.client.run(SPEC, out=tmp_path)
    assert (caught.value.code, caught.value.manifest.state) == ("gate", "failed")
    assert not isinstance(caught.value, calibrant.ApiError)
    assert (tmp_path / "report.html").read_bytes() == b"why"


def test_a_handle_times_out_cancels_and_tells_its_story(api):
    handle = api.client.submit(calibrant.JobSpec(**SPEC), labels={"run": 7})
    with pytest.raises(TimeoutError, match="goes on"):
        handle.wait(timeout=0.1)
    with pytest.raises(calibrant.WaitTimeoutError):
        list(handle.events(timeout=0))
    assert handle.cancel().state == handle.wait().state == "cancelled"
    events = list(handle.events())
    assert (events[0].state, events[-1].state) == ("queued", "cancelled")
    assert list(handle.events(after=events[-1].id)) == []
    assert [job.id for job in api.client.jobs(labels={"run": "7"})] == [handle.id]


def test_a_batch_and_a_listing_of_several_pages(api, monkeypatch):
    monkeypatch.setattr("calibrant.client.client._PAGE_SIZE", 2)
    handles = api.client.submit_many([SPEC] * 5, idempotency_key="clé")
    assert [job.id for job in api.client.jobs(name="net")] == [handle.id for handle in reversed(handles)]


def test_a_build_only_job_takes_the_earlier_jobs_name(api):
    earlier = publish(api.store, name="sst2").job
    assert api.client.submit(f"job://{earlier}", targets="l4").status().name == "sst2"


def test_a_refused_spec_is_both_kinds_of_error(api):
    with pytest.raises(calibrant.SpecError) as caught:
        api.client.submit(model="s3://elsewhere/net.onnx")
    assert isinstance(caught.value, calibrant.ApiError)
    assert (caught.value.status, caught.value.code) == (422, "source_not_allowed")


@pytest.mark.parametrize("job", ["../workers", "..", "a/b", "a?b#c", ""])
def test_an_id_stays_in_its_place_in_the_url(api, job):
    with pytest.raises(calibrant.ApiError) as caught:
        api.client.job(job).status()
    assert caught.value.status == 404


def test_a_lost_answer_makes_one_job(api, relay):
    relay.faults += ["lose", 503]
    handle = relay.client.submit(SPEC)
    assert len(relay.requests) == 3
    assert [job.id for job in api.client.jobs()] == [handle.id]


def test_waiting_outlasts_a_restart_of_the_server(start_api):
    first = start_api()
    with calibrant.Client(first.url) as client:
        handle = client.submit(SPEC)
        first.close()
        restart = threading.Timer(0.2, lambda: start_api(port=first.port).finish())
        restart.start()
        assert handle.wait(timeout=60).state == "succeeded"
        restart.join()


@pytest.mark.parametrize("outage", ["refusing", "silent"])
def test_a_wait_ends_at_its_timeout_through_an_outage(relay, monkeypatch, outage):
    monkeypatch.setattr("calibrant.client.transport._LAST_ANSWER_SECONDS", 0.05)
    handle, over = relay.client.submit(SPEC), threading.Event()
    relay.faults += [503 if outage == "refusing" else over.wait] * 100
    with pytest.raises(calibrant.WaitTimeoutError, match=re.escape(relay.url)) as caught:
        handle.wait(timeout=0.1)
    assert (caught.value.code, caught.value.job_id) == ("wait_timeout", handle.id)
    over.set()


def test_a_filter_that_is_not_text_is_refused(api):
    with pytest.raises(calibrant.SpecError, match="Unicode"):
        next(api.client.jobs(name="\udcff"))


def test_a_dropped_download_is_completed(api, relay, tmp_path):
    publish(api.store, "job", [engine()])
    relay.faults += [None, "drop", "drop"]
    relay.client.download_engine("net", "t4", tmp_path / "net.plan")
    assert (tmp_path / "net.plan").read_text() == f"job {PLAN}"


@pytest.mark.parametrize(
    ("stored", "code"),
    [(b"job engines", "corrupt_object"), (b"JOB engines/sm75/model.plan", "checksum_mismatch")],
)
def test_a_damaged_engine_never_replaces_a_good_one(api, tmp_path, stored, code):
    publish(api.store, "job", [engine()])
    api.store.write(f"jobs/job/{PLAN}", stored)
    (tmp_path / "net.plan").write_text("in service")
    with pytest.raises(calibrant.CalibrantError) as caught:
        api.client.download_engine("net", "t4", tmp_path / "net.plan")
    assert caught.value.code == code
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("net.plan", "in service")]


def test_a_returned_spec_can_be_submitted_again(api):
    asked = {
        "model": "store://zoo/net.onnx",
        "precision": "auto",
        "targets": [{"gpu": "t4", "precision": "auto"}],
    }
    with calibrant.Client(api.url) as client:
        returned = client.submit(asked).status().spec
    assert (returned["precision"], returned["targets"][0]["precision"]) == ("auto", "auto")
    again = calibrant.JobSpec.model_validate(returned)
    assert (again.precision, again.targets[0].precision) == ("auto", "auto")
