import math
import pickle
import random

import numpy as np
import pytest

from motune.frontends.numpy import recorder
from tests.frontends.harness import assert_refused, assert_traces, graph_of, normal

X = normal(3, 3)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, s: x[: x.sum().astype(int)], "length depends"),
        (lambda x, s: range(int(x.argmax())), "Python number"),
        (lambda x, s: math.floor(s), "Python number"),
        (lambda x, s: int(s), "can have any size"),
        (lambda x, s: {1.0: 2}[s], "Python number"),
        (lambda x, s: x.tolist(), r"ndarray\.tolist cannot be traced"),
        (lambda x, s: x.strides, r"ndarray\.strides cannot be traced"),
        (lambda x, s: pickle.dumps(x), "needs a real array"),
        (lambda x, s: x[x > 0], "length of x.mask. depends"),
        (lambda x, s: x[True], "truth value"),
        (lambda x, s: np.where(x), "depends on the data"),
        (lambda x, s: np.floor(x * 1j), "floor"),
        (lambda x, s: np.max(x.astype(complex)), "on complex values"),
        (lambda x, s: x.astype(np.float16), "float16"),
        (lambda x, s: x + np.ma.ones(3), "MaskedArray"),
        (lambda x, s: np.add.at(x, [0], s), r"np\.add\.at cannot be traced"),
        (lambda x, s: np.add(x, x, where=x > 0), "leaves the other elements undefined"),
        (lambda x, s: np.cov(x, fweights=[1, 2, 3]), "with fweights="),
        (lambda x, s: x.ravel("K"), "memory order"),
        (lambda x, s: x @ x[:2], r"\(3, 3\) and \(2, 3\) are not aligned"),
        (lambda x, s: x + x[:2], "do not broadcast"),
        (lambda x, s: x[3], "out of bounds"),
        (lambda x, s: x.astype(int).__iadd__(x), "Cannot cast"),
        (lambda x, s: x + np.random.randn(3), "random draw"),
        (lambda x, s: x + RNG.normal(), "random draw"),
        (lambda x, s: x + np.random.default_rng().normal(), "random draw"),
        (lambda x, s: x + random.random(), "random draw"),
        (lambda x, s: x.missing, "AttributeError"),
        (lambda x, s: 1 / 0, "ZeroDivisionError"),
        (lambda x, s: object(), "result is of type object"),
    ],
)
def test_what_cannot_be_traced_is_an_error_at_its_line(function, cause):
    message = assert_refused(function, X, 2.0, match=cause)
    assert message.startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")
    assert "\n    (lambda x, s:" in message


def test_a_bare_except_does_not_hide_a_refusal():
    def f(x):
        try:
            scale = math.ceil(x.max())
        except:  # noqa: E722
            scale = 1.0
        return scale

    assert "scale = math.ceil(x.max())" in assert_refused(f, X, match="Python number")


def test_a_refusal_wins_over_the_error_that_it_causes():
    def f(x):
        try:
            return math.ceil(x.max())
        except Exception as error:
            raise RuntimeError("no scale") from error

    assert_refused(f, X, match="Python number")


def test_numpys_own_errors_on_constants_can_be_caught():
    def f(x):
        try:
            return x @ np.linalg.inv(np.zeros((3, 3)))
        except np.linalg.LinAlgError:
            return x + 1

    assert_traces(f, X)


def test_a_seeded_draw_is_a_constant():
    assert_traces(lambda x: x @ np.random.default_rng(7).standard_normal((3, 2)), X)


def test_changing_a_container_argument_is_refused():
    def f(params):
        params["w"] = params["w"] * 2

    def in_place(params):
        params["w"] *= 2

    assert_refused(f, {"w": X}, match=r"params\['w'\]")
    assert_refused(lambda items: items.append(1), [X], match=r"items\[1\]")
    assert_traces(in_place, {"w": X})


def test_the_operator_limit_names_the_outermost_loop(monkeypatch):
    def element(x, i, j):
        return x[i, j] * x[j, i]

    def f(x):
        total = 0
        for i in range(500):
            for j in range(500):
                total += element(x, i, j)
        return total

    monkeypatch.setattr(recorder, "MAX_OPS", 1000)
    cause = rf"loop at .*:{f.__code__.co_firstlineno + 2} \(for i in range\(500\):\).*limit of 1,000"
    assert_refused(f, np.zeros((500, 500)), match=cause)


def test_ops_carry_the_users_innermost_line():
    def inner(x):
        return np.mean(x)

    locations = {op.location for op in graph_of(lambda x: inner(x), X).ops}
    assert [(at.file, at.line, at.code) for at in locations] == [
        (__file__, inner.__code__.co_firstlineno + 1, "return np.mean(x)")
    ]
