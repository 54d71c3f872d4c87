"""A Python function of which only the traces are left."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.arguments import Parameters, without_classes
from motune.frontends.numpy.results import Trace
from motune.frontends.outlines import Outline
from motune.frontends.program import Call, Program


class SavedProgram(Program):
    """It is called as the function was, at the traces' signatures only. The interpreter is its original."""

    def __init__(self, name: str, parameters: Parameters, traces: Iterable[Trace]) -> None:
        self.name, self.parameters = name, parameters
        self.traces = {trace.outline.signature(parameters): trace for trace in traces}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        call = self.parameters.bind(args, kwargs)
        return call if call.signature in self.traces else replace(call, signature=without_classes(call.signature))

    def copy(self, call: Call) -> Call:
        return self.bind(*self.parameters.map(lambda x, _: np.array(x) if isinstance(x, np.ndarray) else x, call))

    def capture(self, call: Call) -> Trace:
        if call.signature not in self.traces:
            raise self.refusal(f"and got {Outline.of(self.parameters, call).describe(self.parameters)}")
        return self.traces[call.signature]

    def refusal(self, cause: str) -> ArgumentError:
        saved = "".join(f"  {trace.outline.describe(self.parameters)}\n" for trace in self.traces.values())
        return ArgumentError(
            f"{self.name} was loaded without its source, so it takes only these signatures:\n{saved}{cause}. "
            "Convert the arguments, or call the tuned function with them before you save it"
        )

    @property
    def original(self) -> Callable[..., Any]:
        raise ArgumentError(f"{self.name} was loaded without its source; pass the function itself")
