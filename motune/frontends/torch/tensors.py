"""Takes a module's call apart into arrays that share its tensors' memory. It works without PyTorch, on arrays."""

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
    """Carries a leaf, and the end of a sentence about it."""


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_input(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_tensor(value)


class TensorCall(Call):
    """A call that passed tensors, and so gets tensors back."""

    __slots__ = ()


def bind(program: str, parameters: Parameters, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
    """The signature's first entry has the arguments' names, nesting and static values. The rest are the inputs'."""
    named = parameters.named(args, kwargs)
    layout: list[Hashable] = [*named]
    inputs: list[Any] = []
    try:
        _flatten(named.values(), layout, inputs)
        arrays = [*map(_as_array, inputs)]
    except _Unsupported as error:
        leaf, cause = error.args
        paths = () if why_too_large([leaf]) else parameters.leaves(args, kwargs).items()
        place = next((f"the argument {path}" for path, other in paths if other is leaf), "an argument")
        raise ArgumentError(f"{program}: {place} {cause}") from None
    signature = (tuple(layout), *[(ELEMENT_NAMES[array.dtype], array.shape) for array in arrays])
    return (TensorCall if any(map(is_tensor, inputs)) else Call)(args, kwargs, signature, arrays)


def outline(parameters: Parameters, call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call's arguments, with `...` for each tensor."""
    return parameters.map_all(lambda x, _: ... if is_input(x) else x, call.args, call.kwargs)


def as_tensors(arrays: Iterable[Array]) -> list[Any]:
    return [*map(sys.modules["torch"].from_numpy, arrays)]


def digest(array: Array) -> Hashable:
    return array.dtype, array.shape, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def _flatten(values: Collection[Any], layout: list[Hashable], inputs: list[Any], is_outer: bool = True) -> None:
    for value in values:
        kind: Any = type(value)
        if is_input(value):
            layout.append(...)
            inputs.append(value)
        elif kind in _STATIC:
            layout.append((kind, repr(value)))
        elif kind in (tuple, list, *MAPPINGS) or is_named_tuple(kind):
            if is_outer and (cause := why_too_large([value])):
                raise _Unsupported(value, f"holds {cause}")
            is_mapping = kind in MAPPINGS
            layout.append((kind.__name__, *value) if is_mapping else (kind.__name__, len(value)))
            _flatten(value.values() if is_mapping else value, layout, inputs, is_outer=False)
        else:
            way_out = "pass tensors, numbers and strings, alone or in tuples, lists and dicts"
            raise _Unsupported(value, f"is of type {kind.__name__}; {way_out}")


def _as_array(value: Any) -> Array:
    array: Array = _shared(value) if is_tensor(value) else np.asanyarray(value)
    if type(array) not in PLAIN_ARRAYS or array.dtype not in ELEMENT_NAMES:
        raise _Unsupported(value, why_unsupported(array))
    return array


def _shared(tensor: Any) -> Any:
    if not tensor.is_cpu:
        raise _Unsupported(tensor, f"is on {tensor.device}; pass .cpu() of it")
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        way_out = "call it under torch.no_grad(), or pass .detach() of the tensor"
        raise _Unsupported(tensor, f"needs gradients, and a tuned module gives none; {way_out}")
    try:
        return tensor.numpy(force=True)
    except (TypeError, RuntimeError):
        raise _Unsupported(tensor, f"is {tensor.dtype}, {tensor.layout}; pass .to_dense().float() of it") from None
