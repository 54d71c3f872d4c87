"""Finds where a PyTorch module and motune's import of its ONNX export first differ, for the error message.

It runs once their outputs are known to differ. An export has two steps, and either may be at fault. First PyTorch
traces the module into an FX graph, its own graph form. The trace may not match the module, as when the module keeps
state in Python. Then the FX graph becomes an ONNX model, which motune imports, and the import may not match the FX
graph.

The model's values are named after the FX nodes, so the second step is checked node by node. The first step can be
checked only at the calls of submodules, through forward hooks.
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
    """Returns a phrase that names the first ONNX node or submodule that differs, or None if none is found.

    `run` calls `module` on `inputs`. `program` is its `ExportedProgram`, and `model` is the ONNX model made from that.
    """
    values = _fx_values(program, inputs)
    if node := first_differing_node(model, inputs, values):
        return _described(node)
    if (path := _first_diverging_module(module, run, values)) is None:
        return None
    # Each ONNX node is named after the path of the submodule that it came from.
    own = [node for node in model.nodes if node.name == path]
    place = f"the code of {path}" if path else "its own forward"
    return f"{place}, which ends with {_described(own[-1])}" if own else place


def _described(node: Node) -> str:
    return f"node {node.number} ({node})"


def _fx_values(program: Any, inputs: Sequence[Array]) -> dict[str, Array]:
    """Runs the exported FX graph in PyTorch, and returns the value of each tensor by the name of its node."""
    interpreter = torch.fx.Interpreter(program.module(), garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run([torch.from_numpy(np.array(x)) for x in inputs])
    return {node.name: x.numpy(force=True) for node, x in interpreter.env.items() if _is_comparable(x)}


def _first_diverging_module(module: Any, run: Callable[[], object], values: Mapping[str, Array]) -> str | None:
    """Runs the module, and returns the path of the first submodule to produce a tensor that matches none of `values`.

    `values` has all the tensors of the FX graph. The module's tensors are seen when a submodule is called or returns,
    and are blamed on the innermost module that is running. The root's path is "". The result is None if every tensor
    has a match.
    """
    # `running` is the stack of the submodules that are executing, by path.
    running, diverging = list[str](), list[str]()

    def compare(nest: object) -> None:
        # The root's arguments are not compared, and nothing is compared after the first difference.
        for tensor in filter(_is_comparable, pytree.tree_leaves(nest) if running and not diverging else ()):
            array = tensor.numpy(force=True)
            if all(differ(each, array) for each in values.values()):
                diverging.append(running[-1])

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
    return diverging[0] if diverging else None


def _is_comparable(value: Any) -> bool:
    """Returns whether `value` is a tensor that can be compared with a tensor of the ONNX model.

    ONNX holds a complex tensor as pairs of reals, and NumPy has no bfloat16.
    """
    return isinstance(value, torch.Tensor) and not value.is_complex() and value.dtype != torch.bfloat16
