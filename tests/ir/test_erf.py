import math

import numpy as np

from motune.ir.ops.erf import erf


def test_float32_is_within_a_unit_in_the_last_place():
    x = np.concatenate([np.linspace(-5, 5, 30_001), np.geomspace(1e-44, 1e38, 999)]).astype(np.float32)
    x = x.reshape(-1, 2).T
    np.testing.assert_array_max_ulp(erf(x), np.vectorize(math.erf)(x).astype(np.float32), 1)


def test_special_values_and_shapes():
    result = erf(np.array([-0.0, np.inf, -np.inf, np.nan], np.float32))
    np.testing.assert_array_equal(result, [0, 1, -1, np.nan])
    assert np.signbit(result[0])
    assert erf(np.zeros((0, 3), np.float32)).shape == (0, 3)
    assert erf(np.array(0.5, np.float32)).shape == ()
    assert erf(np.array(0.5)) == math.erf(0.5)
