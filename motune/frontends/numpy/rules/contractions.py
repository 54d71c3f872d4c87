"""`einsum`, and the functions that are one by another name, as matrix products in a cheap order."""

from __future__ import annotations

import functools
import math
import operator
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.errors import IRError
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.elementwise import compute
from motune.frontends.numpy.rules.linalg import inv
from motune.frontends.numpy.rules.operands import as_tensor, deliver, integers, read_as
from motune.frontends.numpy.rules.picking import diagonal
from motune.frontends.numpy.rules.shapes import at_least, expand_dims, hollow, moveaxis, transpose
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value, where
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, Broadcast, MatMul, Reduce, Reshape, Transpose
from motune.ir.sizes import current, same
from motune.ir.types import BOOL, INDEX, DType, broadcast_shapes

#: The letter of each integer label. They sort as the integers do, which decides an implicit result's axes.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
#: Up to this many operands every order is tried, and beyond it NumPy's greedy search is.
_MAX_EXHAUSTIVE = 5
#: The powers of two that a reordered product leaves for its sums to grow by, and for its small entries.
_HEADROOM = 28


@dataclass(frozen=True)
class _Factor:
    """An operand, or the product of several. It has no axis of extent 1, so nothing broadcasts."""

    value: Op
    labels: str
    #: One bit for each of the call's operands that went into it.
    members: int
    origins: frozenset[str] = frozenset()

    def extents(self, labels: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.value.type.shape[self.labels.index(label)] for label in labels)

    def ordered(self, r: Recorder, labels: str) -> Op:
        """The value with these axes, which have extent 1 where it lacks them."""
        moved = r.add(Transpose(tuple(self.labels.index(x) for x in labels if x in self.labels)), self.value)
        return r.add(Reshape(tuple(self.extents(x)[0] if x in self.labels else 1 for x in labels)), moved)

    def summed(self, r: Recorder, kept: str) -> _Factor:
        """The sum over every other label."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in kept)
        if not axes:
            return self
        labels = _among(self.labels, kept)
        value = r.add(Reshape(self.extents(labels)), r.add(Reduce("add", axes), self.value))
        return _Factor(value, labels, self.members)


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _pair(r: Recorder, a: _Factor, b: _Factor, kept: str) -> _Factor:
    """The product of two factors, summed over all but the `kept` labels, which give the order that is wanted."""
    a, b = a.summed(r, kept + b.labels), b.summed(r, kept + a.labels)
    rows, columns = _without(a.labels, b.labels), _without(b.labels, a.labels)
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[-1]):
        a, b, rows, columns = b, a, columns, rows
    shared, members = _among(a.labels, b.labels), a.members | b.members
    batch, depth = _among(shared, kept), _without(shared, kept)
    # Without a sum there is nothing to tune, and a batch of dot products reads each element once.
    if not depth or (batch and not rows and not columns):
        labels = a.labels + columns
        return _Factor(r.apply("multiply", a.ordered(r, labels), b.ordered(r, labels)), labels, members).summed(r, kept)

    def matrices(x: _Factor, first: str, second: str) -> Op:
        shape = (*x.extents(batch), math.prod(x.extents(first)), math.prod(x.extents(second)))
        return r.add(Reshape(shape), x.ordered(r, batch + first + second))

    product = MatMul(r.site_key([a.origins, b.origins], members))
    value = r.add(product, matrices(a, rows, depth), matrices(b, depth, columns))
    return _Factor(r.add(Reshape(a.extents(batch + rows) + b.extents(columns)), value), batch + rows + columns, members)


def _order(factors: Sequence[_Factor], result: str) -> list[tuple[int, ...]]:
    """Which of the remaining factors to multiply at each step. Their product goes to the end of the list."""
    if len(factors) <= 2:
        return [tuple(range(len(factors)))]
    subscripts = f"{','.join(x.labels for x in factors)}->{result}"
    search = "optimal" if len(factors) <= _MAX_EXHAUSTIVE else "greedy"
    # By default NumPy allows no intermediate larger than an operand, and rather loops over three at once.
    options = {"optimize": (search, 2**62)}
    operands = (hollow(tuple(map(current, x.value.type.shape))) for x in factors)
    path: list[Any] = np.einsum_path(subscripts, *operands, **options)[0]  # type: ignore[arg-type]
    return path[1:]


def _require_in_range(r: Recorder, factors: Sequence[_Factor], groups: Iterable[int]) -> None:
    """Checks that multiplying in pairs gives what one loop over all the factors would.

    So none may hold an infinity. And the product of each group, by its members' largest entries, must be far from
    overflow and from underflow.
    """

    def exponent(x: Value) -> Value:
        return where(x.is_nan, 0, abs(x)).reduce("maximum", range(x.rank)).reshape(()).apply("log2")

    exponents = {x.members: exponent(Value(r, x.value)) for x in factors}
    conditions = [x < math.inf for x in exponents.values()]
    for group in groups:
        total = functools.reduce(operator.add, (x for bit, x in exponents.items() if bit & group))
        conditions.append((abs(total) < np.finfo(total.dtype).maxexp - _HEADROOM) | total.apply("equal", -math.inf))
    cause = "these operands are multiplied in a faster order, which leaves the range of floats on such data"
    r.check(BRANCH, r.all(*(x.op for x in conditions)), f"{cause}; scale them, or write the products in their order")


def _without_repeats(a: Tensor, labels: str) -> tuple[Tensor, str]:
    """The view in which each label has one axis."""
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
) -> Op:
    """The sum of the operands' products over every label that the result lacks.

    `is_one_loop` says that NumPy would multiply all the operands at once, and not in pairs.
    """
    r, dtype = operands[0].recorder, dtype or np.result_type(*(x.dtype for x in operands))
    terms, factors = [*map(_without_repeats, operands, subscripts)], []
    extents: dict[str, int] = {}
    try:
        for view, labels in terms:
            for label, n in zip(labels, view.shape, strict=True):
                if not same(n, 1):
                    (extents[label],) = broadcast_shapes((extents.get(label, 1),), (n,))
    except IRError:
        raise ValueError(f"the shapes {', '.join(str(x.shape) for x in operands)} are not aligned") from None
    for i, (operand, (view, labels)) in enumerate(zip(operands, terms, strict=True)):
        long = {x: n for x, n in zip(labels, view.shape, strict=True) if not same(n, 1) and n == extents[x]}
        value = r.cast(read_as(r, view, dtype), INDEX if dtype == BOOL else dtype)
        factors.append(_Factor(r.add(Reshape(tuple(long.values())), value), "".join(long), 1 << i, operand.origins))

    given, groups = factors, []
    for step in _order(factors, _among(result, "".join(extents))):
        product, *waiting = (factors[i] for i in sorted(step))
        factors = [x for i, x in enumerate(factors) if i not in step]
        while waiting:
            other, *waiting = waiting
            product = _pair(r, product, other, result + "".join(x.labels for x in (*waiting, *factors)))
            groups.append(product.members)
        factors.append(product)
    if is_one_loop and len(given) > 2 and dtype.kind == "f" and all(x.value.type.size for x in given):
        _require_in_range(r, given, groups)
    return r.cast(factors[0].summed(r, result).ordered(r, result), dtype)


def _spelled(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The subscripts and operands of a call in either of `einsum`'s forms."""
    if isinstance(arguments[0], str):
        return arguments[0].replace(" ", ""), arguments[1:]

    def letters(labels: Iterable[Any]) -> str:
        return "".join("..." if label is ... else _LETTERS[operator.index(label)] for label in labels)

    result = f"->{letters(arguments[-1])}" if len(arguments) % 2 else ""
    return ",".join(map(letters, arguments[1::2])) + result, arguments[:-1:2]


