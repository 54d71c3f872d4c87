"""Finds where a module and the import of its export first differ, once their outputs are known to.

The fault is in one of two steps. The exporter's FX graph may not be the module, as when that keeps state in Python. Or
the ONNX model, as motune imports it, may not be the FX graph. The model's values are named after the FX nodes, so the
second step is compared node by node. The module can be watched only where it calls its submodules.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from motune.frontends.onnx.agreement import differ, first_differing_node
from motune.frontends.onnx.model import Model, Node
from motune.ir.types import Array


def first_difference(
    module: Any, run: Callable[[], object], program: Any, model: Model, inputs: Sequence[Array]
) -> str | None:
    """The place, as a phrase. `run` calls the module on `inputs`, and `program` and `model` are its export."""
    values = _fx_values(program, inputs)
    if node := first_differing_node(model, inputs, values):
        return _described(node)
    if (path := _first_stray_module(module, run, values)) is None:
        return None
    own = [node for node in model.nodes if node.name == path]
    place = f"the code of {path}" if path else "its own forward"
    return f"{place}, which ends with {_described(own[-1])}" if own else place


def _described(node: Node) -> str:
    return f"node {node.number} ({node})"


def _fx_values(program: Any, inputs: Sequence[Array]) -> dict[str, Array]:
    """PyTorch's value for each tensor of the exported program, by the name of its node."""
    interpreter = torch.fx.Interpreter(program.module(), garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run([torch.from_numpy(np.array(x)) for x in inputs])
    return {node.name: x.numpy(force=True) for node, x in interpreter.env.items() if _is_comparable(x)}


def _first_stray_module(module: Any, run: Callable[[], object], values: Mapping[str, Array]) -> str | None:
    """The path of the module whose own code is the first to pass on a tensor that is none of `values`."""
    running, strays = list[str](), list[str]()

    def compare(nest: object) -> None:
        for tensor in filter(_is_comparable, pytree.tree_leaves(nest) if running and not strays else ()):
            array = tensor.numpy(force=True)
            if all(differ(each, array) for each in values.values()):
                strays.append(running[-1])

    def enter(path: str, _: object, args: object, kwargs: object) -> None:
        compare((args, kwargs))
        running.append(path)

    def leave(_: object, args: object, result: object) -> None:
        compare(result)
        running.pop()

    with contextlib.ExitStack() as hooks:
        for path, each in module.named_modules():
            hooks.enter_context(each.register_forward_pre_hook(functools.partial(enter, path), with_kwargs=True))
            hooks.enter_context(each.register_forward_hook(leave))
        run()
    return strays[0] if strays else None


def _is_comparable(value: Any) -> bool:
    """ONNX holds a complex tensor as pairs, and NumPy has no bfloat16."""
    return isinstance(value, torch.Tensor) and not value.is_complex() and value.dtype != torch.bfloat16
