"""Converts the exports of a PyTorch module to and from their entries in the manifest of a `.motune` file.

An *export* is the module converted to an ONNX model, with the nesting of its arguments and results, and the conditions
on input dimensions under which the model is valid. `models.py` stores the model itself. Loading needs no PyTorch.
"""

from __future__ import annotations

from motune.archive.container import Reader
from motune.archive.manifest import ExportEntry
from motune.archive.models import read_model
from motune.archive.values import Decoder, Encoder
from motune.frontends.nesting import leaves
from motune.frontends.torch.export import Export, dimension_name
from motune.ir.graph import Builder
from motune.ir.sizes import Condition, names_in, parse_size


def export_entry(export: Export, member: str) -> ExportEntry:
    """Returns the manifest's entry for an export. The caller must write its model to the zip member `member`."""
    # Each tensor appears as `...`, so the encoder needs no list of graph inputs.
    encode = Encoder(export.model.name, ()).encode
    nests = encode(export.args, "args"), encode(dict(export.kwargs), "kwargs"), encode(export.returns, "result")
    return ExportEntry(member, *nests, [(str(each.size), each.relation) for each in export.conditions])  # type: ignore[misc]


def read_export(archive: Reader, entry: ExportEntry) -> Export:
    """Reads an export and its model, and checks that its arguments, results and conditions fit that model."""
    model = read_model(archive, entry.model)
    # The decoder gets an empty graph, since these values refer to no graph's inputs or results.
    args, kwargs, returns = map(
        Decoder(Builder(model.name).finish(())).decode, (entry.args, entry.kwargs, entry.returns)
    )
    # There must be one `...` for each input of the model in the arguments, and one for each output in the results.
    for nest, ports in (((args, kwargs), model.inputs), (returns, model.outputs)):
        if sum(leaf is ... for leaf in leaves(nest).values()) != len(ports):
            raise ValueError(f"the arguments and results are not the ports of {entry.model!r}")
    conditions = tuple(Condition(parse_size(size), relation) for size, relation in entry.conditions)
    dimensions = sum(len(port.shape or ()) for port in model.inputs)
    # A condition may mention only `d0`, `d1` and so on, which are the axes of all the inputs in order.
    if not {*names_in(conditions)} <= {*map(dimension_name, range(dimensions))}:
        raise ValueError(f"a condition names no dimension of {entry.model!r}")
    return Export(model, args, kwargs, returns, conditions)
