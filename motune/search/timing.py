"""Times several functions in turns, so that other work on the machine slows them all alike.

Interference only ever adds time, so the minimum is the figure. Rivals take turns, so that a slow spell hits
them all.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from motune.ir.types import Array

#: Runs something once, and gives its seconds: one figure, or one per part.
Timer = Callable[[], float | Array]

#: The first round warms up, and the noise is judged from the best two.
_MIN_ROUNDS = 3
#: In a round of this many seconds for each timer, warming up is a small part of it.
_LONG_TURN = 0.1
#: A turn lasts this many seconds at least, so that a short call finds the caches as its own last run left them.
_TURN = 1e-3
#: A long round is not repeated unless the time that is left would hold this many.
_ROUNDS_LEFT = 10


def take_turns(
    timers: Sequence[Timer],
    timing_seconds: float,
    max_rounds: int = 15,
    rest: float = 0,
    long_rounds: int = 2,
    deadline: float = math.inf,
) -> Array:
    """The seconds by round, then timer, then part. Rounds go on for about `timing_seconds` timed seconds.

    `rest` is a pause in seconds after each round. Where turns are long, `long_rounds` are enough, or one if
    the `deadline` is near, by `time.monotonic`.
    """

    def one_round() -> list[Array]:
        seconds = [_turn(timer) for timer in timers]
        time.sleep(rest)
        return seconds

    rounds = [one_round()]
    spent = sum(seconds.sum() for seconds in rounds[0])
    # The last round must start by then.
    end = time.perf_counter() + timing_seconds - 2 * spent
    least = _MIN_ROUNDS
    if spent > _LONG_TURN * len(timers):
        least = long_rounds if time.monotonic() + _ROUNDS_LEFT * spent < deadline else 1
    while len(rounds) < least or (len(rounds) < max_rounds and time.perf_counter() < end):
        rounds.append(one_round())
    return np.array(rounds)


def _turn(timer: Timer) -> Array:
    end = time.perf_counter() + _TURN
    seconds = [timer()]
    while time.perf_counter() < end:
        seconds.append(timer())
    return np.asarray(np.array(seconds).min(axis=0))


def seconds_of(function: Callable[..., object], /, *args: object, **kwargs: object) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start
