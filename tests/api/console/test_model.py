"""A model's page, in a headless Chromium."""

import pytest

from calibrant import Client
from calibrant.manifest import QualityReport
from tests.support.browser import download, overflow, shows, sign_in
from tests.support.messages import lacks
from tests.support.releases import version

NAME = "a-model-with-a-name-that-is-longer-than-any-telephone-is-wide"


def scoring(value):
    metric = {"type": "detection", "output": "y", "value": value, "float_value": 42, "against": "labels"}
    return QualityReport(precision="int8", measured=True, passed=True, sqnr_db=30, metrics=[metric])


def act(page, card, row, action, note=""):
    rows = page.locator(".card", has=page.get_by_role("heading", name=card, exact=True)).locator("tr")
    rows.filter(has_text=row).get_by_role("button", name=action).click()
    page.get_by_label("Note").fill(note)
    assert overflow(page) == 0
    page.get_by_role("dialog").get_by_role("button", name=action).click()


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
    page.get_by_role("dialog").get_by_role("button", name="Promote").click()
    shows(page, "<b>retrained")
    assert download(page, page.get_by_role("link", name="Download").first)[1].startswith(new.encode())
    act(page, "Aliases", "production", "Roll back", "callers broke")
    page.get_by_label("Roll back all the same").check()
    page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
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


def test_a_stale_page_changes_nothing(page, api):
    jobs = [version(api.store) for _ in range(3)]
    for job in jobs[:2]:
        api.client.promote("net", job)
    page.goto(f"{api.url}/#/models/net")
    page.get_by_role("button", name="Roll back").click()
    api.client.promote("net", jobs[2])
    page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
    shows(page, "alias_moved", "dialog")
    assert api.client.aliases("net") == {"production": jobs[2]}


def test_versions_are_paged_and_a_reader_gets_no_buttons(page, team_api):
    jobs = [version(team_api.store) for _ in range(52)]
    page.goto(f"{team_api.url}/#/models/net")
    sign_in(page, "fleet-secret")
    page.get_by_role("link", name="Older versions").click()
    page.get_by_role("link", name="Newest versions").wait_for()
    assert page.locator("tbody td:first-child code").all_inner_texts() == [jobs[1], jobs[0]]
    assert page.locator("main button").count() == 0
