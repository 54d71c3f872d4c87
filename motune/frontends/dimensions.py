"""Describes the dimensions of a call, and matches them against the symbolic shapes that a graph accepts.

A *dimension* is one axis of an array argument, or a Python int argument. A *named size* is a symbolic variable that
stands for dimensions in a graph, so that one compiled graph serves many shapes. Though typed as `int`, an extent may be
a `Size`, an expression of named sizes. A `Sizes` lists a graph's named sizes, with an example value for each and the
conditions that they must meet.

A call's *signature* is the tuple of its nesting, dtypes, shapes and static values, and its *family* is the signature
without the dimensions' values. Arguments may nest, so each *leaf* (array or scalar) is identified by a *path* such as
`params['w'][0]`.
"""

from __future__ import annotations

import keyword
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from motune.errors import ArgumentError, IRError
from motune.ir.sizes import Condition, Size, Sizes, names_in, same, substituted


class Dimension(NamedTuple):
    """Identifies one axis of an array argument, or one int argument."""

    #: The path of a leaf among the arguments.
    argument: str
    #: The array's axis, or None if the argument is an int.
    axis: int | None

    def __str__(self) -> str:
        return self.argument if self.axis is None else f"axis {self.axis} of {self.argument}"


#: The value of each dimension, in the order of the arguments.
Extents = Mapping[Dimension, int]


def extents_of(leaves: Mapping[str, Any]) -> dict[Dimension, int]:
    """Returns the value of every dimension, given a call's leaves by path. Anything with a `shape` is an array."""
    found = {}
    for path, leaf in leaves.items():
        if type(leaf) in (int, Size):
            found[Dimension(path, None)] = leaf
        elif type(shape := getattr(leaf, "shape", None)) is tuple:
            found.update({Dimension(path, axis): extent for axis, extent in enumerate(shape)})
    return found


def shape_at(extents: Extents, argument: str, shape: Sequence[int]) -> tuple[int, ...]:
    """Returns an argument's shape, with the value from `extents` for each axis that is listed there."""
    return tuple(extents.get(Dimension(argument, axis), extent) for axis, extent in enumerate(shape))


def split_signature(signature: Any) -> tuple[Hashable, list[int]]:
    """Splits a signature into its family and the values of its dimensions, in order."""
    family, numbers = [signature[0]], list[int]()
    for entry in signature[1:]:
        # In the family, an array's entry (dtype, shape) becomes (dtype, rank), and an int's (int, value) becomes `int`.
        if type(entry) is tuple and type(entry[0]) is str:
            numbers += entry[1]
            entry = entry[0], len(entry[1])
        elif type(entry) is tuple and entry[0] is int:
            numbers.append(entry[1])
            entry = int
        family.append(entry)
    return tuple(family), numbers


def join_signature(family: Any, numbers: Iterable[int]) -> Hashable:
    """The inverse of `split_signature`."""
    rest = iter(numbers)

    def filled(entry: Any) -> Any:
        is_array = type(entry) is tuple and type(entry[0]) is str
        return (entry[0], tuple(next(rest) for _ in range(entry[1]))) if is_array else entry

    return (family[0], *((int, next(rest)) if entry is int else filled(entry) for entry in family[1:]))


class Declaration(NamedTuple):
    """A statement, by the user's `dynamic=` option or by a model, that some dimensions will change between calls."""

    #: A leaf's path, or that of a container of leaves.
    argument: str
    #: The axis, which may count from the end. None means every axis of an array, or the value of an int argument.
    axis: int | None
    #: The size's name, or "" for none. Dimensions with the same name are meant to be equal.
    name: str


def declared(declarations: Iterable[Declaration], extents: Extents, strict: bool = False) -> dict[Dimension, str]:
    """Returns the dimensions that the declarations cover, each with its declared name.

    With `strict`, a declaration that covers no dimension is an error.
    """
    # An argument's last axis is listed last, which gives its rank. An int counts as rank 1.
    ranks = {each.argument: (each.axis or 0) + 1 for each in extents}
    names = {}
    for argument, axis, name in declarations:
        paths = [path for path in ranks if path == argument or path.startswith((f"{argument}[", f"{argument}."))]
        found = [
            x for x in extents if x.argument in paths and axis in (None, x.axis, (x.axis or 0) - ranks[x.argument])
        ]
        if strict and not found:
            listed = ", ".join(ranks) if not paths else f"an axis below {ranks[paths[0]]}, or True for an int"
            missing = Dimension(argument, axis if paths else None)
            raise ArgumentError(f"dynamic names {missing}, which is no array's axis and no int; give {listed}")
        names.update(dict.fromkeys(found, name))
    return names


def contradiction(names: Mapping[Dimension, str], extents: Extents) -> str | None:
    """Returns a message if two dimensions with the same name have different values, and otherwise None."""
    firsts: dict[str, Dimension] = {}
    for each, name in names.items():
        if name and extents[first := firsts.setdefault(name, each)] != extents[each]:
            return f"{each} is {extents[each]} and {first} is {extents[first]}, but both are the size {name!r}"
    return None


