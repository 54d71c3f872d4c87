"""Writes an ONNX model into a `.motune` file, as JSON and arrays, and reads it back.

The records here are the schema of that JSON, and mirror the classes in `frontends/onnx/model.py`. Because the file
holds the model and not only its graphs, a loaded program can take new input shapes, without the `onnx` package.
"""

from __future__ import annotations

import json
from typing import Any, Literal

import msgspec
import numpy as np

from motune.archive.container import Reader, Writer
from motune.archive.manifest import Record
from motune.frontends.nesting import MAX_DEPTH
from motune.frontends.onnx import support
from motune.frontends.onnx.model import Model, Node, Port, Subgraph
from motune.ir.ops import Constant
from motune.ir.types import DTYPE_NAMES, DTYPES

Half = Literal["float16", "bfloat16"]


class ArrayEntry(Record, frozen=True):
    """A tensor: the zip member that holds its elements, and the shape to broadcast them to."""

    member: str
    shape: tuple[int, ...]


class PortEntry(Record, frozen=True):
    """An input of the model. A string in `shape` is a dynamic axis, and `half` is its declared 16-bit type, if any."""

    name: str
    dtype: str
    shape: tuple[int | str, ...] | None
    half: Literal["", Half] = ""


class NodeEntry(Record, frozen=True):
    """One ONNX node. `number` is its position in the original file, and `version` is its operator's opset version."""

    number: int
    name: str
    operator: str
    version: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, int | float | str | tuple[int | float | str, ...] | ArrayEntry]
    #: The attributes that are subgraphs.
    graphs: dict[str, GraphEntry] = msgspec.field(default_factory=dict)


class GraphEntry(Record, frozen=True):
    """A subgraph: a branch of an `If`, or the body of a loop."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: list[NodeEntry]
    weights: dict[str, ArrayEntry]


class ModelFile(Record, frozen=True):
    """The whole model. `file` names the original `.onnx` file, and `halves` lists the 16-bit float types in it."""

    name: str
    file: str
    inputs: list[PortEntry]
    outputs: tuple[str, ...]
    nodes: list[NodeEntry]
    weights: dict[str, ArrayEntry]
    halves: tuple[Half, ...] = ()


def _without_empty_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Drops the optional keys that are empty, so that releases from before those keys can still read the file."""
    return {key: x for key, x in record.items() if x or key not in ("graphs", "half", "halves")}


def write_model(archive: Writer, member: str, model: Model) -> None:
    """Writes the model as the JSON member `member`, and each of its tensors as an array member."""

    def stored(value: Any) -> Any:
        if isinstance(value, Constant):
            return ArrayEntry(archive.add_array(value.value), value.value.shape)
        return value

    def node(x: Node) -> dict[str, Any]:
        graphs = {name: graph(value) for name, value in x.attributes.items() if isinstance(value, Subgraph)}
        attributes = {name: stored(value) for name, value in x.attributes.items() if name not in graphs}
        return _without_empty_keys(vars(x) | {"attributes": attributes, "graphs": graphs})

    def graph(x: Model | Subgraph) -> dict[str, Any]:
        nodes = [*map(node, x.nodes)]
        return vars(x) | {"nodes": nodes, "weights": {name: stored(weight) for name, weight in x.weights.items()}}

    inputs = [_without_empty_keys(vars(port) | {"dtype": DTYPE_NAMES[port.dtype]}) for port in model.inputs]
    described = _without_empty_keys(graph(model) | {"inputs": inputs})
    archive.add_text(member, json.dumps(msgspec.to_builtins(described)))


def read_model(archive: Reader, member: str) -> Model:
    """Reads the model in `member`. Raises `ValueError` for an unsupported operator, or subgraphs that nest too deep."""

    def restore(value: Any, name: str = "") -> Any:
        if isinstance(value, ArrayEntry):
            return Constant(np.broadcast_to(archive.array(value.member), value.shape), name)
        return value

    def node(entry: NodeEntry, depth: int) -> Node:
        # The 1 is the oldest operator version to accept, so that no node is refused for being too old.
        if cause := support.why_not(entry.operator, entry.version, 1, [*entry.attributes, *entry.graphs]):
            raise ValueError(f"this motune does not support {cause}")
        if entry.graphs and depth == MAX_DEPTH:
            raise ValueError(f"its branches and loops nest more than {MAX_DEPTH} deep")
        attributes = {name: restore(value) for name, value in entry.attributes.items()}
        for name, body in entry.graphs.items():
            attributes[name] = Subgraph(body.inputs, body.outputs, *contents(body, depth + 1))
        return Node(entry.number, entry.name, entry.operator, entry.version, entry.inputs, entry.outputs, attributes)

    def contents(graph: ModelFile | GraphEntry, depth: int) -> tuple[tuple[Node, ...], dict[str, Constant]]:
        weights = {name: restore(weight, name) for name, weight in graph.weights.items()}
        return tuple(node(entry, depth) for entry in graph.nodes), weights

    described = msgspec.convert(json.loads(archive.member(member)), ModelFile)
    inputs = tuple(Port(port.name, DTYPES[port.dtype], port.shape, port.half) for port in described.inputs)
    nodes, weights = contents(described, 0)
    return Model(described.name, described.file, inputs, described.outputs, nodes, weights, described.halves)
