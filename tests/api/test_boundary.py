"""What the routes give a token with `names`. tests/fleet/test_boundary.py has what its jobs can read."""

import hashlib
import json
import re

import pytest

from calibrant.record import Problem
from calibrant.spec.job_ids import new_job_id
from tests.support.api import SPEC, engine, problem
from tests.support.desk import worker_record
from tests.support.releases import TOKENS, version

FORBIDDEN = (403, "forbidden")
OWN = SPEC | {"name": "search-en"}


@pytest.fixture
def ask(team_api):
    def request(who, method, path, key=None, **options):
        headers = {"Authorization": f"Bearer {who}-secret"} | ({"Idempotency-Key": key} if key else {})
        return team_api.http.request(method, path, headers=headers, **options)

    return request


def submitted(ask, who, spec, key=None):
    response = ask(who, "POST", "/v1/jobs", key, json=spec)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def upload(ask, who, content):
    return ask(who, "POST", "/v1/uploads?name=file.onnx", content=content).json()["uri"]


def test_no_route_tells_another_models_job_from_none(team_api, ask):
    version(team_api.store, name="search-en")
    published, forgotten = submitted(ask, "ads", SPEC | {"name": "ads"}), version(team_api.store, name="ads")
    team_api.finish(engines=[engine()])
    queued, damaged = submitted(ask, "ads", SPEC | {"name": "ads"}), new_job_id()
    team_api.store.write(f"jobs/{damaged}/manifest.json", b"{")
    paths = team_api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if re.search("{id}|{job}", path)]
    assert len(routes) >= 10

    def answers(job):
        values = {"id": job, "job": job, "name": "search-en", "path": "ranges.json"}
        responses = [ask("search", method, path.format(**values)) for method, path in routes]
        responses.append(ask("search", "GET", f"/v1/models/search-en/engine?gpu=t4&job={job}"))
        for source in (f"job://{job}", f"store://jobs/{job}/ranges.json", f"store://work/{job}/a"):
            responses.append(ask("search", "POST", "/v1/jobs", json=OWN | {"model": source}))
        return [(*problem(each), each.text.replace(job, "ID")) for each in responses]

    for job in (published, forgotten, queued, damaged):
        assert answers(job) == answers(new_job_id())
    assert team_api.ledger.get(queued).state == "queued"


def test_no_route_tells_another_model_from_none_or_lists_it(team_api, ask):
    version(team_api.store, name="search-en")
    job = submitted(ask, "ads", SPEC | {"name": "ads", "labels": {"team": "x"}})
    team_api.finish(engines=[engine()])
    assert ask("ads", "PUT", "/v1/models/ads/aliases/production", json={"job": job}).is_success
    paths = team_api.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if "{name}" in path]
    assert len(routes) >= 8
    for method, path in routes:
        there, absent = (
            ask("search", method, path.format(name=name, alias="production", job=job, path="x") + "?gpu=t4")
            for name in ("ads", "adz")
        )
        assert (problem(there), there.text) == (FORBIDDEN, absent.text), path
    there, absent = (
        ask("search", "POST", "/v1/jobs", json=SPEC | {"name": name, "baseline": "staging"})
        for name in ("ads", "adz")
    )
    assert (problem(there), there.text) == (FORBIDDEN, absent.text)
    for path in ("/v1/jobs", f"/v1/jobs?search={job}", "/v1/jobs?name=ads", "/v1/jobs?label=team=x"):
        assert ask("search", "GET", path).json()["jobs"] == []
    for path in ("/v1/models", "/v1/models/search-", "/v1/workers", "/v1/session", "/metrics"):
        assert not re.search(rf"\bads\b|{job}", ask("search", "GET", path).text), path


def test_a_tokens_own_job_is_answered_as_it_is_for_any_token(team_api, ask):
    forgotten, queued = version(team_api.store, name="search-en"), submitted(ask, "search", OWN)
    for who in ("search", "ada"):
        assert problem(ask(who, "GET", f"/v1/jobs/{forgotten}")) == (404, "job_not_found")
        assert problem(ask(who, "GET", f"/v1/jobs/{queued}/artifacts")) == (404, "not_published")
        early = ask(who, "POST", "/v1/jobs", json={"model": f"job://{queued}"})
        assert problem(early) == (422, "invalid_source")


def test_links_keep_the_boundary(team_api, ask):
    own, other = (version(team_api.store, name=name) for name in ("search-en", "ads"))
    link = ask("search", "GET", f"/v1/jobs/{own}/links/ranges.json").json()["url"]
    assert team_api.http.get(f"/{link.replace(own, other)}").status_code == 401
    assert team_api.http.get(f"/{link}").status_code == 200


