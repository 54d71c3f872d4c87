"""The front end for a Python function that was loaded from a saved file, where only its traces remain.

A *trace* is the graph recorded for one *signature* (a call's nesting, dtypes, shapes and static values). A trace with
*named sizes* (symbolic dimensions) serves each call that fits its `Pattern` of shapes within one *family*, which is a
signature without its extents and ints. A trace's *outline* is its nested arguments with each array reduced to its type.
With no source to trace again, a call that fits no trace is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.arguments import Parameters, without_classes
from motune.frontends.dimensions import Extents, Pattern, split_signature
from motune.frontends.numpy.results import Trace
from motune.frontends.outlines import Outline
from motune.frontends.program import Call, Program


class SavedProgram(Program):
    """A `Program` that is called as the function was, but only accepts calls that one of its traces covers.

    Its reference outputs come from the IR interpreter, and asking for its `original` is an error.
    """

    def __init__(self, name: str, parameters: Parameters, traces: Sequence[Trace]) -> None:
        self.name, self.parameters, self.outlines = name, parameters, [trace.outline for trace in traces]
        #: The traces with fixed shapes, by signature.
        self.traces = {each.outline.signature(parameters): each for each in traces if not each.graph.sizes}
        #: The traces with named sizes, by the family of the calls that each takes, and then by its pattern.
        self._sized: dict[Hashable, dict[Pattern, Trace]] = {}
        for trace in (each for each in traces if each.graph.sizes):
            family, _ = split_signature(trace.outline.signature(parameters))
            self._sized.setdefault(family, {})[Pattern(trace.outline.extents(parameters), trace.graph.sizes)] = trace

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        call = self.parameters.bind(args, kwargs)
        # Saved signatures describe a named tuple by its name and fields, not its class. Convert only on a miss.
        return call if call.signature in self.traces else replace(call, signature=without_classes(call.signature))

    def copy(self, call: Call) -> Call:
        return self.bind(*self.parameters.map(lambda x, _: np.array(x) if isinstance(x, np.ndarray) else x, call))

    def leaves(self, call: Call) -> Mapping[str, Any]:
        return self.parameters.leaves(call.args, call.kwargs)

    def takes(self, call: Call) -> bool:
        """Whether some trace accepts the call."""
        # A pattern with no objections accepts the call.
        return call.signature in self.traces or not all(self._objections_by_pattern(call).values())

    def mismatches(self, call: Call) -> list[str]:
        """Returns why the closest trace with named sizes rejects the call, or [] if none is of the call's family."""
        # The closest trace has the fewest objections. A tie goes to the later trace.
        return min(reversed(self._objections_by_pattern(call).values()), key=len, default=[])

    def capture(self, call: Call) -> Trace:
        if call.signature in self.traces:
            return self.traces[call.signature]
        family, numbers = split_signature(call.signature)
        for pattern, trace in self._sized.get(family, {}).items():
            if values := pattern.match(numbers):
                return trace.at(values)
        got = Outline.of(self.parameters, call).describe(self.parameters)
        raise self.refusal(": ".join([f"and got {got}", *self.mismatches(call)[:1]]))

    def _objections_by_pattern(self, call: Call) -> dict[Pattern, list[str]]:
        """Returns, for each pattern of the call's family, the reasons why the call does not fit it, if any."""
        family, numbers = split_signature(call.signature)
        return {pattern: pattern.mismatches(numbers) for pattern in self._sized.get(family, ())}

    def capture_sized(self, call: Call, sizes: Extents) -> None:
        """Returns None, since there is no source to trace with other named sizes."""

    def refusal(self, cause: str) -> ArgumentError:
        """Returns the error for a call that no trace accepts. It lists the saved signatures, and then `cause`."""
        saved = "".join(f"  {outline.describe(self.parameters)}\n" for outline in self.outlines)
        return ArgumentError(
            f"{self.name} was loaded without its source, so it takes only these signatures:\n{saved}{cause}. "
            "Convert the arguments, or call the tuned function with them before you save it"
        )

    @property
    def original(self) -> Callable[..., Any]:
        raise ArgumentError(f"{self.name} was loaded without its source; pass the function itself")
