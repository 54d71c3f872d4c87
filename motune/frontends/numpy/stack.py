"""Tells the user's code from library code, and inspects the user's frames on the Python stack during a trace.

The tracer uses it for the source line of each op and error, for the *call path* (the position in each of the user's
frames) that identifies a matrix product or a branch, and to learn whether the user's code is inside a `try` or a loop.
A *block* is a nested function into which `control/syntax.py` has moved the body of a loop or a branch. A block's frame
is reported as a frame of the function that it came from.
"""

from __future__ import annotations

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

from motune.frontends.numpy.instructions import Fate, code_of
from motune.ir.graph import Location

#: The name of the functions that `control/syntax.py` makes of the bodies of loops and branches.
BLOCK = "<block>"
#: A function's file, qualified name and first line. Its rewritten form and its blocks have the same key.
CodeKey = tuple[str, str, int]

_PACKAGE_FOLDERS = frozenset(["site-packages", "dist-packages"])


class UserCode:
    """Decides which modules and classes are the user's: all but the standard library and installed packages.

    The package that defines the traced function counts as the user's even if it is installed.
    """

    def __init__(self, function: Any) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]

    def owns(self, namespace: Mapping[str, Any]) -> bool:
        """Returns whether these are the globals of one of the user's modules."""
        return _is_users(namespace.get("__name__"), namespace.get("__file__"), self._package)

    def owns_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is None or self.owns(vars(module))


def is_installed(namespace: Mapping[str, Any]) -> bool:
    """Returns whether these are the globals of an installed package's module, whose data a trace copies.

    NumPy, SciPy and motune are left out, since they hold no settings of the program.
    """
    is_ours = str(namespace.get("__name__")).partition(".")[0] in ("motune", "numpy", "scipy")
    return not is_ours and not _PACKAGE_FOLDERS.isdisjoint(PurePath(namespace.get("__file__") or "").parts)


@functools.cache
def _is_users(module: str | None, file: str | None, own_package: str) -> bool:
    package = str(module).partition(".")[0]
    if package in ("motune", "numpy", *sys.builtin_module_names):
        return False
    path = PurePath(file or "")
    if _PACKAGE_FOLDERS.intersection(path.parts):
        return package == own_package
    return not path.is_relative_to(sysconfig.get_path("stdlib"))


def code_key(code: CodeType) -> CodeKey:
    return code.co_filename, code.co_qualname, code.co_firstlineno


class Stack:
    """A live view of the user's frames within one trace: those inside the innermost call of the function `entry`."""

    def __init__(self, user_code: UserCode, entry: CodeType) -> None:
        self.user_code, self._owns = user_code, user_code.owns
        #: The code of each rewritten function as the user wrote it. Positions in blocks are translated into this code.
        self.originals: dict[CodeKey, CodeType] = {}
        self._entry = entry
        self._locations: dict[tuple[str, int], Location] = {}

    def location(self) -> Location | None:
        """Returns the source line that the user's innermost frame is running."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code is not self._entry:
            if self._owns(frame.f_globals):
                return self._location(frame.f_code, frame.f_lineno)
            frame = frame.f_back
        return None

    def location_of(self, error: BaseException) -> Location | None:
        """Returns the user's innermost source line in an exception's traceback."""
        places = [place for place in traceback.walk_tb(error.__traceback__) if self._owns(place[0].f_globals)]
        return self._location(places[-1][0].f_code, places[-1][1]) if places else None

    def call_path(self) -> list[tuple[str, tuple[int | None, ...]]]:
        """Returns each user frame's function name and the source span of its current instruction, outermost first."""
        return [(code.co_qualname, code_of(code).place(offset)) for code, offset in self._frames()]

    def has_handler(self) -> bool:
        """Returns whether an exception raised at this point would reach a `try` or a `with` of the user's."""
        return any(code_of(code).is_handled(offset) for code, offset in self._frames())

    def drops_result(self) -> bool:
        """Returns whether the value that is being computed can only be printed, logged or raised."""
        frames = self._frames()
        # Go outwards from the innermost frame: a function that returns the value leaves its fate to the caller.
        fates = (code_of(code).fate(offset) for code, offset in reversed(frames))
        return not frames or next((fate for fate in fates if fate is not Fate.RETURNED), None) is Fate.DROPPED

    def outermost_loop(self) -> Location | None:
        """Returns the first line of the outermost Python loop that the user's code is in, if any."""
        for code, offset in self._frames():
            if line := code_of(code).loop_line(offset):
                return self._location(code, line)
        return None

    def _frames(self) -> list[tuple[CodeType, int]]:
        """Returns the code and current bytecode offset of each call of a user's function, outermost first.

        A rewritten function and its running blocks count as one call, at the innermost block's position in the original
        code.
        """
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        inside = itertools.takewhile(lambda frame: frame.f_code is not self._entry, frames)
        places, is_in_block = list[tuple[CodeType, int]](), False
        for frame in (frame for frame in inside if self._owns(frame.f_globals)):
            # The walk goes outwards. The frame that called a block belongs to the same call, which is already listed.
            code, offset, is_covered = frame.f_code, frame.f_lasti, is_in_block
            is_in_block = code.co_name == BLOCK
            if not is_covered:
                original = self.originals[code_key(code)] if is_in_block else code
                places.append(
                    (original, code_of(original).counterpart(code_of(code), offset) if is_in_block else offset)
                )
        return places[::-1]

    def _location(self, code: CodeType, line: int) -> Location:
        place = code.co_filename, line
        if place not in self._locations:
            self._locations[place] = Location(*place, linecache.getline(*place).strip())
        return self._locations[place]
