"""The record that a tuned program keeps of the calls that went back to full precision."""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from motune.errors import MotuneWarning

#: Most recent calls fall back if so many do, out of so many.
_MOST, _RECENT = 6, 10


@dataclass(frozen=True)
class Fallback:
    #: Finding the cause takes far longer than a small call, so it waits until someone asks.
    cause: Callable[[], str]
    #: Whether the call could not go back, and so probably missed its budget.
    is_miss: bool = False


class FallbackLog:
    """Each thread adds to its own count, so none is lost, and there is no lock for a fork to inherit."""

    def __init__(self, program: str) -> None:
        self._program, self._counts = program, dict[int, int]()
        self._turns: deque[int] = deque(maxlen=_MOST)
        self._has_warned = False
        self.latest: Fallback | None = None

    @property
    def count(self) -> int:
        return sum(self._counts.copy().values())

    def add(self, fallback: Fallback, turn: int) -> None:
        """`turn` is the call's number."""
        self.latest = fallback
        if fallback.is_miss:
            warn(
                f"this call of {self._program} probably missed its budget, and had overwritten too much of its "
                f"arguments to start again. {fallback.cause()}. Tune on calls like this one"
            )
            return
        self._counts[threading.get_ident()] = self._counts.get(threading.get_ident(), 0) + 1
        self._turns.append(turn)
        if not self._has_warned and len(self._turns) == _MOST and turn - self._turns[0] < _RECENT:
            self._has_warned = True
            warn(
                f"most recent calls of {self._program} fell back to full precision, which is slower than not tuning. "
                f"The latest: {fallback.cause()}. Tune on calls like these"
            )


def warn(message: str, depth: int = 1) -> None:
    """At the line that called the tuned program. `depth` counts the frames between `Tuned.__call__` and this."""
    warnings.warn(message, MotuneWarning, stacklevel=depth + 3)
