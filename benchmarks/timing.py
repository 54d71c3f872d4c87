"""Times contenders in one run, interleaved, at equal threads."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

from threadpoolctl import threadpool_limits

Name = TypeVar("Name", bound=Hashable)

ROUNDS = 15
#: Each contender runs for at least this many seconds of a round.
TURN = 0.05
#: Idle workers of OpenBLAS and ONNX Runtime keep spinning for a while, on cores that the next contender needs.
SETTLE = 0.15


def race(
    contenders: Mapping[Name, Callable[[], object]],
    threads: int,
    rounds: int = ROUNDS,
    turn: float = TURN,
    reset: Callable[[], object] = lambda: None,
) -> dict[Name, float]:
    """Each contender's best time in seconds. `reset` runs before each call, untimed."""
    best = dict.fromkeys(contenders, float("inf"))
    with threadpool_limits(threads):
        for _ in range(rounds):
            for name, run in contenders.items():
                time.sleep(SETTLE if threads > 1 else 0)
                end = time.perf_counter() + turn
                while True:
                    reset()
                    start = time.perf_counter()
                    run()
                    best[name] = min(best[name], time.perf_counter() - start)
                    if time.perf_counter() > end:
                        break
    return best


def paired_ratio(first: Callable[[], object], second: Callable[[], object], pairs: int = 60) -> float:
    """The median ratio of the first's time to the second's in adjacent calls. It resolves a smaller gap than `race`."""

    def seconds(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def ratio(is_swapped: bool) -> float:
        return 1 / seconds(second) * seconds(first) if is_swapped else seconds(first) / seconds(second)

    return statistics.median(ratio(pair % 2 == 1) for pair in range(pairs))
