"""Answers comparisons of symbolic sizes, and records the conditions that those answers rely on.

A graph with *named sizes* (symbolic extents) is built for one call, which gives each name an example value. A
comparison is proved from known bounds if possible. Otherwise it is answered at the example values, and the answer is
recorded as a `Condition`. The graph is then valid for any call that meets all its conditions. A `Size` is a polynomial
in *atoms*: names, and `//`, `min` or `max` of two sizes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from motune.errors import IRError
from motune.ir.sizes.expressions import SCOPE, Atom, Size, names_in, polynomial, same, substituted, terms_of, using

#: The upper bound on every named size.
MAX_VALUE = 2**48

RELATIONS = (">=", "!=", "==")


@dataclass(frozen=True)
class Condition:
    """The requirement `size <relation> 0`, where the relation is one of `RELATIONS`."""

    size: int
    relation: str
    #: The source line whose comparison gave rise to the condition.
    place: str = field(default="", compare=False)

    def holds(self, values: Mapping[str, int]) -> bool:
        value = substituted(self.size, values)
        return value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "==")

    def __str__(self) -> str:
        """Formats the condition with its negative terms moved to the right, as in `512 >= n+1`."""
        right = polynomial({atoms: -factor for atoms, factor in terms_of(self.size).items() if factor < 0})
        return f"{self.size + right} {self.relation} {right}"


@dataclass(frozen=True)
class Sizes:
    """A graph's named sizes, each with its example value, and the conditions on them. It is falsy with no names."""

    values: tuple[tuple[str, int], ...] = ()
    conditions: tuple[Condition, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.values)

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.values]

    def broken_by(self, values: Mapping[str, int]) -> Condition | None:
        """Returns the first condition that these values violate, or None."""
        return next((each for each in self.conditions if not each.holds(values)), None)


NO_SIZES = Sizes()


