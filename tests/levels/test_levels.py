import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from motune.errors import ArgumentError
from motune.levels import LEVELS, level_named, levels_for


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([32, 64]).flatmap(
        lambda width: arrays(
            f"float{width}", 256, elements=st.floats(allow_nan=False, allow_infinity=False, width=width)
        )
    )
)
def test_no_integer_sum_can_overflow(block):
    for name in ("int16", "int8"):
        with np.errstate(all="ignore"):
            rounded, _ = LEVELS[name].quantise(block)
        values = rounded.astype(int)
        assert values @ values < 2**31
        assert np.all(np.sign(values) * np.sign(block) >= 0)


@pytest.mark.parametrize("name", ["int16", "fp16", "bf16", "int8r", "int8", "int7r", "int7"])
def test_the_nominal_error_is_that_of_normal_data(name):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(64, 1024)), random.normal(size=(1024, 64))
    error = np.linalg.norm(LEVELS[name].product(a, b) - a @ b) / np.linalg.norm(a @ b)
    assert error == pytest.approx(LEVELS[name].nominal_error, rel=0.1)


def test_a_product_starts_from_its_own_precision():
    assert [level.name for level in levels_for(np.dtype("float32"))] == [
        "fp32",
        "int16",
        "fp16",
        "bf16",
        "int8r",
        "int8",
        "int7r",
        "int7",
    ]
    assert levels_for(np.dtype("float64")) == tuple(LEVELS.values())
    with pytest.raises(ArgumentError, match=r"no level 'int4'.*int8"):
        level_named("int4")


def test_a_rotation_spreads_outliers():
    random = np.random.default_rng(0)
    a, b = random.normal(size=(64, 390)), random.normal(size=(390, 64))
    a[:, 389] *= 30
    plain, rotated = (np.linalg.norm(LEVELS[name].product(a, b) - a @ b) for name in ("int8", "int8r"))
    assert rotated < 0.4 * plain
