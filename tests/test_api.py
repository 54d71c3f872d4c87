import math

import numpy as np
import pytest

import motune

A, B = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)


def two(a, b):
    c = a @ b
    return c @ b


def test_the_public_names():
    assert all(hasattr(motune, name) for name in motune.__all__)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": "1e-3"}, "budget is '1e-3', and must be a number"),
        ({"budget": None}, "budget is None"),
        ({"budget": math.inf}, "must be finite"),
        ({"samples": []}, "samples is empty"),
        ({"samples": A}, r"samples is an array.*\[\(a, b\)"),
        ({"samples": {"a": A, "b": B}}, "must be a list"),
        ({"samples": (A, B)}, r"samples\[0\]"),
        ({"samples": [(A, B), A]}, r"samples\[1\]"),
        ({"holdout": [A]}, r"holdout\[0\]"),
        ({"holdout": 0.25}, "holdout is 0.25"),
        ({"metric": "l2"}, "one of rel, max_abs, cosine, top1"),
        ({"levels": "int8"}, "a list of names"),
        ({"levels": ["int5"]}, "no level 'int5'"),
        ({"pin": ["int8"]}, "a dict from site ids"),
        ({"pin": {"1": "int8"}}, "a dict from site ids"),
        ({"pin": {3: "int8"}}, "the sites are 1 to 2"),
        ({"pin": {1: "fp64"}}, r"site 1 \(.*test_api.py:\d+\) cannot run at fp64"),
        ({"strategy": "greedy"}, "choose from refine, levelized"),
        ({"threads": 0}, "threads is 0"),
        ({"threads": True}, "threads is True"),
        ({"target": "pentium9"}, "pentium9"),
        ({"target": 3}, "target is 3"),
        ({"time_limit": -1}, "time_limit is -1"),
        ({"time_limit": math.nan}, "time_limit is nan"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"program": lambda a, b: (a @ b).sum(), "metric": "top1"}, "last axis of the first output"),
    ],
)
def test_a_bad_option_is_a_clear_error(options, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.tune(**{"program": two, "samples": [(A, B)], "budget": 1e-3, **options})


@pytest.mark.parametrize(
    ("level", "expected"),
    [(None, ["fp32"] * 2), ("int8", ["int8"] * 2), ("fp64", ["fp32"] * 2), ({2: "bf16"}, ["fp32", "bf16"])],
)
def test_compile_takes_levels_and_measures_nothing(level, expected):
    tuned = motune.compile(two, (A, B), level)
    report = tuned.report
    assert [site.level for site in report.sites] == expected
    assert all(site.kernel and site.seconds is site.error is None for site in report.sites)
    assert report.error is report.holdout_error is report.speedup is report.precision_speedup is None
    assert (np.abs(tuned(A, B) - two(A, B)).max() > 1e-3) == (expected != ["fp32"] * 2)


@pytest.mark.parametrize("level", ["int5", {3: "int8"}, {1: "fp64"}, ["int8"]])
def test_compile_refuses_a_level_that_it_cannot_apply(level):
    with pytest.raises(motune.MotuneError, match="level"):
        motune.compile(two, (A, B), level)


def test_a_trace_round_trips_and_tunes_like_the_function(tmp_path):
    graph = motune.trace(two, (A, B))
    assert str(motune.parse(str(graph))) == str(graph) == str(motune.compile(two, (A, B)).graph)
    assert list(motune.related(graph).edges) == [(1, 2)]
    (tmp_path / "two.moir").write_text(str(graph))
    for program in (graph, tmp_path / "two.moir"):
        tuned = motune.tune(program, [(A, B)], 1e-5, threads=1, levels=[])
        np.testing.assert_allclose(tuned(A, B), two(A, B), atol=1e-4)


@pytest.mark.parametrize("function", [motune.parse, motune.related])
def test_parse_and_related_check_their_argument(function):
    with pytest.raises(motune.MotuneError, match="got function"):
        function(two)


def test_five_small_products_are_never_made_slower():
    def five(a, b):
        for _ in range(5):
            a = a @ b
        return a

    report = motune.tune(five, [(A, B)], 0.5, threads=1).report
    (site,) = report.sites
    assert site.seconds <= site.candidates[0].seconds
    assert report.precision_speedup >= 1
    assert report.speedup > 0
