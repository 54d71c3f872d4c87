"""Converts the arguments of a PyTorch module's call to NumPy arrays that share the tensors' memory, and results back.

`bind` runs on every call of a tuned module. Besides converting the arguments, it computes the call's *signature*, the
key by which a compiled graph is found. An *input* is a tensor or an array among the arguments, and any other leaf is
*static*: the module's ONNX export is specialised to its value. This file does not import PyTorch, so a saved module can
run on arrays without it.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.arguments import ELEMENT_NAMES, PLAIN_ARRAYS, Parameters, why_unsupported
from motune.frontends.nesting import MAPPINGS, is_named_tuple, why_too_large
from motune.frontends.program import Call
from motune.ir.types import Array

#: An export is specialised to arguments of these types.
_STATIC = (type(None), bool, int, float, str)


class _Unsupported(Exception):
    """Raised for an argument that cannot be passed. It carries the value, and the end of an error message about it."""


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_input(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value)


class TensorCall(Call):
    """A call that passed tensors, and so gets tensors back."""

    __slots__ = ()


def bind(program: str, parameters: Parameters, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    """Flattens a call's arguments into arrays, and returns them as a `Call`. `program` is the name for errors.

    The signature's first entry has the arguments' names, nesting and static values. Each further entry is one input's
    dtype and shape.
    """
    named = parameters.named(args, kwargs)
    layout: list[Hashable] = [*named]
    inputs: list[Any] = []
    try:
        _flatten(named.values(), layout, inputs)
        arrays = [*map(_as_array, inputs)]
    except _Unsupported as error:
        leaf, cause = error.args
        # The error names the argument's path, unless the value is too large to search.
        paths = () if why_too_large([leaf]) else parameters.leaves(args, kwargs).items()
        place = next((f"the argument {path}" for path, other in paths if other is leaf), "an argument")
        raise ArgumentError(f"{program}: {place} {cause}") from None
    signature = (tuple(layout), *[(ELEMENT_NAMES[array.dtype], array.shape) for array in arrays])
    return (TensorCall if any(map(is_tensor, inputs)) else Call)(args, kwargs, signature, arrays)


def outline(parameters: Parameters, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns the call's positional and keyword arguments, with `...` in place of each input."""
    return parameters.map_all(lambda x, _: ... if is_input(x) else x, call.args, call.kwargs)


def as_tensors(arrays: Iterable[Array]) -> list[Any]:
    return [*map(sys.modules["torch"].from_numpy, arrays)]


def digest(array: Array) -> Hashable:
    """Returns a key that is equal for arrays with the same dtype, shape and contents."""
    return array.dtype, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _flatten(values: Collection[Any], layout: list[Hashable], inputs: list[Any], is_outer: bool = True) -> None:
    """Walks nested arguments, appending their structure and static values to `layout`, and their inputs to `inputs`.

    `is_outer` is true for the top-level arguments. Each of those is checked once, as a whole, for excessive size or
    depth.
    """
    for value in values:
        kind: Any = type(value)
        if is_input(value):
            layout.append(...)
            inputs.append(value)
        elif kind in _STATIC:
            # `repr` tells 0.0 from -0.0, and makes a NaN equal to itself.
            layout.append((kind, repr(value)))
        elif kind in (tuple, list, *MAPPINGS) or is_named_tuple(kind):
            if is_outer and (cause := why_too_large([value])):
                raise _Unsupported(value, f"holds {cause}")
            is_mapping = kind in MAPPINGS
            layout.append((kind.__name__, *value) if is_mapping else (kind.__name__, len(value)))
            _flatten(value.values() if is_mapping else value, layout, inputs, is_outer=False)
        else:
            advice = "pass tensors, numbers and strings, alone or in tuples, lists and dicts"
            raise _Unsupported(value, f"is of type {kind.__name__}; {advice}")


def _as_array(value: Any) -> Array:
    array: Array = _numpy_view(value) if is_tensor(value) else np.asanyarray(value)
    if type(array) not in PLAIN_ARRAYS or array.dtype not in ELEMENT_NAMES:
        raise _Unsupported(value, why_unsupported(array))
    return array


def _numpy_view(tensor: Any) -> Any:
    """Returns a NumPy view of a tensor, which must be dense, on the CPU, and in no need of gradients."""
    if not tensor.is_cpu:
        raise _Unsupported(tensor, f"is on {tensor.device}; pass .cpu() of it")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        advice = "call it under torch.no_grad(), or pass .detach() of the tensor"
        raise _Unsupported(tensor, f"needs gradients, and a tuned module gives none; {advice}")
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        raise _Unsupported(tensor, f"is {tensor.dtype}, {tensor.layout}; pass .to_dense().float() of it") from None
