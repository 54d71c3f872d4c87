"""Tracing rules for NumPy and SciPy functions that motune does not compile, such as `np.linalg.qr` and `np.sort`.

Each becomes a *host call*: an op through which the compiled program calls back into Python. To learn the types of the
results, the tracer runs the function once on the *sample*, the input that is being traced. `r` is the `Recorder`, which
builds the graph, and a `Tensor` is a traced array as the user's code sees it.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from typing import Any

import numpy as np

from motune.frontends.nesting import map_leaves
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.operands import as_tensor
from motune.frontends.numpy.rules.systems import new_array
from motune.frontends.numpy.rules.table import Rule, public_name, rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, HostCall, host_calls
from motune.ir.sizes import Size, pinned
from motune.ir.types import BOOL, DTYPE_NAMES, TensorType

#: Maps a function's short name, such as "qr", to the modules that have it on the list of allowed host calls.
_MODULES = defaultdict[str, list[str]](list)
for _module, _, _name in (name.rpartition(".") for name in sorted(host_calls.FUNCTIONS)):
    _MODULES[_name].append(_module)


def host_rule(function: Any) -> Rule | None:
    """Returns a rule that records `function` as a host call, or None if graphs may not call it."""
    name = public_name(function, _MODULES.get(getattr(function, "__name__", ""), ()))
    return Rule(functools.partial(call_host, name), takes_recorder=True, on_static=False) if name else None


def call_host(function: str, r: Recorder, /, *args: Any, **kwargs: Any) -> Any:
    """Records a host call of the function with this full name, and returns what it returns, with tensors for arrays.

    Array arguments become the op's operands, and the other arguments are stored in the op as JSON. SciPy's
    `overwrite_*` options are dropped, since the function gets copies. If any is true, the recorder notes that the
    original program may overwrite those arrays, so that the check of the trace ignores changes to them.
    """
    operands: list[Op] = []
    permissions = [kwargs.pop(name) for name in list(kwargs) if name.startswith("overwrite_")]
    if any(permissions):
        r.overwritable_arguments.update(x.buffer.argument for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

    def encode(value: Any) -> Any:
        """Returns an argument's JSON form. An array is appended to `operands`, and is encoded as its index there."""
        # A `Size` is a symbolic dimension. Converting it specialises the graph to its present value.
        value = int(value) if type(value) is Size else value
        if isinstance(value, Tensor | np.ndarray | np.generic | complex):
            operands.append(as_tensor(r, value).read().op)
            is_number = isinstance(value, Tensor) and value.form is Form.NUMBER
            return {"number" if is_number else "operand": len(operands) - 1}
        if isinstance(value, tuple | list | range):
            return [encode(item) for item in value]
        if isinstance(value, type | np.dtype):
            return np.dtype(value).name
        if value is None or isinstance(value, int | float | str):
            return value
        raise Untraceable(f"{function} cannot be traced with a {type(value).__name__}; pass arrays, numbers or strings")

    arguments = json.dumps([encode(args), {name: encode(value) for name, value in kwargs.items()}])
    # The results' shapes come from one run, so any symbolic sizes in the operands are fixed at their present values.
    pinned(tuple(x.type for x in operands))
    copies = [np.array(value) for value in r.on_sample(*operands)]
    returned = host_calls.call(function, arguments, copies)
    results = [np.asarray(result) for result in host_calls.flatten(returned)]
    for result in results:
        if any(np.may_share_memory(result, copy) for copy in copies):
            raise Untraceable(f"{function} cannot be traced with a result in place of an operand; do without out=")
        if result.dtype not in DTYPE_NAMES:
            raise Untraceable(
                f"{function} returns {result.dtype} here, which cannot be traced; pass it float32 or float64"
            )

    # What the user's code around this call could catch or notice. The compiled program has no such handler, so there
    # the error or warning becomes a `BranchError`, which says that the call left the traced control-flow path.
    handled = "warnings" if r.visible_errors else "errors" if r.stack.has_handler() else ""
    operator = HostCall(function, arguments, tuple(map(TensorType.of, results)), handled)
    values = (Value(r, op) for op in r.add_results(operator, *operands))
    if function in host_calls.BRANCHING or handled:
        # At run time the call may leave the traced path, by a handled error, or by returning other types (the
        # `BRANCHING` functions, such as `eig`, whose dtype depends on the data). The program's arguments must still be
        # unchanged then. Writes to them are held back until after the last `BRANCH` check, so a check that always
        # passes is added.
        r.check(BRANCH, r.scalar(True, BOOL), f"{function} returns other types than for the sample")
    # The results keep their nesting, such as the named tuple of `qr`.
    return map_leaves(lambda leaf, _: None if leaf is None else _wrap_like(leaf, next(values)), returned)


def _wrap_like(returned: Any, value: Value) -> Tensor:
    """Wraps `value` as the same kind of object as `returned`: an array, a NumPy scalar or a Python number."""
    if isinstance(returned, np.ndarray):
        return new_array(value) if returned.ndim else Tensor.fresh(value, form=Form.ARRAY)
    return Tensor.fresh(value, form=Form.SCALAR if isinstance(returned, np.generic) else Form.NUMBER)


# These methods of an array are host calls of the NumPy functions with the same names.
for _name in ("argpartition", "argsort", "searchsorted"):
    rule(getattr(np.ndarray, _name), takes_recorder=True)(functools.partial(call_host, f"numpy.{_name}"))


@rule(np.ndarray.sort)
def sort_in_place(a: Tensor, *args: Any, **kwargs: Any) -> None:
    a.write(call_host("numpy.sort", a.recorder, a, *args, **kwargs).read())
