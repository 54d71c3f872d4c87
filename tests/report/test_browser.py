"""The page in headless Chromium."""

import itertools
from dataclasses import replace

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.report.examples import MARKUP, saying, with_reads
from tests.report.programs import PROGRAMS, iteration, solver, transformer

pytestmark = pytest.mark.slow

WIDTHS, THEMES = (800, 1024, 1280), ("light", "dark")
each_program = pytest.mark.parametrize("program", PROGRAMS)


def boxes(page, selector):
    return page.locator(selector).evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")


def overlapping(boxes):
    pairs = itertools.combinations(boxes, 2)
    return [
        (a, b)
        for a, b in pairs
        if min(a["right"], b["right"]) > max(a["x"], b["x"]) and min(a["bottom"], b["bottom"]) > max(a["y"], b["y"])
    ]


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def assert_panel_shows(page, id):
    title = page.locator("#panel-title")
    assert title.inner_text().startswith(f"Site {id}:")
    (box,) = boxes(page, "#panel-title")
    assert 0 <= box["top"] < box["bottom"] <= page.viewport_size["height"]


@each_program
@pytest.mark.parametrize("width", WIDTHS)
def test_the_page_fits_the_window_and_works_by_mouse_and_by_keyboard(show, program, width):
    page = show(program().to_html(), width)
    assert page.evaluate("[document.documentElement, byId('viewport')].every(x => x.scrollWidth <= x.clientWidth)")
    assert min(box["height"] for box in boxes(page, ".node .line")) >= 14
    assert not overlapping(boxes(page, ".block:not(.frame)"))
    assert not overlapping(boxes(page, ".plan"))

    for theme, background in zip(THEMES, ("rgb(244, 246, 249)", "rgb(17, 21, 27)"), strict=True):
        page.emulate_media(color_scheme=theme)
        expect(page.locator("body")).to_have_css("background-color", background)
        row = page.locator("#table tbody tr").last
        row.locator(".error .track").click()
        assert_panel_shows(page, row.get_attribute("data-site"))
        page.evaluate("scrollTo(0, document.documentElement.scrollHeight)")
        assert_panel_shows(page, row.get_attribute("data-site"))
        page.click("#close")
        expect(page.locator("#panel")).to_be_hidden()

        page.focus("#fit")
        for key in ("Tab", "End"):
            page.keyboard.press(key)
        id = page.get_attribute(":focus", "data-ids").split()[0]
        page.keyboard.press("Enter")
        assert_panel_shows(page, id)
        expect(page.locator("#panel")).to_be_focused()
        page.keyboard.press("Escape")
        expect(page.locator("#panel")).to_be_hidden()
        expect(page.locator(".node").last).to_be_focused()


@each_program
@pytest.mark.parametrize("theme", THEMES)
def test_an_accessibility_checker_finds_nothing(show, program, theme):
    # The narrow layout shows the advice as well as the panel, and the wide one hides it.
    page = show(program().to_html(), 800 if theme == "light" else 1280, theme)
    page.locator("[data-ids]").last.click()
    page.select_option("#colouring", {transformer: "level", solver: "time", iteration: "error"}[program])
    page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
    results = Axe().run(page)
    assert not results.violations_count, results.generate_report()


@each_program
def test_the_page_leads_with_a_verdict_and_the_chosen_plan_and_explains_its_terms(show, program):
    page = show(program().to_html())
    rival = "ONNX Runtime" if program is transformer else "the original"
    assert page.inner_text("#verdict h2") == f"1.42× as fast as {rival}, and within the budget."
    assert "which uses 88% of the budget" in page.inner_text("#verdict")
    assert "5.0e-02 in rel" in page.inner_text("#verdict")

    assert texts(page, "#plans > table tr")[1].split("\t")[-3:] == ["4.4e-02", "4.8e-02", "chosen"]
    assert "alone at" not in page.inner_text("#plans")
    assert "A budget of about 1.0e-01 would allow plan" in page.inner_text("#plans")
    assert {"int8r", "refine", "rel", "M×K×N", "margin"} <= set(texts(page, "#terms dt"))


@each_program
def test_the_table_starts_with_the_worst_and_sorts_and_filters(show, program):
    page, count = show(program().to_html()), len(program().sites)
    assert texts(page, "#table td button")[0] == str(count - count % 2)
    page.click("[data-sort=error] button")
    assert texts(page, "#table td button")[:2] == ["1", "2"]
    page.keyboard.press("Enter")
    assert texts(page, "#table td button")[0] == str(count)
    if page.is_visible("#more"):
        page.click("#more")
    assert len(set(texts(page, "#table .name > :first-child"))) == count
    page.fill("#filter", "INT16")
    assert sorted(map(int, texts(page, "#table td button"))) == list(range(2, count + 1, 2))


@each_program
def test_a_selection_has_its_reason_and_a_pin_to_copy_and_survives_a_reload(show, program):
    page = show(program().to_html())
    page.click("#advice [data-site]")
    page.reload()
    assert_panel_shows(page, 1)
    assert "int8r is 67% slower" in page.inner_text("#panel")
    page.locator("#panel [type=radio]").first.check()
    page.locator("#panel [data-copy]").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == 'pin={1: "fp32"}'
    page.keyboard.press("Escape")
    page.reload()
    expect(page.locator("#panel")).to_be_hidden()


