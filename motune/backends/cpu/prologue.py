"""Builds and runs the *prologue*, which evaluates a compiled program's symbolic sizes at the start of each call.

A program with *named sizes* (extents that are known only at run time) is a `Schedule` whose size-dependent arguments
refer to slots of a per-call *table*. The prologue fills those slots from the call's sizes, and first tests the
*conditions* on the sizes that the compiler assumed.

The prologue is bytecode for one small native interpreter, `RunPrologue`. Each row is `operation, target, x, y`, of
which the last three are normally slots of the table.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from motune.backends.cpu.encoding import NUMBER_SLOT, Schedule
from motune.backends.cpu.runtime import STOP_SLOT
from motune.backends.cpu.tasks import BaselineKernel, Pick
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import F64, I64
from motune.ir.ops import Elementwise
from motune.ir.sizes import Condition, Size, Sizes
from motune.ir.sizes.conditions import MAX_VALUE
from motune.ir.sizes.expressions import Atom

_FUNCTIONS = {"+": "add", "*": "multiply", "//": "floor_divide", "min": "minimum", "max": "maximum"}

#: The operations are the arithmetic functions and three more. "set" stores the number x itself. "pick" reads the slot
#: that is `table[y]` places after slot x. "require" fails with the verdict y if slot x is negative.
_OPERATIONS = (*_FUNCTIONS, "set", "pick", "require")

#: The verdict for sizes that are negative, or so large that a 64-bit word might overflow.
TOO_LARGE = -1


class Prologue:
    """Compiles the bytecode, `code`, for one schedule. `wanted` are extra size expressions to evaluate.

    A run leaves its verdict in `STOP_SLOT`: 0 for success, `TOO_LARGE`, or the number, from 1, of the first condition
    that fails.
    """

    def __init__(self, schedule: Schedule, sizes: Sizes, wanted: Sequence[int] = ()) -> None:
        self._rows: list[tuple[int, int, int, int]] = []
        # The schedule's *residents* are its kernels, constants and size-dependent arguments, in the slots from `first`.
        first = schedule.first_resident
        #: The length of the table, and the slots that the caller fills with the named sizes.
        self.length = first + len(schedule.residents) + len(sizes.names)
        self.inputs = slice(self.length - len(sizes.names), self.length)
        self._slots: dict[Hashable, int] = dict(zip(sizes.names, range(self.inputs.start, self.length), strict=True))
        kernels = {each: slot for slot, each in enumerate(schedule.residents, first)}
        for size in map(Size.named, sizes.names):
            self._require(Condition(size, ">="), TOO_LARGE)
            self._require(Condition(MAX_VALUE - size, ">="), TOO_LARGE)
        for number, condition in enumerate(sizes.conditions, 1):
            self._require(condition, number)
        for slot, resident in enumerate(schedule.residents, first):
            # `NUMBER_SLOT` holds 0, so adding it copies a slot. A `Pick` chooses among kernels by a size: its options
            # are copied to consecutive slots, which "pick" then indexes.
            if isinstance(resident, Pick):
                options = [self._add("+", kernels[option], NUMBER_SLOT) for option in resident.options]
                self._add("pick", options[0], self._slot(resident.index), slot)
            elif isinstance(resident, Size):
                self._add("+", self._slot(resident), NUMBER_SLOT, slot)
        #: The slots that get the bytes of the temporaries' arena and of a thread's scratch, and each of `wanted`.
        self.arena, self.scratch, *self.wanted = map(
            self._slot, (schedule.arena_bytes, schedule.scratch_bytes, *wanted)
        )
        self.code = np.array(self._rows, np.int64)

    def _require(self, condition: Condition, verdict: int) -> None:
        """Adds the rows that fail with `verdict` unless the condition holds. `==` and `!=` are rewritten as `>=`."""
        slot = self._slot(condition.size)
        if condition.relation != ">=":
            # `distance` is |x|. Then `x != 0` becomes `|x| - 1 >= 0`, and `x == 0` becomes `|x| * -1 >= 0`.
            distance = self._add("max", slot, self._slot(-condition.size))
            slot = self._add("+" if condition.relation == "!=" else "*", distance, self._slot(-1))
        self._add("require", slot, verdict, STOP_SLOT)

    def _slot(self, x: int | Atom) -> int:
        """Returns the slot that holds a size's value, and adds the rows that compute it if there are none yet."""
        if x not in self._slots:
            if isinstance(x, Atom):
                self._slots[x] = self._add(x.function, *map(self._slot, x.operands))
            elif isinstance(x, Size):
                # A size is a sum of terms, each a coefficient times atoms (names, or `//`, `min` or `max` of sizes).
                # List each term's factors, without a needless coefficient of 1.
                terms: list[list[int | Atom]] = [
                    [*atoms] if n == 1 and atoms else [*atoms, n] for atoms, n in x.terms.items()
                ]
                self._slots[x] = self._fold("+", [self._fold("*", [*map(self._slot, term)]) for term in terms])
            else:
                if abs(x) >= 2**63:
                    self._add("require", self._slot(-1), TOO_LARGE, STOP_SLOT)
                self._slots[x] = self._add("set", x if abs(x) < 2**63 else 0, 0)
        return self._slots[x]

    def _fold(self, operation: str, slots: Sequence[int]) -> int:
        return functools.reduce(lambda x, y: self._add(operation, x, y), slots)

    def _add(self, operation: str, x: int, y: int, target: int | None = None) -> int:
        """Appends a row and returns its target slot, which is a new one by default."""
        if target is None:
            target, self.length = self.length, self.length + 1
        self._rows.append((_OPERATIONS.index(operation), target, x, y))
        return target


@dataclass(frozen=True)
class RunPrologue(BaselineKernel):
    """The interpreter of the bytecode, `run(code, rows, table)`. It stops at the first failure.

    Sums and products are also computed in float64, to detect an overflow.
    """

    parameters = 3

    def emit(self, e: Emitter) -> None:
        code, rows, address = e.parameters
        table, number = address.pointer(I64), e.variable(0)
        table[STOP_SLOT] = 0
        with e.loop(lambda: (number.value < rows) & (table[STOP_SLOT] == 0)):
            operation, target, x, y = (code.pointer(I64)[4 * number.value + n] for n in range(4))
            for index, function in enumerate(_FUNCTIONS.values()):
                with e.when(operation == index):
                    if function in ("add", "multiply"):
                        wide = Arithmetic(e).apply(Elementwise(function), [table[x].cast(F64), table[y].cast(F64)])
                        table[STOP_SLOT] = (abs(wide) > 2.0**62).select(e.constant(TOO_LARGE), 0)
                    table[target] = Arithmetic(e).apply(Elementwise(function), [table[x], table[y]])
            with e.when(operation == _OPERATIONS.index("set")):
                table[target] = x
            with e.when(operation == _OPERATIONS.index("pick")):
                table[target] = table[x + table[y]]
            with e.when(operation == _OPERATIONS.index("require")):
                table[target] = (table[x] < 0).select(y, 0)
            number.value += 1
