"""Tracing rules for `np.einsum` and related functions: `tensordot`, `inner`, `multi_dot`, `matrix_power` and `kron`.

A contraction is recorded as pairwise matrix products, in a cheap order that `frontends/contractions.py` chooses. A
*label* is the subscript letter of an axis. Each product is a *site*: a matrix product whose precision the tuner
chooses, under a key that identifies the product from one trace to the next. The key includes the operands' `origins`,
the names of the constants (such as weights) that they come from, so one line of code has a separate site for each
weight. A `Factor` is an operand or a partial product, and its `members` is a bit mask of the operands in it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.errors import IRError
from motune.frontends.contractions import LETTERS, Factor, factors_of, multiplied, parse_subscripts, without
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.elementwise import compute
from motune.frontends.numpy.rules.linalg import inv
from motune.frontends.numpy.rules.operands import as_tensor, deliver, integers, read_as
from motune.frontends.numpy.rules.picking import diagonal
from motune.frontends.numpy.rules.shapes import at_least, expand_dims, moveaxis, transpose
from motune.frontends.numpy.rules.systems import require_square
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value, all_of, where
from motune.ir.ops import BRANCH, MatMul
from motune.ir.types import BOOL, INDEX, DType

#: How many powers of two a reordered product must stay inside the float range. The margin allows for the growth of
#: its sums, and for entries that are much smaller than the largest.
_HEADROOM = 28


def _require_in_range(r: Recorder, factors: Sequence[Factor], groups: Iterable[int]) -> None:
    """Adds a run-time check that multiplying the factors in pairs does not overflow or underflow.

    NumPy would multiply one element of every factor at a time, so its intermediate values have other magnitudes. No
    factor may hold an infinity. Each of `groups` is a bit mask of the factors in one intermediate product, and the
    product of those factors' largest magnitudes must be zero, or far from both overflow and underflow.
    """

    def exponent(x: Value) -> Value:
        """Returns log2 of the largest magnitude in `x`, ignoring NaNs. It is -inf if all elements are zero."""
        return where(x.is_nan, 0, abs(x)).overall("maximum").apply("log2")

    exponents = {x.members: exponent(x.value) for x in factors}
    conditions = [x < math.inf for x in exponents.values()]
    for group in groups:
        total = functools.reduce(operator.add, (x for bit, x in exponents.items() if bit & group))
        conditions.append((abs(total) < np.finfo(total.dtype).maxexp - _HEADROOM) | total.apply("equal", -math.inf))
    cause = "these operands are multiplied in a faster order, which leaves the range of floats on such data"
    r.require(all_of(conditions), BRANCH, f"{cause}; scale them, or write the products in their order")


def _without_repeats(a: Tensor, labels: str) -> tuple[Tensor, str]:
    """Returns a view of `a` in which no label repeats, and its labels. A repeated label selects a diagonal."""
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first, last = labels.index(label), labels.rindex(label)
            if a.shape[first] != a.shape[last]:
                raise ValueError(f"the axes labelled {label!r} of one operand differ in extent")
            a, labels = diagonal(a, 0, first, last), f"{labels[:first]}{labels[first + 1 : last]}{labels[last + 1 :]}"
            labels += label
    return a, labels


def contract(
    operands: Sequence[Tensor],
    subscripts: Sequence[str],
    result: str,
    dtype: DType | None = None,
    is_one_loop: bool = False,
) -> Value:
    """Returns the sum of the operands' products over every label that is not in `result`.

    `subscripts` has the labels of each operand. `is_one_loop` says that NumPy would multiply all the operands in one
    loop, and not in pairs, so that the pairwise products need a range check.
    """
    r, dtype = operands[0].recorder, dtype or np.result_type(*(x.dtype for x in operands))
    views, labels = zip(*map(_without_repeats, operands, subscripts), strict=True)
    # Bools are multiplied and summed as integers, and cast back at the end.
    values = [read_as(r, view, dtype).cast(INDEX if dtype == BOOL else dtype) for view in views]
    try:
        factors = factors_of(values, labels, [x.origins for x in operands])
    except IRError:
        raise ValueError(f"the shapes {', '.join(str(x.shape) for x in operands)} are not aligned") from None
    # The callback gives the site key for the product of two factors.
    product, groups = multiplied(
        factors, result, lambda a, b: r.site_key([a.origins, b.origins], a.members | b.members)
    )
    if is_one_loop and len(factors) > 2 and dtype.kind == "f" and all(x.value.size for x in factors):
        _require_in_range(r, factors, groups)
    return product.summed(result).ordered(result).cast(dtype)


def _subscripts_and_operands(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Returns the subscript string and the operands of an `einsum` call, given in string or in sublist form."""
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]

    def letters(labels: Iterable[Any]) -> str:
        return "".join("..." if label is ... else LETTERS[operator.index(label)] for label in labels)

    # The sublist form is `einsum(a, [0, 1], b, [1, 2], [0, 2])`, where the last list, for the result, is optional.
    result = f"->{letters(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(letters, arguments[1::2])) + result, arguments[:-1:2]


