"""What a traced function returned, and how to rebuild that from the results of its graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from motune.frontends.nesting import map_leaves
from motune.frontends.numpy.branches import Branch
from motune.frontends.numpy.control.flow import Decisions
from motune.frontends.numpy.identity import Identity
from motune.frontends.numpy.tensor import Form
from motune.frontends.outlines import Outline
from motune.frontends.program import Call, Capture
from motune.ir.ops import View
from motune.ir.sizes import NO_SIZES, Sizes, assuming
from motune.ir.types import Array


@dataclass(frozen=True, slots=True)
class Result:
    """The place of one of the graph's results in what the function returns."""

    index: int
    form: Form
    #: Where the function returns one of its arguments, or a view of one: that input's index, and the views.
    argument: int | None = None
    steps: tuple[View, ...] = ()

    def resolve(self, results: Sequence[Array], call: Call) -> Any:
        if self.argument is not None:
            array = call.arrays[self.argument]
            for step in self.steps:
                array = step.evaluate(array)
            return array
        value = call.detached(results[self.index])
        return value if self.form is Form.ARRAY else value[()] if self.form is Form.SCALAR else value.item()


@dataclass(frozen=True)
class Trace(Capture):
    """The capture of a Python function."""

    #: What the function returned, with a `Result` for each value that the graph computes.
    template: Any
    outline: Outline
    #: The arguments, by name, that the function may spoil and the graph leaves unchanged.
    expendable: frozenset[str] = frozenset()
    branches: tuple[Branch, ...] = ()
    identities: tuple[Identity, ...] = ()
    #: Which loops and branches are ops, and why the others are not.
    decisions: Decisions | None = field(default=None, compare=False)

    def at(self, values: Mapping[str, int], sizes: Sizes = NO_SIZES) -> Trace:
        graph = self.graph.at(values, sizes)
        with assuming(graph.sizes):
            return replace(self, graph=graph, outline=self.outline.at(values))

    def check_conditions(self, call: Call) -> None:
        for identity in self.identities:
            identity.require(call)

    def returned(self, results: Sequence[Array], call: Call) -> Any:
        if type(self.template) is Result:
            return self.template.resolve(results, call)
        return map_leaves(lambda leaf, _: leaf.resolve(results, call) if type(leaf) is Result else leaf, self.template)