def _parsed(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters for the axes under an ellipsis."""
    left, arrow, result = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ValueError(f"{subscripts!r} does not have subscripts for {len(operands)} operands")
    hidden = [x.rank - len(term.replace("...", "")) for x, term in zip(operands, terms, strict=True)]
    batch = _without(_LETTERS, subscripts)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(label for label in _among(_LETTERS, left) if left.count(label) == 1))
    terms = [term.replace("...", batch[len(batch) - n :], 1) for term, n in zip(terms, hidden, strict=True)]
    result, used = result.replace("...", batch, 1), "".join(terms)
    fit = [len(term) for term in terms] == [x.rank for x in operands]
    if not fit or _without(used, _LETTERS) or _without(result, used) or len(set(result)) < len(result):
        raise ValueError(f"{subscripts!r} does not fit the shapes {', '.join(str(x.shape) for x in operands)}")
    return terms, result


@rule(np.einsum, takes_recorder=True)
def einsum(r: Recorder, *arguments: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Tensor:
    """The order of the products is always chosen here, whatever `optimize` says."""
    subscripts, arrays = _spelled(arguments)
    operands = [as_tensor(r, x) for x in arrays]
    terms, result = _parsed(subscripts, operands)
    if len(operands) == 1 and out is None and result and set(result) == set(terms[0]):
        view, labels = _without_repeats(operands[0], terms[0])
        return transpose(view, [labels.index(label) for label in result])
    if dtype is None:
        dtype = np.result_type(*(x.dtype for x in (operands if out is None else [*operands, out])))
    value = contract(operands, terms, result, np.dtype(dtype), is_one_loop=not optimize)
    return Tensor.unordered(r, value) if out is None else deliver(r, value, out)


@rule(np.tensordot, np.linalg.tensordot)
def tensordot(a: Tensor, b: Any, axes: Any = 2) -> Tensor:
    r, b = a.recorder, as_tensor(a.recorder, b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    ours, theirs = (normalize_axis_tuple(integers(each), x.rank) for each, x in zip(pairs, (a, b), strict=True))
    if [a.shape[i] for i in ours] != [b.shape[i] for i in theirs]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")
    left = _LETTERS[: a.rank]
    right = "".join(left[ours[theirs.index(i)]] if i in theirs else _LETTERS[a.rank + i] for i in range(b.rank))
    value = contract([a, b], [left, right], _without(left, right) + _without(right, left))
    return Tensor.fresh(r, value, form=Form.ARRAY)


@rule(np.inner)
def inner(a: Tensor, b: Any) -> Tensor:
    b = as_tensor(a.recorder, b)
    if not a.rank or not b.rank:
        return compute(np.multiply, a, b)
    return Tensor.fresh(a.recorder, tensordot(a, b, (-1, -1)).read())


def _batched(subscripts: str, x1: Tensor, x2: Any, out: Any = None) -> Tensor:
    r, operands = x1.recorder, [x1, as_tensor(x1.recorder, x2)]
    value = contract(operands, *_parsed(subscripts, operands))
    return Tensor.unordered(r, value) if out is None else deliver(r, value, out)


@rule(np.vecdot, np.linalg.vecdot)
def vecdot(x1: Tensor, x2: Any, out: Any = None, *, axis: int = -1) -> Tensor:
    a, b = (moveaxis(x, axis, -1) for x in (x1, as_tensor(x1.recorder, x2)))
    return _batched("...k,...k", a, b, out)


# These two came with NumPy 2.2.
for _name, _subscripts in (("matvec", "...ik,...k"), ("vecmat", "...k,...kj")):
    if hasattr(np, _name):
        rule(getattr(np, _name))(functools.partial(_batched, _subscripts))


@rule(np.linalg.multi_dot, takes_recorder=True)
def multi_dot(r: Recorder, arrays: Any, *, out: Any = None) -> Tensor:
    operands = [as_tensor(r, x) for x in arrays]
    terms = [_LETTERS[i : i + 2] for i in range(len(operands))]
    # A vector at either end has only its inner axis.
    terms[0], terms[-1] = terms[0][-operands[0].rank :], terms[-1][: operands[-1].rank]
    return deliver(r, contract(operands, *_parsed(",".join(terms), operands)), out)


@rule(np.linalg.matrix_power)
def matrix_power(a: Tensor, n: int) -> Tensor:
    """By repeated squaring. The squarings are one site, and the products of the squares another."""
    r, n = a.recorder, operator.index(n)
    if a.rank < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"an array of shape {a.shape} is not a square matrix")
    if n == 0:
        return Tensor.fresh(r, r.add(Broadcast(a.shape), r.constant(np.eye(a.shape[-1], dtype=a.dtype))), [a])
    base = inv(a) if n < 0 else a
    if abs(n) == 1:
        return base
    squaring, gathering = (MatMul(r.site_key([a.origins], -role)) for role in (1, 2))
    squares = [base.read()]
    while len(squares) < n.bit_length():
        squares.append(r.add(squaring, squares[-1], squares[-1]))
    needed = (square for bit, square in enumerate(squares) if abs(n) >> bit & 1)
    return Tensor.fresh(r, functools.reduce(functools.partial(r.add, gathering), needed), [a] if a.rank > 2 else [])


@rule(np.kron)
def kron(a: Tensor, b: Any) -> Tensor:
    r, b = a.recorder, as_tensor(a.recorder, b)
    a, b = at_least(b.rank, a), at_least(a.rank, b)
    outer, inner = expand_dims(a, tuple(range(1, 2 * a.rank, 2))), expand_dims(b, tuple(range(0, 2 * b.rank, 2)))
    shape = tuple(map(operator.mul, a.shape, b.shape))
    return Tensor.unordered(r, r.add(Reshape(shape), compute(np.multiply, outer, inner).read()))
