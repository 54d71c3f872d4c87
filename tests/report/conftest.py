import os
import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(offline=True, permissions=["clipboard-read"])


@pytest.fixture
def show(context, tmp_path):
    """Opens HTML from a file. The test fails if the page requests anything else, or logs any error."""
    path, page, requests, complaints = tmp_path / "report.html", context.new_page(), set(), []
    page.on("request", lambda request: requests.add(request.url))
    page.on("pageerror", lambda error: complaints.append(error.stack))
    page.on("console", lambda message: complaints.append(message.text))

    def show(html, width=1280, theme="light"):
        path.write_text(html, encoding="utf-8")
        page.set_viewport_size({"width": width, "height": 720})
        page.emulate_media(color_scheme=theme)
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert (requests, complaints) == ({path.as_uri()}, [])
