"""Compiles each outermost loop or branch into one kernel, a *nest*.

Its statements become plain code, with their scalars in registers. Each run of other steps becomes a *segment* of the
schedule, which the nest has the entry run, after it has worked out the words that change from turn to turn.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from motune.backends.cpu.runtime import FIELDS
from motune.backends.cpu.schedule import CONTEXT, STOP_FLAG, Step
from motune.backends.cpu.statements import TURNS_PER_POLL, Compound, End, Repeat, Simple, Statement
from motune.backends.cpu.tasks import Pick, Reader, Task, TaskKernel, Word
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64, U8, Pointer, Value
from motune.backends.tensors import Address, Buffer
from motune.ir.sizes import Size, names_in
from motune.ir.sizes.expressions import Atom, terms_of

_REGISTER_BYTES = 8


@dataclass(frozen=True, eq=False)
class Variable:
    """A word that the nest stores in the call's table, for a segment to read."""


@dataclass(frozen=True)
class SlotOf:
    variable: Variable


@dataclass(frozen=True, eq=False)
class Segment:
    """As a word, it is where these steps start in the schedule."""

    steps: list[Numbered]


Encoded = Word | Variable | SlotOf | Segment
#: A step's number and its words.
Numbered = tuple[int, Sequence[Encoded]]


# The operands of a nest's statements, beside sizes. A `word` is a place in the nest's record.
@dataclass(frozen=True)
class Register:
    number: int
    offset: int


@dataclass(frozen=True)
class Literal:
    """The address of a constant with these bits."""

    bits: int


@dataclass(frozen=True)
class Memory:
    word: int
    offset: int


@dataclass(frozen=True)
class Choice:
    """A `Pick` among the words from this one on."""

    word: int
    index: int


Operand = Register | Literal | Memory | Choice | int


@dataclass(frozen=True)
class Run:
    """Sets variables, each given by the word that holds its slot, and runs the segment that a word names."""

    word: int
    variables: tuple[tuple[int, Operand], ...]


@dataclass(frozen=True)
class Line:
    """A statement, with its step's number counted from the nest's own."""

    statement: Statement
    operands: tuple[Operand, ...]
    number: int


@dataclass(frozen=True)
class Nest(TaskKernel):
    """Its record starts with the call's context, its own number, and the named sizes."""

    names: tuple[str, ...]
    lines: tuple[Line | Run, ...]
    words: int

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        e.optimise()
        frame, blocks = _Frame(e, record.words(self.words), record.rest + -self.words, self.names), list[Any]()
        for line in self.lines:
            if isinstance(line, Run):
                frame.run(line)
                continue
            frame.number, operands = line.number, [*map(frame.operand, line.operands)]
            if isinstance(line.statement, Simple):
                line.statement.emit_in(frame, *operands)
            elif isinstance(line.statement, Compound):
                blocks.append(contextlib.ExitStack())
                blocks[-1].enter_context(line.statement.around(frame, *operands))
            else:
                blocks.pop().close()


class _Frame:
    def __init__(self, e: Emitter, words: Sequence[Value], record: Pointer, names: Sequence[str]) -> None:
        self.e, self._words, self._record, self.number = e, words, record, 0
        self.sizes = dict(zip(names, words[2:], strict=False))
        self._context, self._turns = words[0].pointer(I64), e.variable(0)
        self._bases = [word.pointer(U8) for word in words]
        self._register = functools.cache(lambda _: e.array(U8, _REGISTER_BYTES))

    def operand(self, x: Operand) -> Pointer | Value:
        match x:
            case Register(number, offset):
                return self._register(number).offset(self._size(offset))
            case Literal(bits):
                (pointer := self.e.array(I64, 1))[0] = bits
                return pointer
            case Memory(word, offset):
                return self._bases[word].offset(self._size(offset))
            case Choice(word, index):
                return self._record[self._size(index) + word]
        return self._size(x)

    def _size(self, size: int) -> Value:
        terms = (math.prod(map(self._atom, x), start=self.e.constant(n)) for x, n in terms_of(size).items())
        return sum(terms, self.e.constant(0))

    def _atom(self, atom: Atom) -> Value:
        if not atom.function:
            return self.sizes[atom]
        x, y = map(self._size, atom.operands)
        if atom.function == "//":
            return Arithmetic(self.e).divmod(x, y)[0]
        return x.min(y) if atom.function == "min" else x.max(y)

    def run(self, segment: Run) -> None:
        context = self._context
        for word, operand in segment.variables:
            value = self.operand(operand)
            context[FIELDS.table].pointer(I64)[self._words[word]] = (
                value.address if isinstance(value, Pointer) else value
            )
        self.e.invoke(context[FIELDS.run], context[FIELDS.code] + self._words[segment.word], context.address)
        self._poll()

    def stop_unless(self, condition: Value) -> None:
        with self.e.when(~condition):
            self._context[FIELDS.step], self._context[FIELDS.stopped] = self._words[1] + self.number, 1
            self.e.finish()

    def spend(self, turns: Value) -> None:
        self._turns.value += turns
        with self.e.when(self._turns.value >= TURNS_PER_POLL):
            self._turns.value = self.e.constant(0)
            self._poll()

    def _poll(self) -> None:
        self.e.invoke(self._context[FIELDS.poll], self._context.address)
        with self.e.when(self._context[FIELDS.stopped] != 0):
            self.e.finish()


