"""Adapts a PyTorch module to `Program`, the interface through which motune calls, compiles and tunes any program.

The module is exported to ONNX, and an IR graph (a *capture*) is imported from that model for each set of input shapes.
An export is valid only for some calls, so a program keeps a list of them, and adds to it as needed. A call's
*signature* is the structure, dtypes, shapes and non-tensor values of its arguments. Its *family* is the signature
without the dimensions. An export serves the calls of one family whose dimensions meet its *conditions*, the assumptions
that the exporter made about sizes, such as that the batch is at least 2.

A `Call` holds the arguments, their signature, and in `arrays` their tensors as NumPy arrays. An export stores its
arguments with `...` in place of each tensor. `tensors.outline` gives a call's arguments in that form, and `filler` puts
tensors back.
"""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from motune.errors import ArgumentError, MotuneError
from motune.frontends.arguments import Parameters
from motune.frontends.dimensions import Extents, shape_at, split_signature
from motune.frontends.onnx.agreement import disagreement
from motune.frontends.onnx.builder import Folded
from motune.frontends.onnx.importer import import_model
from motune.frontends.onnx.model import Model
from motune.frontends.program import Call, Capture, Program
from motune.frontends.torch import tensors
from motune.frontends.torch.export import Export, ModuleImport, filler
from motune.frontends.torch.likely import likely_inputs
from motune.ir.types import DTYPES, Array, TensorType

if TYPE_CHECKING:
    from motune.frontends.torch.exporter import Source

#: Allows one export at a time, since the exporter patches PyTorch and the module while it runs.
_EXPORTING = threading.RLock()


def is_module(program: object) -> bool:
    """Returns whether `program` is an `nn.Module` or an `ExportedProgram`.

    It does not import PyTorch: a caller that has a module has imported it already.
    """
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(program, torch.nn.Module | torch.export.ExportedProgram)


def open_module(module: object) -> ModuleProgram:
    """Wraps a module as a program, after checking that the exporter's packages are installed."""
    if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxscript")):
        raise ArgumentError("exporting a module needs two more packages; run pip install onnx onnxscript")
    from motune.frontends.torch.exporter import Source

    source = Source(module)
    return ModuleProgram(source.name, source.parameters, source)


