"""The one point that every operation on a proxy passes.

An operation on static operands alone is run by NumPy, whatever it is. Any other is recorded by its rule, or
refused. A rule gets a named size as the `Size` itself, and NumPy gets its value. A refusal is remembered, so that
it ends the trace even if the user's code swallows the exception.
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
from motune.frontends.numpy.proxies import PROXIES, Proxy, among_numbers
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
    pass


class Tracer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.refusal: TraceError | None = None
        self.is_finished = False
        #: The proxies that the user's code holds, by id.
        self.alive: WeakValueDictionary[int, Proxy] = WeakValueDictionary()
        self._error_state = ErrorState()
        recorder.sample.held = self._held

    def finish(self) -> None:
        self.is_finished, self.refusal = True, None
        self.recorder.sample.forget()

    def proxy(self, tensor: Tensor) -> Any:
        """The object that the user's code gets for a tensor. A static scalar is simply itself."""
        if tensor.is_static and tensor.form is not Form.ARRAY:
            return tensor.concrete()[()]
        return PROXIES[tensor.form](self, tensor)

    def number(self, value: Any) -> Any:
        """The object that the user's code gets for an extent, or for any other value that may be a named size."""
        return self.proxy(Tensor.of_size(self.recorder, value)) if type(value) is Size else value

    def tensor(self, proxy: Proxy) -> Tensor:
        if proxy._tracer is not self or self.is_finished:
            raise Untraceable("this value belongs to another trace; return values instead of storing them")
        return proxy._tensor

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.refusal:
            raise self.refusal
        self.recorder.location = self.recorder.stack.location()
        self.recorder.visible_errors = self._error_state.visible(self.recorder.stack.has_handler)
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
        """The real array behind a known proxy. For any other, a refusal with this cause."""
        try:
            if self.tensor(proxy).is_known:
                return proxy._tensor.concrete()
            if proxy._tensor.as_size is not None:
                cause = "this needs the value of the loop's index; index an array with it, and not a list"
            elif proxy._tensor.dtype.kind in "iu" and not proxy._tensor.rank:
                # It may be the bound of a `range`.
                self.recorder.on_long()
        except Untraceable as other:
            cause = str(other)
        raise self.refuse(cause)

    def text(self, proxy: Proxy, render: Callable[[Any], str]) -> str:
        """A proxy as text. That of a traced value is a placeholder, which the program may show and not compute with."""
        if type(proxy) in PROXIES.values() and proxy._tensor.is_static:
            return render(proxy._tensor.concrete())
        if not self.is_finished and not self.recorder.stack.drops_result():
            if type(proxy) in PROXIES.values() and proxy._tensor.is_known:
                return render(_real(proxy._tensor))
            raise self.refuse("this computes with the text of a traced value, which can only be printed or logged")
        return f"<traced {proxy._tensor.type if type(proxy) in PROXIES.values() else 'array'}>"

    def _held(self) -> Iterator[Op]:
        return (op for proxy in self.alive.values() for op in proxy._tensor.held())

    def refuse(self, cause: str, location: Location | None = None, kind: type[TraceError] = TraceError) -> TraceError:
        """The error that ends this trace: the first one, placed at the user's line."""
        if not self.refusal:
            location = location or self.recorder.stack.location()
            self.refusal = kind(*error_at(location, self.recorder.name, cause).args)
        return self.refusal

    def _dispatch(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor], sizes: list[int]) -> Any:
        is_complex = any(x.dtype.kind == "c" for x in operands) or any(map(_is_complex, args))
        rule = (complex_rule if is_complex else rule_for)(function) or host_rule(function)
        if all(operand.is_known for operand in operands):
            if rule and (rule.on_static or sizes or not all(operand.is_static for operand in operands)):
                try:
                    return self._record(function, rule, args, kwargs)
                except Untraceable:
                    if varies(tuple(sizes)):
                        raise
            if not varies(tuple(sizes)):
                return self._compute(function, args, kwargs, operands)
        if not rule:
            raise Untraceable(
                f"{_name(function)} cannot be traced{' on complex values' * is_complex}; "
                "write it with the operations in docs/tracing.md, or move it out of the function"
            )
        return self._record(function, rule, args, kwargs)

    def _record(self, function: Any, rule: Rule, args: Any, kwargs: Any) -> Any:
        try:
            recorder, start = self.recorder, len(self.recorder.ops)
            result = rule.apply(recorder, args, kwargs)
            for op in recorder.ops[start:] if recorder.visible_errors and function is not among_numbers else ():
                require_no_errors(recorder, op)
            return result
        except CheckError:
            # The sample fails a check, and the user's code may be waiting for that.
            raise
        except IndexNeededError as error:
            raise Untraceable(f"{_name(function)} cannot be traced here: {error}") from None
        except (IRError, TypeError, ValueError, IndexError, OverflowError) as error:
            if unknown := rule.unknown_keywords(kwargs):
                raise Untraceable(f"{_name(function)} cannot be traced with {unknown[0]}=; do without it") from None
            kind = _BadOperands if isinstance(error, IndexError | ValueError) else Untraceable
            raise kind(f"{_name(function)} fails on these operands: {error}") from None

    def _compute(self, function: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
        """Run NumPy itself, and take the arrays that it makes into the trace."""
        arrays = {operand: operand.concrete() for operand in operands if operand.is_static}
        tensors = {id(array): operand for operand, array in arrays.items()}
        origins = frozenset[str]().union(*(operand.origins for operand in operands))
        foreign = [array for operand, array in arrays.items() if operand.buffer.is_foreign]

        def concrete(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                foreign.append(value)
            if isinstance(value, Tensor):
                return arrays[value] if value in arrays else _real(value)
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
            # `ufunc.at` alone writes to an array without asking whether it may.
            if getattr(function, "__name__", "") == "at" and not args[0].flags.writeable:
                raise ValueError("read-only")
            return _substitute(adopt, function(*args, **kwargs))
        except ValueError as error:
            locked = [operand.origins for operand, array in arrays.items() if not array.flags.writeable]
            if locked and "read-only" in str(error):
                target = describe_constant(frozenset[str]().union(*locked))
                raise Untraceable(f"this writes to {target}; {CONSTANT_ADVICE}") from None
            raise


def error_at(location: Location | None, program: str, cause: str) -> TraceError:
    quoted = f"\n    {location.code}" if location and location.code else ""
    return TraceError(f"{location or program}: {cause}{quoted}")


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c")


def _real(scalar: Tensor) -> Any:
    return scalar.concrete().item() if scalar.form is Form.NUMBER else scalar.concrete()[()]


def _substitute(function: Callable[[Any], Any], value: Any) -> Any:
    """`map_leaves` without the paths, which every traced operation would pay for."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([_substitute(function, item) for item in value])
    if kind is slice:
        return slice(function(value.start), function(value.stop), function(value.step))
    if kind is dict:
        return {key: _substitute(function, item) for key, item in value.items()}
    return kind._make(_substitute(function, [*value])) if is_named_tuple(kind) else function(value)


def _name(function: Any) -> str:
    """A function as the user would write it."""
    if function is among_numbers:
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
