"""The data of one ONNX export of a PyTorch module, and of a graph that was imported from it. It needs no PyTorch.

An export is valid only for some calls: those with the same non-tensor arguments, and with input sizes that meet the
export's conditions, such as `d0 >= 2`. A *nest* is a structure of tuples, lists and dicts, stored here with `...` in
place of each tensor. A *named size* is a symbolic dimension, with which one graph serves many shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from motune.frontends.nesting import map_leaves
from motune.frontends.onnx.model import Model
from motune.frontends.program import Call, Capture
from motune.frontends.torch.tensors import TensorCall, as_tensors
from motune.ir.sizes import Condition
from motune.ir.types import Array


def dimension_name(index: int) -> str:
    """Returns the name by which conditions refer to a dimension. `index` counts through the axes of all inputs."""
    return f"d{index}"


def filler(values: Iterable[Any]) -> Callable[[Any, str], Any]:
    """Returns a callback for `map_leaves` that replaces each `...` in a nest with the next of `values`."""
    rest = iter(values)
    return lambda leaf, _: next(rest) if leaf is ... else leaf


@dataclass(frozen=True)
class Export:
    """A module's ONNX model, with the calls that it is valid for and the structure of their results."""

    model: Model
    #: `args` and `kwargs` are the nests of the exported call's arguments, and `returns` is the nest of its result. An
    #: output class, such as Hugging Face's `ModelOutput`, is a dict in `returns`.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    returns: Any
    #: The conditions on the input dimensions under which the model matches the module. ONNX cannot store them.
    conditions: tuple[Condition, ...]
    #: Builds the module's result, with its original output classes, from a list of tensors. It is None in an export
    #: that was loaded from a file, since a file holds no classes.
    rebuild: Callable[[list[Any]], Any] | None = None
    #: The inputs that the module was exported with. When the program is saved, variants of them (such as a batch of 1)
    #: are exported too.
    example: tuple[Array, ...] = field(default=(), compare=False, repr=False)

    def holds_for(self, dimensions: Sequence[int]) -> bool:
        """Returns whether the conditions hold for these input dimensions.

        If some dimensions are named sizes, a condition is tested at their present values, and the outcome becomes a
        condition of the graph that is being built.
        """
        values = {dimension_name(index): extent for index, extent in enumerate(dimensions)}
        return all(each.holds(values) for each in self.conditions)


@dataclass(frozen=True)
class ModuleImport(Capture):
    """The graph imported from an export at one set of input shapes, which may have named sizes.

    The base class, `Capture`, holds the graph.
    """

    export: Export

    def returned(self, results: Sequence[Array], call: Call) -> Any:
        """Puts the graph's results into the module's output structure, as tensors if the call passed any."""
        # A result that is one of the call's input arrays is copied.
        values: list[Any] = call.all_detached(results)
        if type(call) is TensorCall:
            values = as_tensors(values)
            if self.export.rebuild:
                return self.export.rebuild(values)
        return map_leaves(filler(values), self.export.returns)
