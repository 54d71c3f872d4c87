import io
import math
import re

import numpy as np
import pytest

from motune.commands.process import RunFailure
from motune.commands.reference import Reference, read_results
from motune.commands.text import Text
from motune.errors import ArgumentError
from motune.search.metrics import METRICS, Custom

NAN, INF = math.nan, math.inf


def results(data, match=None):
    return read_results("out", data.encode() if isinstance(data, str) else data, match and re.compile(match))


def error(expected, found, metric="rel"):
    reference = Reference(results(expected), METRICS[metric], ())
    return max(score.error for score in reference.scores(reference.pairs(results(found))))


def saved(function, *arrays, **named):
    function(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def table(rows, delimiter=" ", header=""):
    return saved(lambda file: np.savetxt(file, rows, "%.12e", delimiter, header=header, comments=""))


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("x,y2\n1.5,-2\n+3e2,.25\n", [1.5, -2, 300, 0.25]),
        ("1.0D-3 2.5d+2 1.0Q0 1D-2", [1e-3, 250, 1, 0.01]),
        (" 1.0-100 0.25+101", [1e-100, 0.25e101]),
        ("1.0E+00-2.0E+00-0.125-0.250", [1, -2, -0.125, -0.25]),
        ("nan NaN -nan inf -Inf +Infinity info nano", [NAN, NAN, NAN, INF, -INF, INF]),
        ("float64 L2 x86_64 utf-8 v1.2.3 1.2.3 2nd 0x1F a1.dat 3d4f", []),
        ("residual=1.5e-3, took 2.5ms (12.5%); done in 3.", [1.5e-3, 2.5, 12.5, 3]),
        ("(1.5,-2.5) 1.5-2.5i", [1.5, -2.5, 1.5, -2.5]),
        ('a;b\r\n1,5;-0,25\r\n"2,5","1e3"\r\n', [1.5, -0.25, 2.5, 1000]),
        ("\x1b[31m\N{MINUS SIGN}1.5\x1b[0m total.....15", [-1.5, 15]),
    ],
)
def test_numbers_are_read_as_programs_print_them(text, numbers):
    np.testing.assert_array_equal(Text.parse(text).values, numbers)


@pytest.mark.parametrize("data", [b"\xef\xbb\xbf1.5\r\n2.5\r\n", b"caf\xe9 1.5\r2.5", b"title\n\n 1.5\t\n\n2.5"])
def test_files_are_read_as_they_are_saved(data):
    assert results(data)["out"].values.tolist() == [1.5, 2.5]


def test_match_picks_lines():
    assert results("time 1.5\nvalue 2.5\n", "^val")["out"].values.tolist() == [2.5]


@pytest.mark.parametrize(
    ("data", "match", "message"),
    [
        ("done\n", None, "no numbers; .*--result"),
        ("1.5\n", "energy", "no numbers on lines that match 'energy'"),
        ("1.5".encode("utf-16"), None, "binary, or in UTF-16"),
        (saved(np.save, np.array([{}])), None, "with no objects"),
        (saved(np.save, np.ones(9))[:-8], None, "cannot read out"),
        (saved(np.savez, name=np.array("text")), None, "no numbers"),
    ],
)
def test_a_result_that_cannot_be_compared_says_why(data, match, message):
    with pytest.raises(RunFailure, match=message):
        results(data, match)


SMALL = np.random.default_rng(0).uniform(1e-6, 2e-6, (20, 30))
INDEX = np.arange(20.0)[:, None]


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: f"n = 1000000 energy = -12345.678 residual = {x[0, 0]:.12e}",
        lambda x: f"-12345.678\n{x[0, 0]:.12e}\n",
        lambda x: b"1000000\n" + table(x[:, 0]),
        lambda x: table(np.hstack([INDEX, x])),
        lambda x: table(np.hstack([INDEX + 1e9 + 0.5, x])),
        lambda x: table(np.hstack([SMALL * 50, x[:, :1]]), ",", ",".join(f"c{i}" for i in range(31))),
        lambda x: table(SMALL * 1e6) + b"errors\n" + table(x),
    ],
)
def test_large_numbers_do_not_hide_the_error_of_small_ones(layout):
    assert error(layout(SMALL), layout(SMALL * 1.01)) == pytest.approx(0.01, rel=1e-3)


def test_a_matrix_has_one_norm_as_it_has_in_an_array():
    changed = SMALL + 1e-9 * np.eye(20, 30)
    arrays = error(saved(np.save, SMALL), saved(np.save, changed))
    assert error(table(SMALL), table(changed)) == pytest.approx(arrays, rel=1e-3)


def test_lines_may_wrap_differently():
    assert error("x 1.5 2.5\n3.5", "x 1.5\n2.5   3.5") == 0


@pytest.mark.parametrize(
    ("expected", "found"),
    [
        ("converged 1.5", "diverged 1.5"),
        ("1.5 2.5", "1.5"),
        ("1.5", "1.5\n2.5"),
        ("1.5 2.5", "1.5 *****"),
        (saved(np.save, np.ones(3)), saved(np.save, np.ones(4))),
        (saved(np.savez, a=np.ones(3)), saved(np.savez, b=np.ones(3))),
        (saved(np.save, np.ones(1)), "1.0"),
    ],
)
def test_other_words_or_counts_cannot_be_compared(expected, found):
    with pytest.raises(RunFailure):
        error(expected, found)


def test_a_new_nan_or_a_changed_label_is_a_large_error():
    assert error("1.5 nan", "1.5 nan") == 0
    assert error("1.5 2.5", "1.5 nan") == INF
    assert error("7\n" * 1000 + "1\n", "7\n" * 1000 + "2\n") == 1


def test_metrics_along_rows_leave_out_an_index_column():
    assert error("100 0.1 0.9\n101 0.8 0.2", "100 0.9 0.1\n101 0.8 0.2", "top1") == 0.5
    assert error("100 0.5 0.0001\n101 0.8 0.2", "100 0.0001 0.5\n101 0.8 0.2", "cosine") > 0.9
    with pytest.raises(ArgumentError, match="runs along rows"):
        error("1.5", "1.5", "top1")


def test_a_function_gets_the_results_by_name():
    metric = Custom(lambda expected, found: abs(found.value["out:a"] - expected.value["out:a"]).max())
    reference = Reference(results(saved(np.savez, a=np.ones(2))), metric, ())
    assert reference.scores(reference.pairs(results(saved(np.savez, a=np.full(2, 3.0)))))[0].error == 2


@pytest.mark.parametrize(
    ("text", "hidden"), [("x 1.00", [5e-3]), ("x 0.5\nx 0.250001", [1.3e-6]), ("x 1.0000D+03", [5e-5]), ("n 12", [])]
)
def test_printed_digits_bound_the_error_that_shows(text, hidden):
    found = [error for error, _ in Reference(results(text), METRICS["rel"], ()).resolutions()]
    assert found == pytest.approx(hidden, rel=0.05)
