"""`FunctionProgram`, the entry point of the NumPy front end: it adapts a Python function to the `Program` protocol.

The driver uses it to trace the function into a graph (a *capture*), to check that graph against the real function, and
to run the function itself when a call takes a branch that was not compiled. The function and the constants that it
reaches are frozen at the first trace, in a `Source`, so that every trace and fallback sees the same program. `original`
is the user's live function, and `as_traced` runs the frozen copy.
"""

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
from motune.ir.interpreter import TooLongError, interpret, require_room_for_outputs, with_op_limit
from motune.ir.types import Array

#: The iteration limits to try, in order, when a whole run is too long to check. The check uses the first limit under
#: which the interpreter finishes.
_FIRST_ITERATIONS = (12, 4, 2)


class FunctionProgram(Program):
    """A Python function that can be traced, checked against its trace, and run in place of compiled code."""

    #: Whether traces may have loops and branches as ops. The driver sets this and `solver_blocks` to suit the target.
    keeps_control = True
    #: The sizes up to which triangular solves and factorisations run unblocked.
    solver_blocks = SOLVER_BLOCKS

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = name_of(function)
        self._function: Callable[..., Any] | None = function
        self.parameters = Parameters(function, self.name)
        self._frozen: Source | None = None
        #: In an unpickled copy, the constants that the original process froze.
        self._inherited = Constants()
        #: Whether a check has compared a whole run of the user's own function with a trace.
        self._has_run = False

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        return self.parameters.bind(args, kwargs)

    def copy(self, call: Call, kept: Container[int] = ()) -> Call:
        """Returns the same call on copies of its arrays. Arrays whose ids are in `kept` are not copied."""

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
        """The frozen function, which is made on first use."""
        self._frozen = self._frozen or Source(self.original, self._inherited)
        return self._frozen

    def check(self, capture: Capture, call: Call) -> Sequence[Array]:
        """Raises an error unless the trace matches the function on this call, and returns the function's outputs.

        The first check runs the user's own function twice, which exposes state kept between calls. Later checks run the
        frozen copy, since by then the user may have changed a constant. If the graph is too long to interpret, only the
        first iterations of its loops are compared, and the outputs are computed on demand.
        """
        assert isinstance(capture, Trace)
        require_room_for_outputs(capture.graph)
        capture.check_conditions(call)
        try:
            return self._check_whole(capture, call)
        except TooLongError:
            self._check_first_iterations(capture, call)
            return _LazyOutputs(functools.partial(self.reference, capture, call))

    def _check_whole(self, capture: Trace, call: Call) -> list[Array]:
        """Compares a full run of the interpreter on the graph with the function, and returns the function's outputs."""
        graph = capture.graph
        try:
            computed = interpret(graph, call.arrays, with_op_limit(graph))
        except BranchError:
            # The call takes a path that the trace did not. Two causes deserve a clearer error than that: the function
            # itself fails on these arguments, or the call runs an unrolled loop a different number of times.
            if not self._has_run:
                self._call(self.as_traced, self.copy(call))
            self._require_even_loops(capture, call)
            raise
        except CheckError as error:
            # The graph failed a run-time check. If the function fails too, this raises the function's error.
            self.reference(capture, call)
            raise self._mismatch(f"only the trace fails, with {error}") from None
        for function in [self.as_traced] if self._has_run else [self.original] * 2:
            self._compare(capture, call, computed, expected := self._run(function, capture, call))
        self._has_run = True
        return expected

    def _call(self, function: Callable[..., Any], call: Call) -> Any:
        """Calls the function, and turns any exception into a `TraceError` at its definition."""
        try:
            return function(*call.args, **call.kwargs)
        except Exception as error:
            cause = f"the function raises {type(error).__name__} on these arguments: {error}"
            raise error_at(self._source.definition, self.name, cause) from error

    def _check_first_iterations(self, capture: Trace, call: Call) -> None:
        """Compares the graph with the function, with each loop op cut short after a few iterations on both sides.

        A program that is cut short may fail or skip its `return`. Such a failure says nothing about the trace, so the
        check then passes.
        """
        assert capture.decisions
        for iterations in _FIRST_ITERATIONS:
            short = ShortRun(self._source.user_code, capture.decisions.modes, iterations)
            try:
                computed = interpret(capture.graph, call.arrays, with_op_limit(capture.graph), iterations)
                expected = self._run(functools.partial(self._run_copy, short), capture, call)
            except TooLongError:
                continue
            except (CheckError, TraceError):
                return
            with contextlib.suppress(TooLongError):
                self._compare(capture, call, computed, expected, iterations)
            return

    def _compare(
        self, capture: Trace, call: Call, computed: list[Array], expected: list[Array], iterations: int | None = None
    ) -> None:
        """Raises an error if the graph's outputs (`computed`) and the function's differ by more than rounding."""
        if found := first_disagreement(capture.graph, call.arrays, computed, expected, iterations):
            index, gap = found
            raise self._mismatch(f"{self._output_names(capture)[index]} is off by {gap:.3g}")

    def reference(self, capture: Capture, call: Call) -> list[Array]:
        assert isinstance(capture, Trace)
        return self._run(self.as_traced, capture, call)

    def _require_even_loops(self, capture: Trace, call: Call) -> None:
        """Raises an error if this call runs an unrolled loop for more or fewer iterations than the trace did."""
        try:
            other = self.capture(call)
        except TraceError:
            # The path that this call takes is never compiled, so it need not be traceable.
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
        """Runs the frozen function in Python, for a call that takes another branch than its trace.

        State that had no effect on the traced path, such as a call counter, may affect this path. Each fallback runs a
        fresh copy, which would lose that state. So if the program keeps changing its state, this call is traced first:
        tracing raises `StateError` if the result depends on the state.
        """
        if self._source.keeps_changing:
            call = self.bind(args, kwargs)
            try:
                # The trace covers this call only if the call passes the trace's checks, such as that no warning occurs.
                # So run the graph briefly. If tracing or a check fails, test the state in plain Python.
                interpret(self.capture(call).graph, call.arrays, max_iterations=_FIRST_ITERATIONS[-1])
            except StateError:
                raise
            except (TraceError, CheckError):
                self._require_steady(call)
        return self.as_traced(*args, **kwargs)

    def _require_steady(self, call: Call) -> None:
        """Raises an error if the result of a call that cannot be traced depends on the program's changing state.

        It runs the call with the state as it is, and with the state advanced far ahead, and compares the results.
        """
        user_code = self._source.user_code
        # `roots` is a runnable copy of the program. `peek` gives a constant's frozen values as a read-only array.
        roots = self._source.copy(self.parameters.leaves(call.args, call.kwargs), lambda each: each.peek())

        # Returns the bytes of a copy's results and of its arguments afterwards, or None if it raises.
        def outcome(of: Roots) -> Any:
            copy = self.copy(call)
            args, kwargs = of.with_statics(self.parameters, copy.args, copy.kwargs)
            with contextlib.suppress(Exception):
                return [np.asarray(x).tobytes() for x in leaves([of.function(*args, **kwargs), copy.arrays]).values()]

        before, first = state_of(roots, user_code), outcome(roots)
        if any(outcome(later) != first for later in far_futures(roots, user_code, before, state_of(roots, user_code))):
            raise self._mismatch("on these arguments, its result changes from call to call")

    def as_traced(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a copy of the function whose constants have the values that the traces saw."""
        return self._run_copy(None, *args, **kwargs)

    def _run_copy(self, short: ShortRun | None, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a fresh copy of the frozen function on real arrays. With `short`, its loops are cut short."""
        given = self.parameters.leaves(args, kwargs)
        passed, other = {*map(id, given.values())}, [short.stand_in] if short else []
        # Each constant array gets its frozen values. But if the user's array (`source`) is also an argument, it stays
        # that very object, so that `is` tests and writes behave as in the original.
        roots = self._source.copy(given, lambda x: x.source if id(x.source) in passed else x.peek(), *other)
        arguments, keywords = roots.with_statics(self.parameters, args, kwargs)
        return short.call(roots.function, *arguments, **keywords) if short else roots.function(*arguments, **keywords)

    def _run(self, function: Callable[..., Any], capture: Trace, call: Call) -> list[Array]:
        """Runs the function on a copy of the call, and returns its values for the graph's outputs.

        It raises an error unless everything but the numbers matches the trace: the result's nesting, types and
        non-array values, and which arguments stay unchanged.
        """
        # An argument that the trace found to be another array, by `is`, must not be copied, or that test would change.
        graph, kept = capture.graph, {id(call.arrays[each.argument]) for each in capture.identities if each.holds}
        if any(id(call.arrays[graph.inputs.index(target)]) in kept for target, _ in graph.writes):
            cause = "the function writes to an array that it also has under another name; pass a copy"
            raise error_at(self._source.definition, self.name, cause)
        scratch = self.copy(call, kept)
        returned = leaves(self._call(function, scratch), "result")
        # The template is the traced return value, with a `Result` in place of each value that the graph computes.
        template = leaves(capture.template, "result")
        if list(returned) != list(template):
            raise self._mismatch(f"it returns {', '.join(returned)}, and its trace {', '.join(template)}")
        results: dict[int, Array] = {}
        for path, leaf in template.items():
            value = returned[path]
            if isinstance(leaf, Result):
                # Copy the result, since the function may return a buffer that it overwrites in its next call.
                array = results[leaf.index] = _native_copy(value)
                traced = graph.results[leaf.index].type
                if (array.dtype, array.shape) != (traced.dtype, traced.shape):
                    raise self._mismatch(f"{path} is {array.dtype}{list(array.shape)}, and in the trace {traced}")
            elif not _is_same_static(leaf, value):
                raise self._mismatch(f"{path} is {value!r}, and in the trace {leaf!r}")

        written = dict(graph.writes)
        after = dict(zip(graph.inputs, scratch.arrays, strict=True))
        for input, before in zip(graph.inputs, call.arrays, strict=True):
            is_kept = input not in written and vars(input.operator)["name"] not in capture.overwritable_arguments
            if is_kept and not np.array_equal(before, after[input], equal_nan=True):
                raise self._mismatch("it writes to an argument that its trace leaves unchanged")
        return [*results.values(), *(np.asarray(after[input], input.type.dtype) for input in written)]

    def _output_names(self, capture: Trace) -> list[str]:
        """Names each output of the graph for error messages: the results, and then the arguments that it writes to."""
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
        """Returns the state to pickle: the frozen constants, and the function only if it can be pickled."""
        state = vars(self) | {"_function": None, "_frozen": None}
        if self._frozen:
            state["_inherited"] = self._frozen.constants
        # Pickling runs the user's hooks, so it may fail with any exception.
        with contextlib.suppress(Exception):
            pickle.dumps(self._function)
            state["_function"] = self._function
        return state


class _LazyOutputs(Sequence[Array]):
    """A long-running function's outputs, computed on first use. Only the search for lower precisions needs them."""

    def __init__(self, compute: Callable[[], list[Array]]) -> None:
        self._outputs = functools.cache(compute)

    def __len__(self) -> int:
        return len(self._outputs())

    def __getitem__(self, index: Any) -> Any:
        return self._outputs()[index]


def _native_copy(value: Any) -> Array:
    """Returns a copy as an array in native byte order."""
    array = np.asarray(value)
    return array.astype(array.dtype.newbyteorder("="))


def _is_same_static(ours: Any, theirs: Any) -> bool:
    """Returns whether a non-array result of the trace matches the function's. Floats need only be close."""
    if callable(ours) and callable(theirs):
        # The two runs may have different copies of one function, so compare names.
        return name_of(ours) == name_of(theirs)
    if isinstance(ours, float | complex) and type(theirs) is type(ours):
        return bool(np.isclose(ours, theirs, rtol=1e-5, atol=0, equal_nan=True))
    return type(theirs) is type(ours) and bool(ours == theirs)
