"""Lowers `einsum` to matrix products, for the front ends that have it.

`parse_subscripts` reads the subscripts, `factors_of` pairs each operand with its *labels* (a letter for each axis), and
`multiplied` contracts those factors two at a time in a cheap order. Each matrix product becomes a *site*, whose
precision motune tunes. The front end supplies the site's *key*, a string by which a choice of precision finds the same
product in every graph of the program.
"""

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

#: The letter for each integer label. Letters sort as the integers do, which decides the axes of an implicit result.
LETTERS = string.ascii_uppercase + string.ascii_lowercase
#: Up to this many operands, every contraction order is tried. Beyond it, NumPy's greedy search is used.
_MAX_EXHAUSTIVE = 5


@dataclass(frozen=True)
class Factor:
    """An operand of an einsum, or the product of several, with a label for each axis.

    It has no axis of extent 1, so nothing broadcasts.
    """

    value: Value
    labels: str
    #: A bit mask of the einsum's operands that have been multiplied into this factor.
    members: int
    #: The names of the program's constants, such as weights, that the operand comes from. They go into the site's key,
    #: to tell apart the products that one source line makes with different weights.
    origins: frozenset[str] = frozenset()

    def extents(self, labels: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.value.shape[self.labels.index(label)] for label in labels)

    def ordered(self, labels: str) -> Value:
        """Returns the value with its axes in the order of `labels`, and an axis of extent 1 for each label it lacks."""
        moved = self.value.transpose(self.labels.index(x) for x in labels if x in self.labels)
        return moved.reshape(self.extents(x)[0] if x in self.labels else 1 for x in labels)

    def summed(self, kept: str) -> Factor:
        """Returns the factor summed over every axis whose label is not in `kept`."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        total = self.value.reduce("add", axes).squeeze(axes)
        return Factor(total, _among(self.labels, kept), self.members) if axes else self


def factors_of(
    operands: Sequence[Value], subscripts: Sequence[str], origins: Sequence[frozenset[str]] = ()
) -> list[Factor]:
    """Wraps each operand as a `Factor`, without its axes of extent 1.

    Raises `IRError` if the extents of some label do not broadcast.
    """
    axes = [[*zip(labels, x.shape, strict=True)] for x, labels in zip(operands, subscripts, strict=True)]
    extents, factors = dict[str, int](), []
    for label, n in itertools.chain(*axes):
        (extents[label],) = broadcast_shapes((extents.get(label, 1),), (n,))
    for i, x in enumerate(operands):
        # Keep the axes that have their label's full extent. The others have extent 1, and would only broadcast.
        long = {label: n for label, n in axes[i] if not same(n, 1) and n == extents[label]}
        factors.append(Factor(x.reshape(long.values()), "".join(long), 1 << i, origins[i] if origins else frozenset()))
    return factors


#: A callback that returns the site key for the product of two factors.
SiteKey = Callable[[Factor, Factor], str]


def _among(labels: str, others: str) -> str:
    """Returns the labels that are also in `others`, in their order."""
    return "".join(label for label in labels if label in others)


def without(labels: str, others: str) -> str:
    """Returns the labels that are not in `others`, in their order."""
    return "".join(label for label in labels if label not in others)


def _contract_pair(a: Factor, b: Factor, kept: str, site_key: SiteKey) -> Factor:
    """Multiplies two factors, and sums over the labels that are not in `kept`, usually as one batched `MatMul`.

    The order of `kept` is the preferred order of the result's axes, and decides which factor goes on the left.
    """
    # A label that only one factor has, and that is not kept, can be summed before the product.
    a, b = a.summed(kept + b.labels), b.summed(kept + a.labels)
    rows, columns = without(a.labels, b.labels), without(b.labels, a.labels)
    if rows and columns and kept.index(columns[-1]) < kept.index(rows[-1]):
        a, b, rows, columns = b, a, columns, rows
    shared, members = _among(a.labels, b.labels), a.members | b.members
    # Of the labels that both factors have, the kept ones are batch axes, and the rest form the summed axis, `depth`.
    batch, depth = _among(shared, kept), without(shared, kept)
    # Use elementwise ops if nothing is summed, or for a batch of dot products, which reads each element only once.
    if not depth or (batch and not rows and not columns):
        labels = a.labels + columns
        return Factor(a.ordered(labels) * b.ordered(labels), labels, members).summed(kept)

    def matrices(x: Factor, first: str, second: str) -> Value:
        shape = (*x.extents(batch), math.prod(x.extents(first)), math.prod(x.extents(second)))
        return x.ordered(batch + first + second).reshape(shape)

    value = matrices(a, rows, depth).then(MatMul(site_key(a, b)), matrices(b, depth, columns))
    return Factor(value.reshape(a.extents(batch + rows) + b.extents(columns)), batch + rows + columns, members)


def _contraction_order(factors: Sequence[Factor], result: str) -> list[tuple[int, ...]]:
    """Returns the contraction path: for each step, the indices of the remaining factors to multiply.

    As in `np.einsum_path`, the multiplied factors leave the list, and their product is appended to it.
    """
    if len(factors) <= 2:
        return [tuple(range(len(factors)))]
    subscripts = f"{','.join(x.labels for x in factors)}->{result}"
    search = "optimal" if len(factors) <= _MAX_EXHAUSTIVE else "greedy"
    # Lift NumPy's memory limit. By default it allows no intermediate larger than an operand, and contracts three at
    # once instead.
    options = {"optimize": (search, 2**62)}
    # The search needs only shapes, so the dummy arrays have a dtype of zero bytes. `current` gives a symbolic extent
    # its value in the call being compiled.
    operands = (np.empty(tuple(map(current, x.value.shape)), np.dtype([])) for x in factors)
    path: list[Any] = np.einsum_path(subscripts, *operands, **options)[0]  # type: ignore[arg-type]
    # NumPy's path starts with the tag "einsum_path".
    return path[1:]


def multiplied(factors: Sequence[Factor], result: str, site_key: SiteKey) -> tuple[Factor, list[int]]:
    """Contracts all the factors. Returns the final factor, and the `members` mask of each pairwise product in turn.

    `result` has the labels to keep. The caller still has to order the final axes and, if there was only one factor, to
    sum over the other labels.
    """
    groups = []
    for step in _contraction_order(factors, _among(result, "".join(x.labels for x in factors))):
        product, *waiting = (factors[i] for i in sorted(step))
        factors = [x for i, x in enumerate(factors) if i not in step]
        while waiting:
            other, *waiting = waiting
            product = _contract_pair(product, other, result + "".join(x.labels for x in (*waiting, *factors)), site_key)
            groups.append(product.members)
        factors = [*factors, product]
    return factors[0], groups


def parse_subscripts(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """Parses einsum subscripts into the labels of each operand and those of the result.

    An ellipsis is replaced by unused letters. Raises `ValueError` if the subscripts do not fit the shapes.
    """
    left, arrow, result = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(shapes):
        raise ValueError(f"{subscripts!r} does not have subscripts for {len(shapes)} operands")
    # For each operand, the number of axes that its ellipsis stands for.
    hidden = [len(x) - len(term.replace("...", "")) for x, term in zip(shapes, terms, strict=True)]
    batch = without(LETTERS, subscripts)[: max(hidden)]
    if not arrow:
        # With no "->", the result has the ellipsis's axes and then, sorted, the labels that occur only once.
        result = "..." + "".join(sorted(label for label in _among(LETTERS, left) if left.count(label) == 1))
    terms = [term.replace("...", batch[len(batch) - n :], 1) for term, n in zip(terms, hidden, strict=True)]
    result, used = result.replace("...", batch, 1), "".join(terms)
    fit = [len(term) for term in terms] == [len(x) for x in shapes]
    # Refuse a wrong rank, a label that is not a letter, and a result label that is unknown or repeated.
    if not fit or without(used, LETTERS) or without(result, used) or len(set(result)) < len(result):
        raise ValueError(f"{subscripts!r} does not fit the shapes {', '.join(map(str, shapes))}")
    return terms, result
