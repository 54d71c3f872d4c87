"""Tells the user's code from libraries, and reads the user's place off the Python stack."""

from __future__ import annotations

import dis
import functools
import itertools
import linecache
import sys
import sysconfig
import traceback
from collections.abc import Mapping
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any

from motune.ir.graph import Location

_PARTS_OF_CALLS = ("PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG")


class UserCode:
    """All code but the standard library and installed packages. The program's own package always counts."""

    def __init__(self, function: Any) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Whether these are the globals of one of the user's modules."""
        return _is_users(namespace.get("__name__"), namespace.get("__file__"), self._package)

    def owns_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is None or self.owns(vars(module))


@functools.cache
def _is_users(module: str | None, file: str | None, own_package: str) -> bool:
    package = str(module).partition(".")[0]
    if package in ("motune", "numpy", *sys.builtin_module_names):
        return False
    path = PurePath(file or "")
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return package == own_package
    return not path.is_relative_to(sysconfig.get_path("stdlib"))


class Stack:
    """The user's frames within one trace: those inside the innermost call of `entry`."""

    def __init__(self, user_code: UserCode, entry: CodeType) -> None:
        self._owns = user_code.owns
        self._entry = entry
        self._locations: dict[tuple[str, int], Location] = {}

    def location(self) -> Location | None:
        """The line that the user's innermost frame is running."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not self._entry:
            if self._owns(frame.f_globals):
                return self._location(frame.f_code, frame.f_lineno)
            frame = frame.f_back
        return None

    def location_of(self, error: BaseException) -> Location | None:
        """The user's innermost line in a traceback."""
        places = [place for place in traceback.walk_tb(error.__traceback__) if self._owns(place[0].f_globals)]
        return self._location(places[-1][0].f_code, places[-1][1]) if places else None

    def call_path(self) -> list[tuple[str, tuple[int | None, ...]]]:
        """Each frame's function and the source span of its current instruction, from the outermost in.

        A span names an instruction as its offset does, but stays put when the interpreter specialises a call.
        """
        return [(frame.f_code.co_qualname, _span(frame.f_code, frame.f_lasti)) for frame in self._frames()]

    def has_handler(self) -> bool:
        """Whether an exception raised now would reach a `try` or a `with` of the user's."""
        return any(frame.f_lasti in span for frame in self._frames() for span in _handled(frame.f_code))

    def outermost_loop(self) -> Location | None:
        for frame in self._frames():
            steps = {step.offset: step for step in dis.get_instructions(frame.f_code)}
            lines = [
                end.positions.lineno
                for jump in steps.values()
                if jump.opcode in dis.hasjrel and jump.argval <= frame.f_lasti <= jump.offset
                for end in (jump, steps[jump.argval])
                if end.positions and end.positions.lineno
            ]
            if lines:
                return self._location(frame.f_code, min(lines))
        return None

    def _frames(self) -> list[FrameType]:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = itertools.takewhile(lambda frame: frame.f_code is not self._entry, frames)
        return [frame for frame in inside if self._owns(frame.f_globals)][::-1]

    def _location(self, code: CodeType, line: int) -> Location:
        place = code.co_filename, line
        if place not in self._locations:
            self._locations[place] = Location(*place, linecache.getline(*place).strip())
        return self._locations[place]


@functools.lru_cache(maxsize=256)
def _handled(code: CodeType) -> list[range]:
    return [range(entry.start, entry.end) for entry in vars(dis.Bytecode(code))["exception_entries"]]


def _span(code: CodeType, offset: int) -> tuple[int | None, ...]:
    # There is one position per two-byte code unit.
    return next(itertools.islice(code.co_positions(), offset // 2, None))


def is_loading_callee(frame: FrameType) -> bool:
    """Whether the frame calls the name or attribute that it is looking up, and does nothing else with it."""
    return frame.f_lasti in _callee_offsets(frame.f_code)


@functools.lru_cache(maxsize=256)
def _callee_offsets(code: CodeType) -> frozenset[int]:
    """A call's span starts where its callee's does, and the instructions for its arguments start later."""
    offsets: set[int] = set()
    latest: dict[tuple[int | None, int], dis.Instruction] = {}
    for step in dis.get_instructions(code):
        if step.positions and step.positions.col_offset is not None and step.opname not in _PARTS_OF_CALLS:
            start = step.positions.lineno, step.positions.col_offset
            if step.opname in ("CALL", "CALL_KW") and start in latest:
                offsets.add(latest[start].offset)
            latest[start] = step
    return frozenset(offsets)
