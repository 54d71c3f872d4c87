"""Reads CPython's bytecode, to learn what the user's code is about to do with a value.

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

_PARTS_OF_CALLS = ("PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_EXITS = ("RAISE_VARARGS", "RERAISE", "RETURN_CONST")
_APPENDS = ("LIST_APPEND", "LIST_EXTEND", "SET_ADD", "MAP_ADD")
#: How many values these stores take from the stack. Any other takes one for each name.
_TAKEN = {"STORE_ATTR": 2, "STORE_SUBSCR": 3, "STORE_SLICE": 4}


class Fate(enum.IntEnum):
    """What becomes of a value, and of all that is computed from it. A larger one is worse."""

    #: It goes into a call whose result is dropped, such as `print`, or into an exception.
    DROPPED = enum.auto()
    RETURNED = enum.auto()
    #: It decides a jump, or is written into an element of a container.
    USED = enum.auto()


class Code:
    """The instructions of one function. Get it from `code_of`."""

    def __init__(self, code: CodeType) -> None:
        self.steps = [*dis.get_instructions(code)]
        self._offsets = [step.offset for step in self.steps]
        self._handlers = vars(dis.Bytecode(code))["exception_entries"]

    def index(self, offset: int) -> int:
        """The number of the instruction at an offset, which may lie in its inline cache."""
        return bisect.bisect(self._offsets, offset) - 1

    def place(self, offset: int) -> tuple[int | None, ...]:
        """Names an instruction by its span in the source, which stays put when the interpreter specialises a call.

        Under `-X no_debug_ranges` there are no columns, and its rank within its line stands in.
        """
        index = self.index(offset)
        index += self.steps[index].opname == "PRECALL"
        span = self.steps[index].positions or dis.Positions()
        if span.col_offset is not None:
            return tuple(span)
        return span.lineno, sum(_line(step) == span.lineno for step in self.steps[:index])

    def counterpart(self, other: Code, offset: int) -> int:
        """The offset of the instruction that another compilation of the same source has at this one."""
        step = other.steps[other.index(offset)]
        keys = ((step.positions, step.opname), step.positions, _line(step))
        return next((self._by_source[key] for key in keys if key in self._by_source), 0)

    @functools.cached_property
    def _by_source(self) -> dict[object, int]:
        keys = ((x, key) for x in reversed(self.steps) for key in ((x.positions, x.opname), x.positions, _line(x)))
        return {key: step.offset for step, key in keys}

    def is_handled(self, offset: int) -> bool:
        """Whether an exception raised here reaches a `try` or a `with`.

        Comprehensions and generators have handlers too, which only tidy up and raise the exception again.
        """
        entry = next((entry for entry in self._handlers if entry.start <= offset < entry.end), None)
        if entry is None:
            return False
        return self.steps[self.index(entry.target)].opname == "PUSH_EXC_INFO" or self.is_handled(entry.target)

    def loop_line(self, offset: int) -> int | None:
        """The first line of the outermost loop around an instruction."""
        jumps = (step for step in self.steps if step.opcode in dis.hasjrel and step.argval <= offset <= step.offset)
        ends = (end for jump in jumps for end in (jump, self.steps[self.index(jump.argval)]))
        return min(filter(None, map(_line, ends)), default=None)

    @functools.cached_property
    def callees(self) -> Container[int]:
        """The offsets of the instructions that load something only to call it.

        A call's span starts where its callee's does, and the instructions for its arguments start later.
        """
        offsets: set[int] = set()
        latest: dict[tuple[int | None, int], dis.Instruction] = {}
        for step in self.steps:
            if step.positions and step.positions.col_offset is not None and step.opname not in _PARTS_OF_CALLS:
                start = step.positions.lineno, step.positions.col_offset
                if step.opname in ("CALL", "CALL_KW") and start in latest:
                    offsets.add(latest[start].offset)
                latest[start] = step
        return offsets

    def fate(self, offset: int) -> Fate:
        """Follows the result of an instruction through the stack and the variables, along every path.

        A state is the next instruction, and the number of values above the followed one on the stack.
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
        step = self.steps[index]
        name = step.opname
        if name in _EXITS or (name == "POP_TOP" and not above):
            return
        if name in ("RETURN_VALUE", "YIELD_VALUE"):
            yield Fate.RETURNED
        elif name.startswith("STORE") and above < _TAKEN.get(name, name.count("STORE")):
            yield from self._loads(_names(step)) if step.arg is not None else self._stored(index, above)
        elif "JUMP_IF" in name.replace("_FORWARD", "").replace("_BACKWARD", "") and not above:
            yield Fate.USED
        elif name == "SWAP":
            yield index + 1, {0: step.argval - 1, step.argval - 1: 0}.get(above, above)
        elif name in _APPENDS and _after(step, above, False) < 0:
            yield index + 1, step.argval - 1
        elif name in ("COPY", "FOR_ITER") and not above:
            yield index + 1, 0
        else:
            if step.opcode in dis.hasjrel:
                yield self.index(step.argval), max(_after(step, above, True), 0)
            if name not in _GOTOS:
                yield index + 1, max(_after(step, above, False), 0)

    def _loads(self, names: tuple[str, ...]) -> Iterator[tuple[int, int]]:
        for index, step in enumerate(self.steps):
            loaded = _names(step) if "LOAD_" in step.opname and "CONST" not in step.opname else ()
            if not step.opname.endswith("AND_CLEAR"):
                own = loaded[step.opname.startswith("STORE") :]
                yield from ((index + 1, above) for above, name in enumerate(reversed(own)) if name in names)

    def _stored(self, index: int, above: int) -> Iterator[Fate | tuple[int, int]]:
        """`table["key"] = value` makes the table the value to follow. Any other subscript may be an array's."""
        table, key = self.steps[index - 2 : index]
        if above == 2 and isinstance(key.argval, str) and key.opname == "LOAD_CONST" and "LOAD_" in table.opname:
            yield from self._loads(_names(table)[-1:])
        elif above != 1:
            yield Fate.USED


@functools.lru_cache(maxsize=256)
def code_of(code: CodeType) -> Code:
    return Code(code)


def is_loading_callee(frame: FrameType) -> bool:
    """Whether the frame calls the name or attribute that it is looking up, and does nothing else with it."""
    return frame.f_lasti in code_of(frame.f_code).callees


def with_identity_hook(code: CodeType, hook: Container[tuple[Any, Any]]) -> CodeType:
    """Rewrites each `a is b` as `(a, b) in hook`, in nested functions too. No object can answer `is` for itself."""
    constants = tuple(with_identity_hook(x, hook) if isinstance(x, CodeType) else x for x in code.co_consts)
    if any(new is not old for new, old in zip(constants, code.co_consts, strict=True)):
        code = code.replace(co_consts=constants)
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return code
    listing = Bytecode.from_code(code)
    for index, step in reversed([*enumerate(listing)]):
        if isinstance(step, Instr) and step.name == "IS_OP":
            parts: list[tuple[str, Any]] = [("BUILD_TUPLE", 2), ("LOAD_CONST", hook), ("CONTAINS_OP", step.arg)]
            listing[index : index + 1] = [Instr(*part, location=step.location) for part in parts]
    return listing.to_code()


def _after(step: dis.Instruction, above: int, jump: bool) -> int:
    return above + dis.stack_effect(step.opcode, step.arg, jump=jump)


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction names. From Python 3.13 on, one may name two."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _line(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None
