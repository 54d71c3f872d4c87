"""Reads a `.onnx` file into a `Model`, the plain data from which graphs are imported.

`read_model` parses the file, inlines its local functions, and drops the nodes that no output needs. It then reports
everything unsupported in one error, validates what is left, and converts it from protobuf. A *port* is a declared input
or output of a graph, and an *obstacle* is an unsupported feature together with where it occurs.
"""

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

_REFETCH_ADVICE = "download or export it again"
#: The dtype that each supported ONNX element type is read as.
_TYPES = ELEMENT_TYPES | dict.fromkeys(HALF_TYPES, ELEMENT_TYPES[TensorProto.FLOAT])
#: The attributes that give a type to compute in.
_TYPE_ATTRIBUTES = ("to", "stash_type", "softmax_precision")

#: The model's opset version for each operator domain. The standard domain is "".
Opsets = Mapping[str, int]


def read_model(path: Path) -> Model:
    """Returns the model in a file. It raises `ArgumentError` if the file is unreadable, invalid or unsupported."""
    proto = _parse(path)
    graph = proto.graph
    # If a domain is listed twice, its first entry wins.
    opsets = {_domain(each.domain): each.version for each in reversed(proto.opset_import)}
    weights = {tensor.name for tensor in graph.initializer}
    ports = [port for port in graph.input if port.name not in weights]
    # Nodes are numbered from 1.
    scope = _live_scope(graph, itertools.count(1), path)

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
            halves=_half_types(scope),
        )
    except (ValidationError, TypeError, ValueError) as error:
        # The `TypeError` comes from a damaged string, which protobuf returns as bytes.
        raise ArgumentError(f"{path} is not a valid ONNX model ({_first_line(error)}); {_REFETCH_ADVICE}") from None


def _parse(path: Path) -> onnx.ModelProto:
    """Parses the file without its external weights, and inlines its local functions."""
    try:
        require_small_file(path, "save the model with its weights as external data")
        proto = onnx.load_model(path, "protobuf", load_external_data=False)
        # Protobuf accepts a file that is empty or cut off between two fields, so the essential fields are checked.
        if not (proto.graph.output and proto.opset_import):
            raise DecodeError
        require_few_nodes(proto, path)
        return inliner.inline_local_functions(proto) if proto.functions else proto
    except OSError as error:
        raise ArgumentError(f"{path}: cannot read the model: {error.strerror}") from None
    except (DecodeError, ValidationError, RuntimeError):
        raise ArgumentError(f"{path} is not a whole ONNX model; {_REFETCH_ADVICE}") from None


@dataclass(frozen=True)
class _Scope:
    """The live part of a graph or subgraph: the nodes and weights that its outputs depend on."""

    graph: onnx.GraphProto
    #: The live nodes, by their number, which is their position in the file.
    nodes: dict[int, onnx.NodeProto]
    #: The subgraphs of the live nodes, by the node's number and then by the attribute's name.
    bodies: dict[int, dict[str, _Scope]]
    weights: list[TensorProto]
    #: The names that the graph reads from enclosing graphs.
    free: set[str]

    def nested(self) -> Iterator[_Scope]:
        """Yields this scope, and all those nested in it."""
        yield self
        for bodies in self.bodies.values():
            for body in bodies.values():
                yield from body.nested()


def _live_scope(graph: onnx.GraphProto, numbers: Iterator[int], path: Path, depth: int = 0) -> _Scope:
    """Numbers a graph's nodes from `numbers`, and returns its live part. Subgraphs are handled recursively."""
    if depth > MAX_DEPTH:
        raise ArgumentError(f"{path}: its branches and loops nest more than {MAX_DEPTH} deep; flatten them")
    nodes = {next(numbers): node for node in graph.node}
    bodies = {
        number: {x.name: _live_scope(x.g, numbers, path, depth + 1) for x in node.attribute if x.type == x.GRAPH}
        for number, node in nodes.items()
    }
    # Walking backwards, a node is live if it defines a wanted name, and then the names that it reads are wanted too.
    wanted, needed = {port.name for port in graph.output}, []
    for number, node in reversed(nodes.items()):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input), *(body.free for body in bodies[number].values()))
            needed.append(number)
    nodes = {number: nodes[number] for number in reversed(needed)}
    weights = [tensor for tensor in graph.initializer if tensor.name in wanted]
    free = wanted.difference(_predefined_names(graph), *(node.output for node in nodes.values()))
    return _Scope(graph, nodes, {number: bodies[number] for number in nodes}, weights, free)


