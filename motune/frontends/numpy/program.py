"""A Python function as a program."""

from __future__ import annotations

import contextlib
import functools
import pickle
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from motune.errors import ArgumentError, BranchError, CheckError, StateError, TraceError
from motune.frontends.arguments import Parameters
from motune.frontends.dimensions import Extents
from motune.frontends.nesting import leaves
from motune.frontends.numpy.agreement import first_disagreement
from motune.frontends.numpy.branches import uneven_loop
from motune.frontends.numpy.changes import far_futures, state_of
from motune.frontends.numpy.control.short import ShortRun
from motune.frontends.numpy.recorder import SOLVER_BLOCKS
from motune.frontends.numpy.results import Result, Trace
from motune.frontends.numpy.run import trace
from motune.frontends.numpy.source import Constants, Source, name_of
from motune.frontends.numpy.surroundings import Roots
from motune.frontends.numpy.tracer import error_at
from motune.frontends.program import Call, Capture, Program
from motune.ir.interpreter import TooLongError, interpret, rationed, require_room_for_outputs
from motune.ir.types import Array

#: How many turns of each loop are checked, if the whole run is too long: the first of these that is not.
_FIRST_TURNS = (12, 4, 2)


class FunctionProgram(Program):
    #: Whether its traces may have loops and branches as ops.
    keeps_control = True
    solver_blocks = SOLVER_BLOCKS

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = name_of(function)
        self._function: Callable[..., Any] | None = function
        self.parameters = Parameters(function, self.name)
        self._frozen: Source | None = None
        self._inherited = Constants()
        self._has_run = False

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return self.parameters.bind(args, kwargs)

    def copy(self, call: Call, kept: Container[int] = ()) -> Call:
        """The arrays whose ids are `kept` stay the caller's own."""

        def copied(x: Any, path: str) -> Any:
            return np.array(x) if isinstance(x, np.ndarray) and id(x) not in kept else x

        return self.bind(*self.parameters.map(copied, call))

    def capture(self, call: Call) -> Trace:
        return self.capture_sized(call, {})

    def capture_sized(self, call: Call, sizes: Extents) -> Trace:
        return trace(self._source, self.parameters, call, sizes, self.keeps_control, self.solver_blocks)

    def leaves(self, call: Call) -> Mapping[str, Any]:
        return self.parameters.leaves(call.args, call.kwargs)

    @property
    def original(self) -> Callable[..., Any]:
        if self._function is None:
            raise ArgumentError(
                f"{self.name} could not be pickled, so this copy takes only the argument types and shapes that "
                "it was compiled for; define the function at the top level of a module, or call it before pickling"
            )
        return self._function

    @property
    def _source(self) -> Source:
        self._frozen = self._frozen or Source(self.original, self._inherited)
        return self._frozen

    def check(self, capture: Capture, call: Call) -> Sequence[Array]:
        """The first check runs the user's own function, twice, which exposes state kept between calls.

        By a later one the user may have changed a constant, so it runs the function as it was first traced.
        """
        assert isinstance(capture, Trace)
        require_room_for_outputs(capture.graph)
        capture.check_conditions(call)
        try:
            return self._check_whole(capture, call)
        except TooLongError:
            self._check_first_turns(capture, call)
            return _Lazy(functools.partial(self.reference, capture, call))

    def _check_whole(self, capture: Trace, call: Call) -> list[Array]:
        graph = capture.graph
        try:
            computed = interpret(graph, call.arrays, rationed(graph))
        except BranchError:
            if not self._has_run:
                self._call(self.as_traced, self.copy(call))
            self._require_even_loops(capture, call)
            raise
        except CheckError as error:
            self.reference(capture, call)
            raise self._mismatch(f"only the trace fails, with {error}") from None
        for function in [self.as_traced] if self._has_run else [self.original] * 2:
            self._compare(capture, call, computed, expected := self._run(function, capture, call))
        self._has_run = True
        return expected

    def _call(self, function: Callable[..., Any], call: Call) -> Any:
        try:
            return function(*call.args, **call.kwargs)
        except Exception as error:
            cause = f"the function raises {type(error).__name__} on these arguments: {error}"
            raise error_at(self._source.definition, self.name, cause) from error

    def _check_first_turns(self, capture: Trace, call: Call) -> None:
        """Cut short, a program may fail or skip its `return`, on either side. That says nothing about its trace."""
        assert capture.decisions
        for turns in _FIRST_TURNS:
            short = ShortRun(self._source.user_code, capture.decisions.modes, turns)
            try:
                computed = interpret(capture.graph, call.arrays, rationed(capture.graph), turns)
                expected = self._run(functools.partial(self._run_copy, short), capture, call)
            except TooLongError:
                continue
            except (CheckError, TraceError):
                return
            with contextlib.suppress(TooLongError):
                self._compare(capture, call, computed, expected, turns)
            return

    def _compare(
        self, capture: Trace, call: Call, computed: list[Array], expected: list[Array], turns: int | None = None
    ) -> None:
        if found := first_disagreement(capture.graph, call.arrays, computed, expected, turns):
            index, gap = found
            raise self._mismatch(f"{self._output_names(capture)[index]} is off by {gap:.3g}")

    def reference(self, capture: Capture, call: Call) -> list[Array]:
        assert isinstance(capture, Trace)
        return self._run(self.as_traced, capture, call)

    def _require_even_loops(self, capture: Trace, call: Call) -> None:
        try:
            other = self.capture(call)
        except TraceError:
            # The other way is never compiled, so it need not be traceable.
            return
        if loop := uneven_loop(capture.branches, other.branches):
            location, first, second = loop
            counts = f"one tests the condition {first} times, and another {second}"
            start = f"the samples leave this loop at different times: {counts}"
            cause = f"{start}; tune the loop's body, and call it from the loop, or give the loop a fixed count"
            if capture.decisions and (reason := capture.decisions.reason_near(location)):
                cause = f"{start}. It cannot be kept as a loop: {reason}"
            raise error_at(location, self.name, cause) from None

    @property
    def has_function(self) -> bool:
        return self._function is not None

    def fall_back(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a call that takes another branch than its trace. State that did not matter before may on that one."""
        if self._source.keeps_changing:
            call = self.bind(args, kwargs)
            try:
                # A trace assumes that no warning or floating-point error occurs, and this call may break that.
                interpret(self.capture(call).graph, call.arrays, most_turns=_FIRST_TURNS[-1])
            except StateError:
                raise
            except (TraceError, CheckError):
                self._require_steady(call)
        return self.as_traced(*args, **kwargs)

    def _require_steady(self, call: Call) -> None:
        """For a call that no trace covers: runs it with the program's state as it is, and far ahead, and compares."""
        user_code = self._source.user_code
        roots = self._source.copy(self.parameters.leaves(call.args, call.kwargs), lambda each: each.peek())

        def outcome(of: Roots) -> Any:
            copy = self.copy(call)
            args, kwargs = of.with_statics(self.parameters, copy.args, copy.kwargs)
            with contextlib.suppress(Exception):
                return [np.asarray(x).tobytes() for x in leaves([of.function(*args, **kwargs), copy.arrays]).values()]

        before, first = state_of(roots, user_code), outcome(roots)
        if any(outcome(later) != first for later in far_futures(roots, user_code, before, state_of(roots, user_code))):
            raise self._mismatch("on these arguments, its result changes from call to call")

    def as_traced(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a copy of the function that has its constants as the traces have them."""
        return self._run_copy(None, *args, **kwargs)

    def _run_copy(self, short: ShortRun | None, /, *args: Any, **kwargs: Any) -> Any:
        given = self.parameters.leaves(args, kwargs)
        passed, other = {*map(id, given.values())}, [short.stand_in] if short else []
        roots = self._source.copy(given, lambda x: x.source if id(x.source) in passed else x.peek(), *other)
        arguments, keywords = roots.with_statics(self.parameters, args, kwargs)
        return short.call(roots.function, *arguments, **keywords) if short else roots.function(*arguments, **keywords)

    def _run(self, function: Callable[..., Any], capture: Trace, call: Call) -> list[Array]:
        """The function's values for the graph's outputs, once all else that it does is seen to match."""
        graph, kept = capture.graph, {id(call.arrays[each.argument]) for each in capture.identities if each.holds}
        if any(id(call.arrays[graph.inputs.index(target)]) in kept for target, _ in graph.writes):
            cause = "the function writes to an array that it also has under another name; pass a copy"
            raise error_at(self._source.definition, self.name, cause)
        scratch = self.copy(call, kept)
        returned = leaves(self._call(function, scratch), "result")
        template = leaves(capture.template, "result")
        if list(returned) != list(template):
            raise self._mismatch(f"it returns {', '.join(returned)}, and its trace {', '.join(template)}")
        results: dict[int, Array] = {}
        for path, leaf in template.items():
            value = returned[path]
            if isinstance(leaf, Result):
                # The copy outlives a buffer that the function fills again in its next call.
                array = results[leaf.index] = _native_copy(value)
                traced = graph.results[leaf.index].type
                if (array.dtype, array.shape) != (traced.dtype, traced.shape):
                    raise self._mismatch(f"{path} is {array.dtype}{list(array.shape)}, and in the trace {traced}")
            elif not _is_same_static(leaf, value):
                raise self._mismatch(f"{path} is {value!r}, and in the trace {leaf!r}")

        written = dict(graph.writes)
        after = dict(zip(graph.inputs, scratch.arrays, strict=True))
        for input, before in zip(graph.inputs, call.arrays, strict=True):
            is_kept = input not in written and vars(input.operator)["name"] not in capture.expendable
            if is_kept and not np.array_equal(before, after[input], equal_nan=True):
                raise self._mismatch("it writes to an argument that its trace leaves unchanged")
        return [*results.values(), *(np.asarray(after[input], input.type.dtype) for input in written)]

    def _output_names(self, capture: Trace) -> list[str]:
        places = leaves(capture.template, "result").items()
        results = {leaf.index: path for path, leaf in places if isinstance(leaf, Result)}
        return [*results.values(), *(f"the argument {vars(x.operator)['name']}" for x, _ in capture.graph.writes)]

    def _mismatch(self, detail: str) -> TraceError:
        cause = (
            f"{self.name} does not do what its trace does: {detail}. It may draw random numbers, read a clock or "
            "keep state between calls; pass such values as arguments"
        )
        return error_at(self._source.definition, self.name, cause)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_function": None, "_frozen": None}
        if self._frozen:
            state["_inherited"] = self._frozen.constants
        # An object's own hooks decide what a failure to pickle raises.
        with contextlib.suppress(Exception):
            pickle.dumps(self._function)
            state["_function"] = self._function
        return state


class _Lazy(Sequence[Array]):
    """A long function's outputs. Only a search needs them."""

    def __init__(self, compute: Callable[[], list[Array]]) -> None:
        self._outputs = functools.cache(compute)

    def __len__(self) -> int:
        return len(self._outputs())

    def __getitem__(self, index: Any) -> Any:
        return self._outputs()[index]


def _native_copy(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(array.dtype.newbyteorder("="))


def _is_same_static(ours: Any, theirs: Any) -> bool:
    if callable(ours) and callable(theirs):
        # One may be the trace's copy of the other.
        return name_of(ours) == name_of(theirs)
    if isinstance(ours, float | complex) and type(theirs) is type(ours):
        return bool(np.isclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True))
    return type(theirs) is type(ours) and bool(ours == theirs)
