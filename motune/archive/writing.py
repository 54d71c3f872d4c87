"""Saves a tuned program to a `.motune` file: a zip of a manifest, a report, graphs or ONNX models, and constants.

The *manifest* is the file's JSON index. A *signature* is the argument types, shapes and static values of a call. Its
*dimensions* are its extents and ints, and its *family* is the signature without them. A *capture* is the graph that a
front end made of the program for a signature, with the means to rebuild the return value. A graph with *named sizes*
has symbolic dimensions, and serves many signatures of one family. A PyTorch module is saved as its *exports*: ONNX
models that are each valid for some input shapes. `reading.py` is the inverse of this file.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import astuple
from pathlib import Path

from motune.archive import manifest
from motune.archive.container import Writer
from motune.archive.contents import Contents
from motune.archive.guards import guard_entry
from motune.archive.models import write_model
from motune.archive.modules import export_entry
from motune.archive.values import Encoder
from motune.errors import ArgumentError
from motune.files import replacing
from motune.frontends.arguments import Parameters
from motune.frontends.dimensions import split_signature
from motune.frontends.graph_program import GraphProgram
from motune.frontends.numpy import FunctionProgram
from motune.frontends.numpy.identity import Identity
from motune.frontends.numpy.results import Trace
from motune.frontends.onnx import ModelProgram
from motune.frontends.outlines import Slot
from motune.frontends.program import Capture
from motune.frontends.saved_program import SavedProgram
from motune.frontends.torch import ModuleProgram
from motune.ir.graph import Graph
from motune.ir.text.printer import format_graph

_MODEL, _SOURCE = "model.json", "graphs/source.moir"

#: The family, the capture and the graph of each signature that the file stores.
_Stored = list[tuple[Hashable, Capture, Graph]]


def write(contents: Contents, path: Path) -> None:
    """Writes the contents to `path`, replacing any earlier file atomically."""
    if isinstance(contents.program, ModuleProgram):
        # A loaded module cannot export again, so add the exports that later calls are likely to need, such as one for a
        # batch of 1.
        contents.program.export_likely(_dimensions(contents))
    ranges, stored = contents.plan.ranges, _graphs_to_store(contents)
    families = [family for family, _, _ in stored]
    # A signature that a graph with named sizes serves (`pair` is None) is saved as only its dimensions, with the index
    # of a stored signature of the same family.
    served = [
        manifest.ServedEntry(place, families.index(family), numbers)
        for place, (signature, pair) in enumerate(contents.signatures.items())
        for family, numbers in [split_signature(signature)]
        if not pair and family in families
    ]
    file_manifest = manifest.Manifest(
        format="motune",
        version=manifest.VERSION,
        program=_program_entry(contents, stored),
        plan=[manifest.ChoiceEntry(choice.kind, choice.key, choice.name) for choice in contents.plan.choices],
        target=contents.target,
        threads=contents.threads,
        origin=contents.origin,
        report=manifest.REPORT,
        guard=guard_entry(contents.plan.guard) if contents.plan.guard else None,
        split=contents.plan.split,
        served=tuple(served),
        ranges=None if ranges is None else {each.structure: [*map(astuple, each.tensors)] for each in ranges},
    )
    with replacing(path) as file, Writer(file) as archive:
        archive.add_manifest(file_manifest, contents.report)
        if isinstance(contents.program, ModelProgram):
            write_model(archive, _MODEL, contents.program.model)
        elif isinstance(contents.program, ModuleProgram):
            for index, (_, export) in enumerate(contents.program.exports):
                write_model(archive, _model_member(index), export.model)
        else:
            for index, (_, _, graph) in enumerate(stored):
                archive.add_text(_graph_member(index), format_graph(graph, archive.add_array))
        # The original IR is kept if it has named sizes, so that the loaded program can take other shapes.
        if isinstance(contents.program, GraphProgram) and contents.program.graph.sizes:
            archive.add_text(_SOURCE, format_graph(contents.program.graph, archive.add_array))


def _dimensions(contents: Contents) -> list[tuple[Hashable, Sequence[int]]]:
    """Returns the family and the dimensions of each signature, and of each graph with named sizes."""
    general = [(family, [n for op in graph.inputs for n in op.type.shape]) for family, _, graph in contents.general]
    return [*map(split_signature, contents.signatures), *general]


def _graphs_to_store(contents: Contents) -> _Stored:
    """Selects the signatures to store.

    A traced function needs all its graphs, since it cannot be traced again after loading. A model or a module needs
    only the signatures with fixed shapes, and a program given as IR only its first signature, since the other graphs
    can be derived again after loading.
    """
    static = [(split_signature(signature)[0], *pair) for signature, pair in contents.signatures.items() if pair]
    if isinstance(contents.program, GraphProgram | ModelProgram | ModuleProgram):
        return static[:1] if isinstance(contents.program, GraphProgram) else static
    return [*static, *contents.general]


def _graph_member(index: int) -> str:
    return f"graphs/{index}.moir"


def _model_member(index: int) -> str:
    return f"models/{index}.json"


def _program_entry(contents: Contents, stored: _Stored) -> manifest.ProgramEntry:
    """Returns the manifest's entry for the program, according to its kind."""
    program = contents.program
    if isinstance(program, GraphProgram):
        return manifest.GraphEntry(_graph_member(0), _SOURCE if program.graph.sizes else None, contents.passes)
    if isinstance(program, ModelProgram):
        return manifest.ModelEntry(
            _MODEL, [tuple(op.type.shape for op in graph.inputs) for _, _, graph in stored], contents.passes
        )
    if isinstance(program, ModuleProgram):
        return _module_entry(program, stored, contents.passes)
    if not isinstance(program, FunctionProgram | SavedProgram):
        raise ArgumentError(f"cannot save {program.name}: a .motune file holds a function, a graph or a model")
    return manifest.FunctionEntry(
        program.name,
        _parameter_entries(program.parameters),
        [_signature_entry(program, capture, index) for index, (_, capture, _) in enumerate(stored)],
    )


