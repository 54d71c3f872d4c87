import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from motune.errors import TraceError
from motune.frontends import open_program
from motune.frontends.numpy.layout import Layout
from motune.ir.ops.core import Reshape, Update
from tests.frontends.harness import assert_refused, assert_same, assert_traces, graph_of, normal, run


def test_tile_updates_become_writes():
    def step(c, a):
        for i in range(0, 4, 2):
            c[i : i + 2, 1:] -= a[i : i + 2] @ a[1:].T

    graph = assert_traces(step, normal(4, 4), normal(4, 3))
    assert [target for target, _ in graph.writes] == [graph.inputs[0]]
    assert sum(isinstance(op.operator, Update) for op in graph.ops) == 2


@pytest.mark.parametrize(
    "body",
    [
        "x += y; x *= 2; x @= y",
        "np.matmul(x, y, out=x); np.exp(x[0], out=y[1]); np.dot(x, x, y); x.sum(0, out=y[0])",
        "v = x[1:]; w = x.T; v[0] = 7; w[0] += 1; r = v + w[1:]",
        "x[1:] += x[:-1]; y[::-1] = y",
        "r = x[0, 0]; x[0, 0] = 5; s = r; s += 1",
        "r = x[0, 0, ...]; x[0, 0] = 5",
        "x.reshape(2, 2, 4)[1, :, ::2] = 0; x[:, None][2] = y[:1]; x[0] = y[None, None, 1]",
        "r = x @ y; r.reshape(-1)[::5] += 1; r.T.reshape(-1)[0] = 9; r.ravel()[1] = 3; r[:, 0].ravel()[2] = 4",
        "r = x.copy(); r[0] = 0; x.flatten()[0] = 1; x.astype(float)[0] = 2; x.astype(float, copy=False)[1] = 3",
        "r = np.array(x, order='F'); r.T.reshape(-1)[1] = 1; r.reshape(-1)[2] = 2; np.asarray(y)[0] = 0",
        "r = (x + y).reshape(-1); r += 1",
        "r = np.zeros((4, 4)); v = r[1:].T; r[0] = 1; v[2] = x[0, 1:]; r[3, 3] += 2",
        "r = np.empty((2, 4), 'i4'); r[0] = x[0]; r[1].fill(3); np.copyto(y[2:], r)",
        "r = np.eye(4); r += x; r.reshape(-1)[3] = 0",
        "r = np.zeros((4, 4), order='F'); r.reshape(-1)[0] = x[0, 0]; r.T.reshape(-1)[1] = x[0, 1]",
        "m = np.zeros((4, 4)); a = x + m; np.fill_diagonal(m, 1); b = x + m; m[m == 0] = 2; r = a, b, x + m",
        "r = np.zeros_like(x); r[1:] = y[1:]; a, b = np.split(r, 2); a += b",
        "for row in x: row -= row.mean()",
    ],
)
def test_writes_alias_as_in_numpy(body):
    scope = {"np": np}
    exec(f"def f(x, y):\n r = None\n {body}\n return r", scope)
    assert_traces(scope["f"], normal(4, 4), normal(4, 4, seed=1))


def test_a_returned_argument_or_view_is_the_callers_memory():
    def f(x, y):
        x += 1
        fresh = x * 2
        return x, x[1:].T, y, fresh, fresh

    program, args = open_program(f), (normal(3, 2), normal(2))
    same, view, other, first, second = run(program, program.capture(program.bind(args, {})), args)
    assert (same is args[0], other is args[1], first is second) == (True, True, True)
    view[0, 0] = 42
    assert args[0][1, 0] == 42


def test_a_write_that_depends_on_memory_order_is_refused():
    def through_argument(x):
        x.reshape(-1)[0] = 1

    def observed(x):
        y = x + 1
        y.ravel()[0] = 1
        return y

    def written_behind(x):
        flat = np.ascontiguousarray(x)
        x += 1
        return flat

    assert_refused(through_argument, normal(2, 2), match="may or may not reach the argument x.*copy")
    assert_refused(observed, normal(2, 2), match=r"may or may not see the write at .*test_tensor.py:\d+")
    assert_refused(written_behind, normal(2), match="may or may not see")


