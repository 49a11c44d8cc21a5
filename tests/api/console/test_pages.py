"""The console in a headless Chromium."""

import hashlib
import re

import pytest

from calibrant.jobs.records import Worker
from calibrant.jobs.steps import CALIBRATE_QUEUE, Outcome, Step
from calibrant.record import Problem
from calibrant.sources.reader import Sources
from tests.support.api import engine, publish
from tests.support.browser import download, shows, sign_in
from tests.support.desk import job_spec, worker_record
from tests.support.messages import lacks
from tests.support.servers import free_port

MARKUP = "<img src=x onerror=alert(1)>"
PRYING_REPORT = b"""<body><script>
const attempt = (act) => { try { act(); return "read"; } catch { return "refused"; } };
const storage = attempt(() => sessionStorage.length), cookie = attempt(() => document.cookie);
fetch("/v1/jobs").then(() => "read", () => "refused").then((api) => {
  document.body.textContent = `storage ${storage}, cookie ${cookie}, api ${api}`;
});
</script>"""


def test_signing_in_downloading_and_the_reports_sandbox(page, start_api):
    api = start_api(read_tokens=["reader"])
    job = publish(api.store, engines=[engine()], files={"report.html": PRYING_REPORT}).job
    page.goto(f"{api.url}/#/jobs/{job}")
    sign_in(page, "wrong")
    shows(page, "This token is not known")
    sign_in(page, "reader")
    shows(page, "31.3 dB")
    assert (
        download(page, page.get_by_role("link", name="Download"))[1].decode()
        == f"{job} engines/sm75/model.plan"
    )

    confined = "storage refused, cookie refused, api refused"
    page.get_by_role("tab", name="Report").click()
    page.frame_locator("[title=Report]").get_by_text(confined).wait_for()
    page.get_by_role("link", name="Open report").click()
    page.reload()
    page.frame_locator("[title=Report]").get_by_text(confined).wait_for()
    assert page.request.get(f"{api.url}/v1/jobs/{job}/artifacts/ranges.json").status == 401

    page.get_by_role("link", name="New job").click()
    shows(page, "This token may only read")
    api.close()
    page.get_by_role("button", name="Sign out").click()
    shows(page, "Sign in")
    assert (page.context.cookies(), page.evaluate("sessionStorage.length")) == ([], 0)


def test_a_job_is_submitted_followed_and_cancelled(page, api):
    def files(*names):
        return [{"name": name, "mimeType": "", "buffer": name.encode()} for name in names]

    page.goto(f"{api.url}/#/submit")
    page.set_input_files("#model_files", files("net.onnx", "net.onnx.data"))
    page.set_input_files("#data_files", files("0.npz", "1.npz"))
    page.get_by_label("Target GPUs").fill("t4, rtx3800")
    page.get_by_label("Other spec fields").fill("labels: {team: vision}")
    page.get_by_role("button", name="Submit job").click()
    shows(page, "did you mean")
    page.get_by_label("Target GPUs").fill("t4, rtx3080")
    page.get_by_role("button", name="Submit job").click()
    shows(page, "Waiting for")

    lease = api.claim()
    spec = api.ledger.get(lease.job).spec
    assert (spec["name"], spec["labels"], len(spec["targets"])) == ("net", {"team": "vision"}, 2)
    assert hashlib.sha256(b"net.onnx.data").hexdigest() in spec["model_files"]["net.onnx.data"]
    shards = Sources(api.store, api.settings).expand(spec["data"])
    assert sorted(shard.name for shard in shards) == ["data/0.npz", "data/1.npz"]

    collect = Step(stage="collect", queue=CALIBRATE_QUEUE, weight=40)
    api.leases.heartbeat(lease, 1, [MARKUP])
    api.leases.finish(lease, Outcome(parallel=[collect], then=Step(stage="merge", queue="control")))
    api.leases.heartbeat(api.leases.claim("test", [CALIBRATE_QUEUE], "ticket"), 0.25)
    shows(page, "10/40 · running")
    shows(page, MARKUP, "[role=log]")
    page.get_by_role("button", name="Cancel job").click()
    shows(page, "cancelled", ".heading")
    assert api.ledger.get(lease.job).state == "cancelled"


