"""An ONNX model as plain data. It pickles, and needs neither protobuf nor the `onnx` package."""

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
#: These are read as float32, which holds each of their values. Nothing is rounded to them again.
HALF_TYPES = {10: "float16", 16: "bfloat16"}


@dataclass(frozen=True)
class Port:
    """An input, as the model declares it."""

    name: str
    dtype: DType
    #: A dynamic axis has a name in place of its extent. None leaves even the rank open.
    shape: tuple[int | str, ...] | None
    #: The half type that the file declares, if any. `dtype` is float32 then, and the input may be of either.
    half: str = ""

    def widened(self, array: Array) -> Array:
        """It goes by the name of the dtype, since bfloat16 is not NumPy's own."""
        return array.astype(self.dtype) if self.half and array.dtype.name == self.half else array

    def takes(self, dtype: DType, shape: Shape) -> bool:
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
    #: Its place in the file, from 1. Subgraphs' nodes follow the main graph's. Names are optional, and may repeat.
    number: int
    name: str
    operator: str
    #: The opset in which the operator last changed, as of the model's.
    version: int
    #: An optional one that is left out is "".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Numbers, strings, tuples of them, a `Constant` for a tensor, and a `Subgraph` for a graph.
    attributes: Mapping[str, Any]

    def __str__(self) -> str:
        return f"{self.operator} {self.name}".strip()


@dataclass(frozen=True)
class Subgraph:
    """A branch or a loop's body. A name that it does not define is that of a value in a graph around it."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    weights: Mapping[str, Constant]


@dataclass(frozen=True)
class Model:
    name: str
    file: str
    inputs: tuple[Port, ...]
    outputs: tuple[str, ...]
    #: In order of execution.
    nodes: tuple[Node, ...]
    #: Every graph of the model has these very operators, which is how its graphs share packed weights.
    weights: Mapping[str, Constant]
    #: The half types that the file has anywhere. A runtime that rounds to them agrees with motune only that closely.
    halves: tuple[str, ...] = ()

    @property
    def stored_bytes(self) -> int:
        """Of the weights, and of the tensors that are attributes, in subgraphs too."""
        return sum(unbroadcast(each.value).nbytes for each in _tensors(self.nodes, self.weights))

    def locate(self, node: Node) -> Location:
        return Location(self.file, node.number, str(node))


def _tensors(nodes: Iterable[Node], weights: Mapping[str, Constant]) -> Iterator[Constant]:
    yield from weights.values()
    for node in nodes:
        for value in node.attributes.values():
            if isinstance(value, Constant):
                yield value
            elif isinstance(value, Subgraph):
                yield from _tensors(value.nodes, value.weights)
