"""Reads a `.onnx` file into a `Model`."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, external_data_helper, inliner, numpy_helper
from onnx.checker import ValidationError

from motune.errors import ArgumentError
from motune.frontends.nesting import MAX_DEPTH
from motune.frontends.onnx import support
from motune.frontends.onnx.inlining import require_few_nodes
from motune.frontends.onnx.model import ELEMENT_TYPES, HALF_TYPES, Model, Node, Port, Subgraph
from motune.ir.limits import require_small_file
from motune.ir.ops import Constant

_AGAIN = "download or export it again"
_TYPES = ELEMENT_TYPES | dict.fromkeys(HALF_TYPES, ELEMENT_TYPES[TensorProto.FLOAT])
#: The attributes that give a type to compute in.
_TYPE_ATTRIBUTES = ("to", "stash_type", "softmax_precision")

#: By domain. The standard one is "".
Opsets = Mapping[str, int]


def read_model(path: Path) -> Model:
    proto = _parse(path)
    graph = proto.graph
    opsets = {_domain(each.domain): each.version for each in reversed(proto.opset_import)}
    weights = {tensor.name for tensor in graph.initializer}
    ports = [port for port in graph.input if port.name not in weights]
    scope = _needed(graph, itertools.count(1), path)

    try:
        support.require_float(path.name, [node.op_type for each in scope.nested() for node in each.nodes.values()])
        obstacles = [*_port_obstacles(graph, ports), *_obstacles(scope, opsets, ChainMap())]
        support.require_none(path.name, obstacles)
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = proto.ir_version, opsets | {"ai.onnx": opsets.get("", 0)}
        _check(scope, context, ChainMap())
        main = _subgraph(scope, opsets, path)
        return Model(
            name=path.stem,
            file=path.name,
            inputs=tuple(map(_port, ports)),
            outputs=main.outputs,
            nodes=main.nodes,
            weights=main.weights,
            halves=_halves(scope),
        )
    except (ValidationError, TypeError, ValueError) as error:
        # Protobuf hands over a damaged string as bytes.
        raise ArgumentError(f"{path} is not a valid ONNX model ({_first_line(error)}); {_AGAIN}") from None


def _parse(path: Path) -> onnx.ModelProto:
    try:
        require_small_file(path, "save the model with its weights as external data")
        proto = onnx.load_model(path, "protobuf", load_external_data=False)
        # Any prefix of a message that ends between two fields parses, the empty one included.
        if not (proto.graph.output and proto.opset_import):
            raise DecodeError
        require_few_nodes(proto, path)
        return inliner.inline_local_functions(proto) if proto.functions else proto
    except OSError as error:
        raise ArgumentError(f"{path}: cannot read the model: {error.strerror}") from None
    except (DecodeError, ValidationError, RuntimeError):
        raise ArgumentError(f"{path} is not a whole ONNX model; {_AGAIN}") from None


@dataclass(frozen=True)
class _Scope:
    """The part of a graph that its outputs depend on."""

    graph: onnx.GraphProto
    #: By number.
    nodes: dict[int, onnx.NodeProto]
    #: The subgraphs of those nodes, by number and attribute.
    bodies: dict[int, dict[str, _Scope]]
    weights: list[TensorProto]
    #: The names that it reads from the graphs around it.
    free: set[str]

    def nested(self) -> Iterator[_Scope]:
        yield self
        for bodies in self.bodies.values():
            for body in bodies.values():
                yield from body.nested()


def _needed(graph: onnx.GraphProto, numbers: Iterator[int], path: Path, depth: int = 0) -> _Scope:
    if depth > MAX_DEPTH:
        raise ArgumentError(f"{path}: its branches and loops nest more than {MAX_DEPTH} deep; flatten them")
    nodes = {next(numbers): node for node in graph.node}
    bodies = {
        number: {x.name: _needed(x.g, numbers, path, depth + 1) for x in node.attribute if x.type == x.GRAPH}
        for number, node in nodes.items()
    }
    wanted, needed = {port.name for port in graph.output}, []
    for number, node in reversed(nodes.items()):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input), *(body.free for body in bodies[number].values()))
            needed.append(number)
    nodes = {number: nodes[number] for number in reversed(needed)}
    weights = [tensor for tensor in graph.initializer if tensor.name in wanted]
    free = wanted.difference(_given(graph), *(node.output for node in nodes.values()))
    return _Scope(graph, nodes, {number: bodies[number] for number in nodes}, weights, free)


def _given(graph: onnx.GraphProto) -> list[str]:
    return [*(port.name for port in graph.input), *(tensor.name for tensor in graph.initializer)]


def _check(scope: _Scope, context: onnx.checker.C.CheckerContext, outer: ChainMap[str, None]) -> None:
    """Unlike `onnx.checker.check_model`, it needs no copy of the weights and lets a shape go undeclared."""
    defined = outer.new_child(dict.fromkeys(_given(scope.graph)))
    for number, node in scope.nodes.items():
        if not any(external_data_helper.uses_external_data(each.t) for each in node.attribute):
            onnx.checker.check_node(_hollow(node) if scope.bodies[number] else node, context)
        if missing := [name for name in node.input if name and name not in defined]:
            raise ValueError(f"node {number} reads {missing[0]!r}, which nothing before it defines")
        if repeated := [name for name in node.output if name and name in defined]:
            raise ValueError(f"node {number} defines {repeated[0]!r} again")
        for body in scope.bodies[number].values():
            _check(body, context, defined)
        defined.update(dict.fromkeys(filter(None, node.output)))
    if missing := [port.name for port in scope.graph.output if port.name not in defined]:
        raise ValueError(f"nothing defines the output {missing[0]!r}")


def _hollow(node: onnx.NodeProto) -> onnx.NodeProto:
    """The node with its subgraphs emptied, since the checker of one node does not know the names around it."""
    empty = onnx.GraphProto(name="empty")
    attributes = [AttributeProto(name=x.name, type=x.type, g=empty) if x.type == x.GRAPH else x for x in node.attribute]
    return onnx.NodeProto(
        name=node.name, op_type=node.op_type, input=node.input, output=node.output, attribute=attributes
    )


# What cannot be imported


def _port_obstacles(graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto]) -> Iterator[support.Obstacle]:
    for role, ports in (("input", inputs), ("output", [port for port in graph.output if port.HasField("type")])):
        for port in ports:
            if not port.type.HasField("tensor_type"):
                yield "a value that is not a tensor", f"{role} {port.name}"
            elif port.type.tensor_type.elem_type not in _TYPES:
                yield _type_name(port.type.tensor_type.elem_type), f"{role} {port.name}"


def _obstacles(scope: _Scope, opsets: Opsets, outer: ChainMap[str, int]) -> Iterator[support.Obstacle]:
    for sparse in scope.graph.sparse_initializer:
        yield "a sparse tensor", f"weight {sparse.values.name}"
    stored = outer.new_child({tensor.name: tensor.data_type for tensor in scope.weights})
    for number, node in scope.nodes.items():
        bodies = scope.bodies[number].values()
        place = f"node {number} {node.name}".strip()
        if cause := _why_not(node, opsets):
            yield cause, place
        if _domain(node.domain) not in ("", support.ML_DOMAIN):
            continue
        types = [stored[name] for name in node.input if name in stored]
        for body in bodies:
            own = stored.new_child({tensor.name: tensor.data_type for tensor in body.weights})
            types += [own[port.name] for port in body.graph.output if port.name in own]
        types += [each.t.data_type for each in node.attribute if each.type == AttributeProto.TENSOR]
        types += [each.i for each in node.attribute if each.name == "to"]
        yield from ((_type_name(each), place) for each in dict.fromkeys(types) if each not in _TYPES)
        for body in bodies:
            yield from _obstacles(body, opsets, stored)


def _why_not(node: onnx.NodeProto, opsets: Opsets) -> str | None:
    domain, names = _domain(node.domain), [each.name for each in node.attribute]
    opset = opsets.get(domain, 0)
    if domain == support.ML_DOMAIN:
        return support.why_not_ml(node.op_type, opset, bool(_version(node, opset)), names)
    if domain:
        return f"{domain}.{node.op_type}"
    return support.why_not(node.op_type, _version(node, opset), _version(node, support.OLDEST_OPSET), names)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _version(node: onnx.NodeProto, opset: int) -> int:
    """The opset that defines a node's operator for a model of this one, or 0 if there is none."""
    if opset > onnx.defs.onnx_opset_version():
        return opset
    key = node.op_type, opset, _domain(node.domain)
    return onnx.defs.get_schema(*key).since_version if onnx.defs.has(*key) else 0


