"""An ONNX model as JSON and arrays. With it, a loaded program takes new shapes, and needs no `onnx` package."""

from __future__ import annotations

import json
from typing import Any

import msgspec
import numpy as np

from motune.archive.container import Reader, Writer
from motune.archive.manifest import ArrayEntry, ModelFile, NodeEntry, PortEntry
from motune.frontends.onnx import support
from motune.frontends.onnx.model import Model, Node, Port
from motune.ir.ops.core import Constant
from motune.ir.types import DTYPE_NAMES, DTYPES


def write_model(archive: Writer, member: str, model: Model) -> None:
    def spell(value: Any) -> Any:
        if isinstance(value, Constant):
            return ArrayEntry(archive.add_array(value.value), value.value.shape)
        return value

    def node_entry(node: Node) -> NodeEntry:
        attributes = {name: spell(value) for name, value in node.attributes.items()}
        return NodeEntry(node.number, node.name, node.operator, node.version, node.inputs, node.outputs, attributes)

    described = ModelFile(
        name=model.name,
        file=model.file,
        inputs=[PortEntry(port.name, DTYPE_NAMES[port.dtype], port.shape) for port in model.inputs],
        outputs=model.outputs,
        nodes=list(map(node_entry, model.nodes)),
        weights={name: spell(weight) for name, weight in model.weights.items()},
    )
    archive.add_text(member, json.dumps(msgspec.to_builtins(described)))


def read_model(archive: Reader, member: str) -> Model:
    def restore(value: Any, name: str = "") -> Any:
        if isinstance(value, ArrayEntry):
            return Constant(np.broadcast_to(archive.array(value.member), value.shape), name)
        return value

    def node(entry: NodeEntry) -> Node:
        if cause := support.why_not(entry.operator, entry.version, 1, entry.attributes):
            raise ValueError(f"this motune does not support {cause}")
        attributes = {name: restore(value) for name, value in entry.attributes.items()}
        return Node(entry.number, entry.name, entry.operator, entry.version, entry.inputs, entry.outputs, attributes)

    described = msgspec.convert(json.loads(archive.member(member)), ModelFile)
    return Model(
        name=described.name,
        file=described.file,
        inputs=tuple(Port(port.name, DTYPES[port.dtype], port.shape) for port in described.inputs),
        outputs=described.outputs,
        nodes=tuple(map(node, described.nodes)),
        weights={name: restore(weight, name) for name, weight in described.weights.items()},
    )
