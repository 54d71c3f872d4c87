"""Treats loop indices as symbolic sizes, and proves comparisons and bounds that involve them.

Inside a `for`, the iteration number is one more *named size* (a symbolic integer), so a slice's bounds can change in
each iteration. The body of a loop or a branch, called a *region*, lists the conditions that hold in it, such as
`i < n`. A comparison is proved from those conditions by Fourier-Motzkin elimination, innermost index first.

A `Size` is a polynomial whose variables are *atoms*: names, and `//`, `min` or `max` of two sizes. A size *varies* if
it mentions a loop index. A *fact* is a size that is known to be at least 0. The *scope* is the object that answers
comparisons of sizes. Outside any region it is an `Assumptions`, which knows an *example value* for each name, and keeps
the lower bounds that it has recorded in `_floors`.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator

from motune.errors import IRError
from motune.ir.sizes.arithmetic import maximum, minimum, surely
from motune.ir.sizes.conditions import NO_SIZES, Assumptions, Condition, Sizes
from motune.ir.sizes.expressions import SCOPE, Atom, Size, Terms, names_in, polynomial, terms_of, using


class IndexNeededError(IRError):
    """Raised where code needs one concrete value for a size that depends on a loop index."""


class RegionScope(Assumptions):
    """The scope that answers comparisons of sizes inside a region.

    A comparison that cannot be proved goes to the enclosing scope if it mentions no index. If it mentions an index,
    `choose` answers it, and the answer becomes a condition of the region.
    """

    def __init__(self, outer: Assumptions, sizes: Sizes) -> None:
        super().__init__(NO_SIZES, outer.decides_equality)
        if not outer.values.keys().isdisjoint(sizes.names):
            raise IRError(f"a loop's index needs a name of its own, and {sizes.names[0]} is taken")
        # `_declared` is the index that this region declares, and `_own` is the ordered set of the region's conditions.
        self._outer, self._declared, self._own = outer, sizes.values, dict[Condition, None]()
        self.values, self.indices = outer.values | dict(sizes.values), (*outer.indices, *sizes.names)
        self.place, self._floors = outer.place, dict(outer._floors)
        #: The facts: expressions that are never negative in this region.
        self._facts: dict[int, None] = dict(outer._facts) if isinstance(outer, RegionScope) else {}
        self._facts |= dict.fromkeys(map(Size.named, sizes.names))
        #: A callback that decides whether a size is at least 0 where neither answer can be proved. The default uses the
        #: example values. The tracer replaces it, to explore both outcomes.
        self.choose: Callable[[int], bool] = getattr(outer, "choose", None) or (lambda size: self.value(size) >= 0)
        #: The caches of proved bounds, shared with nested regions, and keyed by the facts that they rest on.
        self._proofs: dict[object, dict[int, float]] = outer._proofs if isinstance(outer, RegionScope) else {}
        for condition in sizes.conditions:
            self.add(condition)
        self._share_bounds()

    def _share_bounds(self) -> None:
        """Switches to the cache of bounds that belongs to the current facts."""
        self._bounds = self._proofs.setdefault((*self._facts, None, *self._floors.items()), {})

    @property
    def sizes(self) -> Sizes:
        """The index that this region declares, and its own conditions."""
        return Sizes(self._declared, tuple(self._own))

    def varies(self, value: object) -> bool:
        return any(name in self.indices for name in names_in(value))

    def add(self, condition: Condition) -> None:
        """Adds a condition to the region, and uses it in later proofs."""
        self._own[condition] = None
        if condition.relation == ">=":
            self._learn(condition.size)
        self._assume(condition)

    def _learn(self, fact: int) -> None:
        """Adds a fact and what it implies about the outer indices, so that `choose` is never asked to contradict it."""
        if type(fact) is Size and fact not in self._facts:
            self._facts[fact] = None
            for rest, _ in self._eliminations(fact, sign=-1):
                # An implied fact that mentions no index is dropped, since `_learn(0)` does nothing.
                self._learn(rest if self.varies(rest) else 0)

    def _assume(self, condition: Condition) -> None:
        """Uses a condition in later proofs, without adding it to the conditions that the region lists."""
        # Detach the shared cache first, since `Assumptions.add` clears it.
        self._bounds = {}
        super().add(condition)
        self._share_bounds()

    def is_not_negative(self, size: int) -> bool:
        if (holds := self.lower_bound(size) >= 0) or self.lower_bound(-size) >= 1:
            return holds
        holds = self.choose(size) if self.varies(size) else self._ask_outer(self._outer.is_not_negative, size)
        fact = Condition(size if holds else -size - 1, ">=", str(self.place() or ""))
        # An answer that mentions no index is the enclosing scope's to record, so here it is only assumed.
        (self.add if self.varies(size) else self._assume)(fact)
        return holds

    def is_zero(self, size: int) -> bool:
        if surely(size, 1) or surely(-size, 1):
            return False
        if not self.varies(size):
            return self._ask_outer(self._outer.is_zero, size)
        return not (self.is_not_negative(size - 1) or self.is_not_negative(-size - 1))

    def is_surely_zero(self, size: int) -> bool:
        return self.varies(size) and surely(size, 0) and surely(-size, 0)

    def fix(self, size: int) -> int:
        if self.varies(size):
            raise IndexNeededError("this needs the value of a loop's index")
        return self._outer.fix(size)

    def _ask_outer(self, question: Callable[[int], bool], size: int) -> bool:
        with using(self._outer):
            return question(size)

    def lower_bound(self, size: int) -> float:
        if type(size) is Size and size not in self._bounds:
            # This placeholder stops the recursion if the proof comes back to the same size.
            self._bounds[size] = -math.inf
            self._bounds[size] = max(
                self._bound_by_elimination(size), self._bound_by_product(size), self._from_floors(size)
            )
        return super().lower_bound(size)

    def _bound_by_elimination(self, size: int) -> float:
        """Returns the best lower bound that is found by eliminating the size's innermost index with one fact."""
        best = max((self.lower_bound(rest) / factor for rest, factor in self._eliminations(size, 1)), default=-math.inf)
        return math.ceil(best) if math.isfinite(best) else best

    def _bound_by_product(self, size: int) -> float:
        """Returns a lower bound on a size with non-linear terms in the indices, such as the area of a block.

        The product of two facts is at least 0. If subtracting a multiple of such a product cancels the non-linear
        terms, a lower bound on the remainder is also a lower bound on the size.
        """
        ours = self._products_in(size)
        if not ours:
            return -math.inf
        linear = [
            x
            for x in (*self._facts, *(unit - floor for unit, floor in self._floors.items()))
            if not self._products_in(x)
        ]
        bounds = [-math.inf]
        for x, y in itertools.combinations_with_replacement(linear, 2):
            if (theirs := self._products_in(x * y)).keys() == ours.keys():
                factor = next(ours[atoms] // theirs[atoms] for atoms in ours)
                if factor > 0 and not self._products_in(rest := size - factor * x * y):
                    bounds.append(self.lower_bound(rest))
        return max(bounds)

    def _products_in(self, size: int) -> Terms:
        return _products_in(size, self.indices)

    def _eliminations(self, size: int, sign: int) -> list[tuple[int, int]]:
        """Returns each way to cancel the size's innermost index or quotient with one fact, as `(rest, factor)`.

        With `sign` 1, `rest` is `size * factor` minus a positive multiple of the fact, so `size >= rest / factor`. With
        `sign` -1 the multiple is added, so if the size is a fact, `rest` is a fact too.
        """
        if (atom := self._innermost(size)) is None:
            return []
        facts, ours = [fact for fact in self._facts if self._innermost(fact) == atom], terms_of(size)[atom,]
        if atom.function:
            # A quotient `a // b` brings two facts of its own: its remainder lies between 0 and `b - 1`.
            remainder = atom.operands[0] - atom.operands[1] * polynomial({(atom,): 1})
            facts += [remainder, atom.operands[1] - 1 - remainder]
        pairs = ((fact, abs(terms_of(fact)[atom,])) for fact in facts if terms_of(fact)[atom,] * ours * sign > 0)
        return [(size * factor - sign * abs(ours) * fact, factor) for fact, factor in pairs]

    def _innermost(self, size: int) -> Atom | None:
        """Returns the linear atom to eliminate first: a quotient that holds an index, or else the innermost index."""
        linear = [atoms[0] for atoms in terms_of(size) if len(atoms) == 1]
        quotients = [x for x in linear if x.function == "//" and type(x.operands[1]) is int and self.varies(x.operands)]
        indices = [x for x in linear if x in self.indices]
        return max(quotients, key=len) if quotients else max(indices, key=self.indices.index, default=None)

    def at_most(self, size: int) -> int:
        """Returns an upper bound on the size's magnitude that mentions no index."""
        if not self.varies(size):
            return size if surely(size, 0) else maximum(size, -size)
        terms = terms_of(size).items()
        # If the size is never negative and its atoms are all names, its negative terms can only make it smaller.
        if surely(size, 0) and not any(atom.function for atoms, _ in terms for atom in atoms):
            terms = {atoms: factor for atoms, factor in terms if factor > 0}.items()
        return sum(abs(factor) * math.prod(map(self._atom_at_most, atoms)) for atoms, factor in terms)

    def _atom_at_most(self, atom: Atom) -> int:
        """As `at_most`, for one atom. Raises `IRError` for an index that no fact bounds from above."""
        if not self.varies(alone := polynomial({(atom,): 1})):
            return self.at_most(alone)
        if atom.function:
            x, y = map(self.at_most, atom.operands)
            if atom.function == "//":
                return x // y + 1 if type(atom.operands[1]) is int else x
            return (minimum if atom.function == "min" and surely(alone, 0) else maximum)(x, y)
        # Look for a fact such as `n - 1 - i`, which bounds this index without using it again or any index inside it.
        for fact in self._facts:
            factor, inner = terms_of(fact).get((atom,), 0), self.indices[self.indices.index(atom) :]
            if factor < 0 and {*inner}.isdisjoint(names_in(rest := fact - factor * alone)):
                return self.at_most(rest) // -factor
        raise IRError(f"nothing bounds the index {atom}; add a line `assume` to its loop")


@functools.lru_cache(1 << 12)
def _products_in(size: int, indices: tuple[str, ...]) -> Terms:
    """Returns the size's non-linear terms that mention one of these loop indices, such as `i*n`."""
    products = ((atoms, factor) for atoms, factor in terms_of(size).items() if atoms[1:])
    return {atoms: n for atoms, n in products if not {*names_in(polynomial({atoms: 1}))}.isdisjoint(indices)}


def within(sizes: Sizes) -> contextlib.AbstractContextManager[RegionScope]:
    """Returns a context manager that enters a region with these indices and conditions."""
    return using(RegionScope(SCOPE.get() or Assumptions(NO_SIZES, False), sizes))


def varies(value: object) -> bool:
    """Whether a size, or a tuple or dataclass of sizes, mentions the index of an enclosing loop."""
    return isinstance(scope := SCOPE.get(), RegionScope) and scope.varies(value)


def at_most(size: int) -> int:
    """Returns an upper bound on the size over all iterations, or the size itself if it mentions no loop index."""
    scope = SCOPE.get()
    return scope.at_most(size) if isinstance(scope, RegionScope) and scope.varies(size) else size


def is_known(value: object) -> bool:
    """Whether every name that `value` mentions is declared in the active scope.

    A loop's index is declared only inside that loop.
    """
    return all(SCOPE.get() and name in SCOPE.get().values for name in names_in(value))


@contextlib.contextmanager
def outside_loops() -> Iterator[tuple[str, ...]]:
    """Deactivates the scope inside the `with` block, and yields the names of the enclosing loops' indices."""
    indices = scope.indices if isinstance(scope := SCOPE.get(), RegionScope) else ()
    with using(None):
        yield indices


def may_overflow(size: int) -> bool:
    """Whether an expression over loop indices could overflow 64 bits, assuming that no loop has over 2³⁰ iterations."""
    terms = terms_of(size).items() if varies(size) else ()
    return any(abs(factor) << 30 * len(atoms) >= 2**62 for atoms, factor in terms)
