"""Compiles each outermost loop or branch of a program, with all that is nested in it, into one kernel: a *nest*.

Lowering gives a flat list of *steps* (kernel launches), in which control flow and scalar work appear as *statements*.
`encoding.py` calls `build_nests` on that list. A nest's statements become inline code, with their scalars in registers.
Each run of ordinary steps between them becomes a *segment*, a sub-list of the program's schedule that the nest asks the
runtime to run.

A step's arguments are its *record* of 64-bit *words*. The runtime resolves the words through the *slots* of a per-call
*table*. Before the nest runs a segment, it stores in that table each word that depends on a loop index. A *named size*
is an extent that is known only at run time.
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
from motune.backends.cpu.statements import ITERATIONS_PER_POLL, Compound, End, Repeat, Simple, Statement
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
    """A word that stands for a variable's index in the call's table."""

    variable: Variable


@dataclass(frozen=True, eq=False)
class Segment:
    """A run of ordinary steps inside a nest. As a word, a segment stands for its offset in the encoded schedule."""

    steps: list[Numbered]


#: Any word that `encoding.py` can encode.
Encoded = Word | Variable | SlotOf | Segment
#: A step's number and its words.
Numbered = tuple[int, Sequence[Encoded]]


# The kinds of operand that a nest's statements have, beside sizes. A field `word` is an index into the nest's record.
@dataclass(frozen=True)
class Register:
    """An address in a small temporary that only this nest uses. It is on the stack, so LLVM can make it a register."""

    number: int
    offset: int


@dataclass(frozen=True)
class Literal:
    """The address of a scalar constant. The value is built into the nest's code."""

    #: The constant's bytes, padded with zeros to an int64.
    bits: int


@dataclass(frozen=True)
class Memory:
    """An address: the base that a word of the record holds, plus an offset that may depend on loop indices."""

    word: int
    offset: int


@dataclass(frozen=True)
class Choice:
    """A kernel that is picked at run time: its address is `index` places after `word` in the record."""

    word: int
    index: int


Operand = Register | Literal | Memory | Choice | int


@dataclass(frozen=True)
class RunSegment:
    """An item of a nest's body that sets some variables, and then runs the segment whose offset is in `word`."""

    word: int
    #: For each variable, the index of the record's word that holds the variable's slot, and the value to store there.
    variables: tuple[tuple[int, Operand], ...]


@dataclass(frozen=True)
class Inlined:
    """An item of a nest's body that is emitted inline. `number` is its step's number, counted from the nest's first."""

    statement: Statement
    operands: tuple[Operand, ...]
    number: int


@dataclass(frozen=True)
class Nest(TaskKernel):
    """The kernel for one outermost loop or branch. It runs as a single task.

    Its record has `words` words. They start with the address of the call's context (the runtime's per-call state), the
    number of the nest's first step, and the values of the named sizes in `names`.
    """

    names: tuple[str, ...]
    body: tuple[Inlined | RunSegment, ...]
    words: int

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        e.optimise()
        # `record.rest + -self.words` points back to the record's start. `blocks` is the stack of open loops and
        # branches: a `Compound` statement opens a block, and an `End` closes it.
        frame, blocks = _Frame(e, record.words(self.words), record.rest + -self.words, self.names), list[Any]()
        for item in self.body:
            if isinstance(item, RunSegment):
                frame.run(item)
                continue
            frame.number, operands = item.number, [*map(frame.operand, item.operands)]
            if isinstance(item.statement, Simple):
                item.statement.emit_in(frame, *operands)
            elif isinstance(item.statement, Compound):
                blocks.append(contextlib.ExitStack())
                blocks[-1].enter_context(item.statement.around(frame, *operands))
            else:
                blocks.pop().close()


