import functools
import itertools
import pickle
from collections import namedtuple

import numpy as np
import pytest

from motune.errors import ArgumentError, TraceError
from motune.frontends import open_program
from motune.frontends.numpy.agreement import first_disagreement
from motune.ir.interpreter import interpret
from tests.frontends.harness import assert_same, assert_traces, graph_of, normal, run

W = normal(4, 4)
Stats = namedtuple("Stats", "mean peak")


def checked(function, *args):
    program = open_program(function)
    call = program.bind(args, {})
    capture = program.capture(call)
    return program, capture, program.check(capture, call)


def project(x):
    return x @ W


def test_results_keep_their_structure():
    def f(x, s):
        return {"stats": Stats(x.mean(), x.max(0)), "list": [None, "text", 3, 2.5, s * 2], "w": W, "n": W.sum()}

    assert_traces(f, normal(2, 4), 1.5)
    program, capture, _ = checked(f, normal(2, 4), 1.5)
    assert type(run(program, capture, (normal(2, 4), 1.5))["stats"]) is Stats


def test_check_returns_the_reference_and_leaves_the_sample_alone():
    def f(x, y):
        y += x
        return x * 2

    x, y = normal(3), normal(3, seed=1)
    program, capture, outputs = checked(f, x, y)
    assert_same(outputs, [x * 2, x + normal(3, seed=1)])
    assert_same(program.reference(capture, program.bind((x, y), {})), outputs)
    np.testing.assert_array_equal(y, normal(3, seed=1))


def test_state_between_calls_is_caught():
    calls = 0

    def f(x):
        nonlocal calls
        calls += 1
        return x * (1 + 1e-9 * calls)

    with pytest.raises(TraceError, match=r"changes calls, .* keep state between calls"):
        checked(f, normal(4))


def test_hidden_inputs_are_caught():
    # The cache hides the counter from the trace.
    tick = functools.lru_cache(maxsize=0)(itertools.count().__next__)

    def is_real(x):
        return [*map(type, [x])] == [np.ndarray]

    def scribble(x):
        if tick():
            x[0] = 0

    with pytest.raises(TraceError, match="writes to an argument"):
        checked(scribble, normal(4))
    with pytest.raises(TraceError, match="is off by"):
        checked(lambda x: x * tick(), normal(4))
    with pytest.raises(TraceError, match="in the trace"):
        checked(lambda x: tick(), normal(4))
    with pytest.raises(TraceError, match=r"is float32\[4\], and in the trace f64\[4\]"):
        checked(lambda x: x.astype("f4" if is_real(x) else "f8"), normal(4))
    with pytest.raises(TraceError, match=r"it returns result\[0\]"):
        checked(lambda x: [x] if is_real(x) else x, normal(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**7 - x**4 * x**3,
        lambda x: x**7 > x**4 * x**3,
        lambda x: np.sin(1e6 * x**5),
        lambda x: np.concatenate([x.T, x.T], 1).sum(0) - np.concatenate([x, x]).sum(1),
        lambda x: np.dot(x[0], x[1]) - (x[0] * x[1]).sum(),
    ],
)
def test_amplified_rounding_is_no_false_alarm(function):
    x = normal(40, 300, dtype=np.float32)
    _, _, (reference,) = checked(function, x)
    np.testing.assert_array_equal(reference, function(x))


def test_the_tolerance_stays_near_rounding():
    x = normal(64, 64, dtype=np.float32)
    graph = graph_of(lambda a: np.tanh(a @ a / 64) @ a, x)
    (exact,) = interpret(graph, [x])
    with_nan = np.where(np.eye(64), np.nan, exact)
    assert first_disagreement(graph, [x], [exact], [exact * np.float32(1 + 1e-6)]) is None
    assert first_disagreement(graph, [x], [exact], [exact * np.float32(1.002)])[0] == 0
    assert first_disagreement(graph, [x], [exact], [with_nan]) == (0, np.inf)


def test_a_pickled_program_keeps_its_snapshots(monkeypatch):
    program, capture, _ = checked(project, normal(2, 4))
    x = normal(5, 4)
    expected, data = project(x), pickle.dumps((program, capture))
    monkeypatch.setitem(globals(), "W", np.zeros((4, 4)))
    program, capture = pickle.loads(data)
    assert_same(run(program, capture, (x[:2],)), expected[:2])
    call = program.bind((x,), {})
    assert_same(program.check(program.capture(call), call), [expected])


def test_a_copy_without_source_runs_but_cannot_capture():
    program, capture = pickle.loads(pickle.dumps(checked(lambda x, f=lambda: 2: x * f(), normal(2))[:2]))
    assert_same(run(program, capture, (W[0, :2],)), W[0, :2] * 2)
    with pytest.raises(ArgumentError, match="could not be pickled"):
        program.capture(program.bind((normal(3),), {}))
