"""The dataclasses that hold an ONNX model as plain data, independent of the shapes of its inputs.

`reading.py` builds a `Model` from a file, and `importer.py` converts it to IR graphs. A `Model` pickles, and needs
neither protobuf nor the `onnx` package.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from motune.ir.arrays import unbroadcast
from motune.ir.graph import Location
from motune.ir.ops import Constant
from motune.ir.types import DTYPE_NAMES, DTYPES, Array, DType, Shape

#: The element types that the IR has, by their numbers in `onnx.TensorProto`.
_IDS = {1: "f32", 2: "u8", 3: "i8", 4: "u16", 5: "i16", 6: "i32", 7: "i64", 9: "bool", 11: "f64", 12: "u32", 13: "u64"}
ELEMENT_TYPES = {number: DTYPES[name] for number, name in _IDS.items()}
#: The 16-bit float types. They are read as float32, which holds all their values, and nothing is rounded back to them.
HALF_TYPES = {10: "float16", 16: "bfloat16"}


@dataclass(frozen=True)
class Port:
    """An input, as the model declares it."""

    name: str
    dtype: DType
    #: A dynamic axis has a name in place of its extent. None means that not even the rank is declared.
    shape: tuple[int | str, ...] | None
    #: The 16-bit float type that the file declares, such as "float16", or else "". With such a type, `dtype` is
    #: float32, and the caller may pass either type.
    half: str = ""

    def widened(self, array: Array) -> Array:
        """Returns the array as float32 if it has the port's half type, and otherwise unchanged.

        Dtypes are compared by name, since NumPy has no bfloat16 of its own.
        """
        return array.astype(self.dtype) if self.half and array.dtype.name == self.half else array

    def takes(self, dtype: DType, shape: Shape) -> bool:
        """Returns whether an array of this dtype and shape matches the declaration."""
        if dtype != self.dtype:
            return False
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(isinstance(ours, str) or ours == n for ours, n in zip(self.shape, shape, strict=True))
        )

    def __str__(self) -> str:
        return f"{DTYPE_NAMES[self.dtype]}[{'...' if self.shape is None else ','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Node:
    """One use of an ONNX operator. Its inputs and outputs are the names of values."""

    #: The node's position in the file, from 1, with subgraphs' nodes after the main graph's. This number identifies
    #: the node, since names are optional and may repeat.
    number: int
    name: str
    operator: str
    #: The operator's version: the latest opset in which its definition changed, up to the opset of the model.
    version: int
    #: An optional input or output that is left out has the name "".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Numbers, strings, tuples of them, a `Constant` for a tensor, and a `Subgraph` for a graph.
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.operator} {self.name}".strip()


@dataclass(frozen=True)
class Subgraph:
    """A branch of an `If`, or the body of a loop. A name that it does not define refers to an enclosing graph."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    weights: Mapping[str, Constant]


@dataclass(frozen=True)
class Model:
    """A whole model: its declared inputs, the names of its outputs, its nodes and its weights."""

    name: str
    file: str
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    #: The main graph's nodes, in order of execution.
    nodes: tuple[Node, ...]
    #: The initialisers, by name. Every graph imported from the model uses these same `Constant` objects. So the graphs
    #: also share each weight's packed copy, the rearranged form that the matrix kernels read.
    weights: Mapping[str, Constant]
    #: The names of the 16-bit float types that occur in the file. Other runtimes round to these types and motune does
    #: not, so their outputs cannot be compared closely.
    halves: tuple[str, ...] = ()

    @property
    def stored_bytes(self) -> int:
        """The total size of the weights and of tensor attributes, including those in subgraphs."""
        # A broadcast array counts only with the elements that it stores.
        return sum(unbroadcast(each.value).nbytes for each in _tensors(self.nodes, self.weights))

    def locate(self, node: Node) -> Location:
        """Returns a node's source location, in which its number serves as the line."""
        return Location(self.file, node.number, str(node))


def _tensors(nodes: Iterable[Node], weights: Mapping[str, Constant]) -> Iterator[Constant]:
    """Yields the weights and the nodes' tensor attributes, and recursively those of subgraphs."""
    yield from weights.values()
    for node in nodes:
        for value in node.attributes.values():
            if isinstance(value, Constant):
                yield value
            elif isinstance(value, Subgraph):
                yield from _tensors(value.nodes, value.weights)
