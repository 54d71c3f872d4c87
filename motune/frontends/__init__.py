"""Opens a user's program with the right front end, and offers the operations that differ between front ends.

A front end turns a NumPy function, an ONNX model, a PyTorch module or a `.moir` file into IR graphs, behind the
`Program` protocol. A *signature* is a call's nesting, dtypes, shapes and *static* values (the ints, strings and the
like that a graph is specialised to). A *capture* is the program's graph for one signature. A *dimension* is an array's
axis or an int argument, and a capture that has *named sizes* (symbolic values) for some dimensions serves many
signatures. The capture of a Python function is a `Trace`, and its *outline* is the call's nested arguments with each
array reduced to its dtype and shape.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.dimensions import Dimension, Extents, extents_of, name_sizes
from motune.frontends.graph_program import FlatProgram, GraphProgram
from motune.frontends.numpy import FunctionProgram
from motune.frontends.numpy.results import Trace
from motune.frontends.onnx import ModelProgram, open_model
from motune.frontends.program import Call, Capture, Program
from motune.frontends.saved_program import SavedProgram
from motune.frontends.torch import ModuleProgram, is_module, open_module
from motune.frontends.torch.export import ModuleImport
from motune.ir.graph import Graph
from motune.ir.limits import require_small_file
from motune.ir.sizes import assuming, solved
from motune.ir.text.parser import parse
from motune.ir.types import DTYPES


def open_program(program: object) -> Program:
    """Returns the `Program` for a callable, a PyTorch module, a graph or a path. A loaded program is returned as is."""
    if isinstance(program, FlatProgram | ModuleProgram | SavedProgram):
        return program
    if isinstance(program, Graph):
        return GraphProgram(program)
    if isinstance(program, str | os.PathLike):
        path = Path(program)
        return open_model(path) if path.suffix == ".onnx" else GraphProgram(read_graph(path))
    if is_module(program):
        return open_module(program)
    if callable(program):
        return FunctionProgram(program)
    raise ArgumentError(
        f"the program is a {type(program).__name__}; pass a function, a Graph or the path "
        "of a .onnx or .moir file, or a PyTorch module"
    )


def fallback(program: Program) -> Callable[..., Any] | None:
    """Returns the original Python function, to run a call that the graphs cannot, or None if the program has none."""
    return program.fall_back if isinstance(program, FunctionProgram) and program.has_function else None


def bind_sample(program: Program, sample: object, place: str) -> Call:
    """Converts a sample, a tuple or dict of arguments, to a `Call`. `place` names it in errors, as in "samples[2]"."""
    if isinstance(sample, Call):
        return sample
    if isinstance(sample, tuple):
        args, kwargs = tuple(sample), {}
    elif isinstance(sample, Mapping) and all(isinstance(name, str) for name in sample):
        args, kwargs = (), dict(sample)
    else:
        raise ArgumentError(
            f"{place} is of type {type(sample).__name__}, but a sample is one call: a tuple of positional "
            "arguments, such as (x,) or (a, b), or a dict of arguments by name"
        )
    try:
        return program.bind(args, kwargs)
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from None


def capture_checked(program: Program, call: Call) -> Capture:
    """Captures the graph for a call's signature, and checks a traced graph against its Python function.

    The other front ends translate a graph that already exists, so their captures are not worth an extra run.
    """
    capture = program.capture(call)
    if isinstance(program, FunctionProgram):
        program.check(capture, call)
    return capture


def capture_sized(program: Program, call: Call, names: Mapping[Dimension, str]) -> Capture | None:
    """Captures a graph with named sizes for the dimensions in `names`, or returns None if the program cannot have any.

    `names` has each dimension's declared name, or "" for none. A size that the program forces to a single value becomes
    a plain number again.
    """
    named, sizes = name_sizes(names, extents_of(program.leaves(call)))
    # The scope collects each comparison of sizes that the program makes, as a condition on later calls.
    with assuming(sizes, decides_equality=True) as scope:
        capture = program.capture_sized(call, named)
    if not capture or isinstance(program, GraphProgram):
        return capture
    # Eliminate the sizes that those conditions determine: given `m == 2*n`, only `n` remains.
    capture = capture.at(*solved(scope.sizes))
    if isinstance(program, FunctionProgram):
        # The check needs fixed shapes, so it sets each named size to its value in this call.
        program.check(capture.at(dict(capture.graph.sizes.values)), call)
    return capture


def extents(program: Program, capture: Capture) -> Extents:
    """Returns the value of each dimension in the calls that a capture accepts: a number or an expression of sizes."""
    if isinstance(program, FunctionProgram | SavedProgram) and isinstance(capture, Trace):
        return capture.outline.extents(program.parameters)
    return extents_of({vars(op.operator)["name"]: op.type for op in capture.graph.inputs})


def blank_call(program: Program, signature: Any) -> Call | None:
    """Returns a call of this signature with placeholder data, or None if capturing the program needs real data."""
    if isinstance(program, ModuleProgram):
        return program.blank(signature)
    if not isinstance(program, FlatProgram):
        return None
    # After its first entry, the signature of a flat list of arrays has a (dtype name, shape) pair for each array.
    return program.bind(tuple(np.broadcast_to(DTYPES[name].type(), shape) for name, shape in signature[1:]), {})


def structure(program: Program, capture: Capture, sizes: Mapping[str, int]) -> Hashable:
    """Returns a key that is equal for captures whose arguments have the same nesting and static values.

    The arrays' dtypes and shapes do not count. `sizes` gives the values of the capture's named sizes. The export to C
    includes only fixed-shape captures whose key equals that of the program's first capture.
    """
    if isinstance(program, FunctionProgram | SavedProgram) and isinstance(capture, Trace):
        return capture.outline.at(sizes).structure(program.parameters)
    return repr((capture.export.args, capture.export.kwargs)) if isinstance(capture, ModuleImport) else ()


def read_graph(path: Path) -> Graph:
    """Reads and parses a `.moir` file, the IR's text format."""
    if path.suffix != ".moir":
        raise ArgumentError(
            f"{str(path)[:200]!r} is not the path of a .onnx or .moir file; for the text of a graph, call motune.parse"
        )
    try:
        require_small_file(path, "keep large constants in a .motune file, or pass them as inputs")
        text = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"{path}: cannot read the program: {error.strerror}") from None
    return parse(text, str(path), locate=True)
