import mmap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import motune

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((32, 32), np.float32)


def layer(x):
    return np.maximum(x @ W, 0) @ W


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_a_hundred_thousand_calls_from_four_threads_are_right_and_leave_memory_flat():
    inputs = RANDOM.standard_normal((4, 5, 7, 32), np.float32)
    tuned = motune.compile(layer, (inputs[0, 0],), "int16", threads=2)
    cases = [[(x, tuned(x).tobytes()) for x in own] for own in inputs]
    np.testing.assert_allclose([[tuned(x) for x in own] for own in inputs], layer(inputs), atol=0.05)

    def wrong_results(own, rounds):
        return sum(tuned(x).tobytes() != expected for _ in range(rounds) for x, expected in own)

    with ThreadPoolExecutor(4) as callers:
        assert sum(callers.map(wrong_results, cases, [500] * 4)) == 0
        warm = resident_bytes()
        assert sum(callers.map(wrong_results, cases, [4500] * 4)) == 0
        # One leaked float for each call would be twice this.
        assert resident_bytes() - warm < 1 << 20