def name_sizes(names: Mapping[Dimension, str], extents: Extents) -> tuple[dict[Dimension, int], Sizes]:
    """Creates a named size for each dimension in `names`. Dimensions with the same name and value share a size.

    Returns each dimension's size, and a `Sizes` with their values in this call. Names are made into unique identifiers,
    and an unnamed dimension is called after its path and axis.
    """
    given: dict[tuple[object, int], str] = {}
    for each, name in names.items():
        if (key := (name or each, extents[each])) not in given:
            text = name or (each.argument if each.axis is None else f"{each.argument} {each.axis}")
            # Join the runs of letters and digits by "_", so that `p['w'] 0` becomes `p_w_0`. Put an "n" before a name
            # that is empty or starts with a digit.
            text = re.sub(r"^(?=\d|$)", "n", "_".join(re.findall(r"[A-Za-z0-9]+", text))[:60])
            while keyword.iskeyword(text) or text in given.values():
                text += "_"
            given[key] = text
    sizes = {each: Size.named(given[name or each, extents[each]]) for each, name in names.items()}
    return sizes, Sizes(tuple((text, value) for (_, value), text in given.items()))


class Pattern:
    """The dimensions that a graph accepts within one family, each as a number or an expression of named sizes.

    To match a call, each named size takes its value from one dimension, its *source*. Every other dimension must then
    equal its expression, and the conditions in `sizes` must hold.
    """

    def __init__(self, extents: Extents, sizes: Sizes) -> None:
        self.dimensions, self.extents, self.sizes = [*extents], [*extents.values()], sizes
        #: The index of each named size's source dimension.
        self.sources = {name: self._source(name) for name in sizes.names}
        # Many dimensions have the same expression, so `match` evaluates each distinct one only once.
        self._distinct = [*dict.fromkeys(self.extents)]
        self._distinct_index = [*map(self._distinct.index, self.extents)]

    def _source(self, name: str) -> int:
        """Returns the index of the dimension to read a named size from: the simplest that equals the size.

        An extent that must be a multiple of 4 is written `4*(n//4)`, and also serves as the source of `n`.
        """
        example = dict(self.sizes.values)
        alone = [n for n, x in enumerate(self.extents) if {*names_in(x)} == {name}]
        if not (found := [n for n in alone if substituted(self.extents[n], example) == example[name]]):
            raise IRError(f"no call gives the size {name} a value; make it the extent of an input's axis")
        return min(found, key=lambda n: len(str(self.extents[n])))

    def match(self, numbers: list[int]) -> dict[str, int] | None:
        """Returns the values of the named sizes if a call's dimensions, `numbers`, fit the pattern, or else None."""
        values = {name: numbers[source] for name, source in self.sources.items()}
        expected = substituted(tuple(self._distinct), values)
        fits = [*map(expected.__getitem__, self._distinct_index)] == numbers and all(n >= 0 for n in values.values())
        return values if fits and not self.sizes.broken_by(values) else None

    @property
    def variables(self) -> list[str]:
        """A variable name for each dimension, in which to state `requirements`.

        A source dimension has its size's name, and any other is called after its index, as in `#3#`.
        """
        names = {source: name for name, source in self.sources.items()}
        return [names.get(index, f"#{index}#") for index in range(len(self.extents))]

    def requirements(self, more: Iterable[Condition] = ()) -> dict[Condition, str]:
        """Returns every condition on the `variables` that a call must meet, including `more`, each with its message."""
        found = {}
        for variable, dimension, extent in zip(self.variables, self.dimensions, self.extents, strict=True):
            # A dimension must equal its expression, which needs no condition if the expression is its variable.
            if not same(gap := Size.named(variable) - extent, 0):
                other = self.dimensions[self.sources[str(extent)]] if str(extent) in self.sources else None
                found[Condition(gap, "==")] = f"{dimension} must " + (
                    f"equal {other}" if other else f"be {extent}{self._legend(extent)}"
                )
        # A `Condition` compares its expression with 0, so the first group says that no named size is negative.
        for each in (*(Condition(Size.named(x), ">=") for x in self.sources), *self.sizes.conditions, *more):
            asker = f"{each.place} needs" if each.place else "the compiled code needs"
            found.setdefault(each, f"{asker} {each}{self._legend(each.size)}")
        return found

    def mismatches(self, numbers: Sequence[int]) -> list[str]:
        """Returns a message for each requirement that a call's dimensions break."""
        values = dict(zip(self.variables, numbers, strict=True))
        places = dict(zip(self.variables, self.dimensions, strict=True))
        broken = {each: text for each, text in self.requirements().items() if not each.holds(values)}
        return [
            f"{text}, and " + " and ".join(f"{places[x]} is {values[x]}" for x in dict.fromkeys(names_in(each.size)))
            for each, text in broken.items()
        ]

    def _legend(self, size: int) -> str:
        """Returns a note such as " (n is axis 0 of x)" that explains the names in a size.

        A size that is called after its own int argument needs no note, so the result may be "".
        """
        names = [x for x in dict.fromkeys(names_in(size)) if str(self.dimensions[self.sources[x]]) != x]
        return f" ({', '.join(f'{name} is {self.dimensions[self.sources[name]]}' for name in names)})" if names else ""
