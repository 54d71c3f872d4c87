"""Analyses and patches CPython bytecode for the tracer of NumPy functions.

The analyses say what the user's code is doing at an instruction: whether it is inside a `try` or a loop, whether it
calls the name that it is loading, and whether a result is only printed. The one patch lets the tracer intercept `is`.

This is the only module that depends on the interpreter's version. CI runs its tests on the oldest and the newest.
"""

from __future__ import annotations

import bisect
import dis
import enum
import functools
from collections.abc import Container, Iterator
from types import CodeType, FrameType
from typing import Any

from bytecode import Bytecode, Instr

#: The instructions that only prepare a call, and so are never its callee.
_PARTS_OF_CALLS = ("PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
#: The instructions that leave the function without returning a computed value.
_EXITS = ("RAISE_VARARGS", "RERAISE", "RETURN_CONST")
_APPENDS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD")
#: How many values these stores pop from the stack. Any other store pops one for each name that it sets.
_POPPED = {"STORE_ATTR": 2, "STORE_SUBSCR": 3, "STORE_SLICE": 4}


class Fate(enum.IntEnum):
    """What the code does with a value, and with all that is computed from it. A larger member is a stronger use.

    The tracer needs this for `str(x)` of a traced array. It has only placeholder text to give, which is harmless only
    if the text is dropped.
    """

    #: The value goes into a call whose result is dropped, such as `print`, or into an exception.
    DROPPED = enum.auto()
    #: The value is returned or yielded, so the caller decides.
    RETURNED = enum.auto()
    #: The value decides a jump, or is written into an element of a container.
    USED = enum.auto()


class Code:
    """The disassembled instructions of one function, with queries by bytecode offset. Get it from `code_of`."""

    def __init__(self, code: CodeType) -> None:
        self.instructions = [*dis.get_instructions(code)]
        self._offsets = [instr.offset for instr in self.instructions]
        self._handlers = vars(dis.Bytecode(code))["exception_entries"]

    def index(self, offset: int) -> int:
        """Returns the index of the instruction at an offset, which may lie in its inline cache."""
        return bisect.bisect(self._offsets, offset) - 1

    def place(self, offset: int) -> tuple[int | None, ...]:
        """Identifies an instruction by its source span, which is stable even if the interpreter specialises it.

        Under `-X no_debug_ranges` there are no columns, so the result is then the line and the instruction's position
        in that line.
        """
        index = self.index(offset)
        # Once specialised, Python 3.11 makes a call from `PRECALL`, so step to the `CALL` that follows.
        index += self.instructions[index].opname == "PRECALL"
        span = self.instructions[index].positions or dis.Positions()
        if span.col_offset is not None:
            return tuple(span)
        return span.lineno, sum(_line(instr) == span.lineno for instr in self.instructions[:index])

    def counterpart(self, other: Code, offset: int) -> int:
        """Translates an offset in `other`, another compilation of the same source, into an offset in this code.

        It matches by span and opcode, or else by span, or else by line.
        """
        instr = other.instructions[other.index(offset)]
        keys = ((instr.positions, instr.opname), instr.positions, _line(instr))
        return next((self._by_source[key] for key in keys if key in self._by_source), 0)

    @functools.cached_property
    def _by_source(self) -> dict[object, int]:
        """The offset of the first instruction for each of the keys that `counterpart` tries."""
        keys = (
            (x, key) for x in reversed(self.instructions) for key in ((x.positions, x.opname), x.positions, _line(x))
        )
        return {key: instr.offset for instr, key in keys}

    def is_handled(self, offset: int) -> bool:
        """Returns whether an exception raised here reaches a `try` or a `with` in this function.

        Comprehensions and generators have handlers too. Those only tidy up and raise the exception again, so they do
        not count.
        """
        entry = next((entry for entry in self._handlers if entry.start <= offset < entry.end), None)
        if entry is None:
            return False
        # A real handler starts with `PUSH_EXC_INFO`. For any other, ask where its exception goes next.
        return self.instructions[self.index(entry.target)].opname == "PUSH_EXC_INFO" or self.is_handled(entry.target)

    def loop_line(self, offset: int) -> int | None:
        """Returns the first line of the outermost loop around an instruction, or None if it is in no loop."""
        # A backward jump across the offset closes a loop. The loop's first line is at one of the jump's two ends.
        jumps = (x for x in self.instructions if x.opcode in dis.hasjrel and x.argval <= offset <= x.offset)
        ends = (end for jump in jumps for end in (jump, self.instructions[self.index(jump.argval)]))
        return min(filter(None, map(_line, ends)), default=None)

    @functools.cached_property
    def callees(self) -> Container[int]:
        """The offsets of the instructions that load something only to call it.

        In `f(x)`, the source spans of the call and of `f` start at the same column, and the span of `x` starts later.
        So the callee is the last instruction before the call that starts at that column.
        """
        offsets: set[int] = set()
        latest: dict[tuple[int | None, int], dis.Instruction] = {}
        for instr in self.instructions:
            if instr.positions and instr.positions.col_offset is not None and instr.opname not in _PARTS_OF_CALLS:
                start = instr.positions.lineno, instr.positions.col_offset
                if instr.opname in ("CALL", "CALL_KW") and start in latest:
                    offsets.add(latest[start].offset)
                latest[start] = instr
        return offsets

    def fate(self, offset: int) -> Fate:
        """Returns the strongest use of an instruction's result, following it through the stack and variables.

        This is a worklist search over all control-flow paths. A state is the index of the next instruction, and the
        number of stack entries above the value being followed.
        """
        worst, pending, seen = Fate.DROPPED, [(self.index(offset) + 1, 0)], set[tuple[int, int]]()
        while pending:
            if (state := pending.pop()) not in seen:
                seen.add(state)
                for outcome in self._follow(*state):
                    if isinstance(outcome, Fate):
                        worst = max(worst, outcome)
                    else:
                        pending.append(outcome)
        return worst

    def _follow(self, index: int, above: int) -> Iterator[Fate | tuple[int, int]]:
        """Steps over one instruction: yields the successor states, or a `Fate` if it consumes the followed value."""
        instr = self.instructions[index]
        name = instr.opname
        if name in _EXITS or (name == "POP_TOP" and not above):
            return
        if name in ("RETURN_VALUE", "YIELD_VALUE"):
            yield Fate.RETURNED
        elif name.startswith("STORE") and above < _POPPED.get(name, name.count("STORE")):
            # The value is stored: in a variable or an attribute if the instruction has a name, else by subscript.
            yield from self._loads(_names(instr)) if instr.arg is not None else self._stored(index, above)
        elif "JUMP_IF" in name.replace("_FORWARD", "").replace("_BACKWARD", "") and not above:
            yield Fate.USED
        elif name == "SWAP":
            yield index + 1, {0: instr.argval - 1, instr.argval - 1: 0}.get(above, above)
        elif name in _APPENDS and _depth_after(instr, above, False) < 0:
            # The value went into a list, set or dict under construction, so follow that container.
            yield index + 1, instr.argval - 1
        elif name in ("COPY", "FOR_ITER") and not above:
            yield index + 1, 0
        else:
            # An instruction that consumes the value, such as an add, leaves its result on top. Follow that result.
            if instr.opcode in dis.hasjrel:
                yield self.index(instr.argval), max(_depth_after(instr, above, True), 0)
            if name not in _GOTOS:
                yield index + 1, max(_depth_after(instr, above, False), 0)

    def _loads(self, names: tuple[str, ...]) -> Iterator[tuple[int, int]]:
        """Yields the state after each load of one of these variables or attributes, anywhere in the function."""
        for index, instr in enumerate(self.instructions):
            loaded = _names(instr) if "LOAD_" in instr.opname and "CONST" not in instr.opname else ()
            # `LOAD_FAST_AND_CLEAR` only saves a variable around a comprehension.
            if not instr.opname.endswith("AND_CLEAR"):
                # In `STORE_FAST_LOAD_FAST`, the first name is stored and only the second is loaded.
                own = loaded[instr.opname.startswith("STORE") :]
                yield from ((index + 1, above) for above, name in enumerate(reversed(own)) if name in names)

    def _stored(self, index: int, above: int) -> Iterator[Fate | tuple[int, int]]:
        """Follows a value through a store to a subscript or a slice.

        `table["key"] = value` makes the table the value to follow. Any other subscript may be an array's, so storing
        the value there, or indexing with it, is a use.
        """
        # For `table[key] = value`, `above` is 0 if the followed value is the key, 1 if the table, and 2 if the value.
        table, key = self.instructions[index - 2 : index]
        if above == 2 and isinstance(key.argval, str) and key.opname == "LOAD_CONST" and "LOAD_" in table.opname:
            yield from self._loads(_names(table)[-1:])
        elif above != 1:
            yield Fate.USED


@functools.lru_cache(maxsize=256)
def code_of(code: CodeType) -> Code:
    return Code(code)


def is_loading_callee(frame: FrameType) -> bool:
    """Returns whether the frame is looking up a name or an attribute only to call it, as `float` in `float(x)`."""
    return frame.f_lasti in code_of(frame.f_code).callees


def with_identity_hook(code: CodeType, hook: Container[tuple[Any, Any]]) -> CodeType:
    """Rewrites each `a is b` as `(a, b) in hook`, in nested functions too, since no object can overload `is`."""
    constants = tuple(with_identity_hook(x, hook) if isinstance(x, CodeType) else x for x in code.co_consts)
    if any(new is not old for new, old in zip(constants, code.co_consts, strict=True)):
        code = code.replace(co_consts=constants)
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return code
    listing = Bytecode.from_code(code)
    for index, instr in reversed([*enumerate(listing)]):
        if isinstance(instr, Instr) and instr.name == "IS_OP":
            parts: list[tuple[str, Any]] = [("BUILD_TUPLE", 2), ("LOAD_CONST", hook), ("CONTAINS_OP", instr.arg)]
            listing[index : index + 1] = [Instr(*part, location=instr.location) for part in parts]
    return listing.to_code()


def _depth_after(instr: dis.Instruction, above: int, jump: bool) -> int:
    """Returns how many values lie above the followed value after an instruction: negative if it was popped."""
    return above + dis.stack_effect(instr.opcode, instr.arg, jump=jump)


def _names(instr: dis.Instruction) -> tuple[str, ...]:
    """Returns the variables that an instruction names. From Python 3.13 on, there may be two."""
    return instr.argval if isinstance(instr.argval, tuple) else (instr.argval,)


def _line(instr: dis.Instruction) -> int | None:
    return instr.positions.lineno if instr.positions else None
