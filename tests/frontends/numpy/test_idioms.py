"""NumPy as people write it, from the source to native code."""

import math

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf, softmax

from tests.frontends.harness import assert_compiles, assert_traces, normal

NAMES = {"np": np, "math": math, "scipy": scipy, "erf": erf, "softmax": softmax, "W": normal(5, 4)}
NAMES["sliding_window_view"] = sliding_window_view
ODD = [[1, np.nan, -np.inf, np.nan], [np.inf, 2, np.inf, 0], [-np.inf, -np.inf, -np.inf, -np.inf]]


def arguments(seed):
    ids = np.random.default_rng(seed).integers(-3, 3, (2, 3), np.int32)
    arrays = normal(3, 4, dtype=np.float32, seed=seed), normal(2, 3, 4, seed=seed), normal(4, 4, seed=seed)
    return *arrays, np.array(ODD), ids, np.int64(1 + seed), 1.5 + seed


def function_of(body):
    namespace = dict(NAMES)
    exec(f"def f(a, b, m, odd, ids, k, s):\n    {body}", namespace)
    return namespace["f"]


def cases(text):
    """One to a line. An indented line continues the one before it."""
    return text.strip().replace("\n    ", " ").splitlines()


EXPRESSIONS = cases("""
np.einsum("ij,kj->ik", a, a), np.einsum("ij,jk", a, m), np.einsum("ij,jk->ki", a, m), np.einsum("Ba,aA", a, m)
np.einsum("...j,jk", b, m), np.einsum("bij,bkj->bik", b, b),
    np.einsum("i...,i...->...", a, a), np.einsum("bij,ij->b", b, a)
np.einsum("ii", m), np.einsum("ii->i", m), np.einsum("ij->", a), np.einsum("bij->jb", b), np.einsum("ii,ij->j", m, m)
np.einsum("i,j", a[0], m[0]), np.einsum("ij,ij->ij", a, a[:1]), np.einsum("ij,jk", a[:, :1], m), np.einsum(",ij", s, a)
np.einsum("ij,jk,kl,l", a, m, m, m[0], optimize=True), np.einsum(a, [0, 1], m, [1, 2], [2, 0]), np.einsum(b, [..., 1])
np.einsum("ij,kj", ids, ids), np.einsum("ij,kj", a > 0, a > 1), np.einsum("ij,jk", a, m, out=np.empty((3, 4))),
    np.einsum("ij,kj", a[:, :0], a[:, :0])
np.tensordot(b, a), np.tensordot(b, m, 1), np.tensordot(b, b, ([2, 0], [2, 0])),
    np.tensordot(a, a), np.tensordot(a, m, 0)
np.inner(a, b), np.inner(a[0], a[1]), np.inner(a, 2), np.vecdot(a, b),
    np.vecdot(a, a, axis=0)
np.matvec(b, a[0]), np.vecmat(a, m)
np.linalg.multi_dot([a, m, m.T]), np.linalg.multi_dot([m[0], m, m[1]]),
    np.kron(a, m), np.kron(a[0], b), np.kron(np.eye(2), a)
[np.linalg.matrix_power(m / 4 + 3 * np.eye(4), n) for n in (0, 1, 2, 5, -3)], np.linalg.matrix_power(ids[:, :2], 3)
np.cov(a), np.cov(a, rowvar=False, bias=True), np.cov(a[0], a[1], ddof=0),
    np.cov(a[0]), np.corrcoef(a), np.corrcoef(a.T, m, False)
a[ids], W[ids], a[:, ids], b[:, ids, 1:], b[0, :, ids], b[:, 0, ids],
    b[[1, 0], ..., [0, -1]], b[:, [0], None, [1]], a[[]]
a[np.arange(3), ids[0]], a[np.ix_(ids[0], ids[1])], a[np.ix_([0, 2], [1])],
    np.eye(3)[ids], a[a[:, 0].argmax()], a[np.array(1)]
a[np.array([True, False, True])], b[:, np.eye(3, 4, dtype=bool)],
    m[np.triu_indices_from(m, 1)], a[[k, 0]], b[k - 1, :, ids]
np.take(a, ids), a.take(ids, 1), np.take(W, 9 * ids, 0, mode="wrap"),
    a.take(9 * ids, mode="clip"), np.take_along_axis(a[:2], ids, 1)
a[k], a[-k, k], W[k], np.eye(4)[k], a[:, k : k + 2], m[k - 1 : k + 1, 2 * (k - 1) : 2 * k],
    m[k + 1 : k - 1 : -1], m[-k - 2 : -k], a[int(k)]
a[a > 0].sum(), np.mean(a[a > 0] ** 2), a[a > 0].max(), np.min(-a[a > 0]), b[b > 0].std(ddof=1),
    a[a[:, 0] > -9].mean(axis=0), (ids[ids > 9] > 0).all()
a.sum(where=a > 0), a.max(1, initial=0), np.min(a, where=a > 0, initial=9),
    a.mean(0, where=a > -9), np.nansum(odd, 0), np.nanmean(odd[:, 1])
np.nanmax(odd, 1), np.nanmin(odd[:1], 0), np.nanmax(ids), np.broadcast_arrays(a, s, m[0]),
    sliding_window_view(b, (2, 3), (2, 1)), sliding_window_view(m, (2, 2)).reshape(9, 4)
np.triu(a), np.tril(b, -1), np.triu(a[0], 1), np.tril(odd), np.diag(m),
    np.diag(a, -1), np.diag(a[0], 2), np.diagflat(ids, -1)
b.diagonal(1, 2, 0), np.diagonal(a, 9), np.trace(m), b.trace(0, 1, 2), np.trace(ids),
    a.flat[5], a.T.flat[::5], a.flat[ids], sum(ids.flat)
np.array_split(a, 3, 1), np.hsplit(a, 2), np.vsplit(m, [1]), np.unstack(b, axis=1),
    np.flipud(a), np.fliplr(a), np.delete(a, 1, 1)
np.block([[m, a.T], [a, np.eye(3)]]), np.block([s, a[0]]), np.column_stack([a, a[:, 0]]),
    np.dstack([a, a]), np.append(a, s)
np.repeat(a, 2), a.repeat([1, 0, 2], 0), np.repeat(b, 2, 1), np.tile(a, 2),
    np.tile(a[0], (2, 2)), np.meshgrid(a[0], m[:3, 0])
np.roll(a, 5), np.roll(b, (1, -1), (0, 2)), np.pad(a, 1), np.pad(a, ((0, 1), (2, 0)), constant_values=(s, 2))
[np.pad(a, ((1, 0), (2, 7)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
a.argmax(), np.argmin(b, 1, keepdims=True), odd.argmax(1), odd.argmin(1),
    np.argmin(odd), ids.argmax(0), (a > 0).argmax(1)
a.cumsum(), np.cumsum(b, 1), np.cumprod(ids, -1), (a > 0).cumsum(0),
    np.maximum.accumulate(odd, 1), np.subtract.outer(a, m[0])
np.diff(a), np.diff(b, 2, 1), np.diff(a > 0), np.diff(a, prepend=0), np.ptp(a, 0),
    np.count_nonzero(ids), np.count_nonzero(ids, 1)
np.average(a), np.average(b, 2, abs(m[0])), np.average(ids, weights=ids**2 + 1),
    np.nan_to_num(odd), np.nan_to_num(odd, nan=s, posinf=1)
np.isclose(a, a + 1e-5), np.isclose(odd, odd, equal_nan=True), np.isclose(odd, 1),
    np.allclose(a, a), np.array_equal(a, -a), np.array_equal(a, m)
softmax(a, -1), scipy.special.softmax(b), scipy.special.log_softmax(a, axis=0), softmax(ids, 1), softmax(odd, 1)
scipy.special.logsumexp(b, (0, 2), keepdims=True), scipy.special.logsumexp(odd, 1),
    scipy.special.logsumexp(a), scipy.special.log_softmax(odd, 1)
erf(a), erf(ids), erf(s), scipy.special.expit(40 * b), scipy.special.expit(odd), scipy.special.log_expit(a)
a * math.sqrt(s), math.exp(a[0, 0]), math.log(s, 3), math.atan2(s, k), math.isfinite(odd[0, 1]),
    math.sqrt(odd[1, 0]), math.sqrt(4) * math.pi
a * float(m.sum()), m[:1, :1].item(), k.item(), (a > 0).any().item(), int(k),
    np.float32(s), np.float32(m), np.int32(a), float("2")
isinstance(s, float), type(1.0) is float, a.dtype.type is np.float32,
    a.astype(float), np.zeros(2, int), np.finfo(np.float32).eps
""")

