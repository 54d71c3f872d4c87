"""Tracing rules for complex operands: which of the ordinary rules apply unchanged, and replacements for the rest.

A rule records a NumPy call as IR operators. The tracer looks it up with `complex_rule` when any operand is complex. A
`Tensor` is a traced array as the user's code sees it, and `.read()` gives its contents as a `Value` of the graph.
`compute` records a ufunc.

A complex linear system is solved as a real system of twice the size, in which each entry x + iy is the block
`[[x, −y], [y, x]]`. This *embedding* preserves products, turns conjugate transposes into transposes, and keeps a
Cholesky factor triangular. So the real solvers, and the tuning of their matrix products, work unchanged.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from motune.frontends import complex_functions
from motune.frontends.decompositions import concatenate
from motune.frontends.numpy.indirect import Component
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules import contractions, linalg, linalg_scipy, norms, products, reductions
from motune.frontends.numpy.rules.elementwise import compute
from motune.frontends.numpy.rules.factorisations import compare_indices
from motune.frontends.numpy.rules.host import call_host
from motune.frontends.numpy.rules.operands import as_tensor, deliver, read_as
from motune.frontends.numpy.rules.systems import identity, new_array, require_square
from motune.frontends.numpy.rules.table import RULES, Rule, attribute, public_name, rule, rule_for
from motune.frontends.numpy.tensor import Tensor
from motune.ir.builder import Value, replaced, where
from motune.ir.ops import IMAGINARY, REAL
from motune.ir.sizes import Span
from motune.ir.types import DTYPES, DType

#: The modules whose rules apply to complex operands unchanged. Those rules only move, add or multiply elements, or else
#: have formulas for complex dtypes.
_COMPLEX_SAFE_MODULES = (
    "complex",
    "contractions",
    "creation",
    "elementwise",
    "indexing",
    "joining",
    "numbers",
    "picking",
    "products",
    "shapes",
    "truth",
)
#: The functions in other modules whose rules also apply unchanged.
_COMPLEX_SAFE_FUNCTIONS = (
    *(np.sum, np.ndarray.sum, np.add.reduce, np.mean, np.ndarray.mean, np.cumsum, np.ndarray.cumsum, np.diff),
    *(np.any, np.ndarray.any, np.all, np.ndarray.all, np.allclose, np.array_equal, np.count_nonzero),
    *(complex, np.ndarray.item, np.complex64, np.complex128),
)
#: The rules that replace the ordinary rules when an operand is complex. The key is the NumPy function, or the full name
#: of a SciPy function.
_COMPLEX_RULES: dict[Any, Rule] = {}


def complex_rule(function: Any) -> Rule | None:
    """Returns the rule for a call of `function` with a complex operand, or None if there is none."""
    if replacement := _COMPLEX_RULES.get(function) or _COMPLEX_RULES.get(public_name(function)):
        return replacement
    # `np.nan_to_num` is in a safe module, but its rule would leave a complex array unchanged.
    if function is np.nan_to_num or (found := rule_for(function)) is None:
        return None
    # The name of the module that defines the rule. `.func` unwraps a `functools.partial`.
    module = getattr(found.function, "func", found.function).__module__.rpartition(".")[2]
    return found if module in _COMPLEX_SAFE_MODULES or function in _COMPLEX_SAFE_FUNCTIONS else None


def _for_complex(*functions: Any) -> Callable[[Callable[..., Any]], None]:
    """Returns a decorator that registers a complex-only rule, whose first argument is converted to a `Tensor`."""
    return lambda function: _COMPLEX_RULES.update(dict.fromkeys(functions, Rule(function, False, False)))


@rule(np.real, attribute("real"), takes_recorder=True)
def real(r: Recorder, a: Any) -> Tensor:
    """Traces `np.real`. For a complex array it returns a view, so that `z.real[...] = x` writes to `z`."""
    z = a if isinstance(a, Tensor) else as_tensor(r, a)
    return z.view(Component(REAL)) if z.dtype.kind == "c" else z


@rule(np.imag, attribute("imag"))
def imag(a: Tensor) -> Tensor:
    if a.dtype.kind == "c":
        return a.view(Component(IMAGINARY))
    return Tensor.fresh(a.read().imag, form=a.form)


@rule(np.ndarray.conj, np.ndarray.conjugate)
def conj(a: Tensor) -> Tensor:
    return compute(np.conjugate, a) if a.dtype.kind == "c" else a


@rule(np.angle)
def angle(z: Tensor, deg: bool = False) -> Tensor:
    value = complex_functions.angle(read_as(z.recorder, z, z.dtype if z.dtype.kind in "fc" else DTYPES["f64"]))
    return Tensor.fresh((value * (180 / np.pi) if deg else value), [z])


# These products conjugate their first operand, and then use the ordinary rule.
_for_complex(np.vdot)(lambda a, b: products.vdot(conj(a), b))
_for_complex(np.vecdot, np.linalg.vecdot)(lambda a, b, **options: contractions.vecdot(conj(a), b, **options))
if hasattr(np, "vecmat"):
    _for_complex(np.vecmat)(lambda a, b, **options: RULES[np.vecmat].function(conj(a), b, **options))
_for_complex(np.linalg.vector_norm)(lambda a, **options: norms.vector_norm(compute(np.absolute, a), **options))
_for_complex(np.linalg.matrix_norm)(lambda a, keepdims=False, ord="fro": _norm(a, ord, (-2, -1), keepdims))


def _norm(a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    """Traces `np.linalg.norm` of a complex array. A norm that needs singular values is a run-time call of NumPy."""
    is_of_matrices = (a.rank if axis is None else np.size(axis)) == 2
    if is_of_matrices and ord in (2, -2, "nuc"):
        return call_host("numpy.linalg.norm", a.recorder, a, ord, axis, keepdims)
    if ord is not None:
        return norms.norm(compute(np.absolute, a), ord, axis, keepdims)
    # The default norm sums the squares of both parts, and so needs no square root for each element.
    squares = compute(np.add, *(compute(np.square, part) for part in (real(a.recorder, a), imag(a))))
    return compute(np.sqrt, reductions.fold(np.add, squares, axis, keepdims=keepdims))


def _variance_or_std(
    take_root: bool, a: Tensor, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Tensor:
    """Traces `np.var`, or with `take_root` `np.std`, by adding the variances of the real and the imaginary part."""
    if dtype is not None:
        raise Untraceable("the variance of a complex array cannot be traced with dtype=; convert the array first")
    parts = real(a.recorder, a), imag(a)
    # Each part's variance is taken with no root, no `dtype` and no `out`.
    total = compute(np.add, *(reductions.variance_or_std(False, x, axis, None, None, *args, **options) for x in parts))
    result = compute(np.sqrt, total) if take_root else total
    return result if out is None else deliver(result.read(), out)


_for_complex(np.linalg.norm)(_norm)
_for_complex(np.var, np.ndarray.var)(functools.partial(_variance_or_std, False))
_for_complex(np.std, np.ndarray.std)(functools.partial(_variance_or_std, True))


def _interleaved(first: Value, second: Value, axis: int) -> Value:
    """Returns an array twice as long on `axis`, with `first` at the even indices and `second` at the odd ones."""
    axis = first.axis(axis)
    both = concatenate([x.unsqueeze(axis + 1) for x in (first, second)], axis + 1)
    return both.reshape(replaced(first.shape, axis, 2 * first.shape[axis]))


def _as_real_matrix(a: Tensor, dtype: DType, is_hermitian: bool = False) -> Tensor:
    """Returns the real 2n×2n embedding of a complex n×n matrix.

    With `is_hermitian`, which is for a Hermitian matrix or its Cholesky factor, the diagonal's imaginary part is taken
    to be zero, since LAPACK does not read that part.
    """
    r, z = a.recorder, read_as(a.recorder, require_square(a), dtype)
    x, y = z.real, where(compare_indices(r, "equal", z.shape[-1]), 0, z.imag) if is_hermitian else z.imag
    return new_array(_interleaved(_interleaved(x, -y, -1), _interleaved(y, x, -1), -2))


def _as_real_columns(b: Tensor, dtype: DType) -> Tensor:
    """Returns a complex right-hand side as a real array, whose rows alternate between real and imaginary parts."""
    z = read_as(b.recorder, b, dtype)
    return new_array(_interleaved(z.real, z.imag, -min(z.rank, 2)))


def _as_complex(solved: Tensor, axis: int, is_matrix: bool = False) -> Tensor:
    """Returns the complex array whose real and imaginary parts alternate along `axis` of a real result.

    With `is_matrix`, the result is an embedded matrix, and only the first column of each 2×2 block is read.
    """
    x = solved.read()
    x = x.sliced(-1, Span.between(0, x.shape[-1], 2)) if is_matrix else x
    first, second = (x.sliced(axis, Span.between(start, x.shape[axis], 2)) for start in range(2))
    return new_array(first.plus_i(second))


def _complex_dtype(*operands: Tensor) -> DType:
    return np.result_type(np.complex64, *(x.dtype for x in operands))


def _solve(solver: Callable[..., Tensor], a: Tensor, b: Any, is_hermitian: bool = False) -> Tensor:
    """Solves a complex system by applying a real `solver` to its embedding."""
    b = as_tensor(a.recorder, b)
    x = solver(_as_real_matrix(a, _complex_dtype(a, b), is_hermitian), _as_real_columns(b, _complex_dtype(a, b)))
    return _as_complex(x, -min(b.rank, 2))


def _inv(a: Tensor) -> Tensor:
    return _solve(functools.partial(linalg.solve, a.recorder), a, identity(a, a.dtype))


def _cholesky(factorise: Callable[[Tensor], Tensor], a: Tensor) -> Tensor:
    """Returns the Cholesky factor of a Hermitian matrix, by applying a real `factorise` to its embedding."""
    return _as_complex(factorise(_as_real_matrix(a, _complex_dtype(a), is_hermitian=True)), -2, is_matrix=True)


def _scipy_solve(a: Tensor, b: Any, *, assume_a: str | None = None, transposed: bool = False, **options: Any) -> Any:
    """Traces `scipy.linalg.solve` for a general or Hermitian complex matrix.

    Any other structure, or `transposed`, becomes a run-time call of SciPy: the embedding of a symmetric or triangular
    complex matrix is not itself symmetric or triangular.
    """
    is_hermitian = assume_a in ("her", "hermitian", "pos", "positive definite")
    if transposed or not (is_hermitian or assume_a in (None, "gen", "general")):
        return call_host("scipy.linalg.solve", a.recorder, a, b, assume_a=assume_a, transposed=transposed, **options)
    return _solve(functools.partial(linalg_scipy.solve, a.recorder, assume_a=assume_a, **options), a, b, is_hermitian)


def _cho_factor(a: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Any]:
    """Traces `scipy.linalg.cho_factor` through the embedding, and returns the factor and SciPy's `lower` flag."""
    factor, flag = linalg_scipy.cho_factor(a.recorder, _as_real_matrix(a, _complex_dtype(a), True), *args, **options)
    return _as_complex(factor, -2, is_matrix=True), flag


