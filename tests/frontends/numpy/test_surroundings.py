import builtins
import dataclasses
import functools
import json
import math
import queue
import subprocess
import sys
import threading
import types
from collections import namedtuple

import numpy as np
import pytest
import scipy.special
from numpy import zeros

from motune.errors import TraceError
from motune.frontends import open_program
from motune.ir.ops.core import Constant
from tests.frontends.harness import assert_refused, assert_same, assert_traces, graph_of, keys_of, normal, run

W = normal(4, 4)
X = normal(4, seed=1)
PARAMS = {"layers": [{"w": normal(4, 4, seed=i)} for i in range(3)]}


def constant_names(graph):
    return [op.operator.name for op in graph.ops if isinstance(op.operator, Constant) and op.operator.name]


def helper(x):
    out = zeros(4)
    out[:] = W.dot(x)
    return out


class Base:
    shared = normal(4, 4, seed=5)

    def apply(self, x):
        return self.shared.dot(helper(x))


class Model(Base):
    __slots__ = ("w",)

    def __init__(self):
        self.w = normal(4, 4, seed=2)
        self.me = self

    @property
    def doubled(self):
        return 2 * self.w

    def apply(self, x):
        assert isinstance(self.me, Base)
        return self.doubled.dot(super().apply(x))

    __call__ = apply


@dataclasses.dataclass(frozen=True)
class Config:
    w: np.ndarray


Pair = namedtuple("Pair", "w b")


def holders():
    w, config, pair, space = normal(4, 4, seed=3), Config(W), Pair(W, X), types.SimpleNamespace(w=W)
    module = types.ModuleType("weights")
    module.table = W
    dot = w.dot
    return [
        (lambda x: w.dot(x), ["w"]),
        (lambda x: dot(x), ["dot"]),
        (helper, ["W"]),
        (lambda x, v=w, *, u=W: v.dot(u.dot(x)), ["u", "v"]),
        (functools.partial(lambda v, x, u: v.dot(u.dot(x)), w, u=W), ["u", "args[0]"]),
        (lambda x: PARAMS["layers"][1]["w"].dot(x), ["PARAMS['layers'][1]['w']"]),
        (Model(), ["W", "Base.shared"]),
        (Model().apply, ["W", "Base.shared"]),
        (lambda x: config.w.dot(x), ["config.w"]),
        (lambda x: pair.w.dot(x) + pair.b, ["pair.w", "pair.b"]),
        (lambda x: space.w.dot(x), ["space.w"]),
        (lambda x: module.table.dot(x), ["table"]),
        (np.errstate(all="ignore")(helper), ["W"]),
    ]


@pytest.mark.parametrize(("function", "names"), holders())
def test_constants_are_found_wherever_they_are_held(function, names):
    assert constant_names(assert_traces(function, X)) == names


def test_a_retrace_sees_the_program_as_it_first_was():
    state = {"w": W.copy(), "scale": 2.0}

    def f(x):
        return x @ state["w"] * state["scale"] + state["w"].sum()

    program = open_program(f)
    call = program.bind((normal(2, 4),), {})
    program.check(program.capture(call), call)
    x = normal(3, 4)
    expected = f(x)
    state["w"][:] = 0
    state.update(w=None, scale=5.0)
    call = program.bind((x,), {})
    capture = program.capture(call)
    assert_same(run(program, capture, (x,)), expected)
    assert_same(program.check(capture, call), [expected])


def test_slices_of_a_constant_share_one_copy():
    graph = graph_of(lambda x: W[:2] @ x + W.T[2:] @ x, X)
    (constant,) = (op.operator for op in graph.ops if isinstance(op.operator, Constant))
    assert not np.shares_memory(constant.value, W)


@pytest.mark.parametrize(
    "write",
    [
        lambda x: W.__setitem__(0, x),
        lambda x: W.T[1].__isub__(x),
        lambda x: W.__imul__(2),
        lambda x: np.fill_diagonal(W, 0),
        lambda x: np.add.at(W, [0], 1),
        lambda x: np.add(x, x, out=W[0]),
    ],
)
def test_writing_to_a_constant_is_refused(write):
    assert_refused(write, X, match="the constant W; pass it as an argument")
    np.testing.assert_array_equal(W, normal(4, 4))


def test_constants_of_other_dtypes_can_be_converted():
    half, swapped, names = W.astype(np.float16), W.astype(">f8"), np.array(["a", "b"])
    assert_traces(lambda x: half.astype("f4") @ x + swapped @ x + len(names), X)


def test_the_users_state_is_untouched_even_by_a_failed_trace():
    log, model, count = [], Model(), 0
    weights = model.w

    def f(x):
        nonlocal count
        count += 1
        log.append(count)
        model.w = None
        return x.tolist()

    with pytest.raises(TraceError):
        graph_of(f, X)
    assert (log, count, model.w is weights) == ([], 0, True)


def test_other_threads_see_real_arrays_and_real_numpy():
    inside, seen = threading.Barrier(2, timeout=10), []

    def f(x):
        inside.wait()
        inside.wait()
        return helper(x)

    def watch():
        inside.wait()
        seen.extend([type(W), type(np.zeros(1)), type(helper(X))])
        inside.wait()

    thread = threading.Thread(target=watch)
    thread.start()
    graph_of(f, X)
    thread.join()
    assert seen == [np.ndarray] * 3


