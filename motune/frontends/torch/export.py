"""One export of a module, as plain data."""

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
    """Dimensions are counted through the axes of all inputs."""
    return f"d{index}"


def filler(values: Iterable[Any]) -> Callable[[Any, str], Any]:
    """A function of leaves that puts these values in the places of `...`, in order."""
    rest = iter(values)
    return lambda leaf, _: next(rest) if leaf is ... else leaf


@dataclass(frozen=True)
class Export:
    model: Model
    #: These three are nests with `...` for each tensor. An output class is a dict here.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    returns: Any
    #: On the dimensions. The model is the module only where all hold, and ONNX has no place for them.
    conditions: tuple[Condition, ...]
    #: Puts tensors into the module's own output classes. A file holds no classes, so a loaded export has none.
    rebuild: Callable[[list[Any]], Any] | None = None
    #: The inputs that were exported. Those of further exports are cut from them when the module is saved.
    example: tuple[Array, ...] = field(default=(), compare=False, repr=False)

    def holds_for(self, dimensions: Sequence[int]) -> bool:
        """With named sizes, the conditions become those of the graph that is being made."""
        values = {dimension_name(index): extent for index, extent in enumerate(dimensions)}
        return all(each.holds(values) for each in self.conditions)


@dataclass(frozen=True)
class ModuleImport(Capture):
    """An export at one set of input shapes, which may have named sizes."""

    export: Export

    def returned(self, results: Sequence[Array], call: Call) -> Any:
        values: list[Any] = call.all_detached(results)
        if type(call) is TensorCall:
            values = as_tensors(values)
            if self.export.rebuild:
                return self.export.rebuild(values)
        return map_leaves(filler(values), self.export.returns)