def _cho_solve(r: Recorder, c_and_lower: Any, b: Any, **options: Any) -> Tensor:
    """Traces `scipy.linalg.cho_solve`, by a real solve with the embedding of the complex Cholesky factor."""

    def solver(factor: Tensor, columns: Tensor) -> Tensor:
        return linalg_scipy.cho_solve(r, (factor, c_and_lower[1]), columns, **options)

    return _solve(solver, as_tensor(r, c_and_lower[0]), b, is_hermitian=True)


_for_complex(np.linalg.solve)(lambda a, b: _solve(functools.partial(linalg.solve, a.recorder), a, b))
_for_complex(np.linalg.inv, "scipy.linalg.inv")(_inv)
_for_complex(np.linalg.matrix_power)(lambda a, n: contractions.matrix_power(_inv(a) if n < 0 else a, abs(n)))
_for_complex(np.linalg.cholesky)(lambda a, **options: _cholesky(functools.partial(linalg.cholesky, **options), a))
_for_complex("scipy.linalg.cholesky")(
    lambda a, *x, **y: _cholesky(lambda real: linalg_scipy.cholesky(a.recorder, real, *x, **y), a)
)
_for_complex("scipy.linalg.solve")(_scipy_solve)
_for_complex("scipy.linalg.cho_factor")(_cho_factor)
# The first argument is a tuple, which `_for_complex` would convert to a `Tensor`.
_COMPLEX_RULES["scipy.linalg.cho_solve"] = Rule(_cho_solve, takes_recorder=True, on_static=False)
