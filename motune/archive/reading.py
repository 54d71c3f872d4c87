"""Loads a `.motune` file, a saved tuned program. The whole file is checked here, so no call meets damage later.

The file is a zip, whose index is the *manifest*. A *signature* is the argument types, shapes and static values of a
call, and its *family* is the signature without the extents and the ints. A *capture* is the graph that a front end made
of the program for a signature, with the means to rebuild the return value. A graph with *named sizes* has symbolic
dimensions, and serves many signatures of one family. The *plan* is what tuning chose, such as precisions.

A function's graphs are parsed from the file. An ONNX model or a PyTorch module is imported again for each signature,
and `prepare` then simplifies the graph and labels its matrix products.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Hashable
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from motune.archive import manifest
from motune.archive.commands import CommandContents, read_command
from motune.archive.container import Reader
from motune.archive.contents import Contents
from motune.archive.guards import read_guard
from motune.archive.manifest import FunctionEntry, GraphEntry, Header, Manifest, ModelEntry, ModuleEntry, SignatureEntry
from motune.archive.models import read_model
from motune.archive.modules import read_export
from motune.archive.values import Decoder
from motune.backends.targets import target_named
from motune.driver.pipeline import prepare
from motune.errors import ArgumentError, UnknownNameError, out_of_memory
from motune.frontends.arguments import Parameters, flat_signature
from motune.frontends.dimensions import join_signature, split_signature
from motune.frontends.graph_program import GraphProgram
from motune.frontends.nesting import leaves
from motune.frontends.numpy.identity import Identity
from motune.frontends.numpy.results import Trace
from motune.frontends.onnx import ModelProgram
from motune.frontends.outlines import Outline, Slot
from motune.frontends.program import Capture, Program
from motune.frontends.saved_program import SavedProgram
from motune.frontends.torch import ModuleProgram
from motune.ir.graph import Graph
from motune.ir.limits import require_memory
from motune.ir.plan import Choice, Plan, Ranges, TensorRange
from motune.ir.sizes import assuming
from motune.ir.text.parser import parse
from motune.passes.manager import Context
from motune.report import Report

#: Each stored signature, with its capture and the graph to compile.
_Stored = list[tuple[Hashable, Capture, Graph]]


class _TooNew(Exception):
    """The file's format is newer than this release reads. The exception's argument is the file's version."""


def read(path: Path) -> Contents | CommandContents:
    """Returns the contents of the file of a tuned program or command. A damaged file raises `ArgumentError`."""
    try:
        require_memory(path.stat().st_size, str(path), "load it on a larger machine")
        file = path.open("rb")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    try:
        with file:
            return _read_contents(file)
    except _TooNew as error:
        raise ArgumentError(
            f"{path} has format {error}, and this motune reads up to {manifest.VERSION}; upgrade motune"
        ) from None
    except UnknownNameError as error:
        raise UnknownNameError(f"{path}: {error}") from None
    except MemoryError as error:
        raise out_of_memory(error, f"load {path}") from None
    except Exception as error:
        # Damage surfaces in zipfile, json, NumPy's header or our own checks, and each raises different exceptions.
        raise ArgumentError(
            f"{path} is not a whole .motune file ({error}); copy it again, or write it with Tuned.save"
        ) from error


def _read_contents(file: BinaryIO) -> Contents | CommandContents:
    """Does the work of `read`, which turns its exceptions into errors for the user."""
    with Reader(file) as archive:
        fields = json.loads(archive.member(manifest.NAME))
        if (version := msgspec.convert(fields, Header).version) > manifest.VERSION:
            raise _TooNew(version)
        file_manifest = msgspec.convert(fields, Manifest)
        if isinstance(file_manifest.program, manifest.CommandEntry):
            return read_command(
                file_manifest, file_manifest.program, Report.from_json(archive.member(file_manifest.report))
            )
        # This raises an error if the target is unknown.
        target_named(file_manifest.target)
        choices = tuple(Choice(each.kind, each.key, each.choice) for each in file_manifest.plan)
        guard = read_guard(file_manifest.guard) if file_manifest.guard else None
        plan = Plan(choices, guard, split=file_manifest.split)
        if file_manifest.ranges is not None:
            ranges = (Ranges(key, tuple(starmap(TensorRange, rows))) for key, rows in file_manifest.ranges.items())
            plan = replace(plan, ranges=tuple(ranges))
        program, stored = _read_program(archive, file_manifest.program, plan.split)
        report = Report.from_json(archive.member(file_manifest.report))
    machine = file_manifest.target, file_manifest.threads, file_manifest.origin
    passes = getattr(file_manifest.program, "passes", "")
    # A graph with named sizes is filed under its family, and a graph with fixed shapes under its signature.
    general = [(split_signature(signature)[0], capture, graph) for signature, capture, graph in stored if graph.sizes]
    signatures: list[tuple[Hashable, tuple[Capture, Graph] | None]] = [
        (signature, (capture, graph)) for signature, capture, graph in stored if not graph.sizes
    ]
    # The first graph is for the first sample that was tuned on, which has fixed shapes.
    if stored[0][2].sizes:
        raise ValueError("its first graph has named sizes")
    # Restore the signatures that have no graph of their own (None), since a graph with named sizes serves them. Each is
    # saved as its dimensions, and the index `like` of a stored signature of the same family.
    for each in file_manifest.served:
        signatures.insert(each.place, (join_signature(split_signature(stored[each.like][0])[0], each.dimensions), None))
    return Contents(program, dict(signatures), general, plan, *machine, report, passes)