class _Frame:
    """Emits a nest's operands, segment calls and exits. It is the `statements.Frame` that statements are given."""

    def __init__(self, e: Emitter, words: Sequence[Value], record: Pointer, names: Sequence[str]) -> None:
        self.e, self._words, self._record, self.number = e, words, record, 0
        self.sizes = dict(zip(names, words[2:], strict=False))
        self._context, self._iterations = words[0].pointer(I64), e.variable(0)
        self._bases = [word.pointer(U8) for word in words]
        # Maps a register's number to its stack slot, which is allocated on first use.
        self._register = functools.cache(lambda _: e.array(U8, _REGISTER_BYTES))

    def operand(self, x: Operand) -> Pointer | Value:
        """Returns a pointer for an operand that is an address, and an integer value for any other."""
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
        """Emits the evaluation of a symbolic size, which is a sum of products of atoms."""
        terms = (math.prod(map(self._atom, x), start=self.e.constant(n)) for x, n in terms_of(size).items())
        return sum(terms, self.e.constant(0))

    def _atom(self, atom: Atom) -> Value:
        """Emits one atom of a size: a named size, a loop index, or a `//`, `min` or `max` of two sizes."""
        if not atom.function:
            return self.sizes[atom]
        x, y = map(self._size, atom.operands)
        if atom.function == "//":
            return Arithmetic(self.e).divmod(x, y)[0]
        return x.min(y) if atom.function == "min" else x.max(y)

    def run(self, segment: RunSegment) -> None:
        """Emits the stores of a segment's variables, and the call that runs it."""
        context = self._context
        for word, operand in segment.variables:
            value = self.operand(operand)
            context[FIELDS.table].pointer(I64)[self._words[word]] = (
                value.address if isinstance(value, Pointer) else value
            )
        self.e.invoke(context[FIELDS.run], context[FIELDS.code] + self._words[segment.word], context.address)
        self._poll()

    def stop_unless(self, condition: Value) -> None:
        """Emits code that, if the condition is false, ends the call and reports this statement's step number."""
        with self.e.when(~condition):
            self._context[FIELDS.step], self._context[FIELDS.stopped] = self._words[1] + self.number, 1
            self.e.finish()

    def count_iterations(self, iterations: Value) -> None:
        """Adds to the count of iterations, and polls for signals once there have been enough."""
        self._iterations.value += iterations
        with self.e.when(self._iterations.value >= ITERATIONS_PER_POLL):
            self._iterations.value = self.e.constant(0)
            self._poll()

    def _poll(self) -> None:
        """Lets Python handle signals if that is due, and leaves the nest if the call has been stopped."""
        self.e.invoke(self._context[FIELDS.poll], self._context.address)
        with self.e.when(self._context[FIELDS.stopped] != 0):
            self.e.finish()


def build_nests(steps: Sequence[Step], externals: Collection[Buffer]) -> list[Numbered]:
    """Returns the program's top-level steps, with the steps of each outermost loop or branch replaced by a nest.

    `externals` are the caller's buffers, which cannot become registers.
    """
    if not any(isinstance(step.kernel, Statement) for step in steps):
        return [(number, step.words) for number, step in enumerate(steps)]
    gathered, uses, start, depth = list[Numbered](), Counter(_buffers(steps)), 0, 0
    for end, step in enumerate(steps, 1):
        depth += isinstance(step.kernel, Compound) - isinstance(step.kernel, End)
        if not depth and isinstance(step.kernel, End):
            # A buffer is private to the nest if the nest's statements account for all its uses in the program.
            own = Counter(_buffers([each for each in steps[start:end] if isinstance(each.kernel, Statement)]))
            private = {buffer for buffer in own if own[buffer] == uses[buffer] and buffer not in externals}
            gathered.append((start, _NestBuilder(steps[start:end], start, private).words()))
        elif not depth:
            gathered.append((start, step.words))
        start = start if depth else end
    return gathered


