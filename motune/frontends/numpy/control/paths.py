"""Explores every control-flow path through a piece of the user's code, and records the paths as nested `if` ops.

The code comes as a *block*, a nested function. The block is run once for each path through it.
Where it tests a condition that is known only at run time, the run *forks*: it takes the answer true, and a later run
replays the answers so far and takes false. That serves any spelling of a branch, including `and`, `max` and a helper's
early `return`.

A condition is either on data, and is then a bool op, or on the symbolic indices of enclosing loop ops, as in `i > 0`.
The outcome of a condition on indices is not replayed: it is assumed as a *fact*, from which comparisons are proved. A
failed `Check` of the kind `BRANCH` sends the call to the original function. `NotKept` says that the code cannot become
an op.

`joins.py` and `loops.py` build the tree of paths with `Explorer`, set each path's values, and then call `record`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from motune.errors import IRError, OperandError
from motune.frontends.numpy.control.jumps import Jump
from motune.frontends.numpy.control.state import Checkpoint, NotKept, State
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.tracer import Tracer
from motune.ir.builder import Value
from motune.ir.control import If, OpenRegion, close_regions, zeros
from motune.ir.graph import Location, Op
from motune.ir.ops import BRANCH, Check, Select
from motune.ir.sizes import NO_SIZES, Condition, Sizes, within
from motune.ir.types import BOOL, INDEX, TensorType

#: The most paths that one block may have before they merge again.
MAX_PATHS = 48


@dataclass(frozen=True)
class _BranchTest:
    """A branch condition that a run met, and for which it had no answer to replay."""

    #: A bool scalar op; or, for a condition on loop indices, the statement that an expression of them is at least 0.
    condition: Op | Condition
    location: Location | None
    #: How many ops the run had recorded by then.
    position: int


@dataclass(frozen=True)
class _PathPrefix:
    """The branch outcomes that lead to a point in the tree, which a later run replays to get there."""

    #: The outcomes of the conditions on data, in order.
    answers: tuple[bool, ...] = ()
    #: The conditions on loop indices that are assumed to hold.
    facts: tuple[Condition, ...] = ()
    #: The ops recorded up to this point, which all the paths from here share.
    shared: tuple[Op, ...] = ()

    def after(self, test: _BranchTest, answer: bool, shared: Sequence[Op]) -> _PathPrefix:
        """Returns this prefix extended by one outcome. `shared` has the ops recorded since the previous branch."""
        if isinstance(test.condition, Op):
            return _PathPrefix((*self.answers, answer), self.facts, (*self.shared, *shared))
        return replace(self, facts=(*self.facts, _fact(test.condition, answer)))


@dataclass(eq=False)
class ControlPath:
    """One complete path through a block, and a leaf of the tree."""

    ops: list[Op]
    #: The branch outcomes that select this path. `ops` holds only the ops after the last of those branches.
    prefix: _PathPrefix
    #: How the block ended, and the variables and arrays as it left them.
    jump: Jump | None = None
    state: State | None = None
    #: If the path ends in an exception, the error message for a call that takes it.
    failure: str = ""
    #: This path's op for each merged value. The caller sets these before it calls `record`.
    values: list[Op] = field(default_factory=list)

    @contextlib.contextmanager
    def resumed(self, recorder: Recorder) -> Iterator[State]:
        """Restores the state at the end of this path, and records further ops onto it."""
        assert self.state
        self.state.restore()
        with recorder.region(self.ops), within(Sizes((), self.prefix.facts)):
            yield self.state


@dataclass(frozen=True)
class Fork:
    """An inner node of the tree: the ops that come before a branch, its condition, and its two subtrees."""

    ops: list[Op]
    test: _BranchTest
    then: Tree
    otherwise: Tree


Tree = ControlPath | Fork


class Explorer:
    """Runs a block once for each path through it, on construction, and leaves the paths in `tree`.

    `checkpoint` holds the variables and arrays from before the block, and is restored after each run.
    """

    def __init__(self, tracer: Tracer, checkpoint: Checkpoint, block: Callable[[], Jump | None]) -> None:
        self._tracer, self._checkpoint, self._block, self._runs = tracer, checkpoint, block, 0
        #: `paths` has the paths that end without an exception, and `error` the first exception that any path raised.
        self.paths: list[ControlPath] = []
        self.error: Exception | None = None
        self.tree = self._explore(_PathPrefix())

    def _explore(self, prefix: _PathPrefix) -> Tree:
        """Returns the subtree of all the paths that start with these outcomes."""
        path, tests = self._run(prefix)
        return self._branches(path, tests, prefix, 0)

    def _branches(self, path: ControlPath, tests: Sequence[_BranchTest], prefix: _PathPrefix, start: int) -> Tree:
        """Builds the tree of paths for one run's list of branch conditions, exploring the false side of each.

        `start` is the index of the run's first op that is not in the tree yet. A condition on loop indices is hoisted
        to the previous data-dependent branch, since the condition reads none of the ops in between.
        """
        if not tests:
            path.ops, path.prefix = path.ops[start:], prefix
            if not path.failure:
                self.paths.append(path)
            return path
        test, *later = tests
        end = test.position if isinstance(test.condition, Op) else start
        shared = path.ops[start:end]
        then = self._branches(path, later, prefix.after(test, True, shared), end)
        return Fork(shared, test, then, self._explore(prefix.after(test, False, shared)))

    def _run(self, prefix: _PathPrefix) -> tuple[ControlPath, list[_BranchTest]]:
        """Runs the block once, replaying the given outcomes and then taking each new condition as true.

        Returns the path taken, and the new conditions that it met.
        """
        tracer, recorder, path = self._tracer, self._tracer.recorder, ControlPath([], prefix)
        answers, tests = iter(prefix.answers), list[_BranchTest]()
        self._runs += 1

        def ask(condition: Any) -> bool:
            if isinstance(condition, Op) and (answer := next(answers, None)) is not None:
                return answer
            place = recorder.stack.location()
            asked = condition if isinstance(condition, Op) else Condition(condition, ">=", str(place))
            tests.append(_BranchTest(asked, place, len(path.ops)))
            if self._runs + len(tests) > MAX_PATHS:
                raise tracer.refuse(f"there are over {MAX_PATHS} paths through this; use np.where")
            return True

        with recorder.region(path.ops, prefix.shared, ask), within(Sizes((), prefix.facts)) as scope:
            # Comparisons of loop indices that cannot be proved, `==` included, go to `ask` too.
            scope.choose, scope.decides_equality = ask, True
            try:
                path.jump = self._block()
            except Exception as error:
                path.failure, self.error = self._failure(error), self.error or error
        if tracer.refusal:
            raise NotKept(tracer.refusal.cause)
        path.state = self._checkpoint.rewind()
        return path, tests

    def _failure(self, error: Exception) -> str:
        """Returns the message for a path that raised an exception, or raises `NotKept` if the tracing is at fault.

        A path on which Python or NumPy would raise is compiled as a failing check, which sends the call to the original
        function.
        """
        tracer = self._tracer
        # An `OperandError` means that NumPy itself would raise, so it fails only this path and not the trace.
        if isinstance(tracer.refusal, OperandError):
            message, tracer.refusal = tracer.refusal.cause, None
            return message
        if not tracer.refusal and isinstance(error, NameError | IRError | Untraceable | NotKept):
            raise NotKept(str(error))
        place = tracer.recorder.stack.location_of(error) or tracer.recorder.name
        return f"{place}: the program raises {type(error).__name__} here; call the original function on such data"


def is_linear(tree: Tree) -> bool:
    """Returns whether the tree needs no `if` op: one path ends without an exception, and every fork is on data.

    A fork on loop indices always needs an `if` op, whose regions record the facts that each side assumes.
    """
    if isinstance(tree, ControlPath):
        return True
    alive = [x for x in (tree.then, tree.otherwise) if not _failure(x)]
    return len(alive) == 1 and isinstance(tree.test.condition, Op) and is_linear(alive[0])


def record(r: Recorder, tree: Tree, initial: Sequence[Op | TensorType]) -> list[Op]:
    """Appends a tree's ops to the graph, and returns the merged value for each entry of the paths' `values`.

    `initial` has, for each entry, its value from before the block, or just its type. A fork on data becomes a run-time
    check if one side always fails. Any other fork becomes an `if` op.
    """
    if failure := _failure(tree):
        r.add(Check(BRANCH, failure), r.scalar(False, BOOL))
        return [_start(r, x) for x in initial]
    r.ops += tree.ops
    if isinstance(tree, ControlPath):
        return tree.values
    condition, sides = tree.test.condition, {True: tree.then, False: tree.otherwise}
    for answer, side in sides.items():
        if isinstance(condition, Op) and (failure := _failure(sides[not answer])):
            r.location = tree.test.location
            r.add(Check(BRANCH, failure), condition if answer else (~Value(r, condition)).op)
            return record(r, side, initial)
    regions = []
    for answer, side in sides.items():
        sizes = NO_SIZES if isinstance(condition, Op) else Sizes((), (_fact(condition, answer),))
        with r.region(ops := list[Op]()), within(sizes):
            regions.append(OpenRegion(ops, record(r, side, initial), sizes))
    r.location = tree.test.location
    flag = condition if isinstance(condition, Op) else (r.literal(condition.size, INDEX) >= 0).op
    return _record_if(r, flag, regions, initial)


def _record_if(r: Recorder, flag: Op, regions: Sequence[OpenRegion], initial: Sequence[Op | TensorType]) -> list[Op]:
    """Merges the results of two regions, and returns them. It records an `if` op only where one is needed.

    A result that is the same op on both sides is used as it is, and a choice between two scalars computed outside the
    regions becomes a `select`.
    """
    inside, joined = {op for region in regions for op in region.ops}, dict[int, Op]()
    for number, (x, y) in enumerate(zip(*(region.results for region in regions), strict=True)):
        if x is y or (not x.type.rank and inside.isdisjoint([x, y])):
            joined[number] = x if x is y else r.add(Select(), flag, x, y)
    numbers = [number for number in range(len(initial)) if number not in joined]
    # `numbers` are the indices of the results still to merge. Even with none, a check inside a region needs the `if`.
    if numbers or any(op.operator.has_effect for op in inside):
        regions = [replace(region, results=[region.results[n] for n in numbers]) for region in regions]
        carried = [_start(r, initial[number]) for number in numbers]
        graphs, read = close_regions(regions, carried, r.is_repeatable)
        joined.update(zip(numbers, r.add_results(If(len(carried), *graphs), flag, *carried, *read), strict=True))
    return [joined[number] for number in range(len(initial))]


def _start(r: Recorder, initial: Op | TensorType) -> Op:
    """Returns the value that an `if` op starts a result from: the earlier value, or zeros if there is only a type."""
    return initial if isinstance(initial, Op) else zeros(r, initial)


def _fact(condition: Condition, answer: bool) -> Condition:
    """Returns the condition `size >= 0`, or for a false answer its negation, `-size - 1 >= 0`."""
    return condition if answer else replace(condition, size=-condition.size - 1)


def _failure(tree: Tree) -> str:
    """Returns an error message if every path in the tree fails, and otherwise the empty string."""
    return tree.failure if isinstance(tree, ControlPath) else _failure(tree.otherwise) and _failure(tree.then)