@rule(np.einsum, takes_recorder=True)
def einsum(r: Recorder, *arguments: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Tensor:
    """Traces `np.einsum`. The order of the products is always chosen here, whatever `optimize` says."""
    subscripts, arrays = _subscripts_and_operands(arguments)
    operands = [as_tensor(r, x) for x in arrays]
    terms, result = parse_subscripts(subscripts, [x.shape for x in operands])
    # With one operand and nothing to sum, as in "ij->ji" or "ii->i", NumPy returns a view.
    if len(operands) == 1 and out is None and result and set(result) == set(terms[0]):
        view, labels = _without_repeats(operands[0], terms[0])
        return transpose(view, [labels.index(label) for label in result])
    if dtype is None:
        dtype = np.result_type(*(x.dtype for x in (operands if out is None else [*operands, out])))
    # Without `optimize`, NumPy multiplies all the operands in one loop.
    value = contract(operands, terms, result, np.dtype(dtype), is_one_loop=not optimize)
    return Tensor.unordered(value) if out is None else deliver(value, out)


@rule(np.tensordot, np.linalg.tensordot)
def tensordot(a: Tensor, b: Any, axes: Any = 2) -> Tensor:
    b = as_tensor(a.recorder, b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    a_axes, b_axes = (normalize_axis_tuple(integers(each), x.rank) for each, x in zip(pairs, (a, b), strict=True))
    if [a.shape[i] for i in a_axes] != [b.shape[i] for i in b_axes]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")
    left = LETTERS[: a.rank]
    # A summed axis of `b` takes the label of its partner in `a`, and any other axis gets a new label.
    right = "".join(left[a_axes[b_axes.index(i)]] if i in b_axes else LETTERS[a.rank + i] for i in range(b.rank))
    value = contract([a, b], [left, right], without(left, right) + without(right, left))
    return Tensor.fresh(value, form=Form.ARRAY)


@rule(np.inner)
def inner(a: Tensor, b: Any) -> Tensor:
    b = as_tensor(a.recorder, b)
    if not a.rank or not b.rank:
        return compute(np.multiply, a, b)
    return Tensor.fresh(tensordot(a, b, (-1, -1)).read())


def _batched(subscripts: str, x1: Tensor, x2: Any, out: Any = None) -> Tensor:
    """Contracts two operands by fixed subscripts, for `vecdot`, `matvec` and `vecmat`."""
    operands = [x1, as_tensor(x1.recorder, x2)]
    value = contract(operands, *parse_subscripts(subscripts, [x.shape for x in operands]))
    return Tensor.unordered(value) if out is None else deliver(value, out)


@rule(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Tensor, x2: Any, out: Any = None, *, axis: int = -1) -> Tensor:
    a, b = (moveaxis(x, axis, -1) for x in (x1, as_tensor(x1.recorder, x2)))
    return _batched("...k,...k", a, b, out)


# `np.matvec` and `np.vecmat` exist only from NumPy 2.2 on.
for _name, _subscripts in (("matvec", "...ik,...k"), ("vecmat", "...k,...kj")):
    if hasattr(np, _name):
        rule(getattr(np, _name))(functools.partial(_batched, _subscripts))


@rule(np.linalg.multi_dot, takes_recorder=True)
def multi_dot(r: Recorder, arrays: Any, *, out: Any = None) -> Tensor:
    operands = [as_tensor(r, x) for x in arrays]
    terms = [LETTERS[i : i + 2] for i in range(len(operands))]
    # A vector at either end has only its inner axis.
    terms[0], terms[-1] = terms[0][-operands[0].rank :], terms[-1][: operands[-1].rank]
    return deliver(contract(operands, *parse_subscripts(",".join(terms), [x.shape for x in operands])), out)


@rule(np.linalg.matrix_power)
def matrix_power(a: Tensor, n: int) -> Tensor:
    """Traces `np.linalg.matrix_power` by repeated squaring.

    All the squarings share one site, and the products that combine the squares share another.
    """
    r, n = require_square(a).recorder, operator.index(n)
    if n == 0:
        return Tensor.fresh(r.literal(np.eye(a.shape[-1], dtype=a.dtype)).broadcast(a.shape), [a])
    base = inv(a) if n < 0 else a
    if abs(n) == 1:
        return base
    # The last argument, -1 or -2, gives the two sites different keys.
    squaring, combining = (MatMul(r.site_key([a.origins], -role)) for role in (1, 2))
    squares = [base.read()]
    while len(squares) < n.bit_length():
        squares.append(squares[-1].then(squaring, squares[-1]))
    needed = (square for bit, square in enumerate(squares) if abs(n) >> bit & 1)
    return Tensor.fresh(functools.reduce(lambda x, y: x.then(combining, y), needed), [a] if a.rank > 2 else [])


@rule(np.kron)
def kron(a: Tensor, b: Any) -> Tensor:
    b = as_tensor(a.recorder, b)
    a, b = at_least(b.rank, a), at_least(a.rank, b)
    # For matrices, (m, 1, n, 1) times (1, p, 1, q) broadcasts to (m, p, n, q), which reshapes to (mp, nq).
    outer, inner = expand_dims(a, tuple(range(1, 2 * a.rank, 2))), expand_dims(b, tuple(range(0, 2 * b.rank, 2)))
    shape = tuple(map(operator.mul, a.shape, b.shape))
    return Tensor.unordered(compute(np.multiply, outer, inner).read().reshape(shape))