def _predefined_names(graph: onnx.GraphProto) -> list[str]:
    """Returns the names that a graph defines before its first node: those of its inputs and initialisers."""
    return [*(port.name for port in graph.input), *(tensor.name for tensor in graph.initializer)]


def _check(scope: _Scope, context: onnx.checker.C.CheckerContext, outer: ChainMap[str, None]) -> None:
    """Validates each node with ONNX's checker, and checks that each name is defined once, before it is used.

    Unlike `onnx.checker.check_model`, this needs no copy of the weights, and allows a shape to be undeclared. `outer`
    has the names that enclosing graphs define.
    """
    defined = outer.new_child(dict.fromkeys(_predefined_names(scope.graph)))
    for number, node in scope.nodes.items():
        # The checker is not told the model's folder, so it could not find the file of an external tensor.
        if not any(external_data_helper.uses_external_data(each.t) for each in node.attribute):
            onnx.checker.check_node(_without_subgraphs(node) if scope.bodies[number] else node, context)
        if missing := [name for name in node.input if name and name not in defined]:
            raise ValueError(f"node {number} reads {missing[0]!r}, which nothing before it defines")
        if repeated := [name for name in node.output if name and name in defined]:
            raise ValueError(f"node {number} defines {repeated[0]!r} again")
        for body in scope.bodies[number].values():
            _check(body, context, defined)
        defined.update(dict.fromkeys(filter(None, node.output)))
    if missing := [port.name for port in scope.graph.output if port.name not in defined]:
        raise ValueError(f"nothing defines the output {missing[0]!r}")


def _without_subgraphs(node: onnx.NodeProto) -> onnx.NodeProto:
    """Returns a copy of the node with empty subgraphs, since `check_node` cannot see the outer names they read."""
    empty = onnx.GraphProto(name="empty")
    attributes = [AttributeProto(name=x.name, type=x.type, g=empty) if x.type == x.GRAPH else x for x in node.attribute]
    return onnx.NodeProto(
        name=node.name, op_type=node.op_type, input=node.input, output=node.output, attribute=attributes
    )


# What cannot be imported


def _port_obstacles(graph: onnx.GraphProto, inputs: list[onnx.ValueInfoProto]) -> Iterator[support.Obstacle]:
    """Yields an obstacle for each input or output that is not a tensor of a supported element type."""
    for role, ports in (("input", inputs), ("output", [port for port in graph.output if port.HasField("type")])):
        for port in ports:
            if not port.type.HasField("tensor_type"):
                yield "a value that is not a tensor", f"{role} {port.name}"
            elif port.type.tensor_type.elem_type not in _TYPES:
                yield _type_name(port.type.tensor_type.elem_type), f"{role} {port.name}"


def _obstacles(scope: _Scope, opsets: Opsets, outer: ChainMap[str, int]) -> Iterator[support.Obstacle]:
    """Yields an obstacle for each unsupported operator, attribute or tensor type in a scope and its subgraphs.

    `outer` has the element types of the enclosing graphs' weights, by name.
    """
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
        # The element types that this node brings into the graph: those of the weights that it reads or that its
        # subgraphs return, of its tensor attributes, and of the target of a cast.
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
    """Returns what is unsupported about a node's operator, version or attributes, or None if nothing is."""
    domain, names = _domain(node.domain), [each.name for each in node.attribute]
    opset = opsets.get(domain, 0)
    if domain == support.ML_DOMAIN:
        return support.why_not_ml(node.op_type, opset, bool(_version(node, opset)), names)
    # No other domain is supported.
    if domain:
        return f"{domain}.{node.op_type}"
    return support.why_not(node.op_type, _version(node, opset), _version(node, support.OLDEST_OPSET), names)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _version(node: onnx.NodeProto, opset: int) -> int:
    """Returns the version of a node's operator in a model of this opset, or 0 if the opset lacks that operator.

    For an opset that is newer than the installed `onnx` package, the version is unknown, so this returns the opset
    itself, which is the newest that the version can be.
    """
    if opset > onnx.defs.onnx_opset_version():
        return opset
    key = node.op_type, opset, _domain(node.domain)
    return onnx.defs.get_schema(*key).since_version if onnx.defs.has(*key) else 0


