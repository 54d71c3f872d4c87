"""One trace, from a call to its graph."""

from __future__ import annotations

from typing import Any

import numpy as np

from motune.errors import IRError, TraceError
from motune.frontends.arguments import ELEMENT_NAMES, Parameters, is_static
from motune.frontends.nesting import map_leaves, why_too_large
from motune.frontends.outlines import Outline
from motune.frontends.program import Call
from motune.frontends.tracing.proxies import Proxy
from motune.frontends.tracing.recorder import Recorder, Untraceable
from motune.frontends.tracing.results import Result, Trace
from motune.frontends.tracing.rules.operands import as_tensor
from motune.frontends.tracing.snapshot import Snapshot
from motune.frontends.tracing.source import Source
from motune.frontends.tracing.stack import Stack
from motune.frontends.tracing.standins import StandIns
from motune.frontends.tracing.surroundings import copy_surroundings
from motune.frontends.tracing.tensor import Buffer, Form, Tensor
from motune.frontends.tracing.tracer import Tracer
from motune.ir.graph import Op
from motune.ir.types import TensorType


def trace(source: Source, parameters: Parameters, call: Call) -> Trace:
    tracer = Tracer(Recorder(source.name, Stack(source.user_code, trace.__code__), call.arrays))
    try:
        return _Run(tracer, source).trace(parameters, call)
    except Untraceable as cause:
        raise tracer.refuse(str(cause), source.definition) from None
    except Exception as error:
        if tracer.refusal:
            raise tracer.refusal from None
        if isinstance(error, TraceError):
            raise
        location = tracer.recorder.stack.location_of(error) or source.definition
        raise tracer.refuse(f"tracing stopped at {type(error).__name__}: {error}", location) from error
    finally:
        tracer.finish()


class _Run:
    def __init__(self, tracer: Tracer, source: Source) -> None:
        self.tracer, self.recorder, self.source = tracer, tracer.recorder, source
        self.stand_ins = StandIns(tracer)
        #: Each argument's buffer, with the index of its input.
        self.arguments: dict[Buffer, int] = {}
        self.results: list[Op] = []
        #: Each returned object, which keeps its id in use, and its place.
        self.returned: dict[int, tuple[Any, Result]] = {}

    def trace(self, parameters: Parameters, call: Call) -> Trace:
        function = self.source.copy(self.constant, self.stand_ins.replace)
        args, kwargs = parameters.map(self.argument, call)
        before = parameters.leaves(args, kwargs)
        value = function(*args, **kwargs)
        if self.tracer.refusal:
            raise self.tracer.refusal
        _require_same_leaves(before, parameters.leaves(args, kwargs))
        copy_surroundings(function, self.source.user_code, _require_not_traced)

        builder = self.recorder.builder
        builder.location = self.source.definition
        if cause := why_too_large([value]):
            raise Untraceable(f"the result holds {cause}")
        template = map_leaves(self.result, value, "result")
        final = zip(builder.inputs, (buffer.value for buffer in self.arguments), strict=True)
        writes = [(input, value) for input, value in final if value and value is not input]
        graph = builder.finish(self.results, writes).pruned()
        expendable, branches = frozenset(self.recorder.expendable), tuple(self.recorder.branches)
        return Trace(graph, template, Outline.of(parameters, call), expendable, branches)

    def constant(self, snapshot: Snapshot) -> Any:
        if snapshot.source.dtype not in ELEMENT_NAMES:
            return snapshot.take()
        buffer = Buffer(TensorType.of(snapshot.source), memory=snapshot, origins=frozenset([snapshot.name]))
        return self.tracer.proxy(Tensor.of(self.recorder, buffer))

    def argument(self, value: Any, path: str) -> Any:
        try:
            input = self.recorder.builder.input(path, TensorType.of(np.asarray(value)))
        except IRError as error:
            raise Untraceable(f"the argument {path} cannot be traced: {error}") from None
        buffer = Buffer(input.type, input, argument=path)
        self.arguments[buffer] = len(self.arguments)
        form = Form.NUMBER if type(value) is float else Form.ARRAY if isinstance(value, np.ndarray) else Form.SCALAR
        return self.tracer.proxy(Tensor.of(self.recorder, buffer, form))

    def result(self, value: Any, path: str) -> Any:
        if isinstance(value, Proxy):
            tensor = self.tracer.tensor(value)
        elif isinstance(value, np.ndarray | np.generic):
            tensor = as_tensor(self.recorder, value)
        elif is_static(value) or isinstance(value, float | complex):
            return value
        else:
            raise Untraceable(
                f"{path} is of type {type(value).__name__}; "
                "return arrays, numbers and strings, alone or in tuples, lists and dicts"
            )
        if id(value) not in self.returned:
            chain = tensor.direct_steps if tensor.form is Form.ARRAY else None
            argument = None if chain is None else self.arguments.get(tensor.buffer)
            steps = chain if chain and argument is not None else ()
            self.returned[id(value)] = value, Result(len(self.results), tensor.form, argument, steps)
            self.results.append(tensor.read())
        return self.returned[id(value)][1]


def _require_same_leaves(before: dict[str, Any], after: dict[str, Any]) -> None:
    for path in before | after:
        if path not in before or path not in after or before[path] is not after[path]:
            raise Untraceable(
                f"the function changes the entry {path} of a list or dict that it was passed, which a compiled "
                "program cannot; write into the array, as with `x[...] = value`, or return the value"
            )


def _require_not_traced(value: Any, path: str) -> Any:
    if isinstance(value, Proxy) and not value._tensor.is_static:
        raise Untraceable(
            f"the function keeps a traced value in {path}, which a compiled program would not update; "
            "return the value, and pass it to the next call if that needs it"
        )
    return value
