"""How the low-bit levels round a constant, and how they are spelled."""

import numpy as np
import pytest

from motune import MotuneError
from motune.levels import LOW_BIT_LEVELS, level_named, seeded
from motune.levels.options import split_outside_braces

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal((70, 1000), np.float32)


def error(found, expected):
    return np.linalg.norm(found - expected.astype(float)) / np.linalg.norm(expected.astype(float))


@pytest.mark.parametrize("level", LOW_BIT_LEVELS.values(), ids=str)
def test_the_nominal_error_is_that_of_normal_data(level):
    x = RANDOM.standard_normal((16, 1000), np.float32)
    assert error(level.product(x, NORMAL), x @ NORMAL.T) == pytest.approx(level.nominal_error, rel=0.15)


@pytest.mark.parametrize("spelling", ["w4", "w4{kernel=lookup}", "w3", "w2", "w1"])
def test_rounding_the_vectors_costs_under_a_percent(spelling):
    level, x = level_named(spelling), RANDOM.standard_normal((16, 1000), np.float32)
    assert error(level.product(x, NORMAL), x @ level.dequantised(NORMAL).T) < 1e-2


def in_groups(bits):
    """As a quantiser leaves them: each group has its own scale and zero point, and need not use every code."""
    codes = np.rint(RANDOM.normal(2**bits / 2, 2**bits / 6, (70, 8, 128))).clip(0, 2**bits - 1)
    scales, zeros = RANDOM.uniform(0.01, 0.1, (70, 8, 1)), RANDOM.integers(0, 2**bits, (70, 8, 1))
    return ((codes - zeros) * scales).reshape(70, -1)[:, :1000]


GRIDS = {
    "binary": (1, np.sign(NORMAL) * 0.0123),
    "a mask": (1, 1.0 * (NORMAL > 2)),
    "ternary": (2, np.rint(NORMAL).clip(-1, 1) * RANDOM.uniform(0.5, 2, (70, 1))),
    "sparse ternary": (2, np.rint(NORMAL / 5)),
    "3-bit groups": (3, in_groups(3)),
    "4-bit groups": (4, in_groups(4)),
}


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_weights_on_a_grid_are_kept_at_its_width_and_above(grid, dtype):
    bits, weights = GRIDS[grid]
    for width in range(bits, 5):
        assert error(level_named(f"w{width}").dequantised(weights.astype(dtype)), weights) < 1e-6


@pytest.mark.parametrize("name", ["w4", "w1", "sr4"])
def test_a_line_keeps_to_itself_at_any_scale(name):
    lines = np.array([NORMAL[0] * 2.0**100, NORMAL[1] * 2.0**-100, 0 * NORMAL[2], NORMAL[3], NORMAL[4]])
    lines[3, 5], lines[4, 5] = np.nan, np.inf
    level = level_named(name)
    with np.errstate(all="ignore"):
        kept = level.dequantised(lines)
    assert max(map(error, kept[:2], lines[:2])) < 1.2 * level.nominal_error
    assert not kept[2].any()
    assert not np.isfinite(kept[3:, 5]).any()


@pytest.mark.parametrize("name", ["sr8", "sr4", "sr2", "sr1"])
def test_a_stochastic_product_is_right_on_average(name):
    level, x, lines = level_named(f"{name}{{indexes=100}}"), NORMAL[:1, :200], NORMAL[1:33, :200]
    results = np.array([level.product(x, lines, "site", index) for index in range(100)])
    assert error(results.mean(axis=0), x @ lines.T) < 0.15 * error(results[0], x @ lines.T)


def test_what_a_rounding_is_drawn_by():
    def misses(spelling="sr1", site="a", index=0, lines=NORMAL):
        return (level_named(spelling).dequantised(lines, site, index) - lines).ravel()

    np.testing.assert_array_equal(misses(), misses("sr1{indexes=2}", lines=np.asfortranarray(NORMAL)))
    for other in (misses(site="b"), misses(index=1), misses("sr1{seed=1}"), misses(lines=NORMAL[::-1])):
        assert abs(np.corrcoef(misses(), other)[0, 1]) < 0.02


def test_options_have_one_spelling():
    assert str(level_named("sr4{ seed=3, indexes = 2 }")) == "sr4{indexes=2,seed=3}"
    assert level_named("sr4{indexes=8}") == level_named("sr4{}") == level_named("sr4")
    assert [seeded(name, 5) for name in ("sr1", "sr1{seed=2}", "w4")] == ["sr1{seed=5}", "sr1{seed=2}", "w4"]
    assert split_outside_braces("a{b=c{d,e},f},g") == ["a{b=c{d,e},f}", "g"]


@pytest.mark.parametrize(
    ("spelling", "message"),
    [
        ("w5", "there is no level 'w5'; choose from fp64, .* w4"),
        ("sr4{indexes=2", "there is no level"),
        ("sr4{indexes=0}", "indexes is '0', and must be from 1 to 1024"),
        ("sr4{seed=-1}", "seed is '-1', and must be from 0"),
        ("w4{indexes=2}", "no option 'indexes'; it takes kernel"),
        ("int8{seed=1}", "it takes none"),
        ("w3{kernel=dot}", "must be lookup"),
    ],
)
def test_a_wrong_spelling_says_what_is_right(spelling, message):
    with pytest.raises(MotuneError, match=message):
        level_named(spelling)
