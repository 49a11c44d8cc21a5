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
