"""The page in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.report.examples import MARKUP, saying, with_reads

#: Two chains, 1 → 2 → 4 → 5 and 3 → 5.
REPORT = with_reads([], [1], [], [2], [3, 4])


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens HTML from a file. The test fails if the page requests anything else, or logs any error."""
    path, page, requests, complaints = tmp_path / "report.html", browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))

    def show(html):
        path.write_text(html, encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert (requests, complaints) == ([path.as_uri()], [])


def bright(page):
    return [node.get_attribute("data-site") for node in page.locator(".node:not(.faded)").all()]


def test_clicking_through_the_sites(show):
    page = show(REPORT.to_html())
    panel = page.locator("article:visible")
    expect(panel).to_have_count(0)

    page.click('[data-site="4"]')
    expect(panel.locator("pre")).to_have_text("x4 = a @ b")
    expect(panel.locator(".related button")).to_have_text(["1", "2"])
    assert [row.split() for row in panel.locator("tr").all_inner_texts()[1:]] == [
        ["int16", "5.2", "ms", "1.4e-04", "-"],
        ["int8", "3.0", "ms", "∞", "∞"],
    ]
    assert bright(page) == ["1", "2", "4"]

    panel.get_by_role("button", name="2").click()
    expect(panel.locator("pre")).to_have_text("x2 = a @ b")
    page.click("#costs button")
    expect(panel.locator(".related")).to_have_text("none")
    page.click(".canvas", position={"x": 2, "y": 2})
    assert len(bright(page)) == 5

    for selector in ("#plans .budget", "#plans .chosen >> nth=-1", "#steps .repairs", ".point >> nth=0", ".exact"):
        assert page.locator(selector).bounding_box()["height"] > 0


def test_the_keyboard_alone(show):
    page = show(REPORT.to_html())
    for key, site in [("Tab", None), ("Enter", 1), ("ArrowRight", 2), ("End", 5), ("ArrowRight", 5), ("Escape", None)]:
        page.keyboard.press(key)
        expect(page.locator("article:visible pre")).to_have_text([f"x{site} = a @ b"] if site else [])


def test_the_users_text_is_shown_and_not_run(show):
    page = show(saying(MARKUP).to_html())
    page.click(".node rect", force=True)
    assert page.inner_text("article pre") == page.inner_text("h1") == MARKUP
    assert page.evaluate("window.hit") is None


def test_two_reports_in_a_notebook_leave_each_other_and_the_notebook_alone(show):
    cell = REPORT._repr_html_()
    page = show(f'<!doctype html><meta charset="utf-8"><p class="card">A cell</p>{cell}{cell}')
    first, second = page.frame_locator("iframe >> nth=0"), page.frame_locator("iframe >> nth=1")
    first.locator('[data-site="2"]').click()
    expect(first.locator("article:visible")).to_have_count(1)
    expect(second.locator("#hint")).to_be_visible()
    expect(page.locator("p")).to_have_css("padding-left", "0px")


def test_in_a_narrow_window_the_panel_leaves_the_selected_site_in_view(show):
    page = show(REPORT.to_html())
    page.set_viewport_size({"width": 600, "height": 700})
    page.click('[data-site="3"]')
    site, panel = page.locator('[data-site="3"]').bounding_box(), page.locator("aside").bounding_box()
    assert 0 < site["y"] < panel["y"] - site["height"]


def test_200_sites_stay_legible_and_the_panel_follows(show):
    page = show(with_reads(*([id] if id else [] for id in range(200))).to_html())
    page.click('[data-site="200"]')
    expect(page.locator("#site-200 h3")).to_be_in_viewport()
    expect(page.locator("#site-200 .related")).to_contain_text("199 and 191 more")
    assert page.locator('[data-site="200"] text').first.bounding_box()["height"] >= 11
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