class ModuleProgram(Program):
    """A PyTorch module as a program, which takes the same arguments as the module.

    `source` wraps the live module, and makes a new export for any call that no existing export serves. `source` is None
    in a program that was loaded from a file, which has only its saved exports.
    """

    def __init__(
        self, name: str, parameters: Parameters, source: Source | None, exports: Sequence[Export] = ()
    ) -> None:
        self.name, self.parameters, self.source = name, parameters, source
        #: The exports so far, as pairs of a family and an export that serves calls of that family.
        self.exports = [(self._family(each), each) for each in exports]
        #: The folded constants that the imported graphs share. An entry is dropped when no graph uses it.
        self._folded: Folded = WeakValueDictionary()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return tensors.bind(self.name, self.parameters, args, kwargs)

    def call_like(self, export: Export, inputs: Sequence[Any]) -> Call:
        """Returns a call with these inputs for its tensors, and with the export's other arguments."""
        return self.bind(*self.parameters.map_all(filler(inputs), export.args, export.kwargs))

    def blank(self, signature: Any) -> Call:
        """Returns a call with this signature whose arrays are all zeros. An export of its family must exist."""
        export = dict(self.exports)[split_signature(signature)[0]]
        return self.call_like(export, [np.broadcast_to(DTYPES[name].type(), shape) for name, shape in signature[1:]])

    def copy(self, call: Call) -> Call:
        """Returns the same call with copies of its tensors or arrays."""
        copies: list[Any] = [np.array(array) for array in call.arrays]
        inputs = tensors.as_tensors(copies) if type(call) is tensors.TensorCall else copies
        return self.bind(*self.parameters.map_all(filler(inputs), *tensors.outline(self.parameters, call)))

    def leaves(self, call: Call) -> Mapping[str, Any]:
        """Returns the call's arrays, each under its path within the arguments."""
        found = self.parameters.leaves(call.args, call.kwargs)
        return dict(zip((path for path, leaf in found.items() if tensors.is_input(leaf)), call.arrays, strict=True))

    def capture(self, call: Call) -> ModuleImport:
        return self._import(self._export_for(call), call, {})

    def capture_sized(self, call: Call, sizes: Extents) -> ModuleImport | None:
        """Returns a graph with the symbolic dimensions in `sizes`, or None if the export's conditions rule that out."""
        export = self._export_for(call)
        shapes = [shape_at(sizes, path, array.shape) for path, array in self.leaves(call).items()]
        return self._import(export, call, sizes) if export.holds_for([n for shape in shapes for n in shape]) else None

    def check(self, capture: Capture, call: Call) -> Sequence[Array]:
        """Returns the module's outputs for a call, or raises `ArgumentError` if the graph's outputs differ from them.

        A loaded program has no module, so it returns the graph's outputs, from motune's interpreter, unchecked.
        """
        computed = self.reference(capture, call)
        if not self.source:
            return computed
        expected = self.source.outputs(call)
        if not (cause := disagreement(capture.graph, call.arrays, computed, expected)):
            return expected
        with _EXPORTING:
            place = self.source.first_difference(call)
        raise ArgumentError(
            f"{self.name}: its export differs from it{f', first at {place}' if place else ''}: {cause}. A module that "
            "draws random numbers or keeps state between calls cannot be compiled; otherwise please report it, and "
            "meanwhile tune the submodules around the fault"
        )

    def export_likely(self, seen: Sequence[tuple[Hashable, Sequence[int]]]) -> None:
        """Adds the exports that a saved file is likely to need, such as an export for a batch of 1.

        `seen` has the family and the dimensions of each call so far. A guessed input is skipped if running or exporting
        the module fails on it. The loaded program then raises an error with advice for such an input.
        """
        if not self.source:
            return
        # A module that exports only at fixed sizes has many exports. It is enough to guess from one export for each
        # family and pattern of extents that are 1.
        kinds = {
            (family, *(n == 1 for x in export.example for n in x.shape)): export
            for family, export in reversed(self.exports)
            if export.example
        }
        for (family, *_), export in kinds.items():
            for inputs in likely_inputs(export.example, [numbers for theirs, numbers in seen if theirs == family]):
                if not self._find_export(call := self.call_like(export, inputs)):
                    with _EXPORTING, contextlib.suppress(MotuneError):
                        # Running the module rejects unsuitable inputs sooner than the exporter would.
                        self.source.outputs(call)
                        self._add_export(self.source, call, is_guess=True)

    @property
    def original(self) -> Callable[..., Any]:
        if not self.source:
            raise ArgumentError(f"{self.name} was loaded without its module; pass the module itself")
        return self.source

    def _import(self, export: Export, call: Call, sizes: Extents) -> ModuleImport:
        """Imports an export at the call's shapes, overridden by `sizes`. Inputs are named after the arguments."""
        inputs = self.leaves(call)
        types = [TensorType.of(x).with_shape(shape_at(sizes, path, x.shape)) for path, x in inputs.items()]
        return ModuleImport(import_model(export.model, types, self._folded, [*inputs]), export)

    def _family(self, export: Export) -> Hashable:
        """Returns the family of an export's calls, by binding empty arrays of its inputs' ranks and dtypes."""
        blanks = [np.zeros((0,) * len(port.shape or ()), port.dtype) for port in export.model.inputs]
        return split_signature(self.call_like(export, blanks).signature)[0]

    def _find_export(self, call: Call) -> Export | None:
        family, numbers = split_signature(call.signature)
        return next((each for theirs, each in self.exports if theirs == family and each.holds_for(numbers)), None)

    def _export_for(self, call: Call) -> Export:
        """Returns an export that is valid for the call, and makes one if there is none yet."""
        if export := self._find_export(call):
            return export
        if not self.source:
            got = ", ".join(f"{path}={TensorType.of(array)}" for path, array in self.leaves(call).items())
            raise ArgumentError(
                f"{self.name} was loaded without its module, and none of its exports holds for ({got}) with these "
                "other arguments; call the tuned module with such arguments before you save it"
            )
        with _EXPORTING:
            return self._add_export(self.source, call)

    def _add_export(self, source: Source, call: Call, is_guess: bool = False) -> Export:
        """Exports the module for a call, adds the export to the list, and returns it.

        The export for a guessed call keeps no example inputs, so that saving again makes no further guesses from it.
        """
        export = source.export(call)
        model = _aligned(export.model, [each.model for _, each in self.exports])
        export = replace(export, model=model, example=() if is_guess else export.example)
        # The first export is made for the user's sample input, and the caller checks that graph against the module.
        # Nothing else checks a later export, so that is done here.
        if self.exports:
            self.check(self._import(export, call, {}), call)
        self.exports = [*self.exports, (split_signature(call.signature)[0], export)]
        return export

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleProgram, (self.name, self.parameters, self.source, [each for _, each in self.exports])


def _aligned(model: Model, earlier: Sequence[Model]) -> Model:
    """Returns the model with the node numbers and the weight objects of earlier exports, wherever they correspond.

    The tuner's choice of precision for a matrix product is keyed by the node's number, so one set of choices then
    serves all the exports. A node with no counterpart gets an unused number. Reusing the weight objects stores each
    weight only once.
    """
    numbers = {label: node.number for each in earlier for label, node in zip(_labels(each), each.nodes, strict=True)}
    offset = max(numbers.values(), default=0)
    nodes = [
        replace(node, number=numbers.get(label, offset + node.number))
        for label, node in zip(_labels(model), model.nodes, strict=True)
    ]
    weights = model.weights
    if known := {tensors.digest(weight.value): weight for each in earlier for weight in each.weights.values()}:
        weights = {name: known.get(tensors.digest(weight.value), weight) for name, weight in weights.items()}
    return replace(model, nodes=tuple(nodes), weights=weights)


def _labels(model: Model) -> list[tuple[str, int]]:
    """Returns a key for each node, by which nodes are matched across exports.

    The key has the node's operator and submodule, and the number of earlier nodes with the same operator and submodule.
    """
    seen, labels = Counter[str](), []
    for name in map(str, model.nodes):
        labels.append((name, seen[name]))
        seen[name] += 1
    return labels
