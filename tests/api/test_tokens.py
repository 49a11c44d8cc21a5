import json
import time

import pytest

from calibrant import CalibrantError, Client, SpecError
from calibrant.system.settings import Settings
from calibrant_api.tokens import Tokens
from tests.support.api import SPEC
from tests.support.releases import TOKENS, version


def test_a_token_for_some_names_has_nothing_to_do_with_others(team_api):
    published = {name: version(team_api.store, name=name) for name in ("ads", "search-en", "research-en")}
    with Client(team_api.url, "ada-secret") as ada, Client(team_api.url, "search-secret") as search:
        queued = ada.submit(SPEC, name="ads").id
        ada.promote("ads", published["ads"])
        for attempt in (
            lambda: search.submit(SPEC, name="ads"),
            lambda: search.submit(model="store://ads.onnx"),
            lambda: search.submit(model=f"job://{published['ads']}", name="search-copy"),
            lambda: search.submit_many([SPEC | {"name": "search-en"}, SPEC | {"name": "ads"}]),
            lambda: search.promote("ads", published["ads"], "staging"),
            lambda: search.rollback("ads"),
            lambda: search.withdraw("ads", published["ads"]),
            lambda: search.job(queued).cancel(),
            lambda: search.job(published["ads"]).read("ranges.json"),
            lambda: search.find_engine("research-en", "t4"),
        ):
            with pytest.raises(CalibrantError) as raised:
                attempt()
            assert raised.value.code == "forbidden"
        own = search.submit(SPEC, name="search-en").id
        assert [(job.id, job.submitted_by) for job in search.jobs()] == [(own, "search-ci")]
        assert [model.name for model in search.models()] == ["search-en"]
        assert search.promote("search-en", published["search-en"]).submitted_by == "search-ci"


def test_a_spec_cannot_promote_for_a_token_that_may_not(start_api):
    with (
        Client(start_api(token="plain").url, "plain") as client,
        pytest.raises(CalibrantError, match="promote scope"),
    ):
        client.submit(SPEC, targets=["t4"], promote="production")


def test_the_file_is_followed_and_a_faulty_one_changes_nothing(team_api, caplog):
    def statuses():
        tokens = ("ada-secret", "new-secret", "")
        headers = [{"Authorization": f"Bearer {token}"} if token else {} for token in tokens]
        return [team_api.http.get("/v1/jobs", headers=each).status_code for each in headers]

    path = team_api.settings.tokens_file
    assert statuses() == [200, 401, 401]
    path.write_text(path.read_text().replace("ada-secret", "new-secret"))
    assert statuses() == [401, 200, 401]
    path.write_text("tokens: [{name: ada, token: ada-secret, scopes: [admin]}]")
    assert statuses() == [401, 200, 401]
    assert "tokens_not_reloaded" in caplog.text
    path.unlink()
    assert statuses() == [401, 401, 401]


def test_a_link_is_for_one_file_a_short_time_and_a_living_token(team_api, monkeypatch):
    job, http = version(team_api.store), team_api.http
    link = http.get(f"/v1/jobs/{job}/links/ranges.json", headers={"Authorization": "Bearer fleet-secret"})
    url = "/" + link.json()["url"]
    assert [http.get(each).status_code for each in (url, url.replace("ranges", "manifest"))] == [200, 401]
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda later=time.time() + 60: later)  # noqa: B008
        assert http.get(url).status_code == 401
    team_api.settings.tokens_file.write_text(json.dumps(TOKENS[:1]))
    assert http.get(url).status_code == 401


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- {name: a, token: s3cret, scopes: [admin]}", "scopes"),
        ("- {name: a, token: s3cret, scope: read}", '"scopes"'),
        ("- {name: a, token: s3cret, scopes: read, names: []}", "names"),
        ("- {name: a, token: s3cret, scopes: read, names: ['a?']}", "pattern"),
        ("- {name: a, token: s3cret x, scopes: read}", "spaces"),
        ("- {name: a, token: s3cret, scopes: read}\n- {name: b, token: s3cret, scopes: read}", "same token"),
        ("- {name: a, token: s3cret", "line"),
        ("s3cret", "tokens"),
    ],
)
def test_a_faulty_file_is_refused_at_the_start_without_showing_a_token(tmp_path, text, cause):
    (tmp_path / "tokens.yaml").write_text(text)
    with pytest.raises(SpecError) as raised:
        Tokens(Settings(tokens_file=tmp_path / "tokens.yaml"))
    assert cause in raised.value.message.partition("tokens.yaml")[2]
    assert "s3cret" not in raised.value.message.partition("tokens.yaml")[2]


def test_a_file_as_notepad_saves_it(tmp_path):
    text = "tokens:\r\n  - name: 007\r\n    token: 0123\r\n    scopes: Read, promote\r\n    names: a-*\r\n"
    (tmp_path / "tokens.yaml").write_bytes(text.encode("utf-16"))
    caller = Tokens(Settings(tokens_file=tmp_path / "tokens.yaml")).caller_with("0123")
    assert (caller.name, caller.scopes, caller.names) == ("007", {"read", "promote"}, ("a-*",))
