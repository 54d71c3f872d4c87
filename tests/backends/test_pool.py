"""The thread pool under concurrent callers, sleep and fork."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from motune.ir.ops.core import MatMul
from tests.backends.harness import compile_operator, multiply

A, B = np.random.default_rng(0).standard_normal((2, 300, 300), np.float32)


def test_concurrent_callers_with_more_threads_than_cores():
    expected = multiply(A, B, "int8")
    executables = [compile_operator(MatMul(level="int8"), A, B, threads=threads)[0] for threads in (2, 7)]

    def call(number):
        # Now and then the workers get time to fall asleep.
        time.sleep(0.005 * (number % 40 < 4))
        return np.array_equal(executables[number % 2]([A, B])[0], expected)

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(call, range(400)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers():
    expected = multiply(A, B, "int16", threads=3)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(multiply(A, B, "int16", threads=3), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
