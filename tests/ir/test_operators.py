import numpy as np
import pytest

from motune.errors import IRError
from motune.ir.ops.core import Broadcast, Cast, Elementwise, MatMul, Reduce, Reshape, Select, Slice, Transpose, Update
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import DTYPES, TensorType

X = np.arange(6, dtype=np.float32).reshape(2, 3)
EMPTY = X[:0]


def infer(operator, operands):
    return operator.infer(*map(TensorType.of, operands))


@pytest.mark.parametrize(
    ("operator", "operands", "expected"),
    [
        (Elementwise("subtract"), (X, X[0]), [[0, 0, 0], [3, 3, 3]]),
        (Cast(DTYPES["bool"]), (X[0],), [False, True, True]),
        (Select(), (X[0] > 0, X[0], X[1, :1]), [3, 1, 2]),
        (Reduce("add", (0,)), (X,), [[3, 5, 7]]),
        (Reduce("add", (0,)), (np.array([200, 100], np.uint8),), [44]),
        (Reduce("multiply", (0, 1)), (EMPTY,), [[1]]),
        (MatMul(), (X[None], X.T), [[[5, 14], [14, 50]]]),
        (MatMul(level="bf16"), (X, X.T), [[5, 14], [14, 50]]),
        (Reshape((6,)), (X.T,), [0, 3, 1, 4, 2, 5]),
        (Transpose((1, 0)), (X,), [[0, 3], [1, 4], [2, 5]]),
        (Broadcast((2, 2)), (X[:, :1],), [[0, 0], [3, 3]]),
        (Slice((1, 2), (2, 2), (-1, -2)), (X,), [[5, 3], [2, 0]]),
        (Slice((9, 0), (0, 3), (1, 1)), (X,), []),
        (Update((0, 2), (1, -2)), (X, X[1:, :2]), [[4, 1, 3], [3, 4, 5]]),
    ],
)
def test_meanings_and_types_agree(operator, operands, expected):
    result = operator.evaluate(*operands)
    assert result.tolist() == expected
    assert TensorType.of(result) == infer(operator, operands)
    assert X.ravel().tolist() == list(range(6))


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=lambda function: function.name)
def test_no_function_promotes_a_dtype_that_it_takes(function):
    for dtype in DTYPES.values():
        if dtype.kind in function.kinds:
            operator, operands = Elementwise(function.name), [np.ones((), dtype)] * function.ufunc.nin
            with np.errstate(all="ignore"):
                assert TensorType.of(operator.evaluate(*operands)) == infer(operator, operands)


@pytest.mark.parametrize(
    ("operator", "operands", "cause"),
    [
        (Elementwise("add"), (X, X.astype(float)), "differ in dtype"),
        (Elementwise("add"), (X, X.T), "do not broadcast"),
        (Elementwise("exp"), (X.astype(int),), "does not take int64"),
        (Cast(np.dtype(np.float16)), (X,), "not supported"),
        (Select(), (X, X, X), "must be bool"),
        (Reduce("subtract", (0,)), (X,), "takes one of"),
        (Reduce("add", (1, 0)), (X,), "rising axes"),
        (Reduce("maximum", (0,)), (EMPTY,), "has no maximum"),
        (MatMul(), (X, X), "inner extents"),
        (MatMul(), (X, X[0]), "rank 2 or more"),
        (MatMul(level="int8"), (X.astype(int), X.T.astype(int)), "cannot run at level"),
        (Reshape((4,)), (X,), "does not have"),
        (Transpose((0, 0)), (X,), "does not permute"),
        (Broadcast((3,)), (X,), "does not expand"),
        (Slice((0, 1), (2, 3), (1, 1)), (X,), "leave an axis"),
        (Slice((0, 0), (1, 1), (0, 1)), (X,), "step cannot be 0"),
        (Update((1, 0), (1, 1)), (X, X), "leave an axis"),
    ],
)
def test_type_rules_name_what_is_wrong(operator, operands, cause):
    with pytest.raises(IRError, match=cause):
        infer(operator, operands)
