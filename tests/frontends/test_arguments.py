import functools

import numpy as np
import pytest

from motune.errors import ArgumentError
from motune.frontends import bind_sample, open_program
from tests.frontends.harness import assert_traces, graph_of, normal

A, B = normal(2, 3), normal(3, 2)


def function(a, b, scale=1.0, *rest, flag=False, **options):
    return a


def signature(*args, **kwargs):
    return open_program(function).bind(args, kwargs).signature


def test_spellings_of_one_call_share_a_signature():
    assert signature(A, B, 2.0) == signature(A, scale=3.0, b=B) == signature(scale=0.5, b=B, a=A)
    call = open_program(function).bind((), {"scale": 0.5, "b": B, "a": A})
    assert (call.arrays[0] is A, call.arrays[1] is B, call.arrays[2].shape) == (True, True, ())


def test_memory_layout_is_no_part_of_a_signature(tmp_path):
    mapped = np.memmap(tmp_path / "a", np.float64, "w+", shape=A.shape)
    for other in (np.asfortranarray(A), A[::-1], A.astype(">f8"), np.broadcast_to(A[0], A.shape), mapped):
        assert signature(other, B) == signature(A, B)
        assert open_program(function).bind((other, B), {}).arrays[0] is other


def test_all_else_that_a_trace_can_see_is():
    values = [A, B, A.astype("f4"), 1, 2, True, 1.0, np.float64(1), np.array(1.0), "1", None, np.tanh, np.float32]
    values += [(A,), [A], {"x": A}, {"y": A}, ((A,), A), ((A, A),)]
    assert len({signature(A, value) for value in values}) == len(values)
    assert signature(A, B, x=1) != signature(A, B, y=1)


def test_inputs_are_named_by_their_paths():
    graph = graph_of(function, {"w": [A, B]}, 3, 2.0, A)
    assert [op.operator.name for op in graph.inputs] == ["a['w'][0]", "a['w'][1]", "scale", "rest[0]"]


def test_a_decorated_function_keeps_its_parameters():
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    assert [op.operator.name for op in graph_of(wrapper, A, B).inputs] == ["a", "b"]


def test_numpys_own_callables_are_programs():
    assert_traces(np.matmul, A, B)
    assert_traces(functools.partial(np.dot, A), B)


def test_copy_keeps_the_memory_order():
    program = open_program(function)
    call = program.copy(program.bind(([np.asfortranarray(A)],), {"b": 2.0}))
    assert call.args[0][0] is call.arrays[0]
    assert call.arrays[0].flags.f_contiguous
    assert call.kwargs == {"b": 2.0}
    assert not np.shares_memory(program.copy(call).arrays[0], call.arrays[0])


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A, r"samples\[1\] is of type ndarray.*\(x,\)"),
        (lambda: [A, B], "a tuple of positional arguments"),
        (lambda: (A,), r"samples\[1\]: function\(a, b, .*missing a required argument: 'b'"),
        (lambda: (A, np.matrix(B)), "argument b is a matrix"),
        (lambda: (A, {"m": np.ma.array(B)}), r"argument b\['m'\] is a MaskedArray"),
        (lambda: {"a": A, "b": B.astype(np.float16)}, "argument b has dtype float16"),
        (lambda: (A, np.float16(1)), "has dtype float16"),
        (lambda: (A, object()), "functools.partial"),
    ],
)
def test_bad_samples_are_named(make, message):
    with pytest.raises(ArgumentError, match=message):
        bind_sample(open_program(function), make(), "samples[1]")


def test_a_list_that_contains_itself_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(ArgumentError, match="contains itself"):
        signature(A, loop)
