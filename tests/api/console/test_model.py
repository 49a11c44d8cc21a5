"""A model's page, in a headless Chromium."""

from itertools import combinations

import pytest

from calibrant import Client
from calibrant.catalog import Verification
from calibrant.manifest import QualityReport
from tests.support.browser import download, overflow, shows, sign_in
from tests.support.messages import lacks
from tests.support.releases import version

NAME = "a-model-with-a-name-that-is-longer-than-any-telephone-is-wide"


def scoring(value):
    metric = {"type": "detection", "output": "y", "value": value, "float_value": 42, "against": "labels"}
    return QualityReport(precision="int8", measured=True, passed=True, sqnr_db=30, metrics=[metric])


def card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title, exact=True))


def press(page, title, row, action):
    card(page, title).locator("tr").filter(has_text=row).get_by_role("button", name=action).click()


def confirm(page, action):
    page.get_by_role("dialog").get_by_role("button", name=action).click()


def act(page, title, row, action, note=""):
    press(page, title, row, action)
    page.get_by_label("Note").fill(note)
    assert overflow(page) == 0
    confirm(page, action)


@pytest.mark.parametrize("width", [1280, 360])
def test_to_production_and_back(page, team_api, width):
    labels = {"commit": "0123456789abcdef" * 4}
    old = version(team_api.store, name=NAME, quality=scoring(41.5), submitted_by="grace", labels=labels)
    new = version(team_api.store, "t4", "l4", name=NAME, quality=scoring(40.25), takes="pixels")
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{team_api.url}/#/models")
    sign_in(page, "ada-secret")
    shows(page, NAME)
    assert overflow(page) == 0
    page.get_by_role("link", name=NAME).click()
    shows(page, "No alias yet")
    assert not lacks(page.locator("main").inner_text(), "41.50% mAP", "by grace", "commit=0123")
    left, right = (dot.bounding_box() for dot in page.locator(".chart circle").all())
    assert (left["x"] < right["x"], left["y"] < right["y"]) == (True, True)

    act(page, "Versions", old, "Promote")
    shows(page, f"{NAME}@production")
    act(page, "Versions", new, "Promote", "<b>retrained")
    shows(page, 'input "pixels" is new', "dialog")
    page.get_by_label("Promote all the same").check()
    confirm(page, "Promote")
    shows(page, "<b>retrained")
    assert download(page, card(page, "Aliases").get_by_role("link", name="Download").first)[1].startswith(
        new.encode()
    )
    act(page, "Aliases", "production", "Roll back", "callers broke")
    page.get_by_label("Roll back all the same").check()
    confirm(page, "Roll back")
    act(page, "Versions", new, "Withdraw")
    page.get_by_role("button", name="Restore").wait_for()
    assert overflow(page) == 0

    with Client(team_api.url, "fleet-secret") as client:
        assert client.find_engine(f"{NAME}@production", "t4").job == client.find_engine(NAME, "t4").job == old
        assert [(each.action, each.submitted_by, each.note) for each in client.releases(NAME)] == [
            ("withdraw", "ada", None),
            ("rollback", "ada", "callers broke"),
            ("promote", "ada", "<b>retrained"),
            ("promote", "ada", None),
        ]
    page.goto(f"{team_api.url}/#/jobs/{old}")
    shows(page, "Engines")
    assert overflow(page) == 0


def test_a_stale_page_changes_nothing_until_it_has_shown_the_change(page, api):
    jobs = [version(api.store) for _ in range(3)]
    for job in jobs[:2]:
        api.client.promote("net", job)
    page.goto(f"{api.url}/#/models/net")
    page.get_by_role("button", name="Roll back").click()
    api.client.promote("net", jobs[2])
    confirm(page, "Roll back")
    shows(page, "alias_moved", "dialog")
    assert api.client.aliases("net") == {"production": jobs[2]}
    shows(page, f"will name {jobs[1]} again, in place of {jobs[2]}", "dialog")
    confirm(page, "Roll back")
    shows(page, f"names {jobs[1]}", "#outcomes")


def test_versions_are_paged_and_a_reader_gets_no_buttons(page, team_api):
    jobs = [version(team_api.store) for _ in range(52)]
    page.goto(f"{team_api.url}/#/models/net")
    sign_in(page, "fleet-secret")
    page.get_by_role("link", name="Older versions").click()
    page.get_by_role("link", name="Newest versions").wait_for()
    assert card(page, "Versions").locator("tbody td:first-child code").all_inner_texts() == [jobs[1], jobs[0]]
    assert page.locator("main button").count() == 0


