import copy
import itertools
import operator

import numpy as np
import pytest

from motune.errors import TraceError
from motune.frontends.numpy.rules.table import RULES
from motune.ir.ops.core import Elementwise
from tests.frontends.harness import assert_traces, graph_of, keys_of, normal

UFUNCS = sorted((f for f in RULES if isinstance(f, np.ufunc) and not f.signature), key=operator.attrgetter("__name__"))
FLOATS = [0.0, -0.0, 1.0, -2.5, 0.5, 3.0, np.inf, -np.inf, np.nan]
ARRAYS = [
    np.array(FLOATS, np.float32),
    np.array(FLOATS[::-1], np.float64),
    np.array([0, 1, 2, 3, 5, 7, 1, 2, 4], np.int32),
    np.array([4, 0, 2, 255, 5, 7, 1, 2, 1], np.uint8),
    np.array([1, 0, 1, 1, 0, 0, 1, 0, 1], bool),
]
SCALARS = [2, 1.5, True, np.float32(2), np.int64(3)]


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
def test_ufuncs_promote_as_numpy_does(ufunc):
    pairs = [*itertools.combinations_with_replacement(ARRAYS, 2), *itertools.product(ARRAYS[::2], SCALARS)]
    for operands in [(x,) for x in ARRAYS] if ufunc.nin == 1 else [*pairs, (1.5, ARRAYS[0])]:
        try:
            with np.errstate(all="ignore"):
                dtype = np.asarray(ufunc(*operands)).dtype
        except TypeError:
            dtype = None
        is_integer_only = (
            dtype is not None
            and dtype.kind in "iu"
            and (ufunc is np.reciprocal or (ufunc is np.power and isinstance(operands[1], np.ndarray | np.generic)))
        )
        goes_through_half = ufunc is np.signbit and operands[0].itemsize == 1
        if dtype is None or dtype == np.float16 or is_integer_only or goes_through_half:
            with pytest.raises(TraceError):
                graph_of(ufunc, *operands)
        else:
            assert_traces(ufunc, *operands)


