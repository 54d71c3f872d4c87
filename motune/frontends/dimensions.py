"""A call's dimensions, which are its arrays' axes and its Python ints, and the patterns of them that a graph takes."""

from __future__ import annotations

import keyword
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from motune.errors import ArgumentError, IRError
from motune.ir.sizes import Condition, Size, Sizes, names_in, same, substituted


class Dimension(NamedTuple):
    #: The path of a leaf among the arguments.
    argument: str
    #: None for an int.
    axis: int | None

    def __str__(self) -> str:
        return self.argument if self.axis is None else f"axis {self.axis} of {self.argument}"


#: The value of each dimension, in the order of the arguments.
Extents = Mapping[Dimension, int]


def extents_of(leaves: Mapping[str, Any]) -> dict[Dimension, int]:
    """Of a call's leaves by their paths. Anything with a shape may stand for an array."""
    found = {}
    for path, leaf in leaves.items():
        if type(leaf) in (int, Size):
            found[Dimension(path, None)] = leaf
        elif type(shape := getattr(leaf, "shape", None)) is tuple:
            found.update({Dimension(path, axis): extent for axis, extent in enumerate(shape)})
    return found


def shape_at(extents: Extents, argument: str, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(extents.get(Dimension(argument, axis), extent) for axis, extent in enumerate(shape))


def split_signature(signature: Any) -> tuple[Hashable, list[int]]:
    """A signature's family, which is all of it but its dimensions, and the values of those."""
    family, numbers = [signature[0]], list[int]()
    for entry in signature[1:]:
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
    """Says ahead that some dimensions will change from call to call."""

    #: A leaf's path, or that of a container of leaves.
    argument: str
    #: None for all of an array's, or for an int.
    axis: int | None
    #: Dimensions of one name are meant to be equal. It is empty if there is none.
    name: str


def declared(declarations: Iterable[Declaration], extents: Extents, strict: bool = False) -> dict[Dimension, str]:
    """The name of each dimension that is declared. With `strict`, a declaration that fits none is an error."""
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
    """How two dimensions of one name differ, if any do."""
    firsts: dict[str, Dimension] = {}
    for each, name in names.items():
        if name and extents[first := firsts.setdefault(name, each)] != extents[each]:
            return f"{each} is {extents[each]} and {first} is {extents[first]}, but both are the size {name!r}"
    return None


def name_sizes(names: Mapping[Dimension, str], extents: Extents) -> tuple[dict[Dimension, int], Sizes]:
    """A named size for each of these dimensions. Those that agree in both their name and their value share one."""
    given: dict[tuple[object, int], str] = {}
    for each, name in names.items():
        if (key := (name or each, extents[each])) not in given:
            text = name or (each.argument if each.axis is None else f"{each.argument} {each.axis}")
            text = re.sub(r"^(?=\d|$)", "n", "_".join(re.findall(r"[A-Za-z0-9]+", text))[:60])
            while keyword.iskeyword(text) or text in given.values():
                text += "_"
            given[key] = text
    sizes = {each: Size.named(given[name or each, extents[each]]) for each, name in names.items()}
    return sizes, Sizes(tuple((text, value) for (_, value), text in given.items()))


class Pattern:
    """The calls of one family that a graph takes. Each named size is read from one dimension, and the rest must fit."""

    def __init__(self, extents: Extents, sizes: Sizes) -> None:
        self.dimensions, self.extents, self.sizes = [*extents], [*extents.values()], sizes
        #: The index of the dimension that gives each name its value.
        self.sources = {name: self._source(name) for name in sizes.names}
        self._distinct = [*dict.fromkeys(self.extents)]
        self._kinds = [*map(self._distinct.index, self.extents)]

    def _source(self, name: str) -> int:
        """A dimension that is the name itself. One that must be a multiple of 4 is `4*(n//4)`, which does as well."""
        example = dict(self.sizes.values)
        alone = [n for n, x in enumerate(self.extents) if {*names_in(x)} == {name}]
        if not (found := [n for n in alone if substituted(self.extents[n], example) == example[name]]):
            raise IRError(f"no call gives the size {name} a value; make it the extent of an input's axis")
        return min(found, key=lambda n: len(str(self.extents[n])))

    def match(self, numbers: list[int]) -> dict[str, int] | None:
        """The values of the named sizes, if the dimensions fit."""
        values = {name: numbers[source] for name, source in self.sources.items()}
        expected = substituted(tuple(self._distinct), values)
        fits = [*map(expected.__getitem__, self._kinds)] == numbers and all(n >= 0 for n in values.values())
        return values if fits and not self.sizes.broken_by(values) else None

    @property
    def variables(self) -> list[str]:
        """A name for each dimension's value. That of a source is its size's own."""
        names = {source: name for name, source in self.sources.items()}
        return [names.get(index, f"#{index}#") for index in range(len(self.extents))]

    def requirements(self, more: Iterable[Condition] = ()) -> dict[Condition, str]:
        """All that a call must meet, as conditions on the `variables`, each with its words for the user."""
        found = {}
        for variable, dimension, extent in zip(self.variables, self.dimensions, self.extents, strict=True):
            if not same(gap := Size.named(variable) - extent, 0):
                other = self.dimensions[self.sources[str(extent)]] if str(extent) in self.sources else None
                found[Condition(gap, "==")] = f"{dimension} must " + (
                    f"equal {other}" if other else f"be {extent}{self._legend(extent)}"
                )
        for each in (*(Condition(Size.named(x), ">=") for x in self.sources), *self.sizes.conditions, *more):
            asker = f"{each.place} needs" if each.place else "the compiled code needs"
            found.setdefault(each, f"{asker} {each}{self._legend(each.size)}")
        return found

    def objections(self, numbers: Sequence[int]) -> list[str]:
        """Why the dimensions do not fit."""
        values = dict(zip(self.variables, numbers, strict=True))
        places = dict(zip(self.variables, self.dimensions, strict=True))
        broken = {each: text for each, text in self.requirements().items() if not each.holds(values)}
        return [
            f"{text}, and " + " and ".join(f"{places[x]} is {values[x]}" for x in dict.fromkeys(names_in(each.size)))
            for each, text in broken.items()
        ]

    def _legend(self, size: int) -> str:
        names = [x for x in dict.fromkeys(names_in(size)) if str(self.dimensions[self.sources[x]]) != x]
        return f" ({', '.join(f'{name} is {self.dimensions[self.sources[name]]}' for name in names)})" * bool(names)
