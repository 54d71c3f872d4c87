import contextlib
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import motune
from motune.errors import BranchError, LinAlgError, TraceError
from motune.ir.interpreter import interpret
from motune.ir.ops.core import MatMul
from tests.frontends.harness import assert_refused, assert_same, graph_of, normal

SMALL, LARGE = normal(4, 4) / 100, normal(4, 4, seed=1)


def clipped(x, alpha=1.0):
    """Its list keeps the branch from being an op, so the trace follows the sample. So do those below."""
    norm, log = np.linalg.norm(x), []
    if norm > 1:
        log.append(x := x / norm)
    return x @ x * (1 + len(log))


def asserts(x, alpha):
    assert np.abs(x).max() < 1
    return x @ x


def halves(x, alpha=1.0):
    log = []
    while np.abs(x).max() > 1:
        log.append(x := x / 2)
    return x @ x


def breaks(x):
    for divisor in [2] * 20:
        x = x / divisor
        if np.abs(x).max() < 1:
            break
    return x @ x


def with_jitter(a):
    try:
        return np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return np.linalg.cholesky(a + 10 * np.eye(len(a)))


@pytest.mark.parametrize(
    "function",
    [
        clipped,
        halves,
        lambda x, alpha: x * max(np.abs(x).max(), 1),
        lambda x, alpha: x if alpha == 0 else alpha * x,
        lambda x, alpha: x * (alpha or 5),
        lambda x, alpha: x if np.isfinite(x).all() and not alpha else None,
        lambda x, alpha: x + 1 if np.abs(x[:1, :1]) > 0.2 else x - 1,
    ],
)
def test_the_samples_path_is_compiled_and_the_other_falls_back(function):
    for first, other in [((SMALL, 0.0), (LARGE, 2.0)), ((LARGE, 2.0), (SMALL, 0.0))]:
        tuned, alike = motune.compile(function, first), (first[0] * 1.01, first[1] * 3)
        assert_same(tuned(*alike), function(*alike))
        assert tuned.fallbacks == 0
        assert_same(tuned(*other), function(*other))
        assert tuned.fallbacks == 1


def test_a_failed_assert_is_the_users_own():
    with pytest.raises(AssertionError):
        motune.compile(asserts, (SMALL, 0.0))(LARGE, 0.0)


def test_an_argument_is_written_once_whichever_path_the_call_takes():
    def f(x):
        x += 1
        if x.sum() > 0:
            x *= 2
            return x
        return None

    tuned = motune.compile(f, (np.ones(3),))
    for start in (1.0, -5.0):
        x = np.full(3, start)
        assert tuned(x) is (x if start > 0 else None)
        f(expected := np.full(3, start))
        np.testing.assert_array_equal(x, expected)
    assert tuned.fallbacks == 1


def test_a_fallback_sees_the_constants_as_they_were_traced():
    w = np.ones(2)
    tuned = motune.compile(lambda x: x * w if x.sum() > 0 else x - w, (np.ones(2),))
    w[:] = 7
    np.testing.assert_array_equal(tuned(-np.ones(2)), [-2, -2])


def test_fallbacks_are_counted_across_threads_and_pickling():
    tuned = motune.compile(clipped, (SMALL,))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(tuned, [LARGE, SMALL] * 50))
    assert tuned.fallbacks == 50
    copy = pickle.loads(pickle.dumps(tuned))
    assert_same(copy(LARGE), clipped(LARGE))
    assert (tuned.fallbacks, copy.fallbacks) == (50, 51)


def test_without_its_function_a_program_names_the_branch(tmp_path):
    tuned = motune.compile(lambda x: clipped(x), (SMALL,))
    tuned.save(tmp_path / "f.motune")
    for program in (motune.load(tmp_path / "f.motune"), pickle.loads(pickle.dumps(tuned))):
        assert_same(program(2 * SMALL), clipped(2 * SMALL))
        with pytest.raises(BranchError, match=r"test_branches.py:\d+: on the sample this condition is false"):
            program(LARGE)
        assert program.fallbacks == 0


@pytest.mark.parametrize(
    ("function", "line"), [(halves, "length of the list.*while np.abs"), (breaks, "loop's body.*if np.abs")]
)
def test_a_loop_of_uneven_length_is_an_error_at_its_condition(function, line):
    with pytest.raises(TraceError, match=f"(?s)at different times.*{line}"):
        motune.tune(function, [(LARGE,), (8 * LARGE,)], 1e-3)


@pytest.mark.parametrize("function", [clipped, lambda x: x @ x if x.max() < 1 and x.min() > -1 else x.tolist()])
def test_a_sample_that_takes_the_other_path_is_left_out_with_a_warning(function):
    tuned = motune.tune(function, [(SMALL,), (LARGE,), (2 * SMALL,)], 1e-3)
    (warning,) = tuned.report.warnings
    assert "samples[1]" in warning
    assert "test_branches.py" in warning
    assert tuned.fallbacks == 0


def test_an_error_that_the_code_catches_is_a_branch():
    for first, other in [(np.eye(3), -np.eye(3)), (-np.eye(3), np.eye(3))]:
        tuned = motune.compile(with_jitter, (first,))
        assert_same((tuned(2 * first), tuned(other)), (with_jitter(2 * first), with_jitter(other)))
        assert tuned.fallbacks == 1


def test_a_suppressed_error_leaves_an_argument_as_the_function_does():
    def f(a):
        a += 1
        with contextlib.suppress(np.linalg.LinAlgError):
            a[...] = np.linalg.inv(a)

    a = np.zeros((2, 2))
    motune.compile(f, (np.eye(2),))(a)
    np.testing.assert_array_equal(a, np.ones((2, 2)))


def nearly_singular(n=130):
    q, _ = np.linalg.qr(normal(n, n))
    return q * np.logspace(0, -8, n) @ q.T


def test_a_matrix_that_is_indefinite_only_at_a_low_level_gets_numpys_answer():
    tuned, a = motune.compile(lambda a: np.linalg.cholesky(a), (np.eye(130),), "bf16"), nearly_singular()
    assert_same(tuned(a), np.linalg.cholesky(a))
    assert tuned.fallbacks == 1
    with pytest.raises(np.linalg.LinAlgError):
        tuned(-a)


def test_after_a_write_such_a_matrix_is_an_error_that_names_the_plan():
    def f(a):
        a[...] = np.linalg.cholesky(a)

    with pytest.raises(LinAlgError, match=r"not positive definite.*lower precision"):
        motune.compile(f, (np.eye(130),), "bf16")(nearly_singular())


def test_the_truth_of_an_array_is_refused():
    assert_refused(lambda x: 1 if x > 0 else 0, SMALL, match=r"ambiguous; use \.any\(\)")


def test_a_sample_that_fails_a_check_is_an_error():
    with pytest.raises(TraceError, match="raises LinAlgError on these arguments"):
        motune.trace(lambda a: np.linalg.cholesky(a), (-np.eye(2),))


def test_sample_values_are_computed_once_when_asked_for_and_then_dropped(monkeypatch):
    def f(x, asks):
        for _ in [0] * 60:
            x = np.tanh(x @ x)
            if asks and x.max() > 2:
                break
        return x

    runs, evaluate = [], MatMul.evaluate
    monkeypatch.setattr(MatMul, "evaluate", lambda *args: runs.append(1) or evaluate(*args))
    x = normal(200, 200)
    graph_of(f, x, False)
    assert not runs

    tracemalloc.start()
    graph = graph_of(f, x, True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(runs) == 60
    assert peak < 15 * x.nbytes
    assert_same(interpret(graph, [x / 2])[0], f(x / 2, True))
