"""The front end for a program that is already an IR graph, such as a `.moir` file.

It also has `FlatProgram`, the base class of both this front end and ONNX's. A *capture* is a program's graph for one
call's dtypes and shapes. A graph with *named sizes* (symbolic dimensions) accepts many shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.arguments import ELEMENT_NAMES, flat_signature, in_order, require_array
from motune.frontends.dimensions import Declaration, Extents, Pattern, extents_of, split_signature
from motune.frontends.program import Call, Capture, Program
from motune.ir.graph import Graph
from motune.ir.ops import Input
from motune.ir.sizes import is_symbolic
from motune.ir.types import DTYPE_NAMES, Array, TensorType
from motune.ir.verifier import verify


class FlatProgram(Program):
    """A program whose inputs are a flat list of arrays, passed by position or by name.

    It has no Python function, so its `original` runs its graph in the IR interpreter.
    """

    input_names: list[str]

    def copy(self, call: Call) -> Call:
        """Returns the same call with copies of its arrays."""
        copies = [np.array(array) for array in call.arrays]
        count = len(call.args)
        return self.bind(tuple(copies[:count]), dict(zip(self.input_names[count:], copies[count:], strict=True)))

    def leaves(self, call: Call) -> Mapping[str, Any]:
        """Returns the call's arrays by name. Arguments are not nested here, so each is one leaf."""
        return dict(zip(self.input_names, call.arrays, strict=True))

    @property
    def original(self) -> Callable[..., Any]:
        return self._run

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Interprets the graph on a call, writes back the mutated arguments, and returns the results."""
        capture = self.capture(call := self.bind(args, kwargs))
        # `reference` runs the untuned graph in the interpreter, and leaves the call's arrays unchanged.
        graph, outputs = capture.graph, self.reference(capture, call)
        # A graph's outputs are its results, and then the new contents of each input that it writes to.
        for (target, _), value in zip(graph.writes, outputs[len(graph.results) :], strict=True):
            call.arrays[graph.inputs.index(target)][...] = value
        return capture.returned(outputs[: len(graph.results)], call)


class GraphProgram(FlatProgram, Capture):
    """Wraps an IR graph as a `Program`, which is also a `Capture` of that graph.

    A call returns None, one array or a tuple, for a graph with zero, one or several results.
    """

    def __init__(self, graph: Graph) -> None:
        verify(graph)
        Capture.__init__(self, graph)
        self.name = graph.name
        self._inputs = [op.operator for op in graph.inputs if isinstance(op.operator, Input)]
        self.input_names = [input.name for input in self._inputs]
        self._expected = [(DTYPE_NAMES[op.type.dtype], op.type.shape) for op in graph.inputs]
        extents = extents_of({input.name: input.type for input in self._inputs})
        #: The shapes that the graph accepts if it has named sizes, or None if its shapes are fixed.
        self._pattern = Pattern(extents, graph.sizes) if graph.sizes else None
        # Each axis whose extent is symbolic is declared to vary between calls, under that extent's name.
        self.dynamic = [
            Declaration(argument, axis, str(extent))
            for (argument, axis), extent in extents.items()
            if is_symbolic(extent)
        ]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        arrays = in_order(self.name, self.input_names, args, kwargs)
        for i, value in enumerate(arrays):
            if type(value) is not np.ndarray or (ELEMENT_NAMES.get(value.dtype), value.shape) != self._expected[i]:
                arrays[i] = self._convert(value, self._inputs[i])
        return Call(args, kwargs, flat_signature(arrays), arrays)

    def _convert(self, value: Any, input: Input) -> Array:
        """Converts an argument that is not an ndarray of exactly the input's type, or raises an `ArgumentError`.

        It accepts a scalar that fits the dtype, a memory map and, if the graph has named sizes, other extents.
        """
        place, dtype = f"{self.name}: the argument {input.name}", input.type.dtype
        if type(value) in (bool, int, float):
            is_in_range = dtype.kind not in "iu" or np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
            value = np.asarray(value, dtype if is_in_range and np.result_type(dtype, value) == dtype else None)
        elif isinstance(value, np.generic):
            value = np.asarray(value)
        given = TensorType.of(array := require_array(value, place, input.type))
        if (given.dtype, given.rank) != (dtype, input.type.rank) or (given != input.type and not self._pattern):
            raise ArgumentError(f"{place} is {given}, and the graph takes only {input.type}")
        return array

    def capture(self, call: Call) -> Capture:
        """Returns the graph at this call's shapes. `Capture.at` substitutes numbers for any named sizes."""
        return self.at(self._values(call)) if self._pattern else self

    def capture_sized(self, call: Call, sizes: Extents) -> Capture | None:
        """Returns the graph with its named sizes still symbolic, or None if it has no named sizes.

        Each named size has an example value for the compiler to work with, which is set to the value in this call.
        `sizes`, the dimensions that the caller wants symbolic, is ignored: the graph's input types already say which
        are, and it cannot be traced again with others.
        """
        if not self._pattern:
            return None
        example = replace(self.graph.sizes, values=tuple(self._values(call).items()))
        return GraphProgram(replace(self.graph, sizes=example))

    def _values(self, call: Call) -> dict[str, int]:
        """Returns the values of the graph's named sizes in this call, or raises an error if the shapes do not fit."""
        assert self._pattern
        # The extent of every axis of every argument, in order.
        extents = split_signature(call.signature)[1]
        if not (values := self._pattern.match(extents)):
            raise ArgumentError(f"{self.name}: {self._pattern.mismatches(extents)[0]}; pass arrays that fit the graph")
        return values