def _read_program(archive: Reader, entry: manifest.ProgramEntry, split: tuple[str, ...]) -> tuple[Program, _Stored]:
    """Rebuilds the program and its stored signatures, for any kind of program but a command.

    `split` comes from the plan. It has the keys of the matrix products that get a separate precision in calls where the
    product has few rows.
    """
    if isinstance(entry, ModelEntry):
        model = ModelProgram(read_model(archive, entry.model))
        imports = map(model.at, entry.signatures)
        return model, [(_signature(x.graph), x, prepare(x.graph, Context(), entry.passes, split)) for x in imports]
    if isinstance(entry, GraphEntry):
        # `only` is the one stored graph to compile. `source` is the original graph, if that has named sizes.
        only = GraphProgram(_read_graph(archive, entry.graph))
        source = GraphProgram(_read_graph(archive, entry.source)) if entry.source else only
        return source, [(_signature(only.graph), only, only.graph)]
    parameters = _parameters(entry)
    if isinstance(entry, ModuleEntry):
        return _read_module(archive, entry, parameters, split)
    traces = [_read_trace(archive, each, parameters) for each in entry.signatures]
    return SavedProgram(entry.name, parameters, traces), [(x.outline.signature(parameters), x, x.graph) for x in traces]


def _parameters(entry: FunctionEntry | ModuleEntry) -> Parameters:
    """Rebuilds the program's Python parameters. Default values are not saved, so `...` stands for each."""
    empty = inspect.Parameter.empty
    declared = [
        inspect.Parameter(each.name, manifest.PARAMETER_KINDS[each.kind], default=... if each.optional else empty)
        for each in entry.parameters
    ]
    return Parameters(inspect.Signature(declared), entry.name)


def _read_module(
    archive: Reader, entry: ModuleEntry, parameters: Parameters, split: tuple[str, ...]
) -> tuple[Program, _Stored]:
    """Rebuilds a PyTorch module from its exported models, and captures it again at each stored signature."""
    exports = [read_export(archive, each) for each in entry.exports]
    # The None is for the PyTorch module itself, which the file does not hold.
    module, stored = ModuleProgram(entry.name, parameters, None, exports), _Stored()
    for index, shapes in entry.signatures:
        ports = zip(exports[index].model.inputs, shapes, strict=True)
        # Only the shapes matter, so each input is a broadcast zero that takes no memory.
        call = module.call_like(exports[index], [np.broadcast_to(port.dtype.type(), shape) for port, shape in ports])
        capture = module.capture(call)
        stored.append((call.signature, capture, prepare(capture.graph, Context(), entry.passes, split)))
    return module, stored


def _signature(graph: Graph) -> Hashable:
    """Returns the signature of a call that passes exactly the graph's inputs."""
    return flat_signature([op.type for op in graph.inputs])


def _read_trace(archive: Reader, entry: SignatureEntry, parameters: Parameters) -> Trace:
    """Rebuilds one trace of a Python function, and checks that its arguments and results match its graph.

    The decoded arguments (the *outline*) have a `Slot` in place of each input of the graph, and the decoded return
    value (the *template*) has a placeholder for each result. An *identity* is the outcome of an `is` test on two
    arrays.
    """
    graph = _read_graph(archive, entry.graph)
    decoder = Decoder(graph)
    with assuming(graph.sizes):
        args = tuple(map(decoder.decode, entry.args))
        kwargs = {name: decoder.decode(value) for name, value in entry.kwargs.items()}
        template = decoder.decode(entry.returns)
    found = [*parameters.leaves(args, kwargs).values(), *leaves(template).values()]
    # Each input of the graph must have exactly one slot, and the slots must come in the order of the inputs.
    if [id(leaf) for leaf in found if isinstance(leaf, Slot)] != list(map(id, decoder.slots)):
        raise ValueError(f"the arguments are not the inputs of {entry.graph!r}, in their order")
    if not all(0 <= index < len(graph.inputs) for x in entry.identities for index in (x.argument, x.other or 0)):
        raise ValueError(f"an identity names no input of {entry.graph!r}")
    identities = tuple(Identity(x.argument, x.other, x.holds, x.place) for x in entry.identities)
    return Trace(graph, template, Outline(args, kwargs), identities=identities)


def _read_graph(archive: Reader, name: str) -> Graph:
    return parse(archive.member(name), name, fetch=archive.array)