def _type_name(number: int) -> str:
    known = number in TensorProto.DataType.values()
    return f"the type {TensorProto.DataType.Name(number).lower() if known else number}"


# Conversions


def _port(port: onnx.ValueInfoProto) -> Port:
    declared = port.type.tensor_type
    extents = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in declared.shape.dim
    )
    shape = tuple(extents) if declared.HasField("shape") else None
    return Port(port.name, _TYPES[declared.elem_type], shape, HALF_TYPES.get(declared.elem_type, ""))


def _halves(scope: _Scope) -> tuple[str, ...]:
    types = {port.type.tensor_type.elem_type for port in (*scope.graph.input, *scope.graph.output)}
    for each in scope.nested():
        attributes = (x for node in each.nodes.values() for x in node.attribute)
        types.update(x.i if x.name in _TYPE_ATTRIBUTES else x.t.data_type for x in attributes)
        types.update(tensor.data_type for tensor in each.weights)
    return tuple(name for number, name in HALF_TYPES.items() if number in types)


def _subgraph(scope: _Scope, opsets: Opsets, path: Path) -> Subgraph:
    # Old files list their weights among the inputs.
    stored = {tensor.name for tensor in scope.graph.initializer}
    return Subgraph(
        inputs=tuple(port.name for port in scope.graph.input if port.name not in stored),
        outputs=tuple(port.name for port in scope.graph.output),
        nodes=tuple(_node(number, node, scope.bodies[number], opsets, path) for number, node in scope.nodes.items()),
        weights={tensor.name: _constant(tensor, path) for tensor in scope.weights},
    )