def test_leave_to_force_is_for_one_alias_only(page, api):
    old, new = version(api.store), version(api.store, takes="pixels")
    for alias in "production", "staging":
        api.client.promote("net", old, alias)
    page.goto(f"{api.url}/#/models/net")
    press(page, "Versions", new, "Promote")
    page.get_by_label("Alias").fill("staging")
    confirm(page, "Promote")
    page.get_by_label("Promote all the same").check()
    page.get_by_label("Alias").fill("production")
    assert page.locator("dialog .notice").count() == 0
    assert not page.get_by_label("Promote all the same").is_visible()
    confirm(page, "Promote")
    shows(page, "net@production stays as it is", "dialog")
    assert api.client.aliases("net") == {"production": old, "staging": old}


def test_a_promotion_that_changes_nothing_says_so(page, api):
    old, new = version(api.store), version(api.store)
    api.client.promote("net", old)
    page.goto(f"{api.url}/#/models/net")
    press(page, "Versions", old, "Promote")
    shows(page, "already names", "dialog")
    assert page.get_by_role("dialog").get_by_role("button", name="Promote").is_disabled()
    confirm(page, "Cancel")
    press(page, "Versions", new, "Promote")
    page.get_by_label("Note").fill("mine")
    api.client.promote("net", new)
    confirm(page, "Promote")
    shows(page, "Nothing changed, so the note is not in the history", "#outcomes")


def test_a_refusal_is_shown_even_if_its_dialog_was_closed_while_sending(page, api):
    api.client.promote("net", version(api.store))
    new, held = version(api.store, takes="pixels"), []
    page.route("**/aliases/production", lambda route: held.append(route))
    page.goto(f"{api.url}/#/models/net")
    act(page, "Versions", new, "Promote")
    confirm(page, "Close")
    held[0].continue_()
    shows(page, "interface_changed", "#outcomes")


def test_what_is_withdrawn_is_marked_and_not_offered(page, api):
    api.client.withdraw("net", version(api.store))
    page.goto(f"{api.url}/#/models")
    shows(page, "all withdrawn")
    page.get_by_role("link", name="net").click()
    shows(page, "Every version is withdrawn")
    assert page.get_by_role("link", name="Download").count() == 0


def test_an_alias_has_its_download_and_its_proof_however_old_its_job(page, api):
    api.client.promote("net", old := version(api.store))
    own = {"job": old, "sha256": api.client.find_engine("net", "t4").sha256, "runtime_version": "10.4"}
    for gpu, passed in ("Tesla T4", False), ("Tesla T4", True), ("RTX 2080", False):
        result = Verification(
            gpu=gpu, driver=str(passed), runtime="tensorrt", passed=passed, misses=["3 dB"], **own
        )
        api.client.record_verification("net", result)
    for _ in range(51):
        version(api.store)
    page.goto(f"{api.url}/#/models/net")
    assert download(page, card(page, "Aliases").get_by_role("link", name="Download"))[1].startswith(
        old.encode()
    )
    assert card(page, "Aliases").locator(".engines .pill").all_inner_texts() == ["failed", "verified"]


def test_a_refresh_leaves_the_focus_where_it_was(page, api):
    old = version(api.store)
    page.goto(f"{api.url}/#/models/net")
    page.get_by_role("button", name="Withdraw").focus()
    shows(page, version(api.store), "tbody")
    page.keyboard.press("Enter")
    shows(page, f"ask for job {old}", "dialog")


@pytest.mark.parametrize("width", [1280, 360])
def test_labels_and_dates_stay_readable(page, api, width):
    jobs = [version(api.store, quality=scoring(41)) for _ in range(12)]
    for alias, job in zip(("production", "staging", "a-canary-for-one-region-only"), jobs[-3:], strict=True):
        api.client.promote("net", job, alias, note="https://example.com/" + "x" * 200 + " and so on" * 60)
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{api.url}/#/models/net")
    shows(page, "History")
    boxes = [label.bounding_box() for label in page.locator(".chart .alias").all()]
    assert [0 < box["x"] < width - box["width"] for box in boxes] == [True] * 3
    assert all(abs(one["y"] - other["y"]) >= 14 for one, other in combinations(boxes, 2))
    assert {each.bounding_box()["height"] < 25 for each in card(page, "History").locator("time").all()} == {
        True
    }
    assert overflow(page) == 0
