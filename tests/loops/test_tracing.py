"""Which loops and branches become ops, and what happens to those that cannot."""

import _thread
import signal
import subprocess
import threading

import numpy as np
import pytest

import motune
from motune.errors import TraceError
from motune.ir.control import Control
from tests.backends.fences import fences

X = np.linspace(-1, 2, 3000)


def kinds(graph):
    return [op.operator.mnemonic for op in graph.walk() if isinstance(op.operator, Control)]


def compiled_like_numpy(function, *calls):
    compiled = motune.compile(function, tuple(map(np.copy, calls[0])))
    for call in calls:
        ours, theirs = ([*map(np.copy, call)] for _ in range(2))
        np.testing.assert_allclose(compiled(*ours), function(*theirs), rtol=1e-11, atol=1e-13, strict=True)
        np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-11, atol=1e-13)
    assert compiled.fallbacks == 0
    return compiled


def doolittle(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return a


def pivoted(a):
    n = len(a)
    for k in range(n - 1):
        p = k + np.argmax(np.abs(a[k:, k]))
        if p != k:
            a[[k, p]] = a[[p, k]]
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
    return a


def shrinking(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k + 1 :] -= a[k + 1 :, k : k + 1] @ a[k : k + 1, k + 1 :] / a[k, k]
        if np.abs(a[k + 1 :, k + 1 :]).max() < 1e-30:
            break
    return a


@pytest.mark.parametrize("function", [doolittle, pivoted, shrinking])
def test_slices_may_change_their_bounds_in_each_iteration_and_at_any_size(function):
    rng = np.random.default_rng(0)
    calls = [(rng.normal(size=(n, n)) + n * np.eye(n) * (function is not pivoted),) for n in (40, 43, 2, 29)]
    with fences(at_end=True):
        compiled = compiled_like_numpy(function, *calls)
    assert "for" in kinds(compiled.graph)
    assert len([*compiled.graph.walk()]) < 300
    assert len(compiled._dispatcher.general) == 1


def by_items(x):
    total = 0
    for i, (a, b) in enumerate(zip(x, reversed(x))):  # noqa: B905
        total += a * b / (i + 1)
    return total


def with_else(x):
    for i in range(len(x)):
        if x[i] > 1.5:
            break
    else:
        i = -1
    return np.float64(i)


def with_early_return(x):
    for i in range(len(x)):
        for j in range(3):
            if x[i] * j > 2.5:
                return x * i
    return -x


def with_data_for_a_count(x):
    for _ in range(np.count_nonzero(x > 0)):
        x = x * 0.999
    return x


def with_a_first_iteration_apart(x):
    best = None
    for value in x:
        best = value if best is None else max(best, value)
    return best


class Filter:
    def __init__(self):
        self.level = 0.0

    def step(self, value):
        self.level = 0.5 * self.level + value
        return self.level


def with_an_object(x):
    state, y = Filter(), np.zeros(len(x))
    for t in range(len(x)):
        y[t] = state.step(x[t])
    return y


def with_a_call_into_numpy(x):
    while np.abs(x).max() > 0.1:
        x = np.sort(np.fft.irfft(np.fft.rfft(x) * 0.5))
    return x


def with_a_wide_integer(x):
    return sum_of_powers(x[0])


def sum_of_powers(total):
    for i in range(1, 20_000):
        total += 1 / (i * i * i * i)
    return total


@pytest.mark.parametrize(
    "function",
    [
        by_items,
        with_else,
        with_early_return,
        with_data_for_a_count,
        with_a_first_iteration_apart,
        with_an_object,
        with_a_call_into_numpy,
        with_a_wide_integer,
    ],
)
def test_a_loop_is_kept_as_people_write_it(function):
    assert {"for", "while"} & {*kinds(compiled_like_numpy(function, (X,), (X * 0.4,), (-X * X,)).graph)}


def test_a_short_loop_and_one_through_a_list_unroll():
    layers = [np.float64(number) for number in range(3000)]

    def function(x):
        for _ in range(20):
            x = x * 0.5
        for i in range(len(layers)):
            x = x + layers[i]
        return x

    assert not kinds(compiled_like_numpy(function, (X,)).graph)


def test_both_paths_of_a_branch_are_in_a_file_and_an_executable(tmp_path):
    def function(x):
        if x.sum() > 0 and x[0] < 0:
            x = np.exp(x)
        elif x.max() > 5:
            raise ValueError("too large")
        return x * 2 if x[1] > 0 else x

    compiled = compiled_like_numpy(function, (X,), (-X,), (X - 3,))
    compiled.save(tmp_path / "f.motune")
    np.testing.assert_array_equal(motune.load(tmp_path / "f.motune")(-X), function(-X))
    with pytest.raises(ValueError, match="too large"):
        compiled(X + 9)
    np.save(tmp_path / "x.npy", X + 9)
    run = subprocess.run([compiled.export(tmp_path / "f"), "x.npy", "-o", "out"], cwd=tmp_path, capture_output=True)
    assert run.returncode
    assert b"the program raises ValueError here" in run.stderr


def test_an_index_out_of_range_in_a_late_iteration_raises():
    def function(x, y):
        for i in range(len(x)):
            y[i] = x[i]

    compiled = motune.compile(function, (X, X.copy()), dynamic={"x": {0: "n"}, "y": {0: "m"}})
    compiled(X[:50], y := np.zeros(60))
    np.testing.assert_array_equal(y[:50], X[:50])
    with pytest.raises(IndexError):
        compiled(X[:70], y)


def draws(x):
    rng = np.random.default_rng(0)
    for _ in range(3000):
        x = x + rng.normal()
    return x


def shares(x):
    y = z = x.copy()
    for _ in range(3000):
        y += 1
        y = y * 0.5
    return y + z


@pytest.mark.parametrize("function", [draws, shares])
def test_state_that_an_iteration_cannot_carry_still_gives_pythons_result(function):
    compiled_like_numpy(function, (X[:5],), (X[5:10],))


def test_a_loop_that_can_be_neither_kept_nor_unrolled_is_an_error_at_its_line():
    def long(x):
        history = []
        for _ in range(10**7):
            history.append(x := x * 0.5)
        return history[-1]

    def uneven(x):
        history = []
        while x.max() > 1:
            history.append(x := x * 0.5)
        return x

    with pytest.raises(
        TraceError, match=r"(?s)cannot be kept as a loop: it changes the length of the list history.*for _ in"
    ):
        motune.trace(long, (X,))
    with pytest.raises(
        TraceError, match=r"(?s)cannot be kept as a loop: it changes the length of the list history.*while x"
    ):
        motune.tune(uneven, [(X * 4,), (X * 100,)], 1e-3)


def test_a_function_without_source_unrolls():
    exec("def f(x):\n for _ in range(3000):\n  x = x * 0.5 + 1\n return x", space := {})
    assert not kinds(compiled_like_numpy(space["f"], (X,)).graph)


def scalars(x, goal):
    total = x[0]
    while total != goal:
        total = total * 0.5
    return total


def arrays(x, goal):
    while x.sum() != goal:
        x = x * 0.5
    return x


@pytest.mark.parametrize("function", [scalars, arrays])
def test_ctrl_c_stops_a_native_loop(function, request):
    # A shell's background job ignores the signal, and the loop would never end.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    compiled = motune.compile(function, (X, 0.0))
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        compiled(X, np.pi)
    assert not compiled(X, 0.0).any()


def test_two_arrays_may_take_turns_as_source_and_target():
    def heat(start):
        u, v, change = start.copy(), start.copy(), 1.0
        while change > 1e-3:
            v[1:-1] = (u[2:] + u[:-2]) / 2
            change, u, v = np.abs(v - u).max(), v, u
        return u

    assert "while" in kinds(compiled_like_numpy(heat, (np.cos(X[:20] * 300),), (np.sin(X[:20] * 900),)).graph)