def test_lists_from_empty_to_full_with_users_text_kept_as_text(page, api):
    from playwright.sync_api import expect

    for address, text in [
        ("jobs", "No jobs yet"),
        ("models", "No engines yet"),
        ("fleet", "No workers"),
        ("jobs/absent", 'there is no job "absent"'),
        ("constructor", "no such page"),
    ]:
        page.goto(f"{api.url}/#/{address}")
        shows(page, text)

    trouble = Problem(code="x", message=MARKUP)
    api.submit(name="detector", labels={"note": MARKUP})
    api.finish(
        state="partial",
        error=trouble,
        warnings=[trouble],
        engines=[engine().model_copy(update={"gpu": MARKUP})],
    )
    waiting = api.submit(name="speech", labels={"team": "audio", "site": 'New "old" York'})
    now = api.ledger.get(waiting).created_at
    fields = {"id": "w", "pid": 1, "version": "1", "queues": ["calibrate"], "started_at": now, "seen_at": now}
    api.leases.announce(Worker(host=MARKUP, **fields))

    page.get_by_role("link", name="Jobs", exact=True).click()
    names = page.locator("tbody .name")
    for search, state, expected in [
        ("", "", ["speech", "detector"]),
        ("team=audio", "", ["speech"]),
        ("DETE", "", ["detector"]),
        ('spe site=New "old" York team=audio', "", ["speech"]),
        (f'note="{MARKUP}" det', "", ["detector"]),
        ("", "queued", ["speech"]),
    ]:
        page.get_by_label("Search").fill(search)
        page.get_by_label("State").select_option(state)
        expect(names).to_have_text(expected, timeout=30_000)
    page.get_by_label("State").select_option("")
    for link in ("detector", "Models", "detector", "Fleet"):
        with page.expect_response(re.compile("/v1/")):
            page.get_by_role("link", name=link, exact=True).click()
        shows(page, MARKUP)
        assert page.locator("main img").count() == 0
    shows(page, "no worker")


def test_an_outage_is_shown_and_then_cleared(page, start_api):
    first = start_api()
    page.goto(first.url)
    shows(page, "No jobs yet")
    first.close()
    page.get_by_role("link", name="Fleet").click()
    shows(page, "The server cannot be reached", "body")
    start_api(port=first.port)
    shows(page, "No workers")
    page.locator("#trouble").wait_for(state="hidden")


def test_the_task_metric_comes_first(page, api):
    metric = {"type": "detection", "output": "y", "value": 41.2, "float_value": 42, "against": "labels"}
    quality = {
        "precision": "int8",
        "measured": True,
        "sqnr_db": 30,
        "metrics": [metric | {"interval": [39, 43]}],
    }
    page.goto(f"{api.url}/#/jobs/{publish(api.store, quality=quality).job}")
    assert not lacks(page.locator(".tile").first.inner_text(), "mAP", "41.20%", "42.00%", "39.00 to 43.00")


def test_an_engine_says_what_it_is_made_of(page, api):
    kernels = {
        "total": 59,
        "products": {"int8": 53, "fp16": 1},
        "attention": {},
        "other": 5,
        "mib_moved": 2100,
    }
    speedup = {"over": "fp16", "value": 1.6, "basis": "estimated"}
    details = {"graph": "m.onnx", "kernels": kernels, "speedup": speedup, "not_quantized": ["<b>stem"]}
    page.goto(f"{api.url}/#/jobs/{publish(api.store, engines=[engine().replace(details=details)]).job}")
    page.get_by_text("1 quantized in the graph").click()
    assert not lacks(
        page.locator("main").inner_text(), "1.60", "estimated", "53 INT8, 1 FP16", "2,100 MiB", "<b>stem"
    )


def test_a_missed_gate_is_not_blamed_on_a_figure(page, api):
    quality = {"precision": "int8", "measured": True, "passed": False, "sqnr_db": 0.0, "agreement": 71}
    page.goto(f"{api.url}/#/jobs/{publish(api.store, quality=quality).job}")
    shows(page, "0.0 dB")
    assert page.locator(".tile.bad").inner_text().split("\n")[:2] == ["INT8 quality gate", "Missed"]


def test_a_label_leads_to_its_jobs(page, api):
    api.submit(name="other")
    page.goto(f"{api.url}/#/jobs/{api.submit(name='mine', labels={'note': 'a=b ' + chr(34) + ' c=d'})}")
    page.locator("a.chip").click()
    page.locator("tbody .name").wait_for()
    assert page.locator("tbody .name").all_inner_texts() == ["mine"]


def test_the_log_and_the_tab_stay_where_they_were_when_the_job_ends(page, api):
    job, lease = api.submit(), api.claim()
    api.leases.heartbeat(lease, 0.5, [f"line {number}" for number in range(80)])
    page.goto(f"{api.url}/#/jobs/{job}")
    shows(page, "line 79")
    log = page.get_by_role("log")
    log.evaluate("(log) => { log.scrollTop = 200; }")
    page.get_by_role("tab", name="Files").click()
    api.finish(lease, engines=[engine()])
    shows(page, "ranges.json", "[role=tabpanel]")
    page.get_by_role("tab", name="Log").click()
    shows(page, "succeeded", "[role=log]")
    assert log.evaluate("(log) => log.scrollTop") == 200