EXPRESSIONS = """
a + b[0] * 2 - 1 / a, -a, +a, abs(a), a // 2, a % 3, 7 % a, 2 ** a, divmod(a, 2)
a > 0, 0 >= a, a == a, (a > 0) & (b[0] < 1) | ~(a < 2) ^ True
a ** 2, a ** 3, a ** -1, a ** -2, a ** 0, a ** 1, a ** 0.5, a ** 2.5, a ** 20, np.power(a, np.float64(2)), i ** 3
a / np.sqrt(64), a * np.float32(2), np.float64(2) * a, np.ones(4) + a, a + [1, 2, 3, 4], i / 2, i * 0.5
a * s, a * (s * 2), a * np.sqrt(s), a * -s ** 2, s / 3, s > 1, (s > 1) + (s > 0), a * (s > 1), i * s, 2 - s
np.dot(s, a), np.where(a > 0, s, a), np.full((2, 2), s), np.clip(a, -s, s), np.asarray(s), np.float32(1) * s
np.add(a, a, dtype=np.float64), np.add(i, 0.5, dtype=np.int32, casting="unsafe")
np.where(a > 0, a, 0), np.where(i, 1, 0.5), np.where(a[0, 0] > 0, 1, 2), np.where(a > 0, i, a)
np.clip(a, -1, 1), a.clip(0), a.clip(max=b[0]), np.clip(i, 0.5, None), np.round(a), a.round(1), np.round(a, -1)
a.astype(np.int32), a.astype(bool), i.astype("f4"), a.sum().astype(float), a.conj(), a.real, np.conj(a)
a @ a.T, a[0] @ a.T, a @ a[0], a[0] @ a[0], b @ a.T, a @ b.mT, b @ a[0], a[0] @ b.mT, b[:, None] @ b.mT
i @ i.T, i @ a.T, (i > 0) @ (i > 1).T, np.ones((2, 3)) @ a, a[:, :0] @ a[:0], np.matmul(a, a.T, dtype="f8")
np.dot(a, a.T), a.dot(b.mT), np.dot(b, b.mT), np.dot(b, a[0]), np.dot(a[0], b.mT), np.dot(2, a), np.vdot(a, a)
np.outer(a, b), np.outer(a[0], [1, 2])
a.sum(), a.sum(0), np.sum(b, axis=(2, 0), keepdims=True), a.sum(dtype="f8"), i.sum(), (a > 0).sum(-1), a.sum(())
a.prod(1), i.prod(), a.max(), np.min(b, 1), i.max(0, keepdims=True), (a > 0).max(), a[:0].sum(0), a.sum().sum()
a.any(), np.all(i, 0), (a > 0).all(1), a[:0].any(0), a[:0].all(), np.add.reduce(b), np.maximum.reduce(a, 1)
a.mean(), i.mean(0), b.mean((0, 1), keepdims=True), a.var(1), a.std(ddof=1), i.std(0), a.var(dtype="f8")
np.linalg.norm(b), np.linalg.norm(a, "fro"), np.linalg.norm(i, axis=1), np.linalg.norm(a, 2, 0, True)
np.linalg.norm(a[0], 1), np.linalg.norm(a, np.inf, axis=1), np.linalg.norm(b, axis=(1, 2)), sum(a), np.sum([a, a])
a.reshape(-1), a.reshape(2, 6), np.reshape(b, (4, -1)), a.reshape(6, 2, order="F"), a.T.reshape(2, 6)
a.ravel(), a.T.ravel(), a.ravel("F"), a.flatten(), a.flatten("F"), a[:1].squeeze(), np.squeeze(b[:1, :1], 1)
np.expand_dims(a, (0, -1)), np.atleast_2d(a[0]), np.atleast_1d(a.sum()), np.broadcast_to(a[0], (2, 4))
a.T, b.transpose(1, 0, 2), b.transpose(), np.transpose(b, [-1, 0, 1]), b.swapaxes(0, 2), np.moveaxis(b, 0, -1)
a[1], a[-1, 2], a[::-1], a[1:, ::-2], a[5:], b[..., 0], b[None, 1, ..., None], a[0, 0, ...], a[np.int64(1)], a[()]
a.sum()[None], a.sum()[...], a.sum().reshape(1), a.sum().T, a.sum().ravel(), a.sum().copy(), np.copy(a.sum())
np.flip(b, 1), np.flip(a), np.split(a, 2, axis=1), np.split(b, [1, 3], -1), list(a), [x for x in a[0]]
len(a), a.shape, a.ndim, a.size, a.dtype, a.nbytes, np.shape(a), np.ndim(s), np.size(a, 1), np.result_type(a, s)
isinstance(a, np.ndarray), isinstance(s, float), np.isscalar(a.sum()), np.isscalar(a), hasattr(a, "toarray")
a.copy(), np.copy(a), copy.copy(a), copy.deepcopy([a]), np.array(a, "f8", ndmin=3), np.ascontiguousarray(a.T)
np.asarray(a) is a, np.asarray(a, np.float64), np.array([a[0], a[1]]), np.array([[s, 1], [0, a[0, 0]]])
np.zeros_like(a), np.ones_like(i, "f4"), np.full_like(a, s), np.full_like(a * 2, 3), np.zeros_like(a, shape=2)
np.concatenate([a, i]), np.concatenate((a, a[:, :0], np.ones((3, 1))), -1), np.concatenate([a, b], None)
np.stack([a, a], 1), np.stack([a.sum(), a.max()]), np.vstack([a, a[0]]), np.hstack([a, a]), np.concatenate(b)
a + np.linalg.inv(np.eye(4) * 2)[[0, 2, 1]], a * np.arange(4)[np.arange(4) % 2], a[int(np.arange(3).sum()) - 1]
""".strip().splitlines()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_expressions_match_numpy(expression):
    function = eval(f"lambda a, b, i, s: ({expression},)", {"np": np, "copy": copy})
    assert_traces(function, normal(3, 4, dtype=np.float32), normal(2, 3, 4), normal(3, 4, dtype=np.int32), 1.5)


def test_small_powers_avoid_pow():
    graph = graph_of(lambda x: x**2 + x**3 + x**0.5 + x**-1, normal(4))
    assert Elementwise("power") not in [op.operator for op in graph.ops]


def test_a_float_argument_stays_an_input():
    graph = graph_of(lambda x, alpha, n: x * alpha * n, normal(4, dtype=np.float32), 0.5, 3)
    assert [str(op.type) for op in (*graph.inputs, *graph.results)] == ["f32[4]", "f64[]", "f32[4]"]


def test_each_spelling_of_a_product_is_one_site():
    graph = graph_of(lambda a, b: (a @ b, np.dot(b, b), a.dot(a[0]), np.outer(a, a)), normal(3, 3), normal(3, 3, 3))
    assert len(set(keys_of(graph))) == len(keys_of(graph)) == 3
