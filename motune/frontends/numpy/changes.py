"""Finds out whether a program's result depends on how often, or when, it has been called.

A program may count its calls, fill a cache or read a clock, as long as it computes the same all the while. One that did
any of these is traced again as its later calls would run: the next one, and some in the far future.
"""

from __future__ import annotations

import datetime
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from motune.frontends.numpy.stack import UserCode
from motune.frontends.numpy.surroundings import ATOMS, Names, Roots, copy_surroundings
from motune.ir.control import structure
from motune.ir.graph import Op

#: A far number of calls, and of seconds. It is a multiple of the usual periods: 10, 60, 1,000, 1,024 and their kin.
_FAR = 2**10 * 3**2 * 5**4 * 7
#: The same for the length of a list.
_LONG = 2**4 * 3**2 * 5**4

#: By name, each number or string that a program can reach, the length of each container, and the class of the rest.
State = dict[str, Any]


class Clock:
    """The clock that a traced program reads. It can be made to leap ahead with each reading."""

    def __init__(self) -> None:
        self.was_read, self.leaps, self._ahead = False, False, 0.0

    def stand_ins(self) -> Iterator[tuple[Any, Any]]:
        """Pairs of what reads the time in the standard library, and its stand-in."""
        for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"):
            for function, unit in ((getattr(time, name), 1), (getattr(time, f"{name}_ns"), 10**9)):
                yield function, self._reader(function, unit)
        now = self._reader(time.time, 1)
        for function in (time.localtime, time.gmtime, time.ctime):
            yield function, lambda at=None, function=function: function(now() if at is None else at)
        for kind in (datetime.date, datetime.datetime):
            yield kind, _Calendar(kind, now)

    def _reader(self, function: Callable[[], float], unit: int) -> Callable[[], float]:
        def read() -> float:
            # The odd seconds move every field of a date.
            self.was_read, self._ahead = True, self._ahead + self.leaps * (_FAR + 3661.5)
            return function() + type(function())(self._ahead * unit)

        return read


class _Calendar:
    """Stands in for `date` or `datetime`."""

    def __init__(self, kind: Any, now: Callable[[], float]) -> None:
        self._kind = kind
        self.now = self.today = lambda *zone, **named: kind.fromtimestamp(now(), *zone, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kind, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kind(*args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._kind)


class _AnyCount(int):
    """A counter that equals whatever it is compared with, as it will in some call."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False

    def __add__(self, other: int) -> Any:
        return _AnyCount(int(self) + other) if type(other) is int else int(self) + other

    def __sub__(self, other: int) -> Any:
        return self + -other


def state_of(roots: Roots, user_code: UserCode, inspect: Callable[[Any, str], None] = lambda *_: None) -> State:
    """`inspect` also sees each object, with its path."""
    state, names = State(), Names()

    def note(value: Any, path: str) -> Any:
        inspect(value, path)
        kind: Any = type(value)
        is_plain = kind in ATOMS or issubclass(kind, np.generic)
        state[names.of(path)] = value if is_plain else (kind, len(value) if kind in (list, deque, dict, set) else 0)
        return value

    copy_surroundings(roots, user_code, note)
    return state


def changed(before: State, after: State) -> list[str]:
    return [name for name in after if name not in before or repr(before[name]) != repr(after[name])]


def far_futures(roots: Roots, user_code: UserCode, before: State, after: State) -> Iterator[Roots]:
    """Copies of a program to call, in which whatever one call moved from `before` to `after` has moved far on."""

    def advanced(far_count: Callable[[int, int], int]) -> Roots:
        names = Names()

        def advance(value: Any, path: str) -> Any:
            name = names.of(path)
            if name not in moved or type(old := before[name]) is not type(after[name]):
                return value
            if isinstance(value, int | np.integer) and not isinstance(value, bool):
                return far_count(int(value), int(value) - int(old))
            if isinstance(value, float | np.floating):
                return value + (value - old) * _FAR
            if type(value) in (list, deque) and len(value) > old[1]:
                value.extend([value[-1]] * (_LONG - 1 - len(value)))
            return value

        return copy_surroundings(roots, user_code, advance)

    moved = {name for name in changed(before, after) if name in before}
    # The count is a multiple of every period after the first of these calls, and before the second.
    yield from [advanced(lambda count, step: (count // _FAR + (1 if step > 0 else -1)) * _FAR - step)] * 2
    yield advanced(lambda count, step: _AnyCount(count))


def shared_generators() -> bytes:
    """The state of the random generators that libraries draw from when they are given none."""
    torch = getattr(sys.modules.get("torch"), "get_rng_state", None)
    return pickle.dumps([random.getstate(), np.random.get_state(legacy=False), torch and torch().numpy()])


def value_numbers(ops: Sequence[Op]) -> dict[Op, int]:
    """Gives equal numbers to ops that compute the same from the same inputs."""
    numbers, known = dict[Op, int](), dict[Hashable, int]()
    for op in ops:
        numbers[op] = known.setdefault((structure(op.operator), *map(numbers.__getitem__, op.operands)), len(known))
    return numbers