def gather(steps: Sequence[Step], externals: Collection[Buffer]) -> list[Numbered]:
    """The steps that the entry itself runs: each nest, and all that lie outside the nests."""
    if not any(isinstance(step.kernel, Statement) for step in steps):
        return [(number, step.words) for number, step in enumerate(steps)]
    gathered, uses, start, depth = list[Numbered](), Counter(_buffers(steps)), 0, 0
    for end, step in enumerate(steps, 1):
        depth += isinstance(step.kernel, Compound) - isinstance(step.kernel, End)
        if not depth and isinstance(step.kernel, End):
            own = Counter(_buffers([each for each in steps[start:end] if isinstance(each.kernel, Statement)]))
            private = {buffer for buffer in own if own[buffer] == uses[buffer] and buffer not in externals}
            gathered.append((start, _Gathering(steps[start:end], start, private).words()))
        elif not depth:
            gathered.append((start, step.words))
        start = start if depth else end
    return gathered


class _Gathering:
    """Makes the nest for some steps. Its code depends on no address and no other kernel, so plans can share it."""

    def __init__(self, steps: Sequence[Step], first: int, private: Collection[Buffer]) -> None:
        self._steps, self._first = steps, first
        self._indices = {step.kernel.index for step in steps if isinstance(step.kernel, Repeat)}
        small = (x for x in _buffers(steps) if x in private and x.data is None and type(x.nbytes) is not Size)
        registers = dict.fromkeys(x for x in small if x.nbytes <= _REGISTER_BYTES and x is not STOP_FLAG.buffer)
        self._registers = {buffer: number for number, buffer in enumerate(registers)}
        self._names = sorted({name for step in steps for word in step.words for name in _names(word)} - self._indices)
        self._record: list[Encoded] = [CONTEXT, first, *map(Size.named, self._names)]
        self._bases: dict[Buffer, int] = {}

    def words(self) -> list[Encoded]:
        lines: list[Line | Run] = []
        for is_inline, run in itertools.groupby(enumerate(self._steps), lambda x: isinstance(x[1].kernel, Statement)):
            steps = [*run]
            lines += itertools.starmap(self._line, steps) if is_inline else [self._segment(steps)]
        nest = Nest(self._steps[0].kernel.isa, tuple(self._names), tuple(lines), len(self._record))
        return [*Step(nest, 1, 0, ()).words, *self._record]

    def _line(self, number: int, step: Step) -> Line:
        assert isinstance(step.kernel, Statement)
        return Line(step.kernel, () if isinstance(step.kernel, End) else tuple(map(self._inline, step.record)), number)

    def _inline(self, word: Word) -> Operand:
        if isinstance(word, Address) and word.buffer in self._registers:
            return Register(self._registers[word.buffer], word.offset)
        if isinstance(word, Address) and (data := word.buffer.data) is not None and data.size == 1:
            return Literal(int(np.frombuffer(data.tobytes().ljust(_REGISTER_BYTES, b"\0"), I64)[0]))
        return self._operand(word)

    def _operand(self, word: Word) -> Operand:
        if isinstance(word, Pick):
            return Choice(self._append(*word.options), word.index)
        if isinstance(word, Address):
            if word.buffer not in self._bases:
                self._bases[word.buffer] = self._append(Address(word.buffer))
            return Memory(self._bases[word.buffer], word.offset)
        return cast(int, word)

    def _segment(self, steps: Sequence[tuple[int, Step]]) -> Run:
        variables: dict[Word, Variable] = {}

        def encoded(word: Word) -> Encoded:
            return word if self._indices.isdisjoint(_names(word)) else variables.setdefault(word, Variable())

        segment = Segment([(self._first + number, [*map(encoded, step.words)]) for number, step in steps])
        settings = tuple((self._append(SlotOf(x)), self._operand(word)) for word, x in variables.items())
        return Run(self._append(segment), settings)

    def _append(self, *words: Encoded) -> int:
        self._record += words
        return len(self._record) - len(words)


def _names(word: Word) -> Iterator[str]:
    size = word.offset if isinstance(word, Address) else word.index if isinstance(word, Pick) else word
    return names_in(size if type(size) is Size else 0)


def _buffers(steps: Sequence[Step]) -> Iterator[Buffer]:
    return (word.buffer for step in steps for word in (step.condition, *step.record) if isinstance(word, Address))
