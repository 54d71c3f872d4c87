import math

import pytest

from motune.backends.llvm.values import F32, I32, constant


@pytest.mark.parametrize("lanes", [0, 1, 4])
def test_constants_that_python_calls_equal_stay_apart(lanes):
    pairs = [(0.0, F32), (-0.0, F32), (0, I32), (math.nan, F32), (-math.nan, F32)]
    assert len({str(constant(None, number, dtype, lanes).llvm) for number, dtype in pairs}) == len(pairs)
