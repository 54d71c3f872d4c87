"""Adapts an ONNX model to `Program`, the interface through which motune calls, compiles and tunes any program.

A program *binds* a call, which checks its arguments and computes their *signature* (their dtypes and shapes). It also
*captures* the graph for a signature, which here means importing the model at those shapes. A `Call` holds the
arguments, their signature and their arrays, and a `Port` is an input as the model declares it. A *named size* is a
symbolic dimension, with which one graph serves many shapes.
"""

from __future__ import annotations

import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.arguments import ELEMENT_NAMES, PLAIN_ARRAYS, in_order, require_array
from motune.frontends.dimensions import Declaration, Extents, shape_at
from motune.frontends.graph_program import FlatProgram
from motune.frontends.onnx.builder import Folded
from motune.frontends.onnx.importer import import_model
from motune.frontends.onnx.model import Model, Port
from motune.frontends.program import Call, Capture
from motune.ir.types import Array, Shape, TensorType


def open_model(path: Path) -> ModelProgram:
    """Reads a `.onnx` file as a program. The optional `onnx` package is imported only when this is called."""
    if not importlib.util.find_spec("onnx"):
        raise ArgumentError(f"{path}: reading a model needs the onnx package; run pip install onnx")
    from motune.frontends.onnx.reading import read_model

    return ModelProgram(read_model(path), path)


@dataclass(frozen=True)
class Import(Capture):
    """The graph of a model at one set of input shapes, which may have named sizes, and the names of its outputs."""

    outputs: tuple[str, ...]

    def returned(self, results: Sequence[Array], call: Call) -> dict[str, Array]:
        """Returns the graph's results by output name. A result that is one of the call's input arrays is copied."""
        return dict(zip(self.outputs, call.all_detached(results), strict=True))


class ModelProgram(FlatProgram):
    """An ONNX model as a program. It takes arrays by position or name, and returns a dict of arrays by output name."""

    def __init__(self, model: Model, path: Path | None = None) -> None:
        """`path` is the model's file, which other runtimes need to run it for comparison. Pickling drops it."""
        self.model, self.name, self.path = model, model.name, path
        self.input_names = [port.name for port in model.inputs]
        self._declarations = [*map(str, model.inputs)]
        #: The axes that the model declares as dynamic, with their names. The extent "?" is such an axis with no name.
        self.dynamic = [
            Declaration(port.name, axis, extent.strip("?"))
            for port in model.inputs
            for axis, extent in enumerate(port.shape or ())
            if isinstance(extent, str)
        ]
        #: The folded constants that the model's graphs share. An entry is dropped when no graph uses it.
        self._folded: Folded = WeakValueDictionary()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        """Checks a call's arguments against the declared inputs, and returns them as arrays with their signature."""
        values = in_order(self.name, self.input_names, args, kwargs)
        arrays = [
            x if type(x) is np.ndarray and not port.half else self._convert(x, port)
            for x, port in zip(values, self.model.inputs, strict=True)
        ]
        types = [(ELEMENT_NAMES.get(array.dtype), array.shape) for array in arrays]
        # `_convert` raises an error for an array that does not match its declaration. It is called for only one input
        # of each distinct pair of declaration and type, since a decoder has dozens of key and value caches that are all
        # alike.
        for index in dict(zip(zip(self._declarations, types, strict=True), itertools.count())).values():
            self._convert(arrays[index], self.model.inputs[index])
        # A signature's first entry describes the nesting of the arguments, and a model's inputs have none.
        return Call(args, kwargs, ((), *types), arrays)

    def _convert(self, value: Any, port: Port) -> Array:
        """Returns an argument as an array that the declared input accepts, or raises `ArgumentError` with advice."""
        array = np.asarray(value) if isinstance(value, np.generic | int | float) else value
        array = port.widened(array) if type(array) in PLAIN_ARRAYS else array
        if type(array) in PLAIN_ARRAYS and port.takes(array.dtype.newbyteorder("="), array.shape):
            return array
        place = f"{self.name}: the input {port.name}"
        is_convertible = require_array(array, place, port).dtype.newbyteorder("=") != port.dtype
        advice = f"convert it with .astype(np.{port.dtype})" if is_convertible else "export it with dynamic axes"
        raise ArgumentError(f"{place} is {TensorType.of(array)}, and the model takes {port}; {advice}")

    def capture(self, call: Call) -> Import:
        return self.at([array.shape for array in call.arrays])

    def capture_sized(self, call: Call, sizes: Extents) -> Import:
        """Imports the model at the call's shapes, but with a named size for each dimension that is in `sizes`."""
        return self.at([shape_at(sizes, name, array.shape) for name, array in self.leaves(call).items()])

    def at(self, shapes: Sequence[Shape]) -> Import:
        """Imports the model for inputs of these shapes."""
        types = [TensorType(port.dtype, shape) for port, shape in zip(self.model.inputs, shapes, strict=True)]
        return Import(import_model(self.model, types, self._folded), self.model.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelProgram, (self.model,)