def test_workers_show_only_the_tokens_own_jobs(team_api, ask):
    own, other = submitted(ask, "search", OWN), submitted(ask, "ads", SPEC | {"name": "ads"})
    trouble = Problem(code="disk_full", message=f"The last time: work/{other}/ads.onnx")
    for name, job in (("a", own), ("b", other)):
        team_api.leases.announce(worker_record(name, job=job, task="0001-plan", stage="plan"))
    team_api.leases.announce(worker_record("c", problem=trouble))
    seen = ask("search", "GET", "/v1/workers")
    first, second, third = seen.json()["workers"]
    assert [(each["job"], each["stage"]) for each in (first, second)] == [(own, "plan"), (None, "plan")]
    assert (third["problem"]["code"], other in seen.text) == ("disk_full", False)
    assert ask("fleet", "GET", "/v1/workers").text.count(other) == 2


@pytest.mark.parametrize("route", ["/v1/jobs", "/v1/jobs/preview", "/v1/jobs/batch"])
def test_every_address_in_a_spec_is_held_to_the_boundary(team_api, ask, route):
    def status(fields):
        body = {"jobs": [OWN, OWN | fields]} if route.endswith("batch") else OWN | fields
        return ask("search", "POST", route, json=body).status_code

    def uses_of(uri):
        return [
            *({field: uri} for field in ("model", "data", "eval_data", "calib")),
            {"model_files": {"w.bin": uri}},
            *({"preprocess": {field: uri}} for field in ("tokenizer", "config")),
            *({"quality": {"metrics": [{"type": "ctc", field: uri}]}} for field in ("labels", "charset")),
        ]

    def files_of(who, name):
        return [upload(ask, who, name.encode()), f"store://jobs/{version(team_api.store, name=name)}/a.json"]

    assert {status(fields) for uri in files_of("ads", "ads") for fields in uses_of(uri)} == {403}
    assert team_api.ledger.list_jobs().jobs == []
    assert {status(fields) for uri in files_of("search", "search-en") for fields in uses_of(uri)} <= {
        200,
        202,
    }


def test_an_address_that_leads_back_to_the_server_or_its_folder_is_refused(team_api, ask):
    job = version(team_api.store, name="ads")
    path = team_api.store.root / "jobs" / job / "ranges.json"
    for uri, code in (
        (f"{team_api.url}/v1/jobs/{job}/artifacts/ranges.json", "invalid_source"),
        (f"file://{path}", "invalid_source"),
        (f"store://zoo/../jobs/{job}/ranges.json", "invalid_source"),
        (str(path), "source_not_allowed"),
    ):
        assert problem(ask("search", "POST", "/v1/jobs", json=OWN | {"calib": uri})) == (422, code)


def test_what_only_others_uploaded_is_missing_until_the_token_sends_it(ask):
    sha256 = hashlib.sha256(b"weights").hexdigest()
    spec = OWN | {"model": f"store://uploads/{sha256}/file.onnx"}

    def state(who):
        missing = ask(who, "POST", "/v1/uploads/missing", json={"sha256": [sha256]}).json()["sha256"]
        answer = ask(who, "POST", "/v1/jobs/preview", json=spec)
        return missing, answer.status_code, answer.text

    before = state("search")
    assert before[:2] == ([sha256], 403)
    upload(ask, "ads", b"weights")
    submitted(ask, "ads", spec | {"name": "ads"})
    assert state("search") == before
    assert state("ada")[:2] == ([], 200)
    assert upload(ask, "search", b"weights") == spec["model"]
    assert state("search")[:2] == ([], 200)


def test_an_idempotency_key_belongs_to_a_tokens_name(team_api, ask):
    specs = {"ads": SPEC | {"name": "ads"}, "search": OWN, "dev": OWN, "ada": OWN}

    def submit_all():
        batches = [ask(who, "POST", "/v1/jobs/batch", "k", json={"jobs": [specs[who]]}) for who in specs]
        return [submitted(ask, who, specs[who], "k") for who in specs] + [
            each.json()["jobs"][0]["id"] for each in batches
        ]

    jobs = submit_all()
    assert (len(set(jobs)), submit_all()) == (8, jobs)
    conflict = ask("search", "POST", "/v1/jobs", "k", json=OWN | {"method": "max"})
    assert (problem(conflict), jobs[1] in conflict.text) == ((409, "idempotency_conflict"), True)

    renewed = {"name": "search-ci", "scopes": ["submit"]}
    twins = [renewed | {"token": "new-secret"}, renewed | {"token": "narrow-secret", "names": ["search-de"]}]
    team_api.settings.tokens_file.write_text(json.dumps([*TOKENS, *twins]))
    assert submitted(ask, "new", OWN, "k") == jobs[1]
    conflict = ask("narrow", "POST", "/v1/jobs", "k", json=OWN | {"name": "search-de"})
    assert (problem(conflict), jobs[1] in conflict.text) == ((409, "idempotency_conflict"), False)