def _type_name(number: int) -> str:
    known = number in TensorProto.DataType.values()
    return f"the type {TensorProto.DataType.Name(number).lower() if known else number}"


# Conversions from protobuf to the classes of `model.py`


def _port(port: onnx.ValueInfoProto) -> Port:
    """Converts a declared input. A dynamic axis gets its name in place of an extent, or "?" if it has no name."""
    declared = port.type.tensor_type
    extents = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in declared.shape.dim
    )
    shape = tuple(extents) if declared.HasField("shape") else None
    return Port(port.name, _TYPES[declared.elem_type], shape, HALF_TYPES.get(declared.elem_type, ""))


def _half_types(scope: _Scope) -> tuple[str, ...]:
    """Returns the names of the 16-bit float types that occur in the model's ports, attributes or weights."""
    types = {port.type.tensor_type.elem_type for port in (*scope.graph.input, *scope.graph.output)}
    for each in scope.nested():
        attributes = (x for node in each.nodes.values() for x in node.attribute)
        # An attribute either names a type by its number, or may hold a tensor of that type.
        types.update(x.i if x.name in _TYPE_ATTRIBUTES else x.t.data_type for x in attributes)
        types.update(tensor.data_type for tensor in each.weights)
    return tuple(name for number, name in HALF_TYPES.items() if number in types)


def _subgraph(scope: _Scope, opsets: Opsets, path: Path) -> Subgraph:
    """Converts the live part of a graph, and loads its weights."""
    # Old files list their weights among the inputs.
    stored = {tensor.name for tensor in scope.graph.initializer}
    return Subgraph(
        inputs=tuple(port.name for port in scope.graph.input if port.name not in stored),
        outputs=tuple(port.name for port in scope.graph.output),
        nodes=tuple(_node(number, node, scope.bodies[number], opsets, path) for number, node in scope.nodes.items()),
        weights={tensor.name: _constant(tensor, path) for tensor in scope.weights},
    )


def _node(number: int, node: onnx.NodeProto, bodies: dict[str, _Scope], opsets: Opsets, path: Path) -> Node:
    """Converts a node, with its attributes as Python values. A cast to a 16-bit float becomes one to float32."""
    plain = (each for each in node.attribute if each.name not in bodies)
    attributes = {each.name: _attribute(onnx.helper.get_attribute_value(each), path) for each in plain}
    attributes |= {name: _subgraph(body, opsets, path) for name, body in bodies.items()}
    # A cast to a 16-bit float only marks where a runtime saves memory. Rounding there would add noise to the tuner's
    # measurements: a tiny change upstream can move a value to the next 16-bit float, and the tuner would count that
    # whole jump as an error of the reduced precision that it is trying.
    halved = (each.name for each in node.attribute if each.name in _TYPE_ATTRIBUTES and each.i in HALF_TYPES)
    attributes |= dict.fromkeys(halved, TensorProto.FLOAT)
    if node.domain == support.ML_DOMAIN:
        # Lists of floats are such a node's weights. As constants they are saved as arrays, and shared between graphs.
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
    """Loads a tensor, from an external file if need be, as a constant. A 16-bit float is widened to float32."""
    try:
        array = numpy_helper.to_array(tensor, str(path.parent))
    except (ValidationError, OSError, ValueError) as error:
        if not external_data_helper.uses_external_data(tensor):
            raise
        raise ArgumentError(
            f"{path}: cannot read the external weight {tensor.name!r} ({_first_line(error)}); "
            "its file must be whole, inside the model's folder, and not a link"
        ) from None
    # "A" asks for aligned memory.
    return Constant(np.require(array, _TYPES[tensor.data_type], "A"), tensor.name)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")
