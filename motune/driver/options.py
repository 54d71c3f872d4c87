"""Validates the options that users pass to `tune`, `compile` and the other entry points.

Each function checks one kind of option. It returns the value in the form that the passes take, or raises an
`ArgumentError` that says what was expected. A *level* is a precision for matrix products, such as int8, and a *site* is
the set of products from one place in the source.
"""

from __future__ import annotations

import math
import numbers
import reprlib
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import Any

import numpy as np

from motune.backends.backend import Backend
from motune.backends.targets import target_named
from motune.errors import ArgumentError
from motune.frontends.dimensions import Declaration
from motune.levels import seeded
from motune.passes.manager import AfterPass, Pipeline
from motune.search.metrics import METRICS, Custom, Metric
from motune.system import AllCores


def budget(value: Any) -> float:
    # A negative or NaN budget passes here. The search rejects it, with a message that gives the smallest attainable
    # budget.
    _require(_is_number(value), "budget", value, "a number, such as 1e-3")
    return float(value)


def metric(value: Any) -> Metric:
    if callable(value):
        return Custom(value)
    expected = f"one of {', '.join(METRICS)}, or a function of two Outcomes"
    _require(isinstance(value, str) and value in METRICS, "metric", value, expected)
    return METRICS[value]


def samples(value: Any, option: str) -> list[Any]:
    """Returns the sample calls as a list. `option` is the option's name, for the error message."""
    is_list = isinstance(value, Iterable) and not isinstance(value, np.ndarray | Mapping | str | bytes)
    expected = "a list with a tuple or a dict for each call, such as [(a, b), (c, d)], or with paths of .npz files"
    _require(is_list, option, value, expected)
    return list(value)


def levels(value: Any, seed: int) -> tuple[str, ...] | None:
    """Returns the names of the levels that the search may try, with `seed` set in each stochastic level."""
    if value is None:
        return None
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping | str | bytes)
    _require(is_list, "levels", value, "a list of names, such as ['int8', 'int16']")
    return tuple(seeded(name, seed) for name in value)


def levels_by_site(value: Any, option: str) -> dict[int, str]:
    """Returns a dict from site ids to level names. `option` is the option's name, for the error message."""
    is_map = value is None or (isinstance(value, Mapping) and all(map(_is_integer, value)))
    _require(is_map, option, value, "a dict from site ids to levels, such as {1: 'int8'}")
    return {int(id): seeded(name, 0) for id, name in (value or {}).items()}


def pins(value: Any, seed: int) -> dict[int | str, str]:
    """Returns the levels that the user fixed, by site id or by a pattern of module paths."""
    is_map = value is None or (isinstance(value, Mapping) and all(isinstance(x, str) or _is_integer(x) for x in value))
    _require(is_map, "pin", value, "a dict from site ids to levels, such as {1: 'int8'}, or from module paths")
    return {key if isinstance(key, str) else int(key): seeded(name, seed) for key, name in (value or {}).items()}


def dynamic(value: Any) -> tuple[Declaration, ...]:
    """Returns a declaration for each axis or int argument that the user says will vary between calls."""
    expected = 'a dict such as {"x": {0: "batch"}, "position": True}, with names or True for axes and ints'
    _require(value is None or isinstance(value, Mapping), "dynamic", value, expected)
    found = []
    for argument, axes in (value or {}).items():
        for axis, name in axes.items() if isinstance(axes, Mapping) else [(None, axes)]:
            is_axis = axis is None or _is_integer(axis)
            _require(isinstance(argument, str) and is_axis and isinstance(name, str | bool), "dynamic", value, expected)
            if name is not False:
                found.append(Declaration(argument, axis, "" if name is True else name))
    return tuple(found)


def threads(value: Any) -> int:
    """Validates a thread count. None gives an `AllCores`, so that a loaded program counts the cores anew."""
    if value is None:
        return AllCores.here()
    _require(_is_integer(value) and value >= 1, "threads", value, "an int of at least 1, or None for all cores")
    return int(value)


def target(value: Any) -> Backend:
    _require(value is None or isinstance(value, str), "target", value, "a CPU's name, such as 'haswell', or 'cuda'")
    named = target_named(value)
    named.require_runnable()
    return named


def deadline(time_limit: Any) -> float:
    """Converts a time limit in seconds to a deadline on the `time.monotonic` clock. None gives infinity."""
    if time_limit is None:
        return math.inf
    _require(_is_number(time_limit) and time_limit >= 0, "time_limit", time_limit, "at least 0 seconds, or None")
    return time.monotonic() + float(time_limit)


def seed(value: Any) -> int:
    _require(_is_integer(value) and value >= 0, "seed", value, "an int of at least 0")
    return int(value)


def audit(value: Any) -> int | None:
    """Returns N, where every Nth call is also to run at full precision as a check, or None for no such checks."""
    _require(value is None or (_is_integer(value) and value >= 1), "audit", value, "an int of at least 1, or None")
    return None if value is None else int(value)


def executor(value: Any) -> Executor | None:
    expected = "a concurrent.futures.Executor, such as ThreadPoolExecutor() or a Dask client's get_executor()"
    _require(value is None or isinstance(value, Executor), "executor", value, expected)
    return value if isinstance(value, Executor) else None


def passes(value: Any) -> str:
    """Returns the text of the user's own pipeline, having checked that it parses and needs no samples."""
    _require(value is None or isinstance(value, str), "passes", value, "a pipeline's text, such as 'reassociate'")
    for step in Pipeline.parse(value or "").passes:
        if step.uses_samples:
            raise ArgumentError(
                f"{step.name} needs samples, and `passes` also run on shapes that have none; use motune opt"
            )
    return str(value or "")


def after_pass(value: Any) -> AfterPass | None:
    _require(value is None or callable(value), "after_pass", value, "a function of a pass's name and a graph")
    return value if callable(value) else None


def flag(value: Any, option: str) -> bool:
    _require(isinstance(value, bool | np.bool_), option, value, "True or False")
    return bool(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _require(condition: bool, option: str, value: Any, expected: str) -> None:
    if not condition:
        shown = "an array" if isinstance(value, np.ndarray) else reprlib.repr(value)
        raise ArgumentError(f"{option} is {shown}, and must be {expected}")