def _node(number: int, node: onnx.NodeProto, bodies: dict[str, _Scope], opsets: Opsets, path: Path) -> Node:
    plain = (each for each in node.attribute if each.name not in bodies)
    attributes = {each.name: _attribute(onnx.helper.get_attribute_value(each), path) for each in plain}
    attributes |= {name: _subgraph(body, opsets, path) for name, body in bodies.items()}
    # A cast to a half type marks where a runtime saves memory. Rounding there would only add noise, and the tuner
    # would take each rounding that flips for an error of its own.
    halved = (each.name for each in node.attribute if each.name in _TYPE_ATTRIBUTES and each.i in HALF_TYPES)
    attributes |= dict.fromkeys(halved, TensorProto.FLOAT)
    if node.domain == support.ML_DOMAIN:
        # These are its weights. As tensors they are saved as arrays, and the model's graphs share them.
        floats = (each for each in node.attribute if each.type == each.FLOATS)
        attributes |= {each.name: Constant(np.array(each.floats, np.float32), each.name) for each in floats}
    version = _version(node, opsets[_domain(node.domain)])
    return Node(number, node.name, node.op_type, version, tuple(node.input), tuple(node.output), attributes)


def _attribute(value: Any, path: Path) -> Any:
    if isinstance(value, list):
        return tuple(_attribute(each, path) for each in value)
    if isinstance(value, TensorProto):
        return _constant(value, path)
    return value.decode() if isinstance(value, bytes) else value


def _constant(tensor: TensorProto, path: Path) -> Constant:
    try:
        array = numpy_helper.to_array(tensor, str(path.parent))
    except (ValidationError, OSError, ValueError) as error:
        if not external_data_helper.uses_external_data(tensor):
            raise
        raise ArgumentError(
            f"{path}: cannot read the external weight {tensor.name!r} ({_first_line(error)}); "
            "its file must be whole, inside the model's folder, and not a link"
        ) from None
    return Constant(np.require(array, _TYPES[tensor.data_type], "A"), tensor.name)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
