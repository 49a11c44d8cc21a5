"""A headless Chromium from PATH."""

import shutil

import pytest

from tests.support.servers import missing


@pytest.fixture(scope="module")
def browser():
    programs = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    program = next(filter(None, programs), None) or missing("Chromium")
    from playwright.sync_api import sync_playwright

    # Only loopback resolves, so a page that wanted anything from outside would fail.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-gpu"]
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=program, args=flags)
        yield launched
        launched.close()


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error or a breach of its content security policy."""
    faults = []
    with browser.new_context() as context:
        opened = context.new_page()
        opened.on("pageerror", faults.append)
        opened.on(
            "console",
            lambda line: (
                "Content Security Policy" in line.text
                and "/console/" in line.location["url"]
                and faults.append(line.text)
            ),
        )
        opened.on(
            "dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog)
        )
        yield opened
    assert faults == []


def shows(page, text, within="main"):
    page.locator(within).get_by_text(text).first.wait_for()


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def download(page, link):
    """Return the name and the content of what a click saves."""
    with page.expect_download() as started:
        link.click()
    return started.value.suggested_filename, started.value.path().read_bytes()


def overflow(page):
    """The width of whatever has to be scrolled sideways, or is cut off."""
    boxes = "[document.documentElement, ...document.querySelectorAll('.scrolls, .card')]"
    return page.evaluate(f"Math.max(...{boxes}.map((box) => box.scrollWidth - box.clientWidth))")
