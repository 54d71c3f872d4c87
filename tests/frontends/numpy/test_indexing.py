"""Indices that are known only at run time."""

import math

import numpy as np
import pytest

import motune
from motune.errors import BadValueError, BranchError, OutOfRangeError
from tests.frontends.harness import assert_compiles, assert_refused, normal

TABLE = normal(5, 3)


def embed(ids):
    return TABLE[ids] * 2


@pytest.mark.parametrize("stray", [5, -6, 2**40])
def test_an_index_out_of_range_is_an_error_at_its_line(stray):
    compiled = assert_compiles(embed, np.array([-5, 4]), sample=(np.array([0, 1]),))
    with pytest.raises(OutOfRangeError, match=f"test_indexing.py:{embed.__code__.co_firstlineno + 1}: .*size 5"):
        compiled(np.array([0, stray]))


def test_each_axis_is_checked_on_its_own():
    def put(x, i, j):
        x[i, j] = 1

    x = np.zeros((3, 3))
    compiled = motune.compile(put, (x, np.array([0]), np.array([0])))
    with pytest.raises(IndexError):
        compiled(x, np.array([0]), np.array([4]))
    assert not x.any()


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_is_right_at_every_start(step):
    span = 4 if step > 0 else -4

    def f(x, i):
        x[0] += 1
        x[i : i + span : step] *= 2
        return x[i : i + span : step] + 0

    compiled = motune.compile(f, (np.zeros(10), np.int32(5)))
    starts = range(-13, 14)
    for start in starts:
        ours, theirs = np.arange(10.0), np.arange(10.0)
        np.testing.assert_array_equal(compiled(ours, np.int32(start)), f(theirs, np.int32(start)), strict=True)
        np.testing.assert_array_equal(ours, theirs)
    assert 0 < compiled.fallbacks <= len(starts) - 12


def test_a_loaded_program_names_a_slice_that_is_cut_short(tmp_path):
    motune.compile(lambda x, i: x[i : i + 4] * 2, (np.zeros(6), np.int64(0))).save(tmp_path / "f.motune")
    with pytest.raises(BranchError, match="passes an end"):
        motune.load(tmp_path / "f.motune")(np.zeros(6), np.int64(3))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: x[x > 0].max(), BadValueError),
        (lambda x: math.sqrt(x[0]), BadValueError),
        (lambda x: np.average(x, weights=x + 1), ZeroDivisionError),
    ],
)
def test_what_python_raises_on_a_bad_value_is_raised(function, error):
    compiled = motune.compile(function, (np.ones(2),))
    with pytest.raises(error, match=r"test_indexing\.py:\d+"):
        compiled(-np.ones(2))


def mask_changes(x, i):
    keep = x > 0
    picked = x[keep]
    keep[0] = False
    x[keep] = picked


def through_another_mask(x, i):
    x[x > 0] = x[x > 1]


def from_an_array(x, i):
    x[x > 0] = x[0]


@pytest.mark.parametrize(
    "function",
    [
        *(mask_changes, through_another_mask, from_an_array),
        *(lambda x, i: x[x > 0], lambda x, i: len(x[x > 0]), lambda x, i: x[x > 0].size, lambda x, i: x[x > 0][0]),
        *(lambda x, i: np.zeros_like(x[x > 0]), lambda x, i: x[x > 0] + x[0], lambda x, i: x[:, x[0] > 0]),
        *(lambda x, i: x[x[0] > 0] @ x, lambda x, i: x[i:], lambda x, i: x[i : 2 * i]),
    ],
)
def test_a_length_that_depends_on_the_data_is_refused(function):
    assert_refused(function, normal(3, 3), np.int64(1), match="depends on the (arguments' )?data")
