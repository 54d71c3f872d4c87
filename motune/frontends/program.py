"""Defines the interface between the front ends (NumPy, ONNX, PyTorch, IR text) and the rest of the compiler.

A `Program` wraps what the user passed. It binds arguments into a `Call`, whose *signature* is the key that selects a
graph, and produces a `Capture`, which holds that graph. A *named size* is a symbolic dimension. A capture that has
named sizes serves many signatures.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from motune.frontends.dimensions import Declaration, Extents
from motune.ir.graph import Graph
from motune.ir.interpreter import interpret_to_copies
from motune.ir.sizes import NO_SIZES, Sizes
from motune.ir.types import Array


@dataclass(frozen=True, slots=True)
class Call:
    """One call's arguments, with their signature and the flat list of arrays that the graph takes."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    #: The nesting, dtypes, shapes and static values (the ints, strings and the like that a graph is specialised to).
    #: Calls with equal signatures share a graph. It is a tuple of the arguments' names and then an entry for each
    #: value, which for an array is its dtype's name and its shape.
    signature: Hashable
    #: The run-time values, in the order of the graph's inputs. The arrays are not copied.
    arrays: Sequence[Array]

    def detached(self, result: Array) -> Array:
        """Returns the result, copied if it is an argument: a back end may return an input array itself as a result."""
        return result.copy() if id(result) in map(id, self.arrays) else result

    def all_detached(self, results: Sequence[Array]) -> list[Array]:
        """Applies `detached` to each result."""
        given = {*map(id, self.arrays)}
        return [result.copy() if id(result) in given else result for result in results]


@dataclass(frozen=True)
class Capture:
    """A program's graph for one signature, or for many if it has named sizes. It is plain data, and pickles.

    A front end whose programs return more than a flat list of arrays subclasses it, to rebuild their return values.
    """

    graph: Graph

    def at(self, values: Mapping[str, int], sizes: Sizes = NO_SIZES) -> Self:
        """Returns the capture with its named sizes replaced by `values`: numbers, or expressions over `sizes`."""
        return replace(self, graph=self.graph.at(values, sizes))

    def check_conditions(self, call: Call) -> None:
        """Raises `BranchError` if the call breaks a condition that the graph cannot check, such as `a is b`."""

    def returned(self, results: Sequence[Array], call: Call) -> Any:
        """Builds the program's return value from the graph's results: by default None, an array or a tuple."""
        return call.detached(results[0]) if len(results) == 1 else tuple(map(call.detached, results)) or None


class Program(Protocol):
    """A user's program, as a front end presents it.

    A program can be pickled. If the user's function or model cannot be pickled, the copy is unable to capture new
    signatures. Unless a front end overrides `reference`, correct outputs are defined by running the graph in the IR
    interpreter.
    """

    name: str
    #: The dimensions that the program itself declares to vary between calls, such as an ONNX model's batch axis.
    dynamic: Sequence[Declaration] = ()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        """Converts arguments to a `Call`. This runs on every call of a tuned program, so it must be fast."""

    def copy(self, call: Call) -> Call:
        """Returns the same call on copies of its arrays, in the same memory order, which a run is free to mutate."""

    def capture(self, call: Call) -> Capture:
        """Returns the program's graph for this call's signature. The call's arrays stay unchanged."""

    def capture_sized(self, call: Call, sizes: Extents) -> Capture | None:
        """Returns a graph in which the dimensions in `sizes` are named sizes, or None if the program cannot have any.

        The caller runs it inside `assuming`, which collects the conditions that the capture puts on the sizes.
        """

    def leaves(self, call: Call) -> Mapping[str, Any]:
        """Returns the arrays and scalars inside the arguments, each by a path such as `params['w'][0]`."""

    def check(self, capture: Capture, call: Call) -> Sequence[Array]:
        """Raises an error unless the capture computes what the program itself does on this call.

        It returns what `reference` would, so a caller that needs both runs the original only once.
        """
        return self.reference(capture, call)

    @property
    def original(self) -> Callable[..., Any]:
        """The program as the user would run it without motune. Calling it may mutate its arguments."""

    def reference(self, capture: Capture, call: Call) -> list[Array]:
        """Returns the original program's values for `capture.graph.outputs`. The call's arrays stay unchanged."""
        return interpret_to_copies(capture.graph, call.arrays)