@pytest.mark.parametrize(
    "expression",
    [
        *("x @ x", "x.T @ x.T", "np.dot(x.T, x)", "np.dot(b, x)", "np.dot(x, b)", "b.copy() @ c", "c[0] @ b.copy()"),
        *("x[:, :1] + x[0]", "c[::-1, ::2] * 2", "np.where(c > 0, c, x[0])", "np.outer(x, x)", "np.clip(c, 0, 1)"),
        *("np.array([x.T, x])", "np.stack([x[0], x[1]], 1)", "np.stack([c, c], 2)", "np.vstack([c, x[0]])"),
        *("b.copy().sum(1)", "b.copy().var(0)", "c.astype('f4')", "np.zeros_like(c)", "np.full((2, 2), x[0, 0])"),
        *("np.asfortranarray(c)", "np.zeros_like(x, order='F')", "np.ascontiguousarray(c.T)", "c.T.flatten()"),
    ],
)
def test_where_a_results_order_is_known_it_is_numpys(expression):
    scope = {"np": np}
    exec(f"def f(x, b):\n c = x.copy(); r = {expression}; r.reshape(-1)[0] = 9 + x[0, 0]\n return r", scope)
    for order in "CF":
        assert_traces(scope["f"], np.array(normal(4, 4), order=order), np.array(normal(3, 4, 4), order=order))


def test_views_that_numpy_made_are_not_silently_stale():
    def f(x):
        z = np.zeros((3, 3))
        diagonal = np.einsum("ii->i", z)
        z[0] = x
        return diagonal + x

    assert_refused(f, normal(3), match="shares memory")


def test_a_broadcast_view_is_read_only():
    assert_refused(lambda x: np.broadcast_to(x, (2, 3)).fill(0), normal(3), match="read-only")


def test_a_long_walk_of_slices_stays_one_op():
    def f(x):
        for _ in range(2000):
            x = x[1:].T
        return x * 2

    assert len(graph_of(f, np.zeros((1001, 1001))).ops) <= 4


SLICES = st.builds(slice, st.none() | st.integers(-3, 3), st.none(), st.sampled_from([1, 1, -1, 2]))
NUMBERS = st.integers(0, 100)
ACTIONS = st.tuples(
    st.sampled_from(
        ["slice", "index", "T", "swap", "flat", "split", "ravel", "contiguous", "copy", "add", "iadd", "set", "assign"]
    ),
    NUMBERS,
    NUMBERS,
    SLICES,
)


def perform(actions, pool):
    """Each action makes a new array from those in the pool, or writes to one."""
    for action, first, second, cut in actions:
        x, y = pool[first % len(pool)], pool[second % len(pool)]
        axis = second % x.ndim
        along = (*[slice(None)] * axis, cut)
        if action == "iadd":
            x += y.sum()
        elif action == "set":
            x[along] = second
        elif action == "assign":
            x[...] = x[::-1] * 2
        else:
            makers = {
                "slice": lambda x=x, along=along: x[along],
                "index": lambda x=x: x[-1, None] if len(x) else x,
                "T": lambda x=x: x.T,
                "swap": lambda x=x, axis=axis: x.swapaxes(0, axis),
                "flat": lambda x=x: x.reshape(x.size),
                "split": lambda x=x: x.reshape(2, len(x) // 2, *x.shape[1:]) if len(x) % 2 == 0 else x,
                "ravel": x.ravel,
                "contiguous": lambda x=x: np.ascontiguousarray(x),
                "copy": x.copy,
                "add": lambda x=x: x + 1,
            }
            pool.append(makers[action]())
    return [x * 1 for x in pool]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(ACTIONS, min_size=3, max_size=10))
def test_one_trace_is_right_for_every_memory_order(actions):
    def f(a):
        return perform(actions, [a, a.copy(), np.zeros((4, 2))])

    program = open_program(f)
    values = np.arange(24.0).reshape(4, 3, 2)
    try:
        capture = program.capture(program.bind((values,), {}))
    except TraceError as error:
        assert "may or may not" in str(error)  # noqa: PT017
        return
    for layout in (np.array, np.asfortranarray, lambda x: np.repeat(x, 2, axis=1)[:, ::2]):
        ours, theirs = layout(values), layout(values)
        assert_same((run(program, capture, (ours,)), ours), (f(theirs), theirs))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.tuples(SLICES, SLICES, SLICES), st.permutations(range(3)), st.data())
def test_layout_knows_when_numpy_reshapes_in_place(index, axes, data):
    array = np.zeros((4, 2, 6), np.uint8)[index].transpose(axes)
    shape = []
    for _ in range(2):
        left = array.size // math.prod(shape)
        shape.append(data.draw(st.sampled_from([n for n in range(1, left + 1) if left % n == 0] or [1])))
    shape.append(array.size // math.prod(shape))
    layout, reshaped = Layout(array.shape, array.strides), array.reshape(shape)
    assert layout.is_contiguous == array.flags.c_contiguous
    assert bool(layout.after(Reshape(tuple(shape)))) == (np.shares_memory(array, reshaped) or not array.size)
