"""A PyTorch module as a program."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.arguments import Parameters
from motune.frontends.dimensions import Extents, shape_at, split_signature
from motune.frontends.onnx.agreement import disagreement
from motune.frontends.onnx.builder import Folded
from motune.frontends.onnx.importer import import_model
from motune.frontends.onnx.model import Model
from motune.frontends.program import Call, Capture, Program
from motune.frontends.torch import tensors
from motune.frontends.torch.export import Export, ModuleImport, filler
from motune.ir.graph import Builder, Graph
from motune.ir.types import DTYPES, Array, TensorType

if TYPE_CHECKING:
    from motune.frontends.torch.exporter import Source

#: The exporter patches PyTorch and the module while it runs.
_EXPORTING = threading.RLock()


def is_module(program: object) -> bool:
    """Whoever has a module has imported PyTorch, so this need not."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(program, torch.nn.Module | torch.export.ExportedProgram)


def open_module(module: object) -> ModuleProgram:
    if not (importlib.util.find_spec("onnx") and importlib.util.find_spec("onnxscript")):
        raise ArgumentError("exporting a module needs two more packages; run pip install onnx onnxscript")
    from motune.frontends.torch.exporter import Source

    source = Source(module)
    return ModuleProgram(source.name, source.parameters, source)


class ModuleProgram(Program):
    """It is called as the module is. A call that no export holds for gets a new one, while there is a `source`."""

    def __init__(
        self, name: str, parameters: Parameters, source: Source | None, exports: Sequence[Export] = ()
    ) -> None:
        self.name, self.parameters, self.source = name, parameters, source
        #: Each with the family of the signatures that it may take.
        self.exports = [(self._family(each), each) for each in exports]
        self._folded: Folded = WeakValueDictionary()

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return tensors.bind(self.name, self.parameters, args, kwargs)

    def call_like(self, export: Export, inputs: Sequence[Any]) -> Call:
        """With an export's static arguments."""
        return self.bind(*self.parameters.map_all(filler(inputs), export.args, export.kwargs))

    def blank(self, signature: Any) -> Call:
        """A call with no data, for a signature of an export's family."""
        export = dict(self.exports)[split_signature(signature)[0]]
        return self.call_like(export, [np.broadcast_to(DTYPES[name].type(), shape) for name, shape in signature[1:]])

    def copy(self, call: Call) -> Call:
        copies: list[Any] = [np.array(array) for array in call.arrays]
        rest = iter(tensors.as_tensors(copies) if type(call) is tensors.TensorCall else copies)
        return self.bind(
            *self.parameters.map_all(lambda x, _: next(rest) if tensors.is_input(x) else x, call.args, call.kwargs)
        )

    def leaves(self, call: Call) -> Mapping[str, Any]:
        found = self.parameters.leaves(call.args, call.kwargs)
        return dict(zip((path for path, leaf in found.items() if tensors.is_input(leaf)), call.arrays, strict=True))

    def capture(self, call: Call) -> ModuleImport:
        return self._import(self._export_for(call), call, {})

    def capture_sized(self, call: Call, sizes: Extents) -> ModuleImport | None:
        export = self._export_for(call)
        shapes = [shape_at(sizes, path, array.shape) for path, array in self.leaves(call).items()]
        return self._import(export, call, sizes) if export.holds_for([n for shape in shapes for n in shape]) else None

    def check(self, capture: Capture, call: Call) -> Sequence[Array]:
        """A loaded program has only the interpreter."""
        computed = self.reference(capture, call)
        if not self.source:
            return computed
        expected = self.source.outputs(call)
        if not (cause := disagreement(capture.graph, call.arrays, computed, expected)):
            return expected
        raise ArgumentError(
            f"{self.name}: its export differs from it: {cause}. A module that draws random numbers or keeps state "
            "between calls cannot be compiled; otherwise tune its submodules to find the one at fault"
        )

    @property
    def original(self) -> Callable[..., Any]:
        if not self.source:
            raise ArgumentError(f"{self.name} was loaded without its module; pass the module itself")
        return self.source

    def _import(self, export: Export, call: Call, sizes: Extents) -> ModuleImport:
        """The graph's inputs are named after the arguments."""
        inputs = self.leaves(call)
        types = [TensorType.of(x).with_shape(shape_at(sizes, path, x.shape)) for path, x in inputs.items()]
        graph = import_model(export.model, types, self._folded)
        return ModuleImport(_renamed(graph, [*inputs]), export)

    def _family(self, export: Export) -> Hashable:
        blanks = [np.zeros((0,) * len(port.shape or ()), port.dtype) for port in export.model.inputs]
        return split_signature(self.call_like(export, blanks).signature)[0]

    def _export_for(self, call: Call) -> Export:
        family, numbers = split_signature(call.signature)
        for theirs, export in self.exports:
            if theirs == family and export.holds_for(numbers):
                return export
        if not self.source:
            got = ", ".join(f"{path}={TensorType.of(array)}" for path, array in self.leaves(call).items())
            raise ArgumentError(
                f"{self.name} was loaded without its module, and none of its exports holds for ({got}) with these "
                "other arguments; call the tuned module with such arguments before you save it"
            )
        with _EXPORTING:
            return self._add_export(self.source, call, family)

    def _add_export(self, source: Source, call: Call, family: Hashable) -> Export:
        export = source.export(call)
        export = replace(export, model=_aligned(export.model, [each.model for _, each in self.exports]))
        # The first is checked as a sample is, and no later one may go unchecked.
        if self.exports:
            self.check(self._import(export, call, {}), call)
        self.exports = [*self.exports, (family, export)]
        return export

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleProgram, (self.name, self.parameters, self.source, [each for _, each in self.exports])


def _renamed(graph: Graph, names: Sequence[str]) -> Graph:
    builder = Builder(graph.name)
    new = {op: builder.input(name, op.type) for op, name in zip(graph.inputs, names, strict=True)}
    for op in graph.ops:
        builder.location = op.location
        new[op] = builder.keep(op, tuple(new[operand] for operand in op.operands))
    return builder.finish(new[result] for result in graph.results)


def _aligned(model: Model, earlier: Sequence[Model]) -> Model:
    """With the weights and the node numbers of earlier exports.

    A site's key is its node's number, so one plan serves them all.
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
    """Each node's operator and module, and how many such came before."""
    seen, labels = Counter[str](), []
    for name in map(str, model.nodes):
        labels.append((name, seen[name]))
        seen[name] += 1
    return labels
