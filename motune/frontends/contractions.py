"""What the front ends share of `einsum`: its subscripts, and matrix products in a cheap order."""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.ir.builder import Value
from motune.ir.ops import MatMul
from motune.ir.sizes import current, same
from motune.ir.types import Shape, broadcast_shapes

#: The letter of each integer label. They sort as the integers do, which decides an implicit result's axes.
LETTERS = string.ascii_uppercase + string.ascii_lowercase
#: Up to this many operands every order is tried, and beyond it NumPy's greedy search is.
_MAX_EXHAUSTIVE = 5


@dataclass(frozen=True)
class Factor:
    """An operand, or the product of several. It has no axis of extent 1, so nothing broadcasts."""

    value: Value
    labels: str
    #: One bit for each of the call's operands that went into it.
    members: int
    origins: frozenset[str] = frozenset()

    def extents(self, labels: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def ordered(self, labels: str) -> Value:
        """The value with these axes, which have extent 1 where it lacks them."""
        moved = self.value.transpose(self.labels.index(x) for x in labels if x in self.labels)
        return moved.reshape(self.extents(x)[0] if x in self.labels else 1 for x in labels)

    def summed(self, kept: str) -> Factor:
        """The sum over every other label."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = self.value.reduce("add", axes).squeeze(axes)
        return Factor(total, _among(self.labels, kept), self.members) if axes else self


def factors_of(
    operands: Sequence[Value], subscripts: Sequence[str], origins: Sequence[frozenset[str]] = ()
) -> list[Factor]:
    """The operands without their axes of extent 1. Raises `IRError` unless those of each label broadcast."""
    axes = [[*zip(labels, x.shape, strict=True)] for x, labels in zip(operands, subscripts, strict=True)]
    extents, factors = dict[str, int](), []
    for label, n in itertools.chain(*axes):
        (extents[label],) = broadcast_shapes((extents.get(label, 1),), (n,))
    for i, x in enumerate(operands):
        long = {label: n for label, n in axes[i] if not same(n, 1) and n == extents[label]}
        factors.append(Factor(x.reshape(long.values()), "".join(long), 1 << i, origins[i] if origins else frozenset()))
    return factors


#: The key of the site that multiplies two factors.
SiteKey = Callable[[Factor, Factor], str]


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)


def _pair(a: Factor, b: Factor, kept: str, site_key: SiteKey) -> Factor:
    """The product of two factors, summed over all but the `kept` labels, which give the order that is wanted."""
    a, b = a.summed(kept + b.labels), b.summed(kept + a.labels)
    rows, columns = without(a.labels, b.labels), without(b.labels, a.labels)
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[-1]):
        a, b, rows, columns = b, a, columns, rows
    shared, members = _among(a.labels, b.labels), a.members | b.members
    batch, depth = _among(shared, kept), without(shared, kept)
    # Without a sum there is nothing to tune, and a batch of dot products reads each element once.
    if not depth or (batch and not rows and not columns):
        labels = a.labels + columns
        return Factor(a.ordered(labels) * b.ordered(labels), labels, members).summed(kept)

    def matrices(x: Factor, first: str, second: str) -> Value:
        shape = (*x.extents(batch), math.prod(x.extents(first)), math.prod(x.extents(second)))
        return x.ordered(batch + first + second).reshape(shape)

    value = matrices(a, rows, depth).then(MatMul(site_key(a, b)), matrices(b, depth, columns))
    return Factor(value.reshape(a.extents(batch + rows) + b.extents(columns)), batch + rows + columns, members)


def _order(factors: Sequence[Factor], result: str) -> list[tuple[int, ...]]:
    """Which of the remaining factors to multiply at each step. Their product goes to the end of the list."""
    if len(factors) <= 2:
        return [tuple(range(len(factors)))]
    subscripts = f"{','.join(x.labels for x in factors)}->{result}"
    search = "optimal" if len(factors) <= _MAX_EXHAUSTIVE else "greedy"
    # By default NumPy allows no intermediate larger than an operand, and rather loops over three at once.
    options = {"optimize": (search, 2**62)}
    operands = (np.empty(tuple(map(current, x.value.shape)), np.dtype([])) for x in factors)
    path: list[Any] = np.einsum_path(subscripts, *operands, **options)[0]  # type: ignore[arg-type]
    return path[1:]


def multiplied(factors: Sequence[Factor], result: str, site_key: SiteKey) -> tuple[Factor, list[int]]:
    """The product of all the factors, and the members of each product on the way to it."""
    groups = []
    for step in _order(factors, _among(result, "".join(x.labels for x in factors))):
        product, *waiting = (factors[i] for i in sorted(step))
        factors = [x for i, x in enumerate(factors) if i not in step]
        while waiting:
            other, *waiting = waiting
            product = _pair(product, other, result + "".join(x.labels for x in (*waiting, *factors)), site_key)
            groups.append(product.members)
        factors = [*factors, product]
    return factors[0], groups


def parsed(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters for the axes under an ellipsis."""
    left, arrow, result = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"{subscripts!r} does not have subscripts for {len(shapes)} operands")
    hidden = [len(x) - len(term.replace("...", "")) for x, term in zip(shapes, terms, strict=True)]
    batch = without(LETTERS, subscripts)[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(label for label in _among(LETTERS, left) if left.count(label) == 1))
    terms = [term.replace("...", batch[len(batch) - n :], 1) for term, n in zip(terms, hidden, strict=True)]
    result, used = result.replace("...", batch, 1), "".join(terms)
    fit = [len(term) for term in terms] == [len(x) for x in shapes]
    if not fit or without(used, LETTERS) or without(result, used) or len(set(result)) < len(result):
        raise ValueError(f"{subscripts!r} does not fit the shapes {', '.join(map(str, shapes))}")
    return terms, result
