"""Runs a block once for each way through it, and records the ways as `if` ops.

Where the block asks something that only a call can answer, the run *forks*: it takes the answer true, and a later run
takes false. That serves any spelling of a choice, `and`, `max` and a helper's early `return` among them.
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

#: Through one block, between two places where its ways meet.
MAX_WAYS = 48


@dataclass(frozen=True)
class _Question:
    #: A bool scalar; or, for a question about indices, that a size is at least 0.
    condition: Op | Condition
    location: Location | None
    #: How many ops the run had recorded by then.
    position: int


@dataclass(frozen=True)
class _Path:
    """The answers that lead to a fork."""

    answers: tuple[bool, ...] = ()
    facts: tuple[Condition, ...] = ()
    #: The ops that all the ways from there have in common.
    shared: tuple[Op, ...] = ()

    def after(self, question: _Question, answer: bool, shared: Sequence[Op]) -> _Path:
        if isinstance(question.condition, Op):
            return _Path((*self.answers, answer), self.facts, (*self.shared, *shared))
        return replace(self, facts=(*self.facts, _fact(question.condition, answer)))


@dataclass(eq=False)
class Way:
    ops: list[Op]
    path: _Path
    jump: Jump | None = None
    state: State | None = None
    #: If it ends in an exception, what a call that takes it is told.
    failure: str = ""
    #: What it gives for each value that the ways join in.
    values: list[Op] = field(default_factory=list)

    @contextlib.contextmanager
    def resumed(self, recorder: Recorder) -> Iterator[State]:
        """Goes on from the end of this way."""
        assert self.state
        self.state.restore()
        with recorder.region(self.ops), within(Sizes((), self.path.facts)):
            yield self.state


@dataclass(frozen=True)
class Fork:
    ops: list[Op]
    question: _Question
    then: Tree
    otherwise: Tree


Tree = Way | Fork


class Explorer:
    def __init__(self, tracer: Tracer, checkpoint: Checkpoint, block: Callable[[], Jump | None]) -> None:
        self._tracer, self._checkpoint, self._block, self._runs = tracer, checkpoint, block, 0
        #: The ways that end without an exception, and the first exception of the others.
        self.ways: list[Way] = []
        self.error: Exception | None = None
        self.tree = self._explore(_Path())

    def _explore(self, path: _Path) -> Tree:
        way, questions = self._run(path)
        return self._branches(way, questions, path, 0)

    def _branches(self, way: Way, questions: Sequence[_Question], path: _Path, start: int) -> Tree:
        """A question about indices moves up to the last fork on data, since it needs none of the ops before it."""
        if not questions:
            way.ops, way.path = way.ops[start:], path
            self.ways += [way] * (not way.failure)
            return way
        question, *later = questions
        end = question.position if isinstance(question.condition, Op) else start
        shared = way.ops[start:end]
        then = self._branches(way, later, path.after(question, True, shared), end)
        return Fork(shared, question, then, self._explore(path.after(question, False, shared)))

    def _run(self, path: _Path) -> tuple[Way, list[_Question]]:
        tracer, recorder, way = self._tracer, self._tracer.recorder, Way([], path)
        answers, questions = iter(path.answers), list[_Question]()
        self._runs += 1

        def ask(condition: Any) -> bool:
            if isinstance(condition, Op) and (answer := next(answers, None)) is not None:
                return answer
            place = recorder.stack.location()
            asked = condition if isinstance(condition, Op) else Condition(condition, ">=", str(place))
            questions.append(_Question(asked, place, len(way.ops)))
            if self._runs + len(questions) > MAX_WAYS:
                raise tracer.refuse(f"there are over {MAX_WAYS} ways through this; use np.where")
            return True

        with recorder.region(way.ops, path.shared, ask), within(Sizes((), path.facts)) as scope:
            scope.choose, scope.decides_equality = ask, True
            try:
                way.jump = self._block()
            except Exception as error:
                way.failure, self.error = self._failure(error), self.error or error
        if tracer.refusal:
            raise NotKept(tracer.refusal.cause)
        way.state = self._checkpoint.rewind()
        return way, questions

    def _failure(self, error: Exception) -> str:
        """A way on which Python or NumPy would raise is compiled as a check, which leaves the call to them."""
        tracer = self._tracer
        if isinstance(tracer.refusal, OperandError):
            message, tracer.refusal = tracer.refusal.cause, None
            return message
        if not tracer.refusal and isinstance(error, NameError | IRError | Untraceable | NotKept):
            raise NotKept(str(error))
        place = tracer.recorder.stack.location_of(error) or tracer.recorder.name
        return f"{place}: the program raises {type(error).__name__} here; call the original function on such data"


def is_linear(tree: Tree) -> bool:
    """Whether it has one way that ends well, and needs no region for what that assumes of indices."""
    if isinstance(tree, Way):
        return True
    alive = [x for x in (tree.then, tree.otherwise) if not _failure(x)]
    return len(alive) == 1 and isinstance(tree.question.condition, Op) and is_linear(alive[0])


def record(r: Recorder, tree: Tree, initial: Sequence[Op | TensorType]) -> list[Op]:
    """Appends the ways' ops, and gives their joined values. `initial` has what each was before, or else its type."""
    if failure := _failure(tree):
        r.add(Check(BRANCH, failure), r.scalar(False, BOOL))
        return [_start(r, x) for x in initial]
    r.ops += tree.ops
    if isinstance(tree, Way):
        return tree.values
    condition, sides = tree.question.condition, {True: tree.then, False: tree.otherwise}
    for answer, side in sides.items():
        if isinstance(condition, Op) and (failure := _failure(sides[not answer])):
            r.location = tree.question.location
            r.add(Check(BRANCH, failure), condition if answer else (~Value(r, condition)).op)
            return record(r, side, initial)
    regions = []
    for answer, side in sides.items():
        sizes = NO_SIZES if isinstance(condition, Op) else Sizes((), (_fact(condition, answer),))
        with r.region(ops := list[Op]()), within(sizes):
            regions.append(OpenRegion(ops, record(r, side, initial), sizes))
    r.location = tree.question.location
    flag = condition if isinstance(condition, Op) else (r.literal(condition.size, INDEX) >= 0).op
    return _branch(r, flag, regions, initial)


def _branch(r: Recorder, flag: Op, regions: Sequence[OpenRegion], initial: Sequence[Op | TensorType]) -> list[Op]:
    inside, joined = {op for region in regions for op in region.ops}, dict[int, Op]()
    for number, (x, y) in enumerate(zip(*(region.results for region in regions), strict=True)):
        if x is y or (not x.type.rank and inside.isdisjoint([x, y])):
            joined[number] = x if x is y else r.add(Select(), flag, x, y)
    numbers = [number for number in range(len(initial)) if number not in joined]
    if numbers or any(op.operator.has_effect for op in inside):
        regions = [replace(region, results=[region.results[n] for n in numbers]) for region in regions]
        carried = [_start(r, initial[number]) for number in numbers]
        graphs, read = close_regions(regions, carried, r.is_repeatable)
        joined.update(zip(numbers, r.add_results(If(len(carried), *graphs), flag, *carried, *read), strict=True))
    return [joined[number] for number in range(len(initial))]


def _start(r: Recorder, initial: Op | TensorType) -> Op:
    return initial if isinstance(initial, Op) else zeros(r, initial)


def _fact(condition: Condition, answer: bool) -> Condition:
    return condition if answer else replace(condition, size=-condition.size - 1)


def _failure(tree: Tree) -> str:
    """Empty unless every way fails."""
    return tree.failure if isinstance(tree, Way) else _failure(tree.otherwise) and _failure(tree.then)
