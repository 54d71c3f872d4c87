"""`Size`, a symbolic integer: a polynomial over *named sizes*, such as a batch size known only at run time.

Expressions are kept in a normal form, so that equal polynomials have the same text. A `Size` can stand wherever an
extent, a stride or an offset can, and annotations call both `int`. Arithmetic gives another expression. A comparison or
`int()` needs a value, so it asks the active `Scope`, which answers for the call being compiled and records the answer
as a *condition* on later calls. Code written for plain ints thus stays correct on a `Size`. At worst, it records
conditions that make the compiled program valid for fewer calls.
"""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from motune.errors import IRError

T = TypeVar("T")

#: The limits of `parse_size`: the most characters in an expression, and the most terms that it may expand to.
MAX_LENGTH, MAX_TERMS = 4000, 64


class Atom(str):
    """A variable of the polynomial: a name, or the `function` "//", "min" or "max" of two `operands`.

    An atom is the string of its own text, so it compares, hashes and sorts by that.
    """

    function = ""
    operands: tuple[int, ...] = ()


#: The coefficient of each product of atoms, which are sorted. `2*m*n + 3` is `{(m, n): 2, (): 3}`.
Terms = dict[tuple[Atom, ...], int]


class Scope(Protocol):
    """The object that a `Size` asks when it is compared or converted to an int. `conditions.py` implements it.

    `is_zero` and `is_not_negative` may record their answer as a condition, and `fix` the value that it returns.
    `is_surely_zero` is true only where that is proved.
    """

    #: Whether `==` may record a condition. If not, it is true only for sizes that are provably equal.
    decides_equality: bool

    def is_zero(self, size: Size) -> bool: ...
    def is_surely_zero(self, size: Size) -> bool: ...
    def is_not_negative(self, size: Size) -> bool: ...
    def fix(self, size: Size) -> int: ...


#: The active `Scope`, or None.
SCOPE = ContextVar[Any]("scope", default=None)


@contextlib.contextmanager
def using(scope: T) -> Iterator[T]:
    """Makes `scope` the active one inside the `with` block."""
    token = SCOPE.set(scope)
    try:
        yield scope
    finally:
        SCOPE.reset(token)


def _binary(function: Callable[[Any, Any], Any], on_sizes: Callable[[int, int], Any]) -> tuple[Any, Any]:
    """Returns the method for a binary operator of `Size`, and its reflected form.

    If both operands are integers or sizes, the method calls `on_sizes`. If one is a float or an array, the method
    converts the size to an int, which records the condition that it has exactly that value, and calls `function`.
    """

    def forward(x: Any, y: Any) -> Any:
        if type(x) in _PLAIN and type(y) in _PLAIN:
            return on_sizes(x, y)
        if isinstance(x, _INTEGERS) and isinstance(y, _INTEGERS):
            return on_sizes(*(each if type(each) is Size else int(each) for each in (x, y)))
        if not isinstance(y if type(x) is Size else x, float | np.floating | np.ndarray):
            return NotImplemented
        return function(*(int(each) if type(each) is Size else each for each in (x, y)))

    return forward, lambda x, y: forward(y, x)


@functools.lru_cache(1 << 14)
def _sum(x: int, y: int, sign: int = 1) -> int:
    total = Counter(terms_of(x))
    total.update({atoms: sign * factor for atoms, factor in terms_of(y).items()})
    return polynomial(total)


@functools.lru_cache(1 << 14)
def _product(x: int, y: int) -> int:
    total = Counter[tuple[Atom, ...]]()
    for ours, factor in terms_of(x).items():
        for theirs, other in terms_of(y).items():
            total[tuple(sorted(ours + theirs))] += factor * other
    return polynomial(total)


