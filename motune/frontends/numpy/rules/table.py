"""The table of rules.

A rule has its NumPy function's parameters, less those that it cannot honour. It gets a `Tensor` wherever the
user passed a proxy, and raises `Untraceable`, or the error that NumPy would, for arguments that it cannot take.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.operands import as_tensor

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    #: Whether the function takes the recorder and then the arguments as they are; if not, its first is a tensor.
    takes_recorder: bool
    #: Whether the rule also applies when every operand is static, which NumPy otherwise computes itself.
    on_static: bool

    def apply(self, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.takes_recorder:
            return self.function(recorder, *args, **kwargs)
        if not args:
            raise TypeError("pass the array by position")
        return self.function(as_tensor(recorder, args[0]), *args[1:], **kwargs)

    def unknown_keywords(self, kwargs: dict[str, Any]) -> list[str]:
        return [name for name in kwargs if name not in inspect.signature(self.function).parameters]


#: Rules by function, ufunc, or method of `np.ndarray`. The key of an attribute is its descriptor's `__get__`.
#: SciPy is optional, so the key of one of its functions is its public name, such as "scipy.special.erf".
RULES: dict[Any, Rule] = {}

_SCIPY_MODULES = ("scipy.special", "scipy.linalg")


def rule_for(function: Any) -> Rule | None:
    return RULES.get(function) or RULES.get(public_name(function))


def public_name(function: Any, modules: Iterable[str] = _SCIPY_MODULES) -> str | None:
    """A function's full name, if it is in one of these modules. Whoever holds it has imported its module."""
    name = getattr(function, "__name__", "")
    homes = (module for module in modules if getattr(sys.modules.get(module), name, None) is function)
    return next((f"{module}.{name}" for module in homes), None)


def rule(*functions: Any, takes_recorder: bool = False, on_static: bool = False) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(functions, Rule(function, takes_recorder, on_static)))
        return function

    return register


def attribute(name: str) -> Any:
    return vars(np.ndarray)[name].__get__