def test_layers_are_folded_and_open_on_a_click_and_are_drawn_alike(show):
    page = show(transformer().to_html())
    assert texts(page, ".repeat > button") == ["encoder.layer.* ×4 folded"]
    assert page.locator(".node").count() == 8
    assert texts(page, ".operators")[-4:] == ["norm, Add", "Softmax", "Add", "Relu"]

    page.click(".repeat > button")
    assert texts(page, ".node b") == [f"layer.{index}" for index in range(4)]
    for name in ("layer.0", "layer.3"):
        page.click(f".node:has-text('{name}')")
    layers = page.locator(".frame .frame:has(.frame)").all()
    first, last = (layer.locator("path").evaluate_all("all => all.map(x => x.getAttribute('d'))") for layer in layers)
    assert first == last
    assert not overlapping(boxes(page, ".block:not(.frame)"))

    page.keyboard.press("Enter")
    assert page.locator(".node").count() == 8 + 3
    page.check("#fold")
    assert "encoder.layer.*.attention.query" in texts(page, "#table .name > :first-child")


def test_related_sites_have_a_direction_and_all_can_be_reached(show):
    page = show(transformer().to_html())
    page.fill("#search", "29")
    page.keyboard.press("Enter")
    assert (texts(page, ".reads button"), texts(page, ".readers button")) == (["27", "28"], ["30"])
    assert texts(page, ".copies button") == ["5", "13", "21", "29"]
    page.click(".ancestors summary")
    expect(page.locator(".ancestors button")).to_have_text([*map(str, range(1, 27))])
    page.click(".ancestors [data-site='2']")
    assert_panel_shows(page, 2)
    page.keyboard.press("Escape")
    expect(page.locator("#search")).to_be_focused()


@pytest.mark.parametrize("program", [solver, iteration])
def test_a_loop_has_a_frame_and_its_wires_keep_apart(show, program):
    page = show(program().to_html())
    assert texts(page, ".frame > button")[0].startswith("loop ")
    assert page.locator(".wires .back").count()
    middles = page.locator(".wires path").evaluate_all(
        "all => all.map(x => x.getPointAtLength(x.getTotalLength() / 2)).map(({x, y}) => [x, y])"
    )
    assert all(abs(complex(*a) - complex(*b)) > 4 for a, b in itertools.combinations(middles, 2))


def test_the_graph_pans_zooms_searches_and_changes_colour(show):
    page = show(transformer().to_html())

    def width():
        return boxes(page, ".node")[0]["width"]

    natural = width()
    for _ in range(4):
        page.click("#zoom-in")
    assert width() > 2 * natural
    page.locator(".node").nth(3).hover()
    before = boxes(page, ".node")[3]
    x, y = before["x"] + before["width"] / 2, before["y"] + before["height"] / 2
    page.mouse.down()
    page.mouse.move(x - 20, y - 60, steps=3)
    page.mouse.up()
    assert boxes(page, ".node")[3]["y"] == pytest.approx(before["y"] - 60, abs=2)
    expect(page.locator("#panel")).to_be_hidden()
    page.click("#fit")
    assert page.evaluate("byId('viewport').scrollHeight <= byId('viewport').clientHeight")
    fitted = width()
    page.locator(".node").first.press("-")
    assert width() < fitted

    page.fill("#search", "layer.2 query")
    assert (page.inner_text("#matches"), texts(page, ".match b")) == ("1 found", ["query"])
    page.select_option("#colouring", "error")
    assert texts(page, ".figure")[0] == "50% · int8r"


def test_silent_sites_sizes_schedules_and_commands_show(show):
    page = show(transformer().to_html())
    assert "length from 8 to 64" in page.inner_text("#verdict")
    assert "silent on site 32" in page.inner_text("#advice")
    assert texts(page, "#drawing .tag") == ["silent"]

    page = show(iteration().to_html())
    page.click(".node")
    assert texts(page, "#drawing .tag") == ["corrected"] * 2
    assert "its loop runs at int16, then fp32" in page.inner_text("#panel")

    report, stacks = with_reads([], [1], [2]), ["lu.c:9 < main.c:3 < libc.so+0x2a"] * 2 + ["main.c:4"]
    sites = [replace(site, source=f"blas.c:{site.id}", code=stacks[site.id - 1]) for site in report.sites]
    page = show(replace(report, sites=sites, is_command=True).to_html())
    assert "as fast as the original in whole runs" in page.inner_text("#verdict h2")
    assert texts(page, ".frame b") == ["main.c:3", "blas.c:1", "blas.c:2"]


def test_independent_chains_wrap_to_the_window(show):
    page = show(with_reads([], [1], [1, 2], [], [4], [], [], [], []).to_html(), 1024)
    assert page.evaluate("byId('viewport').scrollWidth <= byId('viewport').clientWidth")


def test_a_site_deep_in_a_long_program_is_found_and_shown(show):
    page = show(with_reads(*([id] if id else [] for id in range(200))).to_html())
    assert page.locator(".node").count() < 20
    page.fill("#search", "x200")
    page.keyboard.press("Enter")
    assert_panel_shows(page, 200)
    (node,), (view,) = boxes(page, '[data-ids="200"]'), boxes(page, "#viewport")
    assert view["top"] <= node["top"] < node["bottom"] <= view["bottom"]


def test_the_users_text_is_shown_and_not_run(show):
    page = show(saying(MARKUP).to_html())
    page.click(".node")
    assert page.inner_text("h1") == page.inner_text(".operators") == MARKUP
    assert page.inner_text("#panel pre").endswith(MARKUP)
    assert page.evaluate("[window.hit, document.images.length]") == [None, 0]


def test_two_reports_in_a_notebook_leave_each_other_and_the_notebook_alone(show):
    cell = solver()._repr_html_()
    page = show(f'<!doctype html><meta charset="utf-8"><p class="card">A cell</p>{cell}{cell}')
    first, second = page.frame_locator("iframe >> nth=0"), page.frame_locator("iframe >> nth=1")
    first.locator('[data-ids="2"]').click()
    expect(first.locator("#panel")).to_be_visible()
    expect(second.locator("#panel")).to_be_hidden()
    expect(page.locator("p")).to_have_css("padding-left", "0px")