class _NestBuilder:
    """Builds the nest and its record for the steps of one loop or branch.

    `first` is the number of the first of these steps. `private` has the buffers that only the nest's statements use.
    Addresses and other kernels go in the record and not in the code, so compilations of a program at different
    precisions can share the nest.
    """

    def __init__(self, steps: Sequence[Step], first: int, private: Collection[Buffer]) -> None:
        self._steps, self._first = steps, first
        self._indices = {step.kernel.index for step in steps if isinstance(step.kernel, Repeat)}
        # The registers are the private buffers that are not constants and have a fixed size of at most 8 bytes.
        small = (x for x in _buffers(steps) if x in private and x.data is None and type(x.nbytes) is not Size)
        registers = dict.fromkeys(x for x in small if x.nbytes <= _REGISTER_BYTES and x is not STOP_FLAG.buffer)
        self._registers = {buffer: number for number, buffer in enumerate(registers)}
        self._names = sorted({name for step in steps for word in step.words for name in _names(word)} - self._indices)
        self._record: list[Encoded] = [CONTEXT, first, *map(Size.named, self._names)]
        self._bases: dict[Buffer, int] = {}

    def words(self) -> list[Encoded]:
        """Returns the words of the one step that runs the nest."""
        body: list[Inlined | RunSegment] = []
        for is_inline, run in itertools.groupby(enumerate(self._steps), lambda x: isinstance(x[1].kernel, Statement)):
            steps = [*run]
            body += itertools.starmap(self._statement, steps) if is_inline else [self._segment(steps)]
        nest = Nest(self._steps[0].kernel.isa, tuple(self._names), tuple(body), len(self._record))
        # The header of a step with one task and no cost estimate, followed by the record.
        return [*Step(nest, 1, 0, ()).words, *self._record]

    def _statement(self, number: int, step: Step) -> Inlined:
        assert isinstance(step.kernel, Statement)
        return Inlined(
            step.kernel,
            () if isinstance(step.kernel, End) else tuple(map(self._statement_operand, step.record)),
            number,
        )

    def _statement_operand(self, word: Word) -> Operand:
        """Returns a statement's operand for a word: a register or a literal if possible."""
        if isinstance(word, Address) and word.buffer in self._registers:
            return Register(self._registers[word.buffer], word.offset)
        if isinstance(word, Address) and (data := word.buffer.data) is not None and data.size == 1:
            return Literal(int(np.frombuffer(data.tobytes().ljust(_REGISTER_BYTES, b"\0"), I64)[0]))
        return self._operand(word)

    def _operand(self, word: Word) -> Operand:
        """Returns the operand for a word, and adds any base address or kernels that it needs to the record."""
        if isinstance(word, Pick):
            return Choice(self._append(*word.options), word.index)
        if isinstance(word, Address):
            if word.buffer not in self._bases:
                self._bases[word.buffer] = self._append(Address(word.buffer))
            return Memory(self._bases[word.buffer], word.offset)
        return cast(int, word)

    def _segment(self, steps: Sequence[tuple[int, Step]]) -> RunSegment:
        """Makes a segment of these steps, with a `Variable` in place of each word that depends on a loop index."""
        variables: dict[Word, Variable] = {}

        def encoded(word: Word) -> Encoded:
            return word if self._indices.isdisjoint(_names(word)) else variables.setdefault(word, Variable())

        segment = Segment([(self._first + number, [*map(encoded, step.words)]) for number, step in steps])
        settings = tuple((self._append(SlotOf(x)), self._operand(word)) for word, x in variables.items())
        return RunSegment(self._append(segment), settings)

    def _append(self, *words: Encoded) -> int:
        """Adds words to the nest's record, and returns the index of the first."""
        self._record += words
        return len(self._record) - len(words)


def _names(word: Word) -> Iterator[str]:
    """Yields the named sizes and loop indices on which a word depends."""
    size = word.offset if isinstance(word, Address) else word.index if isinstance(word, Pick) else word
    return names_in(size if type(size) is Size else 0)


def _buffers(steps: Sequence[Step]) -> Iterator[Buffer]:
    return (buffer for step in steps for buffer in step.buffers)
