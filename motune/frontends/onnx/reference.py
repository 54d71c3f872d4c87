"""Checks motune's import of an ONNX model against an independent runtime, before the model is tuned.

The tuner measures errors against motune's interpreter. The interpreter runs the imported graph, so it cannot reveal a
mistake in the import itself. `driver/rivals.py` runs this check on the samples, the user's example inputs.
"""

from __future__ import annotations

import contextlib
import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from motune.errors import ArgumentError
from motune.frontends.onnx.agreement import disagreement, first_differing_node
from motune.frontends.onnx.model import Model
from motune.ir.control import Control
from motune.ir.graph import Graph
from motune.ir.types import Array

#: `onnx.reference` is used only if the graph's values have at most this many elements in total, since it computes some
#: operators element by element in Python.
_MAX_REFERENCE_ELEMENTS = 1 << 22

#: A runtime's `run` method, which takes the names of the wanted outputs and the inputs by name.
_Run = Callable[[Sequence[str], Mapping[str, Array]], Sequence[Any]]


class Reference:
    """Runs a model's file in another runtime, to check the import and to be timed against the tuned program.

    ONNX Runtime checks every sample that it is given. If it cannot run the model, `onnx.reference` checks the first
    sample, provided the model is small. `name` is the runtime in use, or "interpreter" if there is none.
    """

    def __init__(self, path: Path, model: Model, threads: int | None) -> None:
        self._path, self._model, self._threads = path, model, threads
        self.name: Literal["onnxruntime", "onnx.reference", "interpreter"] = "interpreter"
        self._run: _Run | None = None
        # Whether the runtime has been chosen. A model with 16-bit floats gets no runtime, since other runtimes round to
        # those types and motune does not.
        self._has_tried = bool(model.halves)

    def __call__(self, /, *args: Array, **kwargs: Array) -> Sequence[Any]:
        """Runs the model in the runtime that `check` has chosen. This is the call that is timed."""
        assert self._run
        return self._run(self._model.outputs, self._feed(args) | kwargs)

    def check(self, graph: Graph, inputs: Sequence[Array], computed: Sequence[Array]) -> None:
        """Raises `ArgumentError` if the runtime's outputs disagree with `computed`, the interpreter's outputs."""
        if (expected := self._outputs(graph, inputs)) is None or not disagreement(graph, inputs, computed, expected):
            return
        place = self._first_difference(inputs)
        raise ArgumentError(
            f"{place}: motune's import of the model disagrees with {self.name}, first at this node. One of the two is "
            "wrong, so please report it; meanwhile, cut out the rest with onnx.utils.extract_model"
        )

    def _outputs(self, graph: Graph, inputs: Sequence[Array]) -> list[Array] | None:
        """Returns the runtime's outputs, or None if this sample goes unchecked. The first call chooses the runtime."""
        if self._has_tried:
            return self._try(inputs) if self.name == "onnxruntime" else None
        self._has_tried = True
        names: list[Literal["onnxruntime", "onnx.reference"]] = []
        if importlib.util.find_spec("onnxruntime"):
            names.append("onnxruntime")
        # A loop or a branch counts as infinitely large.
        elements = sum(math.inf if isinstance(op.operator, Control) else op.type.size for op in graph.ops)
        if elements <= _MAX_REFERENCE_ELEMENTS:
            names.append("onnx.reference")
        # Each runtime in turn becomes the current runtime, until one succeeds.
        for self.name in names:
            self._run = None
            if (outputs := self._try(inputs)) is not None:
                return outputs
        self.name = "interpreter"
        return None

    def _try(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Runs the model in the current runtime, and returns its outputs, or None if that fails.

        A runtime may lack an operator, a type or an opset, and each has its own exception classes for that.
        """
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            self._run = self._run or self._open(str(self._path))
            return [*map(np.asarray, self._run(self._model.outputs, self._feed(inputs)))]
        return None

    def _open(self, model: str | onnx.ModelProto) -> Any:
        """Loads a model into the current runtime, and returns the function that runs it."""
        if self.name == "onnx.reference":
            from onnx.reference import ReferenceEvaluator

            return ReferenceEvaluator(onnx.load(model) if isinstance(model, str) else model).run
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # 0 threads means the default number, and severity 4 logs only fatal errors.
        options.intra_op_num_threads, options.log_severity_level = self._threads or 0, 4
        source = model if isinstance(model, str) else model.SerializeToString()
        return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"]).run

    def _feed(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """Returns the inputs by name, in their declared dtypes. There may be fewer inputs than the model declares."""
        return {port.name: np.asarray(x, port.dtype) for port, x in zip(self._model.inputs, inputs, strict=False)}

    def _first_difference(self, inputs: Sequence[Array]) -> str:
        """Returns the location of the first node at which the runtime and motune's import differ.

        Both are run again, with every intermediate value as an output.
        """
        model, proto = self._model, onnx.load(self._path)
        # The model's nodes may come from inlined functions, whose values have no name in the file.
        known = {name for node in proto.graph.node for name in node.output if name}
        names = [name for node in model.nodes for name in node.outputs if name in known]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in model.outputs)
        values = zip(names, self._open(proto)(names, self._feed(inputs)), strict=True)
        # An ONNX sequence is returned as a list, and is not compared.
        tensors = {name: np.asarray(x) for name, x in values if not isinstance(x, list)}
        first = first_differing_node(model, inputs, tensors) or model.nodes[-1]
        return f"{model.locate(first)} ({first})"
