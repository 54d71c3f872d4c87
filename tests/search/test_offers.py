import numpy as np
import pytest

import motune
from motune.backends.cpu import Target
from motune.ir.analysis.sites import sites
from motune.search.decisions import level_decisions

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.standard_normal((64, 64), np.float32)
WIDENED = ("fp16", "bf16", "int8r", "int8")


def offered(target, rows, levels=None):
    graph = motune.trace(lambda x: x @ WEIGHTS, (np.ones((rows, 64), np.float32),))
    return level_decisions(sites(graph), levels, {}, Target.named(target))[0].choices


@pytest.mark.parametrize(
    ("target", "rows", "levels"),
    [
        ("haswell", 256, ("int7r", "int7")),
        ("haswell", 4, (*WIDENED, "int7r", "int7")),
        ("cascadelake", 256, ("int8r", "int8")),
        ("znver4", 256, ("bf16", "int8r", "int8")),
        ("znver4", 4, WIDENED),
        ("neoverse-n1", 256, ("int8r", "int8")),
    ],
)
def test_only_levels_that_can_be_faster_are_offered(target, rows, levels):
    assert offered(target, rows) == ("fp32", "int16", *levels)


def test_a_level_that_the_user_names_is_always_offered():
    assert offered("haswell", 256, ["bf16", "int8"]) == ("fp32", "bf16", "int8")
    assert offered("znver4", 256, ["int7"]) == ("fp32", "int7")


@pytest.mark.usefixtures("steady_times")
@pytest.mark.parametrize(
    "damped",
    [lambda x, y: x + 1e-3 * y, lambda x, y: x + np.tanh(y + 60), lambda x, y: x + (y - y) + 1e-3 * y],
    ids=["factor", "saturation", "cancellation"],
)
def test_a_level_is_ruled_out_by_its_own_error_only_where_that_is_not_damped(damped):
    def program(a, b):
        return damped(a @ b, b @ a)

    samples = [tuple(RANDOM.standard_normal((2, 64, 64), np.float32)) for _ in range(2)]
    first, second = motune.tune(program, samples, 1e-3, levels=["int16", "int8"], threads=1).report.sites
    assert (first.level, second.level) == ("int16", "int8")


@pytest.mark.usefixtures("steady_times")
def test_a_level_that_is_ruled_out_is_not_timed():
    sample = tuple(RANDOM.standard_normal((2, 64, 64), np.float32))
    (site,) = motune.tune(np.matmul, [sample], 1e-3, levels=["int16", "int8"], threads=1).report.sites
    assert [each.seconds is None for each in site.candidates] == [False, False, True]
    assert site.reason == "int8 is over the budget by its own error"
