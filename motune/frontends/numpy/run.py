"""Traces a function: calls a private copy of it on proxies, and turns what they recorded into a graph.

`FunctionProgram` calls `trace`. A *proxy* takes the place of an array or a number, and records the operations on it. A
trace starts again whenever it learns that a loop or a branch should become a control-flow op, or cannot. A function
that changes state or reads a clock is called several more times, to check that later calls give the same graph.

A proxy wraps a `Tensor`, which is a view of a `Buffer`, one allocation. A *named size* is a symbolic dimension. `Roots`
is one runnable copy of the program. The *template* is the function's return value, with a `Result` in place of each
value that the graph computes.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.errors import IRError, StateError, TraceError
from motune.frontends.arguments import ELEMENT_NAMES, Parameters, is_static
from motune.frontends.dimensions import Dimension, Extents, shape_at
from motune.frontends.nesting import leaves, map_leaves, why_too_large
from motune.frontends.numpy import changes
from motune.frontends.numpy.control.flow import Decisions, Flow, Restart
from motune.frontends.numpy.identity import Identities
from motune.frontends.numpy.leaks import release
from motune.frontends.numpy.proxies import Proxy
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.results import Result, Trace
from motune.frontends.numpy.rules.operands import as_tensor
from motune.frontends.numpy.snapshot import Snapshot
from motune.frontends.numpy.source import Source
from motune.frontends.numpy.stack import Stack
from motune.frontends.numpy.standins import StandIns
from motune.frontends.numpy.surroundings import Roots
from motune.frontends.numpy.tensor import Buffer, Form, Tensor
from motune.frontends.numpy.tracer import Tracer, error_at
from motune.frontends.outlines import Outline
from motune.frontends.program import Call
from motune.ir.control import trimmed
from motune.ir.graph import Graph, Op
from motune.ir.sizes import ascribe_conditions, pinned, tentatively
from motune.ir.types import TensorType

_RETURN_IT = (
    "which a compiled program would not update; return the value, and pass it to the next call if that needs it"
)


def trace(
    source: Source, parameters: Parameters, call: Call, sizes: Extents, keeps_control: bool, blocks: tuple[int, int]
) -> Trace:
    """Traces the function on one call's arguments, and starts again until the decisions about control flow settle.

    `sizes` has a named size for each dimension that is to be symbolic. `keeps_control` allows loops and branches to
    become ops. `blocks` holds the block sizes of the linear solvers. If the program cannot be traced with its branches
    as ops, it is tried with the branches following this call's data, and then with its loops unrolled too.
    """
    # Only functions whose source is rewritten can have control-flow ops. With named sizes, which a loop's count may
    # depend on, rewrite from the start. Otherwise wait until a loop or a branch needs it.
    decisions = Decisions(rewrites=keeps_control and bool(sizes), may_rewrite=keeps_control)
    while True:
        try:
            # An attempt that fails or restarts must leave no conditions on the named sizes behind.
            with tentatively():
                return _attempt(source, parameters, call, sizes, decisions, blocks)
        except Restart:
            continue
        except TraceError as error:
            if not decisions.give_up(error.cause):
                raise


def _attempt(
    source: Source, parameters: Parameters, call: Call, sizes: Extents, decisions: Decisions, blocks: tuple[int, int]
) -> Trace:
    """Makes one attempt at a trace under the given decisions. It raises `Restart` if the decisions change.

    Any other exception becomes a `TraceError` at the user's line. A traced value that outlives the call is a
    `TraceError` too.
    """
    tracer = Tracer(Recorder(source.name, Stack(source.user_code, _attempt.__code__), call.arrays, sizes, blocks))
    # Label each new condition on the named sizes with the user's line that caused it.
    ascribe_conditions(tracer.recorder.stack.location)
    stand_ins = StandIns(tracer, Identities(tracer, call), Flow(tracer, decisions))
    try:
        try:
            # `Restart` is raised again below, after the clean-up, and even if the user's code has swallowed it.
            with contextlib.suppress(Restart):
                result = _Run(stand_ins, source, parameters, call).trace()
        except Exception as error:
            _clear_frames(error, keeps_lines=not tracer.refusal)
            raise
        finally:
            stand_ins.forget()
            leaked = release(tracer)
            if stand_ins.flow.must_restart:
                raise Restart
        if leaked:
            cause = f"the function keeps this line's value in an object that outlives the call, {_RETURN_IT}"
            raise tracer.refuse(cause, leaked[0] or source.definition)
        return result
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


def _clear_frames(error: BaseException | None, keeps_lines: bool) -> None:
    """Drops the local variables from the tracebacks of an exception and of those in its context.

    Proxies in those frames would look like leaks, and each leak takes a search of the whole heap. Unless `keeps_lines`
    is set, the tracebacks are dropped too.
    """
    while error:
        traceback.clear_frames(error.__traceback__)
        # Even a cleared frame holds its function, and through its closure the variables of a rewritten loop or branch.
        error.__traceback__, error = error.__traceback__ if keeps_lines else None, error.__context__


@dataclass(frozen=True)
class _Recording:
    """The result of one call of the function. Its graph is not pruned, and includes the ops of earlier calls."""

    graph: Graph
    #: What the call returned, with a `Result` in place of each array.
    template: Any
    #: The number of ops that earlier calls recorded.
    start: int

    def agrees_with(self, first: _Recording) -> bool:
        """Returns whether this call computes the same outputs as `first`, and adds no check or other effect."""
        numbers = changes.value_numbers((*self.graph.inputs, *self.graph.ops))

        def outputs(of: _Recording) -> Any:
            statics = {path: getattr(x, "__qualname__", repr(x)) for path, x in leaves(of.template).items()}
            return [numbers[op] for op in of.graph.outputs], [target for target, _ in of.graph.writes], statics

        def effects(of: _Recording) -> set[int]:
            return {numbers[op] for op in of.graph.ops[of.start :] if op.operator.has_effect}

        return outputs(self) == outputs(first) and effects(self) <= effects(first)


class _Run:
    """One attempt to trace a function. It may call the function several times, to see that the calls agree."""

    def __init__(self, stand_ins: StandIns, source: Source, parameters: Parameters, call: Call) -> None:
        self.tracer, self.recorder, self.identities = stand_ins.tracer, stand_ins.tracer.recorder, stand_ins.identities
        self.stand_ins, self.source, self.parameters, self.call = stand_ins, source, parameters, call
        #: The buffer of each argument of the latest call, with the index of its graph input.
        self.arguments: dict[Buffer, int] = {}
        self.results: list[Op] = []
        #: By id, each object that was or may be returned, and its entry in the template. Holding the object keeps its
        #: id from being reused.
        self.returned: dict[int, tuple[Any, Any]] = {}

    def trace(self) -> Trace:
        """Records one call on a fresh copy of the program. If that had side effects, checks that later calls agree."""
        recorder = self.recorder
        roots = self.source.copy(
            self.parameters.leaves(self.call.args, self.call.kwargs), self.constant, self.stand_ins.replace
        )
        before, generators = self.state(roots), changes.shared_generators()
        first = self.record(roots)
        after, branches = self.state(roots), tuple(recorder.branches)
        moved = changes.changed(before, after)
        if moved or self.stand_ins.clock.was_read or changes.shared_generators() != generators:
            self.require_steady(first, roots, after, moved)
        outline = Outline.of(self.parameters, self.call, recorder.sizes)
        conditions = tuple(self.identities.conditions.values())
        return Trace(
            trimmed(first.graph),
            first.template,
            outline,
            frozenset(recorder.overwritable_arguments),
            branches,
            conditions,
            self.stand_ins.flow.decisions,
        )

    def record(self, roots: Roots) -> _Recording:
        """Calls the copied function once on proxies, and collects its results and its writes to arguments."""
        builder, parameters = self.recorder, self.parameters
        builder.earlier_ops = len(builder.ops)
        self.arguments, self.results = {}, []
        args, kwargs = roots.with_statics(parameters, *parameters.map(self.argument, self.call))
        if builder.sizes:
            args, kwargs = parameters.map_all(self.integer, args, kwargs)
        before = parameters.leaves(args, kwargs)
        given = parameters.leaves(self.call.args, self.call.kwargs)
        # If the function returns a callable that it was passed, the template gets the user's object and not its copy.
        self.returned = {id(copy): (copy, given[path]) for path, copy in roots.statics.items()}
        value = roots.function(*args, **kwargs)
        if self.tracer.refusal:
            raise self.tracer.refusal
        _require_same_leaves(before, parameters.leaves(args, kwargs))

        builder.location = self.source.definition
        if cause := why_too_large([value]):
            raise Untraceable(f"the result holds {cause}")
        template = map_leaves(self.result, value, "result")
        # An argument was written to if its buffer ends up holding another op than its input.
        final = zip(builder.inputs, (buffer.value for buffer in self.arguments), strict=True)
        writes = [(input, value) for input, value in final if value and value is not input]
        return _Recording(builder.finish(self.results, writes), template, builder.earlier_ops)

    def state(self, roots: Roots) -> changes.StateSummary:
        """Returns the Python state that the program can reach. It refuses a traced value that is stored there."""
        return changes.state_of(roots, self.source.user_code, _require_not_traced)

    def require_steady(self, first: _Recording, roots: Roots, state: changes.StateSummary, moved: list[str]) -> None:
        """Raises `StateError` if later calls of the program would compute something else than its first.

        It traces the next call. If the state keeps changing or a clock was read, it also traces calls far in the
        future. `state` is the state after the first call, and `moved` names what that call changed.
        """
        clock, generators = self.stand_ins.clock, changes.shared_generators()

        def later_calls() -> Iterator[Roots]:
            yield roots
            # The second call drew from a global random generator too, so the first call's draw was no one-off.
            if changes.shared_generators() != generators:
                raise Untraceable("a library draws random numbers here, which would be frozen; pass them as arguments")
            if changes.changed(state, latest := self.state(roots)) or clock.was_read:
                clock.leaps = self.source.keeps_changing = True
                yield from changes.far_futures(roots, self.source.user_code, state, latest)

        for later in later_calls():
            try:
                is_steady = self.record(later).agrees_with(first)
            except Exception:
                is_steady, self.tracer.refusal = False, None
            if not is_steady:
                causes = [f"changes {name}" for name in moved[:3]]
                if clock.was_read:
                    causes.append("reads a clock")
                cause = (
                    f"the function {' and '.join(causes) or 'draws random numbers'}, and later calls compute something "
                    "else for that; a compiled program cannot keep state between calls, so pass it as arguments"
                )
                raise error_at(self.source.definition, self.source.name, cause, StateError)

    def constant(self, snapshot: Snapshot) -> Any:
        """Returns the proxy for a constant array, or a plain copy if its dtype cannot be traced."""
        if snapshot.source.dtype not in ELEMENT_NAMES:
            return snapshot.take()
        buffer = Buffer(TensorType.of(snapshot.source), memory=snapshot, origins=frozenset([snapshot.name]))
        return self.identities.add(self.tracer.proxy(Tensor.of(self.recorder, buffer)), snapshot.source)

    def argument(self, value: Any, path: str) -> Any:
        """Returns the proxy for the next run-time argument. Only the function's first call adds an input."""
        builder, index = self.recorder, len(self.arguments)
        try:
            is_new = index == len(builder.inputs)
            type_ = TensorType.of(np.asarray(value))
            type_ = type_.with_shape(shape_at(builder.sizes, path, type_.shape))
            input = builder.input(path, type_) if is_new else builder.inputs[index]
        except IRError as error:
            raise Untraceable(f"the argument {path} cannot be traced: {error}") from None
        buffer = Buffer(input.type, input, argument=path)
        self.arguments[buffer] = index
        form = Form.NUMBER if type(value) is float else Form.ARRAY if isinstance(value, np.ndarray) else Form.SCALAR
        return self.identities.add(self.tracer.proxy(Tensor.of(self.recorder, buffer, form)), index)

    def integer(self, leaf: Any, path: str) -> Any:
        """Returns a proxy for an int argument that is a named size. Any other leaf is returned unchanged."""
        return self.tracer.number(self.recorder.sizes.get(Dimension(path, None), leaf))

    def result(self, value: Any, path: str) -> Any:
        """Returns the template entry for one returned leaf: a `Result` for a new graph result, or a static value."""
        if id(value) in self.returned:
            return self.returned[id(value)][1]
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
        # For an argument or a view of one, note the input and the chain of views, so that each call can return a real
        # view of its own argument. `pinned` fixes any named sizes in those views at their present values.
        chain = tensor.direct_steps if tensor.form is Form.ARRAY else None
        argument = None if chain is None else self.arguments.get(tensor.buffer)
        steps = pinned(chain) if chain and argument is not None else ()
        self.returned[id(value)] = value, Result(len(self.results), tensor.form, argument, steps)
        self.results.append(tensor.read().op)
        return self.returned[id(value)][1]


def _require_same_leaves(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Refuses a function that added, removed or replaced an entry in a list or dict among its arguments."""
    for path in before | after:
        if path not in before or path not in after or before[path] is not after[path]:
            raise Untraceable(
                f"the function changes the entry {path} of a list or dict that it was passed, which a compiled "
                "program cannot; write into the array, as with `x[...] = value`, or return the value"
            )


def _require_not_traced(value: Any, path: str) -> None:
    if isinstance(value, Proxy) and not value._tensor.is_static:
        raise Untraceable(f"the function keeps a traced value in {path}, {_RETURN_IT}")