class Assumptions:
    """The *scope*: the object that answers comparisons during a trace or a pass, and collects the conditions.

    A `Size` finds the active scope in `SCOPE`. With `decides_equality`, `==` is answered and recorded like any other
    comparison. Without it, `==` is true only for identical expressions.
    """

    def __init__(self, sizes: Sizes, decides_equality: bool) -> None:
        self.values, self.decides_equality = dict(sizes.values), decides_equality
        #: The names that are loop indices, from the outermost loop inwards.
        self.indices: tuple[str, ...] = ()
        #: A callback that returns the source line to which a new condition is attributed.
        self.place: Callable[[], object] = str
        #: The conditions, by the text of their expression (for `>=`, of its unit) and their relation.
        self._conditions: dict[tuple[str, str], Condition] = {}
        #: The *floor*, or lower bound, that the `>=` conditions put on each *unit*: a polynomial with no constant term
        #: and no common factor. `2*n - 5 >= 0` gives the unit `n` the floor 3. An upper bound is a floor on `-n`.
        self._floors: dict[int, int] = {}
        #: A cache of the results of `lower_bound`.
        self._bounds: dict[int, float] = {}
        for condition in sizes.conditions:
            self.add(condition)

    @property
    def sizes(self) -> Sizes:
        return Sizes(tuple(self.values.items()), tuple(self._conditions.values()))

    def add(self, condition: Condition) -> None:
        """Adds a condition. Of several lower bounds on the same polynomial, only the tightest is kept."""
        size = condition.size
        if condition.relation == ">=" and type(size) is Size:
            unit, factor, constant = _factored(size)
            # `unit * factor + constant >= 0` means `unit >= ceil(-constant / factor)`.
            floor = max(-(constant // factor), self._floors.get(unit, -(2**63)))
            self._floors[unit], condition = floor, replace(condition, size=unit - floor)
            self._bounds.clear()
            if (known := self._conditions.get((str(unit), ">="))) is None or not same(known.size, condition.size):
                self._conditions[str(unit), ">="] = condition
        else:
            self._conditions.setdefault((str(size), condition.relation), condition)

    def value(self, size: int) -> int:
        """Returns the size's value at the example values."""
        if type(value := substituted(size, self.values)) is Size:
            raise IRError(f"the size {next(names_in(value))} is not declared; add a line `size name = value`")
        return value

    def is_not_negative(self, size: int) -> bool:
        """Whether `size >= 0` at the example values. The answer becomes a condition, unless bounds prove it."""
        holds = self.value(size) >= 0
        # `fact >= 0` states the answer, since `size < 0` is `-size - 1 >= 0`.
        if self.lower_bound(fact := size if holds else -size - 1) < 0:
            self._record(fact, ">=")
        return holds

    def is_zero(self, size: int) -> bool:
        """Whether `size == 0` at the example values. The answer becomes a condition, unless bounds prove it false."""
        value = self.value(size)
        positive = size if value >= 0 else -size
        if not value:
            self._record(size, "==")
        elif self.lower_bound(positive) >= 0:
            # The sign is known, so "not zero" can be recorded as `>= 1`, which later proofs can use, unlike `!=`.
            self.is_not_negative(positive - 1)
        else:
            self._record(positive, "!=")
        return not value

    def is_surely_zero(self, size: int) -> bool:
        """Always false here, since `solved` has already rewritten sizes that must be equal as one expression."""
        return False

    def fix(self, size: int) -> int:
        """Returns the size's example value, and records the condition that it has exactly that value."""
        self._record(size - (value := self.value(size)), "==")
        return value

    def lower_bound(self, size: int) -> float:
        """Returns a lower bound on the size that follows from the conditions, or -inf."""
        if type(size) is not Size:
            return size
        if size not in self._bounds:
            self._bounds[size] = self._from_floors(size)
        return self._bounds[size]

    def _from_floors(self, size: Size) -> float:
        """Returns the better of two lower bounds: from the floor of the size's unit, and from its atoms' ranges."""
        unit, factor, constant = _factored(size)
        return max(self._floors.get(unit, -math.inf), self._bound_from_atoms(unit)) * factor + constant

    def _bound_from_atoms(self, size: int) -> float:
        """Returns a lower bound on a polynomial from the range of each atom.

        Each atom is rewritten as its minimum plus a non-negative excess. After expansion, only terms with a negative
        coefficient can take the sum below its constant term, and those are counted at the largest excesses.
        """
        ranges = {atom: self._range(atom) for atoms in terms_of(size) for atom in atoms}
        if any(math.isinf(low) for low, _ in ranges.values()):
            return -math.inf
        # From here on, each atom in `terms` stands for its excess, which lies between 0 and the atom's width.
        shifted = {atom: polynomial({(atom,): 1}) + int(low) for atom, (low, _) in ranges.items()}
        terms = terms_of(sum(factor * math.prod(map(shifted.__getitem__, x)) for x, factor in terms_of(size).items()))
        widths = {atom: high - low for atom, (low, high) in ranges.items()}
        negative = ((factor, [*map(widths.__getitem__, x)]) for x, factor in terms.items() if x and factor < 0)
        return terms.get((), 0) + sum(factor * math.prod(each) for factor, each in negative if all(each))

    def _range(self, atom: Atom) -> tuple[float, float]:
        """Returns a lower and an upper bound on one atom."""
        # `ends` has the lower and the upper bound of each operand. A plain name has no function and no operands.
        low, high, ends = 0.0, math.inf, [(self.lower_bound(x), -self.lower_bound(-x)) for x in atom.operands]
        match atom.function, ends:
            case "", _:
                high = MAX_VALUE
            case "//", [(least, most), (divisor, largest)]:
                low = -math.inf if least < 0 or divisor < 1 else 0 if math.isinf(largest) else least // max(largest, 1)
                high = math.inf if divisor < 1 or math.isinf(most) else max(most // divisor, 0)
            case function, _:
                low, high = map(min if function == "min" else max, *ends)
        # Conditions on the atom itself may narrow the range.
        alone = polynomial({(atom,): 1})
        return max(low, self._floors.get(alone, low)), min(high, -self._floors.get(-alone, -high))

    def _record(self, size: int, relation: str) -> None:
        self.add(Condition(size, relation, str(self.place() or "")))


def _factored(size: Size) -> tuple[int, int, int]:
    """Returns `(unit, factor, constant)` such that `size == unit * factor + constant`, with the largest factor."""
    factor = math.gcd(*(n for atoms, n in size.terms.items() if atoms))
    return polynomial({atoms: n // factor for atoms, n in size.terms.items() if atoms}), factor, size.terms.get((), 0)


@contextlib.contextmanager
def assuming(sizes: Sizes, decides_equality: bool = False) -> Iterator[Assumptions]:
    """Makes these named sizes comparable inside the `with` block, and yields the scope that collects conditions.

    A front end passes `decides_equality`, since a program's meaning can depend on whether two sizes are equal. After
    the front end, extents that must agree are the same expression. A pass uses `==` only to ask whether an optimisation
    is safe, so a false answer does no harm.
    """
    scope = Assumptions(sizes, decides_equality)
    with using(scope if sizes else SCOPE.get()):
        yield scope


@contextlib.contextmanager
def tentatively() -> Iterator[None]:
    """Rolls back the conditions recorded inside the `with` block if it raises an exception."""
    scope = SCOPE.get() or Assumptions(NO_SIZES, False)
    before = dict(scope._conditions), dict(scope._floors)
    try:
        yield
    except BaseException:
        (scope._conditions, scope._floors), scope._bounds = before, {}
        raise


def ascribe_conditions(place: Callable[[], object]) -> None:
    """Sets the callback that gives the source line to which the active scope attributes each new condition."""
    if scope := SCOPE.get():
        scope.place = place


@contextlib.contextmanager
def structurally() -> Iterator[None]:
    """Makes `==` mean "the same expression" inside the `with` block, so that it records no condition.

    Use it for code that stays correct if it treats two equal sizes as unequal.
    """
    scope = SCOPE.get() or Assumptions(Sizes(), False)
    before, scope.decides_equality = scope.decides_equality, False
    try:
        yield
    finally:
        scope.decides_equality = before


def solved(sizes: Sizes) -> tuple[dict[str, int], Sizes]:
    """Eliminates named sizes by solving the `==` conditions. For example, `m == n + 1` replaces `m` by `n + 1`.

    Returns an expression for each original name, and the names and conditions that remain. If an equality cannot be
    solved for one name, all its names are fixed at their example values.
    """
    values, solution = dict(sizes.values), {name: Size.named(name) for name in sizes.names}
    for condition in sizes.conditions:
        if condition.relation == "==" and type(size := substituted(condition.size, solution)) is Size:
            step = _solve_for_one_name(size, sizes.names) or {name: values[name] for name in names_in(size)}
            solution = {name: substituted(each, step) for name, each in solution.items()}
    left = {*names_in(tuple(solution.values()))}
    scope = Assumptions(Sizes(tuple(pair for pair in sizes.values if pair[0] in left)), False)
    for condition in sizes.conditions:
        if type(size := substituted(condition.size, solution)) is Size:
            scope.add(replace(condition, size=size))
    return solution, scope.sizes


def _solve_for_one_name(size: Size, names: list[str]) -> dict[str, int] | None:
    """Solves `size == 0` for one name in terms of the others, or returns None.

    It prefers the solution with the fewest minus signs, and then the name that was declared last.
    """
    # The candidates are the names that have a linear term with the coefficient 1 or -1.
    signs = {name: sign for name in reversed(names) if abs(sign := size.terms.get((Atom(name),), 0)) == 1}
    steps = ({name: Size.named(name) - sign * size} for name, sign in signs.items())
    # A candidate fails if its name also appears in another term, as in `n + n*m`.
    valid = (step for step in steps if same(substituted(size, step), 0))
    return min(valid, key=lambda step: str(*step.values()).count("-"), default=None)
