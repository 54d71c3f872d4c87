"""Reads a `.motune` file. All of it is checked here, so that damage shows at once and not in a later call."""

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
from motune.ir.limits import require_room
from motune.ir.plan import Choice, Plan, Ranges, TensorRange
from motune.ir.sizes import assuming
from motune.ir.text.parser import parse
from motune.passes.manager import Context
from motune.report import Report

#: Each stored signature, with its capture and its prepared graph.
_Stored = list[tuple[Hashable, Capture, Graph]]


class _TooNew(Exception):
    """Carries the file's version."""


def read(path: Path) -> Contents | CommandContents:
    try:
        require_room(path.stat().st_size, str(path), "load it on a larger machine")
        file = path.open("rb")
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    try:
        with file:
            return _contents(file)
    except _TooNew as error:
        raise ArgumentError(
            f"{path} has format {error}, and this motune reads up to {manifest.VERSION}; upgrade motune"
        ) from None
    except UnknownNameError as error:
        raise UnknownNameError(f"{path}: {error}") from None
    except MemoryError as error:
        raise out_of_memory(error, f"load {path}") from None
    except Exception as error:
        # Damage surfaces in zipfile, json, NumPy's header or our own checks, each with errors of its own.
        raise ArgumentError(
            f"{path} is not a whole .motune file ({error}); copy it again, or write it with Tuned.save"
        ) from error


def _contents(file: BinaryIO) -> Contents | CommandContents:
    with Reader(file) as archive:
        fields = json.loads(archive.member(manifest.NAME))
        if (version := msgspec.convert(fields, Header).version) > manifest.VERSION:
            raise _TooNew(version)
        described = msgspec.convert(fields, Manifest)
        if isinstance(described.program, manifest.CommandEntry):
            return read_command(described, described.program, Report.from_json(archive.member(described.report)))
        target_named(described.target)
        choices = tuple(Choice(each.kind, each.key, each.choice) for each in described.plan)
        plan = Plan(choices, read_guard(described.guard) if described.guard else None, split=described.split)
        if described.ranges is not None:
            ranges = (Ranges(key, tuple(starmap(TensorRange, rows))) for key, rows in described.ranges.items())
            plan = replace(plan, ranges=tuple(ranges))
        program, stored = _program(archive, described.program, plan.split)
        report = Report.from_json(archive.member(described.report))
    machine, passes = (described.target, described.threads, described.origin), getattr(described.program, "passes", "")
    general = [(split_signature(signature)[0], capture, graph) for signature, capture, graph in stored if graph.sizes]
    signatures: list[tuple[Hashable, tuple[Capture, Graph] | None]] = [
        (signature, (capture, graph)) for signature, capture, graph in stored if not graph.sizes
    ]
    if stored[0][2].sizes:
        raise ValueError("its first graph has named sizes")
    for each in described.served:
        signatures.insert(each.place, (join_signature(split_signature(stored[each.like][0])[0], each.dimensions), None))
    return Contents(program, dict(signatures), general, plan, *machine, report, passes)


def _program(archive: Reader, entry: manifest.ProgramEntry, split: tuple[str, ...]) -> tuple[Program, _Stored]:
    if isinstance(entry, ModelEntry):
        model = ModelProgram(read_model(archive, entry.model))
        imports = map(model.at, entry.signatures)
        return model, [(_signature(x.graph), x, prepare(x.graph, Context(), entry.passes, split)) for x in imports]
    if isinstance(entry, GraphEntry):
        only = GraphProgram(_graph(archive, entry.graph))
        source = GraphProgram(_graph(archive, entry.source)) if entry.source else only
        return source, [(_signature(only.graph), only, only.graph)]
    parameters = _parameters(entry)
    if isinstance(entry, ModuleEntry):
        return _module(archive, entry, parameters, split)
    traces = [_trace(archive, each, parameters) for each in entry.signatures]
    return SavedProgram(entry.name, parameters, traces), [(x.outline.signature(parameters), x, x.graph) for x in traces]


def _parameters(entry: FunctionEntry | ModuleEntry) -> Parameters:
    empty = inspect.Parameter.empty
    declared = [
        inspect.Parameter(each.name, manifest.PARAMETER_KINDS[each.kind], default=... if each.optional else empty)
        for each in entry.parameters
    ]
    return Parameters(inspect.Signature(declared), entry.name)


def _module(
    archive: Reader, entry: ModuleEntry, parameters: Parameters, split: tuple[str, ...]
) -> tuple[Program, _Stored]:
    exports = [read_export(archive, each) for each in entry.exports]
    module, stored = ModuleProgram(entry.name, parameters, None, exports), _Stored()
    for index, shapes in entry.signatures:
        ports = zip(exports[index].model.inputs, shapes, strict=True)
        call = module.call_like(exports[index], [np.broadcast_to(port.dtype.type(), shape) for port, shape in ports])
        capture = module.capture(call)
        stored.append((call.signature, capture, prepare(capture.graph, Context(), entry.passes, split)))
    return module, stored


def _signature(graph: Graph) -> Hashable:
    return flat_signature([op.type for op in graph.inputs])


def _trace(archive: Reader, entry: SignatureEntry, parameters: Parameters) -> Trace:
    graph = _graph(archive, entry.graph)
    decoder = Decoder(graph)
    with assuming(graph.sizes):
        args = tuple(map(decoder.decode, entry.args))
        kwargs = {name: decoder.decode(value) for name, value in entry.kwargs.items()}
        template = decoder.decode(entry.returns)
    found = [*parameters.leaves(args, kwargs).values(), *leaves(template).values()]
    if [id(leaf) for leaf in found if isinstance(leaf, Slot)] != list(map(id, decoder.slots)):
        raise ValueError(f"the arguments are not the inputs of {entry.graph!r}, in their order")
    if not all(0 <= index < len(graph.inputs) for x in entry.identities for index in (x.argument, x.other or 0)):
        raise ValueError(f"an identity names no input of {entry.graph!r}")
    identities = tuple(Identity(x.argument, x.other, x.holds, x.place) for x in entry.identities)
    return Trace(graph, template, Outline(args, kwargs), identities=identities)


def _graph(archive: Reader, name: str) -> Graph:
    return parse(archive.member(name), name, fetch=archive.array)
