"""`Trace`, the outcome of tracing a Python function: its graph, and how to rebuild the function's return value.

A graph returns a flat list of arrays. The function may return nested containers, scalars, constants and views of its
arguments, so the trace keeps a *template* of that value, with a `Result` where each graph result belongs. `Trace`
extends `Capture`, the holder of a graph that all front ends share.
"""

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
    """A leaf of the template: it says which graph result goes there, and as what kind of Python object."""

    index: int
    #: Whether the function returned an array, a NumPy scalar or a Python number.
    form: Form
    #: If the function returns an argument or a view of one: the index of that input, and the views to apply to it.
    argument: int | None = None
    steps: tuple[View, ...] = ()

    def resolve(self, results: Sequence[Array], call: Call) -> Any:
        """Returns this leaf's value for one call, given the graph's results."""
        if self.argument is not None:
            array = call.arrays[self.argument]
            for step in self.steps:
                array = step.evaluate(array)
            return array
        value = call.detached(results[self.index])
        return value if self.form is Form.ARRAY else value[()] if self.form is Form.SCALAR else value.item()


@dataclass(frozen=True)
class Trace(Capture):
    """A traced Python function: its graph, its calling convention, and the conditions under which it is valid."""

    #: What the function returned, with a `Result` for each value that the graph computes.
    template: Any
    #: The nested arguments of the traced call, with each run-time value reduced to its dtype and shape.
    outline: Outline
    #: The arguments, by name, that the function lets a library overwrite, as with SciPy's `overwrite_a=True`. The graph
    #: leaves them unchanged, so their contents after a call are not compared with the function's.
    overwritable_arguments: frozenset[str] = frozenset()
    #: The data-dependent branches at which the trace followed the traced call's data.
    branches: tuple[Branch, ...] = ()
    #: The outcomes of `is` tests on arguments, which every call must repeat.
    identities: tuple[Identity, ...] = ()
    #: Which loops and branches became control-flow ops, and why the others did not.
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
