"""Helps to detect a traced function whose result depends on how often, or when, it has been called.

A program may count its calls, fill a cache or read a clock, as long as its results do not depend on that. To find out,
`run.py` traces such a program again: once as its next call would run, and then as calls in the far future would. This
module has the tools for that: snapshots of the program's Python state, copies with that state advanced, a fake clock,
and value numbering to compare the traces. `Roots` is a runnable copy of the program: its function, and the callables
among its arguments.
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

#: How far ahead the far future is, in calls and in seconds. It is a multiple of usual periods, such as 10, 60, 1,000
#: and 1,024.
_FAR = 2**10 * 3**2 * 5**4 * 7
#: The length that a growing list reaches in the far future. It is below `_FAR`, to fit in memory, and is also a
#: multiple of many periods.
_LONG = 2**4 * 3**2 * 5**4

#: A summary of all that a program can reach, by path: the value of each number or string, and for any other object its
#: class and, if it is a mutable container, its length.
StateSummary = dict[str, Any]


class Clock:
    """The fake clock that a traced program reads.

    `was_read` says whether the program has read it. While `leaps` is set, each reading jumps far ahead of the last.
    """

    def __init__(self) -> None:
        self.was_read, self.leaps, self._ahead = False, False, 0.0

    def stand_ins(self) -> Iterator[tuple[Any, Any]]:
        """Yields each function or class of the standard library that reads the time, paired with its substitute."""
        for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time"):
            for function, unit in ((getattr(time, name), 1), (getattr(time, f"{name}_ns"), 10**9)):
                yield function, self._reader(function, unit)
        now = self._reader(time.time, 1)
        for function in (time.localtime, time.gmtime, time.ctime):
            yield function, lambda at=None, function=function: function(now() if at is None else at)
        for kind in (datetime.date, datetime.datetime):
            yield kind, _Calendar(kind, now)

    def _reader(self, function: Callable[[], float], unit: int) -> Callable[[], float]:
        """Wraps a time function, which counts `unit` ticks a second, so that it reads this clock."""

        def read() -> float:
            # The extra hour, minute and 1.5 seconds make the smaller fields of a date change too.
            self.was_read, self._ahead = True, self._ahead + self.leaps * (_FAR + 3661.5)
            # The offset is converted to the function's own result type, which is int for the `_ns` functions.
            return function() + type(function())(self._ahead * unit)

        return read


class _Calendar:
    """Stands in for the class `date` or `datetime`, with `now` and `today` reading the fake clock."""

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
    """A counter that equals whatever it is compared with, so that a test such as `calls == 1000` is taken."""

    __hash__ = int.__hash__

    def __eq__(self, other: object) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return False

    def __add__(self, other: int) -> Any:
        return _AnyCount(int(self) + other) if type(other) is int else int(self) + other

    def __sub__(self, other: int) -> Any:
        return self + -other


def state_of(roots: Roots, user_code: UserCode, inspect: Callable[[Any, str], None] = lambda *_: None) -> StateSummary:
    """Summarises the state that a program can reach. The callback `inspect` also sees each object, with its path."""
    state, names = StateSummary(), Names()

    def note(value: Any, path: str) -> Any:
        inspect(value, path)
        kind: Any = type(value)
        is_plain = kind in ATOMS or issubclass(kind, np.generic)
        state[names.of(path)] = value if is_plain else (kind, len(value) if kind in (list, deque, dict, set) else 0)
        return value

    copy_surroundings(roots, user_code, note)
    return state


def changed(before: StateSummary, after: StateSummary) -> list[str]:
    """Returns the paths whose values are new or different in `after`."""
    return [name for name in after if name not in before or repr(before[name]) != repr(after[name])]


def far_futures(roots: Roots, user_code: UserCode, before: StateSummary, after: StateSummary) -> Iterator[Roots]:
    """Yields copies of a program to call, with its state as it might be after very many calls.

    `before` and `after` are the states around one call. Each number that changed is extrapolated, and each list that
    grew is made long. One such copy is yielded twice, to be called twice in a row. A second copy follows, in which each
    int that changed compares equal to any number.
    """

    # `far_count(count, step)` gives an int's far value, from its present value and its change in one call.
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
            # A container's entry in a `StateSummary` is (class, length). The next append brings the length to `_LONG`.
            if type(value) in (list, deque) and len(value) > old[1]:
                value.extend([value[-1]] * (_LONG - 1 - len(value)))
            return value

        return copy_surroundings(roots, user_code, advance)

    moved = {name for name in changed(before, after) if name in before}
    # The count reaches a multiple of `_FAR` in the first of these two calls, and the second call starts with that
    # multiple. So a test such as `count % 100 == 0` is taken, whether it comes before or after the increment.
    yield from [advanced(lambda count, step: (count // _FAR + (1 if step > 0 else -1)) * _FAR - step)] * 2
    yield advanced(lambda count, step: _AnyCount(count))


def shared_generators() -> bytes:
    """Returns the pickled state of Python's, NumPy's and PyTorch's global random generators, to detect draws."""
    torch = getattr(sys.modules.get("torch"), "get_rng_state", None)
    return pickle.dumps([random.getstate(), np.random.get_state(legacy=False), torch and torch().numpy()])


def value_numbers(ops: Sequence[Op]) -> dict[Op, int]:
    """Gives equal numbers to ops that compute the same value from the same inputs."""
    numbers, known = dict[Op, int](), dict[Hashable, int]()
    for op in ops:
        numbers[op] = known.setdefault((structure(op.operator), *map(numbers.__getitem__, op.operands)), len(known))
    return numbers
