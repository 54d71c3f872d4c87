"""Times several functions in alternation, so that other work on the machine slows them all alike.

In each *round*, every function has one *turn*, in which it runs one or more times. Interference only ever adds time, so
callers take the minimum over the rounds. This module times the search's candidate plans, and the tuned program against
the original.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from motune.ir.types import Array

#: A function that runs something once, and returns its seconds: one number, or an array with one number per timed part.
Timer = Callable[[], float | Array]

#: The usual least number of rounds. The first warms up, and the noise is judged from the best two.
_MIN_ROUNDS = 3
#: Turns are long if they average more than this many seconds. Warming up then matters little, so fewer rounds are run.
_LONG_TURN = 0.1
#: A turn lasts this many seconds at least, so that a short call finds the caches as its own last run left them.
_TURN = 1e-3
#: A round of long turns is repeated only if the time before the deadline would hold this many rounds.
_ROUNDS_LEFT = 10


def take_turns(
    timers: Sequence[Timer],
    timing_seconds: float,
    max_rounds: int = 15,
    rest: float = 0,
    long_rounds: int = 2,
    deadline: float = math.inf,
) -> Array:
    """Runs the timers in rounds for about `timing_seconds`, and returns the seconds as `[round, timer, part]`.

    `rest` is a pause in seconds after each round. If turns are long, the least number of rounds is `long_rounds`, or 1
    if `deadline` (on the `time.monotonic` clock) is near.
    """

    def one_round() -> list[Array]:
        seconds = [_turn(timer) for timer in timers]
        time.sleep(rest)
        return seconds

    rounds = [one_round()]
    spent = sum(seconds.sum() for seconds in rounds[0])
    # No optional round starts after this time. It allows for the first round, and for the length of the last.
    end = time.perf_counter() + timing_seconds - 2 * spent
    least = _MIN_ROUNDS
    if spent > _LONG_TURN * len(timers):
        least = long_rounds if time.monotonic() + _ROUNDS_LEFT * spent < deadline else 1
    while len(rounds) < least or (len(rounds) < max_rounds and time.perf_counter() < end):
        rounds.append(one_round())
    return np.array(rounds)


def _turn(timer: Timer) -> Array:
    """Runs a timer repeatedly for at least `_TURN` seconds, and returns its least time for each part."""
    end = time.perf_counter() + _TURN
    seconds = [timer()]
    while time.perf_counter() < end:
        seconds.append(timer())
    return np.asarray(np.array(seconds).min(axis=0))


def seconds_of(function: Callable[..., object], /, *args: object, **kwargs: object) -> float:
    start = time.perf_counter()
    function(*args, **kwargs)
    return time.perf_counter() - start
