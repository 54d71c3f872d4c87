"""The table from NumPy and SciPy functions to their tracing rules, and the `@rule` decorator that fills it.

The tracer runs the user's function on proxy arrays. When it intercepts a call, it looks up the function's *rule*, which
records the same computation as IR operators. A rule has the same parameters as its NumPy function, less any that are
unsupported. Wherever the user passed a proxy, the rule gets a `Tensor`, the tracer's model of an array. For arguments
that it cannot take, a rule raises `Untraceable`, or the error that NumPy would raise.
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
    """A function that records a NumPy call in the graph, and how the tracer should call it."""

    function: Callable[..., Any]
    #: If true, the function takes the recorder (the trace's graph builder), and then the call's arguments unconverted.
    #: If false, it takes only the arguments, and the first of them is converted to a `Tensor`.
    takes_recorder: bool
    #: Whether the rule also applies when every operand is static, that is, independent of the program's arguments.
    #: The tracer otherwise lets NumPy compute such a call.
    on_static: bool

    def apply(self, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Records one call, and returns its result, with a `Tensor` for each array."""
        if self.takes_recorder:
            return self.function(recorder, *args, **kwargs)
        if not args:
            raise TypeError("pass the array by position")
        return self.function(as_tensor(recorder, args[0]), *args[1:], **kwargs)

    def unknown_keywords(self, kwargs: dict[str, Any]) -> list[str]:
        """Returns the keywords of a call that the rule has no parameter for, so that an error can name them."""
        return [name for name in kwargs if name not in inspect.signature(self.function).parameters]


#: Rules by function, ufunc, or method of `np.ndarray`. An attribute, such as `T`, is keyed by its descriptor's
#: `__get__`. SciPy is optional, so a SciPy function is keyed by its public name, such as "scipy.special.erf".
RULES: dict[Any, Rule] = {}

_SCIPY_MODULES = ("scipy.special", "scipy.linalg")


def rule_for(function: Any) -> Rule | None:
    return RULES.get(function) or RULES.get(public_name(function))


def public_name(function: Any, modules: Iterable[str] = _SCIPY_MODULES) -> str | None:
    """Returns a function's full name, such as "scipy.special.erf", or None if it is in none of these modules.

    Nothing is imported: a program that holds the function has already imported its module.
    """
    name = getattr(function, "__name__", "")
    homes = (module for module in modules if getattr(sys.modules.get(module), name, None) is function)
    return next((f"{module}.{name}" for module in homes), None)


def rule(*functions: Any, takes_recorder: bool = False, on_static: bool = False) -> Callable[[F], F]:
    """Returns a decorator that registers a function as the rule for `functions`. `Rule` describes the options."""

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(functions, Rule(function, takes_recorder, on_static)))
        return function

    return register


def attribute(name: str) -> Any:
    """Returns the key in `RULES` for reading an attribute of `np.ndarray`, such as `T`."""
    return vars(np.ndarray)[name].__get__
