"""Implements the `host_call` operator: which NumPy and SciPy functions a graph may call, and how a call is encoded.

A graph can come from an untrusted file, so it may name only functions on a fixed list, which have no side effects. They
receive only numbers, strings and private copies of the operands, so they cannot run other code or corrupt data.

A call's arguments are JSON, such as `[[{"operand": 0}], {"axis": 1}]`: a list of the positional arguments, and an
object of the keyword arguments. `{"operand": n}` stands for operand n, `{"number": n}` for operand n as a Python
number, and a list for a tuple.
"""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from motune.errors import BadValueError, BranchError, IRError, LinAlgError, OutOfRangeError
from motune.ir.types import Array, TensorType

ErrorMode = Literal["ignore", "warn"]

_FOURIER = "fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft rfft2 rfftn"
_NAMES = {
    "numpy": """
        argpartition argsort convolve corrcoef correlate cross digitize gradient histogram i0 interp isin lexsort
        median nanargmax nanargmin nancumprod nancumsum nanmax nanmean nanmedian nanmin nanpercentile nanprod
        nanquantile nanstd nansum nanvar partition percentile polyfit polyval quantile searchsorted sinc sort
        trapezoid unwrap vander
    """,
    "numpy.linalg": """
        cond det eig eigh eigvals eigvalsh lstsq matrix_norm matrix_rank norm pinv qr slogdet svd svdvals tensorinv
        tensorsolve
    """,
    "numpy.fft": _FOURIER,
    "scipy.fft": f"{_FOURIER} dct dctn dst dstn idct idctn idst idstn",
    "scipy.linalg": """
        block_diag cho_solve_banded cholesky_banded circulant cosm eigh eigh_tridiagonal eigvalsh expm expm_frechet
        fractional_matrix_power hankel hessenberg khatri_rao ldl logm lstsq lu null_space orth orthogonal_procrustes
        pinv pinvh polar qr rq schur signm sinm solve_banded solve_continuous_are solve_continuous_lyapunov
        solve_discrete_are solve_discrete_lyapunov solve_sylvester solve_toeplitz solveh_banded sqrtm subspace_angles
        svd svdvals toeplitz det lu_factor lu_solve solve solve_triangular
    """,
    "scipy.ndimage": "convolve correlate gaussian_filter gaussian_filter1d laplace median_filter uniform_filter",
    "scipy.signal": "convolve convolve2d correlate correlate2d fftconvolve lfilter",
    "scipy.spatial.distance": "cdist pdist squareform",
    "scipy.special": """
        beta betainc betaln binom boxcox ellipe ellipk entr erfc erfcinv erfcx erfinv exp1 expi exprel gamma gammainc
        gammaincc gammaln huber i0 i0e i1 i1e iv ive j0 j1 jv k0 k1 kl_div kv kve log_expit log_ndtr logit
        ndtr ndtri polygamma psi rel_entr xlog1py xlogy y0 y1 yv zeta
    """,
    "scipy.stats": "rankdata",
}
FUNCTIONS = frozenset(f"{module}.{name}" for module, names in _NAMES.items() for name in names.split())

#: The functions whose result types depend on the data: a shape can depend on a matrix's rank, and a dtype on whether a
#: root is complex. If such a function returns other types than the graph declares, the call raises `BranchError`, the
#: error for a data-dependent path that was not traced.
BRANCHING = frozenset(
    [f"numpy.linalg.{name}" for name in ("eig", "eigvals", "lstsq")]
    + [f"scipy.linalg.{name}" for name in ("fractional_matrix_power", "logm", "lstsq", "null_space", "orth")]
    + [f"scipy.linalg.{name}" for name in ("signm", "sqrtm")]
)

#: From NumPy 2.5 on, these functions always return complex results. Earlier versions return real results if the
#: eigenvalues are real. `run` converts the results, so that a graph works under both.
_EIGEN = frozenset(["numpy.linalg.eig", "numpy.linalg.eigvals"])


@functools.lru_cache(256)
def verify(function: str, arguments: str, operands: int) -> None:
    """Raises `IRError` unless the function is on the list and `arguments` is a valid call on this many operands."""
    if function not in FUNCTIONS:
        raise IRError(f"{function[:80]!r} is not a function that a graph may call")
    _decode(arguments, [np.zeros(())] * operands)


def call(function: str, arguments: str, operands: Sequence[Array], mode: ErrorMode = "ignore") -> Any:
    """Calls the function, with `mode` for NumPy's floating-point errors. The function may write to the operands."""
    module, _, name = function.rpartition(".")
    args, kwargs = _decode(arguments, operands)
    with np.errstate(all=mode):
        return getattr(importlib.import_module(module), name)(*args, **kwargs)


def flatten(value: Any) -> list[Any]:
    """Returns the arrays and numbers in a function's return value as a flat list, without any None."""
    if isinstance(value, tuple | list):
        return [leaf for item in value for leaf in flatten(item)]
    return [] if value is None else [value]


def run(
    function: str, arguments: str, operands: Sequence[Array], returns: Sequence[TensorType], mode: ErrorMode = "ignore"
) -> list[Array]:
    """Calls the function on copies of the operands, and returns its results, which must have the types in `returns`.

    The function's exceptions are translated to motune's own.
    """
    try:
        value = call(function, arguments, [np.array(operand) for operand in operands], mode)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{function}: {error}") from None
    except ValueError as error:
        raise BadValueError(f"{function}: {error}") from None
    except IndexError as error:
        raise OutOfRangeError(f"{function}: {error}") from None
    except ImportError:
        raise IRError(f"this program calls {function}; run pip install scipy") from None
    except (TypeError, AttributeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise IRError(f"{function} does not take the arguments {arguments[:80]}: {error}") from None

    results = [np.asarray(result) for result in flatten(value)]
    if function in _EIGEN:
        # Make a result complex if the graph declares that. Otherwise make it real, if all its imaginary parts are 0.
        pairs = zip(results, returns, strict=False)
        results = [
            x.astype(type.dtype) if type.dtype.kind == "c" else x if x.imag.any() else x.real for x, type in pairs
        ]
    if [(x.dtype, x.shape) for x in results] != [(type.dtype, type.shape) for type in returns]:
        got = ", ".join(f"{x.dtype}{list(x.shape)}" for x in results)
        cause = f"{function} returns {got}, and the program was compiled for {', '.join(map(str, returns))}"
        raise BranchError(cause) if function in BRANCHING else IRError(cause)
    return results


#: Parsing is cached, since a loop may make the same call thousands of times.
_parsed = functools.lru_cache(256)(json.loads)


def _decode(arguments: str, operands: Sequence[Array]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Returns the positional and keyword arguments that the JSON encodes, with the operands filled in."""

    def restored(value: Any) -> Any:
        match value:
            case {"operand": int(index)} if index >= 0:
                return operands[index]
            case {"number": int(index)} if index >= 0:
                return operands[index].item()
            case dict():
                raise ValueError
        return tuple(map(restored, value)) if isinstance(value, list) else value

    try:
        args, kwargs = _parsed(arguments)
        return [restored(value) for value in args], {name: restored(value) for name, value in kwargs.items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise IRError(f"{arguments[:80]!r} does not spell a call on {len(operands)} operands") from None
