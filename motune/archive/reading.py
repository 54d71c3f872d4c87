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

from motune.archive import manifest
from motune.archive.container import Reader
from motune.archive.contents import Contents
from motune.archive.guards import read_guard
from motune.archive.manifest import GraphEntry, Header, Manifest, ModelEntry, SignatureEntry
from motune.archive.models import read_model
from motune.archive.values import Decoder
from motune.backends.targets import target_named
from motune.driver.pipeline import prepare
from motune.errors import ArgumentError, UnknownNameError, out_of_memory
from motune.frontends.arguments import Parameters
from motune.frontends.graph_program import GraphProgram
from motune.frontends.nesting import leaves
from motune.frontends.numpy.identity import Identity
from motune.frontends.numpy.results import Trace
from motune.frontends.onnx import ModelProgram
from motune.frontends.outlines import Outline, Slot
from motune.frontends.program import Capture, Program
from motune.frontends.saved_program import SavedProgram
from motune.ir.graph import Graph
from motune.ir.limits import require_room
from motune.ir.plan import Choice, Plan, Ranges, TensorRange
from motune.ir.text.parser import parse
from motune.passes.manager import Context
from motune.report import Report

_Signatures = dict[Hashable, tuple[Capture, Graph]]


class _TooNew(Exception):
    """Carries the file's version."""


def read(path: Path) -> Contents:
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


def _contents(file: BinaryIO) -> Contents:
    with Reader(file) as archive:
        fields = json.loads(archive.member(manifest.NAME))
        if (version := msgspec.convert(fields, Header).version) > manifest.VERSION:
            raise _TooNew(version)
        described = msgspec.convert(fields, Manifest)
        target_named(described.target)
        choices = tuple(Choice(each.kind, each.key, each.choice) for each in described.plan)
        plan = Plan(choices, read_guard(described.guard) if described.guard else None)
        if described.ranges is not None:
            ranges = (Ranges(key, tuple(starmap(TensorRange, rows))) for key, rows in described.ranges.items())
            plan = replace(plan, ranges=tuple(ranges))
        program, signatures = _program(archive, described.program)
        report = Report.from_json(archive.member(described.report))
    machine, passes = (described.target, described.threads, described.origin), getattr(described.program, "passes", "")
    return Contents(program, signatures, plan, *machine, report, passes)


def _program(archive: Reader, entry: manifest.ProgramEntry) -> tuple[Program, _Signatures]:
    if isinstance(entry, ModelEntry):
        model = ModelProgram(read_model(archive, entry.model))
        imports = {shapes: model.at(shapes) for shapes in entry.signatures}
        return model, {shapes: (each, prepare(each.graph, Context(), entry.passes)) for shapes, each in imports.items()}
    if isinstance(entry, GraphEntry):
        only = GraphProgram(_graph(archive, entry.graph))
        return only, {(): (only, only.graph)}
    empty = inspect.Parameter.empty
    declared = [
        inspect.Parameter(each.name, manifest.PARAMETER_KINDS[each.kind], default=... if each.optional else empty)
        for each in entry.parameters
    ]
    parameters = Parameters(inspect.Signature(declared), entry.name)
    program = SavedProgram(entry.name, parameters, [_trace(archive, each, parameters) for each in entry.signatures])
    return program, {signature: (trace, trace.graph) for signature, trace in program.traces.items()}


def _trace(archive: Reader, entry: SignatureEntry, parameters: Parameters) -> Trace:
    graph = _graph(archive, entry.graph)
    decoder = Decoder(graph)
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
