import json
import random
from dataclasses import replace

import pytest

from motune import MotuneError, Report
from tests.report.examples import MARKUP, REPORT, saying, with_reads
from tests.report.programs import transformer


@pytest.mark.parametrize(
    "report",
    [REPORT, Report("f", "haswell", 2, ()), with_reads([2], [1, 2]), saying(MARKUP), saying("\udcff\0")],
)
def test_a_report_survives_its_json(report):
    loaded = Report.from_json(report.to_json())
    assert loaded == report
    assert loaded.to_html() == report.to_html()


def test_added_keys_are_ignored():
    data = json.loads(REPORT.to_json())
    data["energy"] = data["sites"][0]["energy"] = {"joules": None, "infinite": ["joules"]}
    assert Report.from_json(json.dumps(data)) == REPORT


def test_a_report_of_an_earlier_release_is_shown_without_the_later_fields():
    data = json.loads(transformer().to_json())
    for record in (*data["sites"], *data["attempts"]):
        for key in ("scope", "operators", "bound"):
            record.pop(key, None)
    report = Report.from_json(json.dumps(data))
    assert all("encoder.layer.*" in text for text in (str(report), report.to_html()))


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(MotuneError, match=r"version 2.*upgrade"):
        Report.from_json('{"version": 2}')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        (b"\xff\xff\xff", "decode"),
        (None, "NoneType"),
        ("[]", "object"),
        pytest.param("[" * 100_000, "recursion", id="nested"),
        ('{"version": 1}', "program"),
        (REPORT.to_json().replace('"threads": 1', '"threads": "1"'), r"\$.threads"),
        (REPORT.to_json().replace('"speedup": 1.9', '"speedup": NaN'), "finite"),
        (REPORT.to_json().replace('"speedup": 1.9', '"speedup": 1e999'), "finite"),
        (REPORT.to_json().replace('"id": 1', '"id": 2'), "numbered"),
        (with_reads([7]).to_json(), "no site 7"),
        (replace(REPORT, other_seconds=-1.0).to_json(), "negative"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_malformed_text_is_an_error_with_its_cause(text, cause):
    with pytest.raises(MotuneError, match=cause):
        Report.from_json(text)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def test_whatever_is_read_can_be_shown():
    rng, shown = random.Random(0), 0
    odd = [None, True, 0, -1, 2, 10**400, 2**63, 5e-324, 1.7e308, -1.7e308, "", "error", [], [0], ["error"], {}]
    for _ in range(600):
        data = json.loads(REPORT.to_json())
        holder, key = rng.choice(list(slots(data)))
        holder[key] = rng.choice(odd)
        try:
            report = Report.from_json(json.dumps(data))
        except MotuneError:
            continue
        shown += bool(str(report) and report.to_html() and report.to_json())
    assert 50 < shown < 550