def test_models_follow_a_publication_and_recover_from_silence(page, api):
    page.clock.install()
    page.goto(f"{api.url}/#/models")
    shows(page, "No engines yet")
    held = []
    page.route("**/v1/models", lambda route: held.append(route))
    with page.expect_request("**/v1/models"):
        page.clock.fast_forward(5000)
    page.clock.fast_forward(15_000)
    shows(page, "did not answer in time", "#trouble")
    publish(api.store, name="fresh", engines=[engine()])
    page.unroute_all(behavior="ignoreErrors")
    page.clock.fast_forward(3000)
    shows(page, "fresh")
    page.locator("#trouble").wait_for(state="hidden")


def test_downloads_that_redirect_to_s3_are_named_and_a_failure_is_shown(page, start_api, bucket, monkeypatch):
    api = start_api(store_url=f"s3://{bucket}/root", read_tokens=["reader"])
    job = publish(api.store, engines=[engine("t4"), engine("RTX 3080")]).job
    page.goto(f"{api.url}/#/jobs/{job}")
    sign_in(page, "reader")
    links = page.get_by_role("link", name="Download")
    for number, (gpu, folder) in enumerate([("t4", "sm75"), ("RTX-3080", "sm86")]):
        with page.expect_request(re.compile("X-Amz-Signature")):
            name, content = download(page, links.nth(number))
        assert name == f"net-{job}-{gpu}-{folder}.plan"
        assert content.decode() == f"{job} engines/{folder}/model.plan"
        shows(page, hashlib.sha256(content).hexdigest(), "#outcomes")
    assert page.locator("#outcomes .bad").count() == 0

    signed = api.store.download_link
    for spoil in (lambda url: f"{url}0", lambda url: re.sub(r":\d+/", f":{free_port()}/", url, count=1)):
        monkeypatch.setattr(api.store, "download_link", lambda *link, spoil=spoil: spoil(signed(*link)))
        links.first.click()
        shows(page, "could not be fetched", "#outcomes")
        page.locator("#outcomes .bad").get_by_role("button", name="Dismiss").click()
    api.store.delete(f"jobs/{job}/engines/sm75/model.plan")
    links.first.click()
    shows(page, "is missing", "#outcomes")


def test_a_team_submits_its_upload_and_sees_a_worker_busy_with_anothers_job(page, team_api):
    other = team_api.ledger.submit(job_spec(name="ads"))[0].id
    page.goto(f"{team_api.url}/#/submit")
    sign_in(page, "search-secret")
    page.set_input_files("#model_files", {"name": "search-en.onnx", "mimeType": "", "buffer": b"model"})
    page.get_by_role("button", name="Submit job").click()
    shows(page, "by search-ci")

    team_api.leases.announce(worker_record(job=other, stage="collect"))
    page.get_by_role("link", name="Fleet").click()
    shows(page, "collect")
    assert lacks(page.locator("main").inner_text(), other, "idle", "null") == [other, "idle", "null"]


@pytest.mark.parametrize("address", ["jobs/{}", "models"])
def test_refreshing_outlasts_a_proxy_that_answers_404(page, api, address):
    page.goto(f"{api.url}/#/{address.format(api.submit())}")
    page.locator("main .card").first.wait_for()
    page.route("**/v1/**", lambda route: route.fulfill(status=404, body="default backend - 404"))
    shows(page, "such as a proxy, answered 404", "#trouble")
    api.finish(engines=[engine()])
    page.unroute_all()
    shows(page, "t4", "tbody")


def test_a_model_with_a_damaged_release_is_listed_beside_the_others(page, api):
    for name in "first", "second":
        api.client.promote(name, publish(api.store, name=name, engines=[engine()]).job)
    api.store.write("models/first/releases/00000001.json", b"{")
    page.goto(f"{api.url}/#/models")
    shows(page, "00000001.json in the store is damaged")
    shows(page, "production")


def test_the_fleet_says_which_worker_a_job_waits_for(page, api):
    job, needs = api.submit(), "a worker with an sm70 GPU (v100) and classic TensorRT 10.4"
    api.leases.finish(
        api.claim(), Outcome(then=Step(stage="build", queue="build.tensorrt.sm70", needs=needs))
    )
    page.goto(f"{api.url}/#/fleet")
    shows(page, f"Waiting for {needs}")
    page.get_by_role("link", name=job).click()
    shows(page, f"Waiting for {needs}, until")
