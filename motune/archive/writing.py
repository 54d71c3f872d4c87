"""Writes a tuned program's contents to a `.motune` file."""

from __future__ import annotations

import json
from dataclasses import astuple
from pathlib import Path

import msgspec

from motune.archive import manifest
from motune.archive.container import Writer
from motune.archive.contents import Contents
from motune.archive.guards import guard_entry
from motune.archive.models import write_model
from motune.archive.values import Encoder
from motune.errors import ArgumentError
from motune.files import replacing
from motune.frontends.graph_program import GraphProgram
from motune.frontends.numpy import FunctionProgram
from motune.frontends.numpy.identity import Identity
from motune.frontends.numpy.results import Trace
from motune.frontends.onnx import ModelProgram
from motune.frontends.outlines import Slot
from motune.frontends.program import Capture
from motune.frontends.saved_program import SavedProgram
from motune.ir.text.printer import format_graph

_REPORT, _MODEL = "report.json", "model.json"


def write(contents: Contents, path: Path) -> None:
    ranges = contents.plan.ranges
    described = manifest.Manifest(
        format="motune",
        version=manifest.VERSION,
        program=_program(contents),
        plan=[manifest.ChoiceEntry(choice.kind, choice.key, choice.name) for choice in contents.plan.choices],
        target=contents.target,
        threads=contents.threads,
        origin=contents.origin,
        report=_REPORT,
        guard=guard_entry(contents.plan.guard) if contents.plan.guard else None,
        ranges=None if ranges is None else {each.structure: [*map(astuple, each.tensors)] for each in ranges},
    )
    with replacing(path) as file, Writer(file) as archive:
        archive.add_text(manifest.NAME, json.dumps(msgspec.to_builtins(described), indent=1))
        archive.add_text(_REPORT, contents.report.to_json())
        if isinstance(contents.program, ModelProgram):
            write_model(archive, _MODEL, contents.program.model)
        else:
            for index, (_, graph) in enumerate(contents.signatures.values()):
                archive.add_text(_graph_member(index), format_graph(graph, archive.add_array))


def _graph_member(index: int) -> str:
    return f"graphs/{index}.moir"


def _program(contents: Contents) -> manifest.ProgramEntry:
    program = contents.program
    if isinstance(program, GraphProgram):
        return manifest.GraphEntry(_graph_member(0))
    if isinstance(program, ModelProgram):
        graphs = [graph for _, graph in contents.signatures.values()]
        return manifest.ModelEntry(
            _MODEL, [tuple(op.type.shape for op in graph.inputs) for graph in graphs], contents.passes
        )
    if not isinstance(program, FunctionProgram | SavedProgram):
        raise ArgumentError(f"cannot save {program.name}: a .motune file holds a function, a graph or a model")
    kinds = {kind: name for name, kind in manifest.PARAMETER_KINDS.items()}
    declared = program.parameters.declared.parameters.values()
    return manifest.FunctionEntry(
        program.name,
        [manifest.ParameterEntry(each.name, kinds[each.kind], each.default is not each.empty) for each in declared],
        [_signature(program, capture, index) for index, (capture, _) in enumerate(contents.signatures.values())],
    )


def _signature(program: FunctionProgram | SavedProgram, trace: Capture, index: int) -> manifest.SignatureEntry:
    assert isinstance(trace, Trace)
    args, kwargs = trace.outline.args, trace.outline.kwargs
    leaves = program.parameters.leaves(args, kwargs).values()
    encoder = Encoder(program.name, [leaf for leaf in leaves if isinstance(leaf, Slot)])
    names = program.parameters.named(args, kwargs)
    return manifest.SignatureEntry(
        _graph_member(index),
        [encoder.encode(value, f"the argument {name}") for name, value in zip(names, args, strict=False)],
        {name: encoder.encode(value, f"the argument {name}") for name, value in kwargs.items()},
        encoder.encode(trace.template, "result"),
        tuple(map(_identity, trace.identities)),
    )


def _identity(identity: Identity) -> manifest.IdentityEntry:
    other = identity.other if isinstance(identity.other, int) else None
    return manifest.IdentityEntry(identity.argument, other, identity.holds, identity.place)