@functools.lru_cache(1 << 14)
def _quotient(x: int, y: int) -> int:
    """Returns `x // y`. Terms that the divisor divides exactly are divided, and the rest go into a `//` atom."""
    if type(y) is Size:
        return exact if (exact := _exact_quotient(x, y)) is not None else call("//", x, y)
    if y < 0:
        return -x // -y
    # For example, `(4*m + 2*n + 5) // 4` is `m + 1` plus `(2*n + 1) // 4`, which reduces to `n // 2`.
    whole = polynomial({atoms: n // y for atoms, n in terms_of(x).items() if n % y == 0 or not atoms})
    if type(rest := x - whole * y) is not Size:
        return whole
    common = math.gcd(y, *(n for atoms, n in rest.terms.items() if atoms))
    return whole + call("//", polynomial({atoms: n // common for atoms, n in rest.terms.items()}), y // common)


def _exact_quotient(x: int, y: Size) -> int | None:
    """Returns `x / y` by polynomial long division, or None if that leaves a remainder."""
    quotient, (lead, factor) = 0, next(iter(y.terms.items()))
    while terms := terms_of(x):
        atoms, coefficient = next(iter(terms.items()))
        # The divisor's leading term must divide the leading term of what is left, in both its coefficient and its
        # atoms.
        if coefficient % factor or Counter(lead) - Counter(atoms):
            return None
        term = polynomial({tuple(sorted((Counter(atoms) - Counter(lead)).elements())): coefficient // factor})
        quotient, x = quotient + term, x - term * y
    return quotient


def _checked_quotient(x: int, y: int) -> int:
    if not y:
        raise ZeroDivisionError("integer division or modulo by zero")
    return _quotient(x, y)


def _is_less_or_equal(x: int, y: int) -> bool:
    return _scope(gap).is_not_negative(gap) if type(gap := y - x) is Size else gap >= 0


def _is_equal(x: int, y: int) -> bool:
    if type(x) is Size and type(y) is Size and x.text == y.text:
        return True
    if type(gap := x - y) is not Size:
        return gap == 0
    scope: Scope | None = SCOPE.get()
    return scope is not None and (scope.is_zero(gap) if scope.decides_equality else scope.is_surely_zero(gap))


if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


class Size(_Integer):
    """A polynomial in atoms that is not a constant. Arithmetic whose result is constant returns a plain int.

    Only type checkers see it as a subclass of `int`. C code would read a real subclass's value directly, without asking
    the scope.
    """

    __slots__ = ("terms", "text")
    # This makes NumPy leave `array * size` to the reflected methods below.
    __array_ufunc__ = None

    terms: Terms
    text: str

    @staticmethod
    def named(name: str) -> int:
        """Returns the expression that is just this name."""
        return polynomial({(Atom(name),): 1})

    __add__, __radd__ = _binary(operator.add, _sum)
    __sub__, __rsub__ = _binary(operator.sub, lambda x, y: _sum(x, y, -1))
    __mul__, __rmul__ = _binary(operator.mul, _product)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, _checked_quotient)
    __mod__, __rmod__ = _binary(operator.mod, lambda x, y: x - x // y * y)
    __truediv__, __rtruediv__ = _binary(operator.truediv, lambda x, y: int(x) / int(y))
    __pow__, __rpow__ = _binary(operator.pow, lambda x, y: int(x) ** int(y))
    __le__, __ge__ = _binary(operator.le, _is_less_or_equal)
    __lt__, __gt__ = _binary(operator.lt, lambda x, y: _is_less_or_equal(x + 1, y))
    __eq__ = _binary(operator.eq, _is_equal)[0]

    def __neg__(self) -> int:
        return _product(self, -1)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not _scope(self).is_zero(self)

    def __index__(self) -> int:
        return _scope(self).fix(self)

    def __hash__(self) -> int:
        return hash(self.text)

    def __repr__(self) -> str:
        return self.text


_PLAIN = (int, Size)
_INTEGERS = (*_PLAIN, np.integer)


def _scope(size: Size) -> Scope:
    scope: Scope | None = SCOPE.get()
    if scope is None:
        raise IRError(f"the size {size} has no value here; fix the graph's sizes with Graph.at")
    return scope


def terms_of(x: int) -> Terms:
    """Returns the terms of a `Size` or of a plain int."""
    return x.terms if type(x) is Size else {(): x} if x else {}


def polynomial(terms: Terms) -> int:
    """Builds the normal form: a `Size` with its terms by falling degree, or an int if only the constant is left."""
    kept = {atoms: terms[atoms] for atoms in sorted(terms, key=lambda atoms: (-len(atoms), atoms)) if terms[atoms]}
    if not any(kept):
        return kept.get((), 0)
    size = Size()
    # Each term is written as in `+2*m*n` or `-n`. A coefficient of 1 is left out, except in the constant term.
    term_texts = ("+-"[n < 0] + "*".join(x if abs(n) == 1 and x else [str(abs(n)), *x]) for x, n in kept.items())
    size.terms, size.text = kept, "".join(term_texts).removeprefix("+")
    return size


def call(function: str, x: int, y: int) -> int:
    """Returns `function` ("//", "min" or "max") of two sizes: a number if both are numbers, and else a new atom.

    Between numbers, a divisor of 0 counts as 1.
    """
    if type(x) is not Size and type(y) is not Size:
        return x // (y or 1) if function == "//" else min(x, y) if function == "min" else max(x, y)
    if function == "//":
        atom = Atom("({}//{})".format(*(text if text.isalnum() else f"({text})" for text in map(str, (x, y)))))
    else:
        atom = Atom(f"{function}({','.join(sorted(map(str, (x, y))))})")
    atom.function, atom.operands = function, (x, y)
    return polynomial({(atom,): 1})


def same(x: object, y: object) -> bool:
    """Whether two extents or shapes are the same expression, and so always equal. It records no condition."""
    # A `Size` hashes by its text, so different expressions stop here before `==` can record a condition.
    return hash(x) == hash(y) and x == y


def substituted(value: T, sizes: Mapping[str, int]) -> T:
    """Returns `value` with each name in `sizes` replaced by the number or expression that it maps to.

    `value` is a size, or a tuple or dataclass that holds sizes.
    """
    x: Any = value
    if type(x) is Size:
        terms, x = x.terms, 0
        for atoms, term in terms.items():
            for atom in atoms:
                term *= _atom_at(atom, sizes)
            x += term
    elif type(x) is tuple:
        x = tuple([each if type(each) is int else substituted(each, sizes) for each in x])
    elif dataclasses.is_dataclass(x) and is_symbolic(x):
        x = type(value)(**{name: substituted(each, sizes) for name, each in _fields(x).items()})
    return x  # type: ignore[no-any-return]


def _atom_at(atom: Atom, sizes: Mapping[str, int]) -> int:
    """As `substituted`, for one atom."""
    if not atom.function:
        return sizes[atom] if atom in sizes else Size.named(atom)
    x, y = substituted(atom.operands, sizes)
    return _quotient(x, y) if atom.function == "//" and not same(y, 0) else call(atom.function, x, y)


def names_in(value: object) -> Iterator[str]:
    """Yields the names in a size, or in the sizes inside a tuple or a dataclass.

    Dataclasses that compare by identity, such as graphs, are not searched.
    """
    if type(value) is Size:
        for atom in (atom for atoms in value.terms for atom in atoms):
            yield from names_in(atom.operands) if atom.function else [str(atom)]
    elif type(value) is tuple:
        yield from (name for each in value if type(each) is not int for name in names_in(each))
    elif dataclasses.is_dataclass(value) and type(value).__eq__ is not object.__eq__:
        yield from names_in(tuple(_fields(value).values()))


def is_symbolic(*values: object) -> bool:
    """Whether any of the values mentions a named size."""
    return next(names_in(values), None) is not None


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


_OPERATORS = {ast.Add: _sum, ast.Sub: operator.sub, ast.Mult: _product, ast.FloorDiv: _quotient, ast.Mod: operator.mod}


def parse_size(text: str) -> int:
    """Parses an expression as `str` writes it. Python's parser builds the tree, and nothing in it is executed."""

    def read(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)) if type(number) is int and abs(number) < 2**63:
                return number
            case ast.Name(name):
                return Size.named(name)
            case ast.UnaryOp(ast.USub(), operand):
                return -read(operand)
            case ast.Call(ast.Name("min" | "max" as function), [x, y], []):
                return call(function, read(x), read(y))
            case ast.BinOp(x, symbol, y) if type(symbol) in _OPERATORS:
                result = _OPERATORS[type(symbol)](read(x), read(y))  # type: ignore[operator]
                if len(terms_of(result)) <= MAX_TERMS and len(str(result)) <= MAX_LENGTH:
                    return result
        raise ValueError

    try:
        size: int = read(ast.parse(text if len(text) <= MAX_LENGTH else "", mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        cause = f"{text[:40]!r} is not a size; use names and integers, with + - * // %, min and max"
        raise IRError(f"{cause}, in at most {MAX_TERMS} terms") from None
    return size
