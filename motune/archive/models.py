"""An ONNX model as JSON and arrays. With it, a loaded program takes new shapes, and needs no `onnx` package."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import asdict

from motune.archive.container import Reader, Writer
from motune.archive.manifest import Record
from motune.frontends.onnx import support
from motune.frontends.onnx.model import Model, Node, Port
from motune.ir.ops import Constant
from motune.ir.types import DTYPE_NAMES, DTYPES


class ArrayEntry(Record, frozen=True):
    member: str
    shape: tuple[int, ...]


class PortEntry(Record, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...] | None


class NodeEntry(Record, frozen=True):
    number: int
    name: str
    operator: str
    version: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, int | float | str | tuple[int | float, ...] | ArrayEntry]


class ModelFile(Record, frozen=True):
    name: str
    file: str
    inputs: list[PortEntry]
    outputs: tuple[str, ...]
    nodes: list[NodeEntry]
    weights: dict[str, ArrayEntry]


def write_model(archive: Writer, member: str, model: Model) -> None:
    def spell(value: Any) -> Any:
        if isinstance(value, Constant):
            return ArrayEntry(archive.add_array(value.value), value.value.shape)
        return value

    nodes = [
        vars(x) | {"attributes": {name: spell(value) for name, value in x.attributes.items()}} for x in model.nodes
    ]
    inputs = [vars(port) | {"dtype": DTYPE_NAMES[port.dtype]} for port in model.inputs]
    weights = {name: spell(weight) for name, weight in model.weights.items()}
    described = vars(model) | {"inputs": inputs, "nodes": nodes, "weights": weights}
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
        return replace(Node(**asdict(entry)), attributes=attributes)

    described = msgspec.convert(json.loads(archive.member(member)), ModelFile)
    inputs = tuple(Port(port.name, DTYPES[port.dtype], port.shape) for port in described.inputs)
    weights = {name: restore(weight, name) for name, weight in described.weights.items()}
    return Model(described.name, described.file, inputs, described.outputs, tuple(map(node, described.nodes)), weights)