def test_storing_a_traced_value_is_refused():
    class Recurrent:
        h = None

        def __call__(self, x):
            self.h = x if self.h is None else self.h + x
            return self.h

    history, cell = [], Recurrent()
    assert_refused(cell, X, match=r"keeps a traced value in self\.h")
    assert_refused(lambda x: history.append(x.sum()), X, match=r"history\[0\]")
    assert (cell.h, history) == (None, [])


def test_an_instance_is_copied_even_where_its_class_cannot_be():
    registry = []

    class Registered:
        def __init_subclass__(cls):
            registry.append(cls)

    class Layer(Registered, json.JSONEncoder):
        def __call__(self, x):
            self.scaled = self.w * 2
            return self.scaled.dot(x)

    layer = Layer()
    layer.w = W
    graph_of(layer, X)
    assert (registry, hasattr(layer, "scaled")) == ([Layer], False)


def test_surroundings_that_nest_too_deeply_are_refused():
    chain = functools.reduce(lambda tail, _: [tail], range(2000), [])
    assert_refused(lambda x: x * len(chain), X, match="nest too deeply")


def test_arrays_behind_opaque_objects_are_constants_by_value():
    table = functools.cache(lambda i: normal(4, 4, seed=i))
    graph = assert_traces(lambda x: [table(i) @ x for i in (0, 1, 0)], X)
    first, second, third = keys_of(graph)
    assert first == third != second
    assert_refused(lambda x: np.asarray(table(0)).__iadd__(x), X, match="does not own")
    assert_refused(lambda x: table(0).dot(x), X, match="needs a real array")


def layers(x):
    for layer in PARAMS["layers"]:
        x = x @ (2 * layer["w"]).T
    return x


def test_layers_are_separate_sites_and_slices_of_one_constant_are_not():
    assert len(set(keys_of(graph_of(layers, X)))) == 3
    assert len(set(keys_of(graph_of(lambda x: [W[i : i + 1] @ x for i in range(4)], X)))) == 1


def test_closures_from_one_factory_are_separate_sites():
    def layer(w):
        return lambda x: w @ x

    stack = [layer(W), layer(W + 1)]
    assert len(set(keys_of(graph_of(lambda x: [f(x) for f in stack], X)))) == 2


def test_a_key_follows_the_call_path():
    def square(x):
        return x @ x

    assert len(set(keys_of(graph_of(lambda x: square(x) + square(x) @ x @ x, W)))) == 4


def test_a_key_survives_the_interpreters_specialisation():
    def f(x):
        for _ in range(200):
            x = functools.reduce(np.dot, [x, x])
        return x

    assert len(set(keys_of(graph_of(f, W)))) == 1


def test_keys_are_the_same_at_other_shapes_and_in_other_processes(tmp_path):
    script = (
        "import sys, numpy as np\n"
        "from motune.frontends import open_program\n"
        "ws = [np.random.rand(4, 4) for _ in range(2)]\n"
        "program = open_program(lambda x: [x @ w for w in ws])\n"
        "graph = program.capture(program.bind((np.ones((int(sys.argv[1]), 4)),), {})).graph\n"
        "print([op.operator.key for op in graph.ops if op.operands])\n"
    )
    outputs = []
    for rows in "23":
        path = tmp_path / f"script{rows}.py"
        path.write_text(script)
        command = [sys.executable, path, rows]
        outputs.append(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert outputs[0] == outputs[1]
    assert outputs[0].count("lambda.") + outputs[0].count("listcomp.") == 2


def test_the_libraries_are_as_they_were_during_a_trace_and_after_its_error():
    modules = builtins, math, np, np.linalg, scipy.special
    before, during = [dict(vars(module)) for module in modules], queue.SimpleQueue()

    def changed():
        return [
            name
            for module, was in zip(modules, before, strict=True)
            for name in was
            if vars(module)[name] is not was[name]
        ]

    # The cache is opaque, so the trace's copy calls the real function.
    observe = functools.lru_cache(maxsize=0)(lambda: during.put(changed()))

    def f(x):
        import numpy

        y = scipy.special.erf(numpy.zeros(4) + math.exp(float(x.sum())))
        observe()
        return y.tolist()

    assert_refused(f, X, match="tolist")
    assert during.get_nowait() == changed() == []


@pytest.mark.parametrize(
    "write",
    [
        lambda held, x: held.__setitem__(..., x),
        lambda held, x: np.add(x, 1, out=held),
        lambda held, x: np.copyto(held, x, where=x > 0),
        lambda held, x: np.reshape(held, (2, 2)).__setitem__((0, 0), x[0]),
        lambda held, x: np.fill_diagonal(held.reshape(2, 2), x[0]),
        lambda held, x: np.ravel(held).flat.__setitem__(0, x[0]),
    ],
)
@pytest.mark.parametrize("dtype", ["<f8", ">f8"])
def test_a_write_to_an_array_that_the_trace_does_not_own_is_refused(write, dtype):
    held = functools.cache(lambda: np.zeros(4, dtype))
    held()
    assert_refused(lambda x: write(held(), x), normal(4), match="does not own|real array|Python number|read-only")
    assert not held().any()
