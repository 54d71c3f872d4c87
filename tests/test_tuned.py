import gc
import multiprocessing
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import motune

RNG = np.random.default_rng(0)
A, B, W = RNG.standard_normal((3, 256, 256), np.float32)


def layer(a, b):
    return np.tanh(a @ b / 16) @ W


def error(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def tuned():
    return motune.compile(layer, (A, B), "int16", threads=2)


def test_keywords_and_one_array_passed_twice(tuned):
    np.testing.assert_array_equal(tuned(b=B, a=A), tuned(A, B))
    assert error(tuned(A, A), layer(A, A)) < 1e-3
    assert error(motune.compile(layer, (A, A))(A, B), layer(A, B)) < 1e-5


@pytest.mark.parametrize("a", [A[:7], A[0], A.reshape(4, 64, 256), A.astype(np.float64)])
def test_another_shape_rank_or_dtype_compiles_under_the_same_plan(tuned, a):
    assert 1e-5 < error(tuned(a, B), layer(a, B)) < 1e-3


def test_full_precision_follows_the_dtype_of_the_call():
    a, b = A.astype(np.float64), B.astype(np.float64)
    assert error(motune.compile(layer, (A, B))(a, b), layer(a, b)) < 1e-13


def test_a_new_signature_that_cannot_work_is_an_error(tuned):
    with pytest.raises(motune.MotuneError):
        tuned(A.astype(np.complex64), B)
    assert error(tuned(A, B), layer(A, B)) < 1e-3


def test_a_second_call_leaves_the_first_result_alone(tuned):
    first = tuned(A, B)
    kept = first.copy()
    assert not np.shares_memory(first, tuned(B, A))
    np.testing.assert_array_equal(first, kept)
    assert tuned.fallbacks == 0


def test_it_owns_its_code_and_constants_but_not_the_samples():
    def build():
        weights, sample = W.copy(), A.copy()
        return motune.tune(lambda a: a @ weights, [(sample,)], 1e-5, levels=[], threads=1), weakref.ref(sample)

    tuned, sample = build()
    gc.collect()
    assert sample() is None
    assert error(tuned(B), B @ W) < 1e-5


def test_threads_call_it_at_old_and_new_signatures(tuned):
    inputs = [A[: 200 + index % 4] + np.float32(index) / 64 for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda a: tuned(a, B), inputs))
    for a, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result, tuned(a, B))
        assert error(result, layer(a, B)) < 1e-3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_calls_it(tuned):
    expected = tuned(A, B)

    def child():
        np.testing.assert_array_equal(tuned(A, B), expected)
        assert error(tuned(A[:9], B), expected[:9]) < 1e-3

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_it_pickles_to_a_fresh_process():
    tuned = motune.compile(lambda a: a @ W, (A,), "int8")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply_async(tuned, (B,)).get(120), tuned(B))
    assert pickle.loads(pickle.dumps(tuned)).report == tuned.report


def test_a_counting_argument_does_not_pile_up_programs():
    tuned = motune.compile(lambda a, step: a * len(range(step)), (A[0], 0))
    for step in range(80):
        np.testing.assert_array_equal(tuned(A[0], step), A[0] * step)
    assert len(tuned._dispatcher.known) == 65


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads Linux's figures for the process")
def test_memory_and_threads_level_off_over_a_thousand_programs():
    def status(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field))

    def churn(count):
        for _ in range(count):
            weights = RNG.random((256, 64), np.float32)
            motune.compile(lambda a, w=weights: a @ w + 1, (A[:8],), "int8", threads=2)(A[:8])
        gc.collect()
        return status("VmRSS"), status("Threads"), threading.active_count()

    (memory, *threads), (later_memory, *later_threads) = churn(200), churn(800)
    assert later_threads == threads
    assert later_memory - memory < 16 * 1024


def test_returning_a_mutated_argument_copies_nothing_and_an_equal_result_stays_apart():
    def in_place(x):
        x += 1
        return x

    def stored(x):
        x[:] = y = x + 1
        return y

    x = np.zeros(1 << 20)
    tuned = motune.compile(in_place, (x,))
    tracemalloc.start()
    assert tuned(x) is x
    assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    tracemalloc.stop()
    for program in (stored, motune.trace(stored, (x,))):
        result = motune.compile(program, (x,))(x)
        np.testing.assert_array_equal(result, x)
        assert not np.shares_memory(result, x)
