"""Dispatches every operation that the traced function applies to a proxy: records it, runs it, or rejects it.

A *proxy* is the object that the user's code holds in place of an array or a number, and it wraps a `Tensor`. A tensor
is *static* if it is real memory that depends on no argument, and *known* if it is static or is a scalar computed from
named sizes (symbolic dimensions). An operation on static operands alone is run by NumPy, whatever it is. Any other
operation is recorded as IR ops by its *rule*, a translation function from `rules/`, or is refused with a `TraceError`.
A named size is passed to a rule as a symbolic `Size`, but to NumPy as its value in the traced call. A refusal is
remembered, so that it ends the trace even if the user's code swallows the exception.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from motune.errors import CheckError, IRError, OperandError, TraceError
from motune.frontends.nesting import is_named_tuple
from motune.frontends.numpy.floating import ErrorState, require_no_errors
from motune.frontends.numpy.masked import call_on_selection, involves_selection
from motune.frontends.numpy.proxies import PROXIES, Proxy, python_operator
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.complex import complex_rule
from motune.frontends.numpy.rules.host import host_rule
from motune.frontends.numpy.rules.table import Rule, rule_for
from motune.frontends.numpy.tensor import CONSTANT_ADVICE, Form, Tensor, describe_constant
from motune.ir.graph import Location, Op
from motune.ir.sizes import Size, varies
from motune.ir.sizes.indices import IndexNeededError
from motune.ir.types import DTYPE_NAMES, Array


class _BadOperands(Untraceable):
    """NumPy itself would reject these operands. The user sees it as an `OperandError`."""


class Tracer:
    """The dispatcher of one trace. It converts between proxies and tensors, and holds the error that ends the trace."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        #: The first error of this trace. Every later operation raises it again.
        self.refusal: TraceError | None = None
        self.is_finished = False
        #: The proxies that the user's code holds, by id.
        self.alive: WeakValueDictionary[int, Proxy] = WeakValueDictionary()
        self._error_state = ErrorState()
        recorder.sample.held = self._held

    def finish(self) -> None:
        """Ends the trace and frees the sample's arrays. Any later operation on one of its proxies is refused."""
        self.is_finished, self.refusal = True, None
        self.recorder.sample.forget()

    def proxy(self, tensor: Tensor) -> Any:
        """Wraps a tensor in the object that the user's code gets. A static scalar is returned as its real value."""
        if tensor.is_static and tensor.form is not Form.ARRAY:
            return tensor.concrete()[()]
        return PROXIES[tensor.form](self, tensor)

    def number(self, value: Any) -> Any:
        """Wraps a named size in a proxy for a Python int. Any other value is returned unchanged."""
        return self.proxy(Tensor.of_size(self.recorder, value)) if type(value) is Size else value

    def tensor(self, proxy: Proxy) -> Tensor:
        """Unwraps a proxy, which must belong to this trace."""
        if proxy._tracer is not self or self.is_finished:
            raise Untraceable("this value belongs to another trace; return values instead of storing them")
        return proxy._tensor

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Traces `function(*args, **kwargs)`: unwraps the proxies, dispatches the call, and wraps its results.

        A result that is one of the operands, as with `out=`, comes back as the same proxy.
        """
        if self.refusal:
            raise self.refusal
        self.recorder.location = self.recorder.stack.location()
        # Note which floating-point errors the program would observe here, as under `np.errstate`.
        self.recorder.visible_errors = self._error_state.visible(self.recorder.stack.has_handler)
        # `x[mask]` has a data-dependent length, so it has no tensor and takes a separate route.
        if involves_selection(function, args):
            return call_on_selection(self, function, args, kwargs)
        proxies: dict[Tensor, Proxy] = {}
        sizes: list[int] = []

        def unwrap(value: Any) -> Any:
            if not isinstance(value, Proxy):
                return value
            if (size := self.tensor(value).as_size) is not None:
                sizes.append(size)
                return size
            proxies[value._tensor] = value
            return value._tensor

        def wrap(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return self.number(value)
            return proxies[value] if value in proxies else self.proxy(value)

        try:
            args, kwargs = _substitute(unwrap, args), _substitute(unwrap, kwargs)
            return _substitute(wrap, self._dispatch(function, args, kwargs, list(proxies), sizes))
        except Untraceable as cause:
            raise self.refuse(
                str(cause), kind=OperandError if isinstance(cause, _BadOperands) else TraceError
            ) from None

    def reveal(self, proxy: Proxy, cause: str) -> Array:
        """Returns the real array behind a proxy whose value is known. Any other proxy ends the trace with `cause`."""
        try:
            if self.tensor(proxy).is_known:
                return proxy._tensor.concrete()
            if proxy._tensor.as_size is not None:
                # A symbolic int that is not known depends on the index of a loop op.
                cause = "this needs the value of the loop's index; index an array with it, and not a list"
            elif proxy._tensor.dtype.kind in "iu" and not proxy._tensor.rank:
                # A traced integer may be the bound of a `range`, so try again with loops traced as ops.
                self.recorder.on_long()
        except Untraceable as other:
            cause = str(other)
        raise self.refuse(cause)

    def text(self, proxy: Proxy, render: Callable[[Any], str]) -> str:
        """Formats a proxy with `render`, for `str`, `repr` and `format`.

        A traced value gives a placeholder such as `<traced f32[3]>`, which the program may print or log but not compute
        with.
        """
        # The tests of the type leave out `x[mask]`, whose proxy has no tensor.
        if type(proxy) in PROXIES.values() and proxy._tensor.is_static:
            return render(proxy._tensor.concrete())
        if not self.is_finished and not self.recorder.stack.drops_result():
            if type(proxy) in PROXIES.values() and proxy._tensor.is_known:
                return render(_real_scalar(proxy._tensor))
            raise self.refuse("this computes with the text of a traced value, which can only be printed or logged")
        return f"<traced {proxy._tensor.type if type(proxy) in PROXIES.values() else 'array'}>"

    def _held(self) -> Iterator[Op]:
        """Yields the ops that live proxies refer to, whose values on the sample are worth keeping."""
        return (op for proxy in self.alive.values() for op in proxy._tensor.held())

    def refuse(self, cause: str, location: Location | None = None, kind: type[TraceError] = TraceError) -> TraceError:
        """Records and returns the error that ends this trace, located at the user's line. The first error wins."""
        if not self.refusal:
            location = location or self.recorder.stack.location()
            self.refusal = error_at(location, self.recorder.name, cause, kind)
        return self.refusal

    def _dispatch(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor], sizes: list[int]) -> Any:
        """Chooses between recording a call by its rule and letting NumPy compute it, and does so.

        NumPy can compute it only if all operands are known and no size depends on a loop index. Even then the rule is
        tried first if it asks for static operands too (`on_static`), or if named sizes are involved, which NumPy would
        fix at their present values.
        """
        is_complex = any(x.dtype.kind == "c" for x in operands) or any(map(_is_complex, args))
        # The last resort is a host call: an op that runs the NumPy or SciPy function itself at run time.
        rule = (complex_rule if is_complex else rule_for)(function) or host_rule(function)
        if all(operand.is_known for operand in operands):
            if rule and (rule.on_static or sizes or not all(operand.is_static for operand in operands)):
                try:
                    return self._record(function, rule, args, kwargs)
                except Untraceable:
                    # NumPy can step in for the rule, unless a size depends on a loop index.
                    if varies(tuple(sizes)):
                        raise
            if not varies(tuple(sizes)):
                return self._compute(function, args, kwargs, operands)
        if not rule:
            raise Untraceable(
                f"{_name(function)} cannot be traced{' on complex values' if is_complex else ''}; "
                "write it with the operations in docs/tracing.md, or move it out of the function"
            )
        return self._record(function, rule, args, kwargs)

    def _record(self, function: Any, rule: Rule, args: Any, kwargs: Any) -> Any:
        """Applies a rule, adds any floating-point checks for its ops, and turns its errors into `Untraceable`."""
        try:
            recorder, start = self.recorder, len(self.recorder.ops)
            result = rule.apply(recorder, args, kwargs)
            # Arithmetic on Python numbers is not subject to NumPy's error state.
            for op in recorder.ops[start:] if recorder.visible_errors and function is not python_operator else ():
                require_no_errors(recorder, op)
            return result
        except CheckError:
            # The sample fails a run-time check. The user's code may catch that error, so it passes unchanged.
            raise
        except IndexNeededError as error:
            raise Untraceable(f"{_name(function)} cannot be traced here: {error}") from None
        except (IRError, TypeError, ValueError, IndexError, OverflowError) as error:
            if unknown := rule.unknown_keywords(kwargs):
                raise Untraceable(f"{_name(function)} cannot be traced with {unknown[0]}=; do without it") from None
            kind = _BadOperands if isinstance(error, IndexError | ValueError) else Untraceable
            raise kind(f"{_name(function)} fails on these operands: {error}") from None

    def _compute(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """Calls the real function on the operands' real values, and wraps the arrays that it returns as static tensors.

        A result is left unwrapped if it may share memory with a *foreign* array, a real array that the user's code
        holds. The result's `origins`, the names of the constants that it comes from, are those of all the operands.
        """
        arrays = {operand: operand.concrete() for operand in operands if operand.is_static}
        tensors = {id(array): operand for operand, array in arrays.items()}
        origins = frozenset[str]().union(*(operand.origins for operand in operands))
        foreign = [array for operand, array in arrays.items() if operand.buffer.is_foreign]

        def concrete(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                foreign.append(value)
            if isinstance(value, Tensor):
                return arrays[value] if value in arrays else _real_scalar(value)
            return int(value) if type(value) is Size else value

        def adopt(value: Any) -> Any:
            if type(value) is not np.ndarray or value.dtype not in DTYPE_NAMES:
                return value
            if id(value) in tensors:
                return tensors[id(value)]
            if any(np.may_share_memory(value, array) for array in foreign):
                return value
            return Tensor.static(self.recorder, value, origins)

        args, kwargs = _substitute(concrete, args), _substitute(concrete, kwargs)
        try:
            # `ufunc.at` is the one function that ignores an array's read-only flag.
            if getattr(function, "__name__", "") == "at" and not args[0].flags.writeable:
                raise ValueError("read-only")
            return _substitute(adopt, function(*args, **kwargs))
        except ValueError as error:
            locked = [operand.origins for operand, array in arrays.items() if not array.flags.writeable]
            if locked and "read-only" in str(error):
                target = describe_constant(frozenset[str]().union(*locked))
                raise Untraceable(f"this writes to {target}; {CONSTANT_ADVICE}") from None
            raise


def error_at(location: Location | None, program: str, cause: str, kind: type[TraceError] = TraceError) -> TraceError:
    """Builds a `TraceError` that starts with the location, or else the program's name, and quotes the source line."""
    quoted = f"\n    {location.code}" if location and location.code else ""
    return kind(f"{location or program}: {cause}{quoted}")


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c")


def _real_scalar(scalar: Tensor) -> Any:
    """Returns a known scalar as the Python number or NumPy scalar that it stands for."""
    return scalar.concrete().item() if scalar.form is Form.NUMBER else scalar.concrete()[()]


def _substitute(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each leaf of nested tuples, lists, dicts and slices.

    Unlike `map_leaves` it builds no path for each leaf, a cost that every traced operation would pay.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([_substitute(function, item) for item in value])
    if kind is slice:
        return slice(function(value.start), function(value.stop), function(value.step))
    if kind is dict:
        return {key: _substitute(function, item) for key, item in value.items()}
    return kind._make(_substitute(function, [*value])) if is_named_tuple(kind) else function(value)


def _name(function: Any) -> str:
    """Returns a function's name as the user would write it, for error messages."""
    if function is python_operator:
        return "this operator"
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"np.{owner.__name__}.{function.__name__}"
    if function.__name__ == "__get__":
        return _name(owner)
    if hasattr(function, "__objclass__"):
        return f"ndarray.{function.__name__}"
    module = getattr(function, "__module__", None) or ""
    if module == "_operator":
        return "indexing"
    return f"{module.replace('numpy', 'np')}.{function.__name__}".lstrip(".")