STATEMENTS = cases("""
m[np.diag_indices(4)] += s; a[ids[0]] = m[:3]; b[:, :, ids[1]] *= 2; b[0, :, [1, 1]] = a[:, :2].T; a[[0, 0]] += 1
np.fill_diagonal(m, 0); np.fill_diagonal(a, [s, 2]); m.flat[::5] += s;
    a.T.flat[1:3] = 7; np.put_along_axis(b[0, :2], ids, s, 1)
d = np.diag(m); np.einsum("ii->i", m)[1:] += s; np.einsum("ij->ji", a)[0] = 1; return d + 0, np.diag(m)
z = np.zeros((4, 4)); z.flat[::5] = 1; z.flat[1] = s; y = np.zeros((2, 3)); y[np.arange(2), ids[:, 0]] = 1; return z, y
a[k] = 0; m[k : k + 2, k] += s; row = b[k - 1]; row *= 2; b[:, 0] = 1; return row + 0, m[k]
z = np.zeros(5); part = z[k : k + 2]; z[2] = 5; before = part + 0; part += 1; z[k] = 3; return z, before
ids[ids == 0] = 7; a[a < 0] *= 2; m[m > 0] = np.sqrt(m[m > 0]) + s; b[:, a > 0] = s; b[b[:, 0, 0] > 0] = a
keep = a > 0; z = np.zeros((3, 4)); z[keep] = s / b[0][keep];
    a[keep[:, 0], 1:] -= m[0, 1:]; m[np.eye(4) > 0] = 0; return z
keep = a > 0; picked = a[keep]; a += 1; keep[0] = False; return picked.sum()
np.divide(s, a, out=b[0], where=a > 0); np.copyto(m, s, where=m < 0); np.nan_to_num(odd, copy=False)
z = np.ndarray((4, 4), m.dtype); runs = sliding_window_view(z, 2, 0); z[:] = m; return runs + 1
import numpy as own; from scipy.special import expit; z = own.zeros((3, 4)); z[1:] = expit(m[2:]); return z
""")


@pytest.mark.filterwarnings("ignore:All-NaN slice")
@pytest.mark.parametrize("body", [*(f"return {expression}" for expression in EXPRESSIONS), *STATEMENTS])
def test_idioms_match_numpy(body):
    if "matvec" in body and not hasattr(np, "matvec"):
        pytest.skip("it came with NumPy 2.2")
    function = function_of(body)
    assert_traces(function, *arguments(0))
    assert assert_compiles(function, *arguments(1), sample=arguments(0)).fallbacks == 0