def _parameter_entries(parameters: Parameters) -> list[manifest.ParameterEntry]:
    kinds = {kind: name for name, kind in manifest.PARAMETER_KINDS.items()}
    declared = parameters.declared.parameters.values()
    return [manifest.ParameterEntry(each.name, kinds[each.kind], each.default is not each.empty) for each in declared]


def _module_entry(program: ModuleProgram, stored: _Stored, passes: str) -> manifest.ModuleEntry:
    exports = [export_entry(export, _model_member(index)) for index, (_, export) in enumerate(program.exports)]
    families = [family for family, _ in program.exports]
    signatures = [(families.index(family), tuple(op.type.shape for op in graph.inputs)) for family, _, graph in stored]
    return manifest.ModuleEntry(program.name, _parameter_entries(program.parameters), exports, signatures, passes)


def _signature_entry(program: FunctionProgram | SavedProgram, trace: Capture, index: int) -> manifest.SignatureEntry:
    """Returns the manifest's entry for one trace of a function, whose graph is stored under `index`."""
    assert isinstance(trace, Trace)
    # The outline is the traced call's arguments, with a `Slot` in place of each input of the graph. The template,
    # below, is the return value, with a placeholder for each result of the graph.
    args, kwargs = trace.outline.args, trace.outline.kwargs
    leaves = program.parameters.leaves(args, kwargs).values()
    encoder = Encoder(program.name, [leaf for leaf in leaves if isinstance(leaf, Slot)])
    names = program.parameters.named(args, kwargs)
    return manifest.SignatureEntry(
        _graph_member(index),
        [encoder.encode(value, f"the argument {name}") for name, value in zip(names, args, strict=False)],
        {name: encoder.encode(value, f"the argument {name}") for name, value in kwargs.items()},
        encoder.encode(trace.template, "result"),
        tuple(map(_identity_entry, trace.identities)),
    )


def _identity_entry(identity: Identity) -> manifest.IdentityEntry:
    """Returns the entry for an `a is b` test that the traced function made. A constant `b` is saved as None."""
    other = identity.other if isinstance(identity.other, int) else None
    return manifest.IdentityEntry(identity.argument, other, identity.holds, identity.place)
