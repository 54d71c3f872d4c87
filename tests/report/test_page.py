import math
import re
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import motune
from motune.report import Attempt
from motune.report.charts import ErrorAxis, LinearAxis
from motune.report.comparison import compare
from tests.report.examples import MARKUP, REPORT, saying


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    @property
    def structure(self):
        return [(tag, list(attributes)) for tag, attributes in self.tags]

    @property
    def has_sound_numbers(self):
        values = (value or "" for _, attributes in self.tags for value in attributes.values())
        return not any(re.search(r"\b(nan|inf|None)\b", value) for value in (*values, self.text))


def test_the_users_text_adds_no_element_or_attribute():
    page = Page(saying(MARKUP).to_html())
    assert page.structure == Page(saying("plain").to_html()).structure
    assert MARKUP in page.text


def test_control_characters_and_lone_surrogates_are_spelt_out():
    assert rb"\x1b\udcff" in saying("\x1b\udcff").to_html().encode()


def test_a_notebook_gets_the_page_in_one_sandboxed_frame():
    report = saying(MARKUP)
    ((tag, attributes),) = Page(report._repr_html_()).tags
    assert (tag, attributes["sandbox"], attributes["srcdoc"]) == ("iframe", "allow-scripts", report.to_html())


@pytest.mark.parametrize(
    ("program", "message"), [(lambda a: a @ a, "were not measured"), (lambda a: a + a, "no float matrix product")]
)
def test_a_program_compiled_with_no_search(program, message):
    page = Page(motune.compile(program, (np.eye(4),)).report.to_html())
    assert message in page.text
    assert page.has_sound_numbers


@pytest.mark.parametrize("error", [0.0, -1.0, 5e-324, 1e308, math.inf])
@pytest.mark.parametrize("budget", [0.0, 1e-3])
def test_every_error_has_a_place_in_the_plot(error, budget):
    page = Page(replace(REPORT, budget=budget, attempts=(Attempt((), 0.1, error, False),)).to_html())
    (place,) = [attributes["transform"] for _, attributes in page.tags if attributes.get("class") == "plan"]
    x, y = map(float, re.findall(r"-?[\d.]+", place))
    assert 0 < x < 560
    assert 0 < y < 240
    assert page.has_sound_numbers


@pytest.mark.parametrize("values", [[0.0], [3.0, 3.0], [-1.7e308, 1.7e308], [5e-324]])
def test_an_exact_result_of_any_range(values):
    array = np.array(values)
    page = Page(replace(REPORT, comparison=compare(0, array, array, held_out=False, seed=0)).to_html())
    assert "The result is exact" in page.text
    assert page.has_sound_numbers


def test_ticks_are_round_numbers_in_their_places():
    assert LinearAxis(0, 10).ticks == [(0, "0"), (0.2, "2"), (0.4, "4"), (0.6, "6"), (0.8, "8"), (1, "10")]
    axis = ErrorAxis.around([0, 2e-4, 5e-3, math.inf])
    assert [label for _, label in sorted(axis.ticks)] == ["0", "1e-04", "1e-03", "1e-02", "∞"]
    assert (axis(1e-3), "1e-03") in axis.ticks


def test_importing_motune_leaves_the_page_for_later():
    code = "import sys, motune; sys.exit('jinja2' in sys.modules or 'pygraphviz' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
