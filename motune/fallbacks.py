"""Counts a tuned program's *fallbacks*, and warns the user when they become frequent.

A fallback is a call that had to run at full precision, or in the original Python function, instead of at the tuned
precisions. The usual cause is the guard, the run-time check that predicts when a call will exceed the error budget.
"""

from __future__ import annotations

import threading
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from motune.errors import MotuneWarning

#: The user is warned, once, when this many calls fall back within a window of this many consecutive calls.
_WARN_FALLBACKS, _WARN_WINDOW = 6, 10


@dataclass(frozen=True)
class Fallback:
    """One call that fell back, or a *miss*: a call that needed to fall back and could not."""

    #: Returns the explanation. It is computed on demand, since building it takes far longer than a small call.
    cause: Callable[[], str]
    #: Whether the call could not restart, and so probably missed its budget. A call that overwrites more than 16 MiB of
    #: its arguments (`UNDO_BYTES` in `guard/insertion.py`) keeps no backup of them, and must go on under the plan.
    is_miss: bool = False


class FallbackLog:
    """The number of one tuned program's fallbacks, and the latest fallback.

    Each thread has its own counter, so no count is lost, and there is no lock that a fork could inherit while held.
    """

    def __init__(self, program: str) -> None:
        self._program, self._counts = program, dict[int, int]()
        self._recent_calls: deque[int] = deque(maxlen=_WARN_FALLBACKS)
        self._has_warned = False
        self.latest: Fallback | None = None

    @property
    def count(self) -> int:
        return sum(self._counts.copy().values())

    def add(self, fallback: Fallback, call_index: int) -> None:
        """Records a fallback in the program's call number `call_index`. A miss is not counted, and always warns."""
        self.latest = fallback
        if fallback.is_miss:
            warn(
                f"this call of {self._program} probably missed its budget, and had overwritten too much of its "
                f"arguments to start again. {fallback.cause()}. Tune on calls like this one"
            )
            return
        self._counts[threading.get_ident()] = self._counts.get(threading.get_ident(), 0) + 1
        self._recent_calls.append(call_index)
        is_frequent = len(self._recent_calls) == _WARN_FALLBACKS and call_index - self._recent_calls[0] < _WARN_WINDOW
        if is_frequent and not self._has_warned:
            self._has_warned = True
            warn(
                f"most recent calls of {self._program} fell back to full precision, which is slower than not tuning. "
                f"The latest: {fallback.cause()}. Tune on calls like these"
            )


def warn(message: str, depth: int = 1) -> None:
    """Issues a `MotuneWarning` that points at the line which called the tuned program.

    `depth` is the number of stack frames between `Tuned.__call__` and this function.
    """
    warnings.warn(message, MotuneWarning, stacklevel=depth + 3)
