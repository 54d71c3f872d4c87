"""What the rest of motune needs from a user's program, whichever front end reads it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from motune.frontends.dimensions import Declaration, Extents
from motune.ir.graph import Graph
from motune.ir.interpreter import interpret_apart
from motune.ir.sizes import NO_SIZES, Sizes
from motune.ir.types import Array


@dataclass(frozen=True, slots=True)
class Call:
    """One call's arguments, taken apart."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: Calls with equal signatures share a graph: it holds the structure, dtypes, shapes and static values. After the
    #: arguments' names it has an entry for each value, which for an array is its dtype's name and its shape.
    signature: Hashable
    #: The run-time values, in the order of the graph's inputs. Arrays are the caller's own, not copies.
    arrays: Sequence[Array]

    def detached(self, result: Array) -> Array:
        """A result that the caller can keep apart from the arguments. A back end may hand back one of those."""
        return result.copy() if id(result) in map(id, self.arrays) else result

    def all_detached(self, results: Sequence[Array]) -> list[Array]:
        given = {*map(id, self.arrays)}
        return [result.copy() if id(result) in given else result for result in results]


@dataclass(frozen=True)
class Capture:
    """A program at one signature, or with named sizes at many. It is plain data, and pickles.

    A front end whose program returns more than a flat list of arrays adds what it needs to rebuild that.
    """

    graph: Graph

    def at(self, values: Mapping[str, int], sizes: Sizes = NO_SIZES) -> Self:
        """The capture with numbers for its named sizes, or with expressions over `sizes`."""
        return replace(self, graph=self.graph.at(values, sizes))

    def check_conditions(self, call: Call) -> None:
        """Raise a `BranchError` if the call breaks a condition that the graph cannot check itself."""

    def returned(self, results: Sequence[Array], call: Call) -> Any:
        """What the program returns from `call`, given the values of the graph's results."""
        return call.detached(results[0]) if len(results) == 1 else tuple(map(call.detached, results)) or None


class Program(Protocol):
    """A user's program. It pickles; where its source does not, the copy cannot capture new signatures.

    Unless a front end says otherwise, the interpreter is the program's reference.
    """

    name: str
    #: The dimensions that the program itself says will change.
    dynamic: Sequence[Declaration] = ()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        """Take a call apart. This runs on every call of a tuned program, so it must be quick."""

    def copy(self, call: Call) -> Call:
        """The same call on copies of its arrays, in their memory order, which a run is free to mutate."""

    def capture(self, call: Call) -> Capture:
        """The program's graph for this call's signature. The call's arrays stay unchanged."""

    def capture_sized(self, call: Call, sizes: Extents) -> Capture | None:
        """The graph with named sizes for some dimensions, if it can have them. It runs under `assuming`."""

    def leaves(self, call: Call) -> Mapping[str, Any]:
        """The arguments' leaves, by their paths."""

    def check(self, capture: Capture, call: Call) -> Sequence[Array]:
        """Raise an error unless the capture computes what the program itself does on this call.

        It returns what `reference` would, so a caller that needs both runs the original no further time.
        """
        return self.reference(capture, call)

    @property
    def original(self) -> Callable[..., Any]:
        """The program as the user would run it without motune. It mutates its arguments as they would."""

    def reference(self, capture: Capture, call: Call) -> list[Array]:
        """The original's values for `capture.graph.outputs`. The call's arrays stay unchanged."""
        return interpret_apart(capture.graph, call.arrays)
