"""Compares a traced function with NumPy, without relying on the front end's own check."""

import copy

import numpy as np
import pytest

import motune
from motune.errors import TraceError
from motune.frontends import bind_sample, open_program
from motune.frontends.nesting import leaves
from motune.ir.interpreter import interpret
from motune.ir.ops.core import MatMul
from motune.ir.verifier import verify


def normal(*shape, dtype=np.float64, seed=0):
    return (3 * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def graph_of(function, *args):
    program = open_program(function)
    return program.capture(bind_sample(program, args, "sample")).graph


def keys_of(graph):
    return [op.operator.key for op in graph.ops if isinstance(op.operator, MatMul)]


def run(program, capture, args):
    """Call a capture as a back end would: fresh results, and writes into the caller's arrays."""
    call = program.bind(args, {})
    graph = capture.graph
    outputs = [np.array(output) for output in interpret(graph, call.arrays)]
    for (target, _), value in zip(graph.writes, outputs[len(graph.results) :], strict=True):
        call.arrays[graph.inputs.index(target)][...] = value
    return capture.returned(outputs[: len(graph.results)], call)


def assert_same(ours, theirs):
    ours, theirs = leaves(ours), leaves(theirs)
    assert list(ours) == list(theirs)
    for path, value in theirs.items():
        assert type(ours[path]) is type(value), path
        if np.asarray(value).dtype.kind == "f":
            tolerance = 200 * np.finfo(np.asarray(value).dtype).eps
            np.testing.assert_allclose(ours[path], value, rtol=tolerance, atol=tolerance, strict=True)
        else:
            np.testing.assert_array_equal(ours[path], value, strict=True)


def assert_traces(function, *args):
    """Trace on other data than it then runs on, so that a frozen sample shows."""
    program = open_program(function)
    decoy = program.copy(program.bind(args, {}))
    for array in decoy.arrays:
        array[...] = 1
    capture = program.capture(decoy)
    verify(capture.graph)
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        assert_same((run(program, capture, ours), ours), (function(*theirs), theirs))
        program.check(capture, program.bind(args, {}))
    return capture.graph


def assert_compiles(function, *args, sample=None):
    """Compare the native program with NumPy, on the sample that it was compiled for unless another is given."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with np.errstate(all="ignore"):
        compiled = motune.compile(function, sample or args, threads=1)
        assert_same((compiled(*ours), ours), (function(*theirs), theirs))
    return compiled


def assert_refused(function, *args, match):
    with pytest.raises(TraceError, match=match) as caught:
        graph_of(function, *args)
    return str(caught.value)
