import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from calibrant import ApiError, CalibrantError
from calibrant.spec.job_ids import new_job_id
from tests.support.api import engine, problem, publish
from tests.support.messages import lacks
from tests.support.releases import version

STORE, JOB = Path(__file__).parents[1] / "fixtures/formats/store", "j1mapcw899w7y1qcem"
ENGINE = "/v1/models/net/engine?gpu=t4"
ALIAS = "/v1/models/net/aliases/production"


def refusal(call, *arguments, **options):
    with pytest.raises(CalibrantError) as raised:
        call(*arguments, **options)
    return raised.value


def served(api, query=""):
    response = api.http.get(ENGINE + query)
    return response.headers["x-calibrant-job"] if response.status_code < 400 else problem(response)


def test_an_alias_names_one_job_for_every_gpu_and_outlives_redis(api, redis_server):
    both, chosen, newest = version(api.store, "t4", "l4"), version(api.store), version(api.store)
    assert served(api, "&alias=production") == (404, "alias_not_found")
    assert api.http.put(ALIAS, json={"job": chosen}).json()["number"] == 1
    redis_server.flush()
    assert [served(api, q) for q in ("", "&alias=Production", f"&job={both}")] == [newest, chosen, both]
    assert refusal(api.client.find_engine, "net@production", "l4").code == "no_engine"
    assert served(api, f"&job={new_job_id()}") == (404, "job_not_found")
    for query in ("&alias=", "&job=", f"&alias=production&job={both}", "&alias=../x"):
        assert served(api, query)[0] == 422


def test_the_newest_is_the_latest_submitted_that_is_not_withdrawn(api):
    early = new_job_id()
    late = version(api.store)
    version(api.store, job=early)
    assert served(api) == late
    api.client.withdraw("net", late)
    assert (served(api), served(api, f"&job={late}")) == (early, late)
    assert api.client.models()[0].latest.job == early
    assert refusal(api.client.promote, "net", late).code == "not_promotable"
    api.client.withdraw("net", early)
    assert served(api) == (404, "no_engine")
    api.client.withdraw("net", late, undo=True)
    assert served(api) == late


def test_each_rollback_goes_one_promotion_back_and_past_withdrawn_jobs(api):
    jobs = [version(api.store) for _ in range(4)]
    for job in jobs:
        api.client.promote("net", job)
    assert api.client.promote("net", jobs[3]).number is None
    assert refusal(api.client.withdraw, "net", jobs[3]).code == "job_in_use"
    api.client.withdraw("net", jobs[2])
    assert [api.client.rollback("net").job for _ in range(2)] == [jobs[1], jobs[0]]
    assert refusal(api.client.rollback, "net").code == "nothing_to_roll_back"
    assert api.client.unalias("net", "production").previous == jobs[0]
    assert refusal(api.client.rollback, "net").code == "alias_not_found"


def test_only_a_job_of_that_name_with_engines_is_promoted(api):
    version(api.store)
    for job, code in [
        (publish(api.store).job, "not_promotable"),
        (
            publish(api.store, state="failed", engines=[engine(state="failed", path=None)]).job,
            "not_promotable",
        ),
        (version(api.store, name="other"), "job_not_found"),
        (api.submit(), "job_not_found"),
        ("../x", "job_not_found"),
    ]:
        assert refusal(api.client.promote, "net", job).code == code
    assert list(api.client.releases("net")) == []


def test_a_changed_interface_needs_force(api):
    api.client.promote("net", version(api.store, "t4", "l4"))
    renamed = version(api.store, takes="pixels")
    error = refusal(api.client.promote, "net", renamed)
    assert (error.code, lacks(error.message, '"x" is gone', '"pixels" is new')) == ("interface_changed", [])
    warnings = api.client.promote("net", renamed, force=True).warnings
    assert [each.code for each in warnings] == ["interface_changed", "targets_dropped"]


@pytest.mark.parametrize("on_s3", [False, True])
def test_promotions_that_race_leave_one_winner_and_a_whole_history(start_api, request, on_s3):
    store = {"store_url": f"s3://{request.getfixturevalue('bucket')}"} if on_s3 else {}
    replicas = [start_api(**store) for _ in range(2)]
    jobs = [version(replicas[0].store) for _ in range(12)]
    for each in replicas:  # FastAPI prepares a route on its first use, which two in one process cannot share.
        each.http.put(ALIAS)
    with ThreadPoolExecutor(len(jobs)) as pool:
        list(pool.map(lambda n: replicas[n % 2].client.promote("net", jobs[n]), range(len(jobs))))
    history = list(replicas[0].client.releases("net"))
    assert sorted(each.job for each in history) == jobs
    assert all(later.previous == earlier.job for later, earlier in pairwise(history))
    assert {served(each, "&alias=production") for each in replicas} == {history[0].job}

    def guarded(job):
        return replicas[0].http.put(ALIAS, json={"job": job, "previous": history[0].job}).status_code

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(guarded, [each.job for each in history[1:5]])) == [200, 409, 409, 409]


def test_a_rollback_that_is_sent_twice_goes_back_once(api):
    jobs = [version(api.store) for _ in range(3)]
    for job in jobs:
        api.client.promote("net", job)
    first, again = (api.http.post(f"{ALIAS}/rollback", headers={"Idempotency-Key": "k"}) for _ in range(2))
    assert first.json() == again.json()
    assert served(api, "&alias=production") == jobs[1]


def test_a_deployer_that_polls_gets_304_until_the_alias_moves(start_api, bucket, tmp_path):
    api = start_api(store_url=f"s3://{bucket}")
    old, new = version(api.store), version(api.store)
    api.client.promote("net", old)
    address = f"{ENGINE}&alias=production"
    polls = [
        accept
        | {"If-None-Match": api.http.get(address, headers=accept, follow_redirects=follow).headers["etag"]}
        for accept, follow in [({}, False), ({}, True), ({"Accept": "application/json"}, False)]
    ]
    assert [api.http.get(address, headers=each).status_code for each in polls] == [304] * 3
    out = tmp_path / "net.plan"
    assert [api.client.save_engine(api.client.find_engine("net@production", "t4"), out) for _ in "12"] == [
        True,
        False,
    ]
    api.client.promote("net", new)
    assert [api.http.get(address, headers=each).status_code for each in polls] == [307, 307, 200]


def test_a_job_of_the_first_release_is_promoted(api):
    shutil.copytree(STORE, api.store.root)
    for each in api.client.versions("conv")[0].engines:  # The sample holds no plans.
        api.store.write(f"jobs/{JOB}/{each.path}", bytes(each.size))
    api.client.promote("conv", JOB)
    (found,) = api.client.versions("conv")
    assert (found.aliases, found.quality.sqnr_db, found.submitted_by) == (["production"], 35.81, None)
    assert api.client.find_engine("conv@production", "rtx3090").job == JOB


def test_a_damaged_history_is_an_error_and_never_an_earlier_job(api):
    for _ in range(2):
        api.client.promote("net", version(api.store))
    api.store.write("models/net/releases/00000002.json", b"{")
    assert served(api, "&alias=production") == (500, "corrupt_object")


def test_a_server_that_ignores_aliases_is_not_believed(api, monkeypatch):
    version(api.store)
    monkeypatch.setattr("calibrant_api.routes.models.split_reference", lambda name, *_: (name, None, None))
    with pytest.raises(ApiError, match="upgrade the server"):
        api.client.find_engine("net@production", "t4")
