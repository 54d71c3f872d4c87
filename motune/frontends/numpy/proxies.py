"""The proxies: the objects that a traced function computes with, in place of arrays, NumPy scalars and Python numbers.

They hold no logic. Each wraps a `Tensor`, the tracer's model of one value, and forwards every operator, method and
NumPy call to the tracer.

A proxy overrides `__class__`, so that `isinstance(x, np.ndarray)` and the like hold as for the real value. It is not a
real subclass, since NumPy and SciPy would read a subclass's memory directly, with no hook firing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np

from motune.frontends.numpy.flat import Flat
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.graph import Location
from motune.ir.types import Array, DType, Shape


class Interceptor(Protocol):
    """The part of `Tracer` that a proxy uses.

    `call` traces one function call. `number` wraps a symbolic dimension in a proxy, and leaves a plain int alone.
    `reveal` returns a proxy's real value, or ends the trace with `cause` if the value depends on the arguments' data.
    `text` formats a proxy, and `refuse` returns the error that ends the trace. `alive` has the live proxies, by id.
    """

    recorder: Recorder
    alive: WeakValueDictionary[int, Proxy]

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def number(self, value: Any) -> Any: ...
    def reveal(self, proxy: Proxy, cause: str) -> Array: ...
    def text(self, proxy: Proxy, render: Callable[[Any], str]) -> str: ...
    def refuse(self, cause: str, location: Location | None = None) -> Exception: ...


#: These tables give the ufunc for each Python operator, by the name of its method: "add" stands for `__add__`.
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
#: The reverse: each ufunc's Python operator.
_OPERATORS = {
    ufunc: getattr(operator, f"__{name}__") for name, ufunc in (_ARITHMETIC | BITWISE | COMPARISONS | _UNARY).items()
}


class Proxy:
    """The base of all proxies. Its arithmetic, bitwise and comparison operators are added at the end of this module."""

    __slots__ = ("__weakref__", "_tensor", "_tracer")

    def __init__(self, tracer: Interceptor, tensor: Tensor) -> None:
        self._tracer = tracer
        self._tensor = tensor
        tracer.alive[id(self)] = self

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        """Traces a Python operator as a call of the equivalent ufunc."""
        return self._tracer.call(ufunc, operands, {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return self._tracer.call(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._tracer.call(function, args, kwargs)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        cause = (
            "a traced value reaches code that needs a real array, such as another library or an "
            "array made outside the trace; use NumPy's functions and .astype, or move this out of the function"
        )
        return np.array(self._tracer.reveal(self, cause), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(self._tracer.call(operator.truth, (self,), {}))

    def _number(self) -> Array:
        """Returns the real value, for conversion to a Python number. A data-dependent value ends the trace."""
        cause = (
            "a traced value is turned into a Python number, which would freeze the sample's data into the "
            "program; keep it in NumPy, or pass it as a Python int"
        )
        return self._tracer.reveal(self, cause)

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        return self._number().__index__()

    def __hash__(self) -> int:
        return hash(self._number()[()])

    def __divmod__(self, other: Any) -> Any:
        return self._operate(np.floor_divide, self, other), self._operate(np.remainder, self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return self._operate(np.floor_divide, other, self), self._operate(np.remainder, other, self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._number().item(), digits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__array__().__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()

    def __repr__(self) -> str:
        return self._tracer.text(self, repr)

    def __str__(self) -> str:
        return self._tracer.text(self, str)

    def __format__(self, spec: str) -> str:
        return self._tracer.text(self, lambda value: format(value, spec))


def python_operator(ufunc: np.ufunc, *operands: Any) -> Any:
    """Applies the Python operator that corresponds to `ufunc`, for operands that are all Python numbers.

    Python's arithmetic differs from NumPy's, so it is traced as a call of this function, for which `rules/` has a
    separate translation.
    """
    return _OPERATORS[ufunc](*operands)


class NumberProxy(Proxy):
    """Stands for a Python number: a float argument, a symbolic dimension, or a number computed from traced values."""

    __slots__ = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._tensor.dtype.type().item())

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Any:
        if not all(type(x) in (NumberProxy, bool, int, float, complex) for x in operands):
            return super()._operate(ufunc, *operands)
        return self._tracer.call(python_operator, (ufunc, *operands), {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if self.__class__ is complex and name in ("real", "imag"):
            return self._tracer.call(float, (getattr(self._tracer.call(np.complex128, (self,), {}), name),), {})
        if name == "real" and self.__class__ is not bool:
            return self
        raise self._tracer.refuse(f"{self.__class__.__name__}.{name} cannot be traced; use NumPy's functions")


class _NumPyProxy(Proxy):
    """The attributes, methods and indexing that proxies for arrays and for NumPy scalars share."""

    __slots__ = ()

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def shape(self) -> Shape:
        return tuple(map(self._tracer.number, self._tensor.shape))

    @property
    def ndim(self) -> int:
        return self._tensor.rank

    @property
    def size(self) -> Any:
        return self._tracer.number(self._tensor.type.size)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self._tracer.number(self._tensor.type.nbytes)

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(np.ndarray, name, None)
        if member is None:
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        if callable(member):
            return lambda *args, **kwargs: self._tracer.call(member, (self, *args), kwargs)
        # A property, such as `.T`, is traced as a call of its getter.
        return self._tracer.call(member.__get__, (self,), {})

    def __getitem__(self, index: Any) -> Any:
        return self._tracer.call(operator.getitem, (self, index), {})


class ScalarProxy(_NumPyProxy):
    """Stands for a NumPy scalar, such as an `np.float32`."""

    __slots__ = ()
    # Without this, Python would iterate over a scalar through `__getitem__`.
    __iter__ = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.dtype.type


class ArrayProxy(_NumPyProxy):
    """Stands for an `np.ndarray`."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d array has no length")
        return int(self._tensor.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool(np.any(self == value))

    def __setitem__(self, index: Any, value: Any) -> None:
        self._tracer.call(operator.setitem, (self, index, value), {})

    def __copy__(self) -> Any:
        return self.copy("K")

    @property
    def flat(self) -> Flat:
        return Flat(self._tracer.call, self)

    @flat.setter
    def flat(self, value: Any) -> None:
        self.flat[:] = value


PROXIES: dict[Form, type[Proxy]] = {Form.ARRAY: ArrayProxy, Form.SCALAR: ScalarProxy, Form.NUMBER: NumberProxy}


def _is_operand(value: Any) -> bool:
    return isinstance(value, Proxy | np.ndarray | np.generic | int | float | complex | list | tuple | range)


def _forward(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: self._operate(ufunc, self, other) if _is_operand(other) else NotImplemented


def _reflected(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: self._operate(ufunc, other, self) if _is_operand(other) else NotImplemented


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: self._tracer.call(ufunc, (self, other), {"out": (self,)})


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: self._operate(ufunc, self)


# Define the operator methods: `__add__`, `__radd__`, `__iadd__`, `__neg__` and so on.
for _owner, _prefix, _method, _ufuncs in (
    (Proxy, "", _forward, _ARITHMETIC | BITWISE | COMPARISONS),
    (Proxy, "r", _reflected, _ARITHMETIC | BITWISE),
    (Proxy, "", _unary, _UNARY),
    (ArrayProxy, "i", _in_place, _ARITHMETIC | BITWISE),
):
    for _name, _ufunc in _ufuncs.items():
        setattr(_owner, f"__{_prefix}{_name}__", _method(_ufunc))
