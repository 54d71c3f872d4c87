"""Translates the assumptions that PyTorch's exporter made about input sizes, from SymPy to motune's `Condition`s.

An export follows one side of each branch on a size, and assumes that every dynamic size is at least 2. The ONNX model
does not record this, so motune keeps the conditions, and uses an export only for calls that meet them. A `Size` is a
symbolic integer, and a `Condition` compares a `Size` with zero, as in `Condition(d0 - 2, ">=")`. The inputs' dimensions
are the sizes d0, d1 and so on.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from motune.frontends.torch.export import dimension_name
from motune.ir.sizes import Condition, Size, is_symbolic, maximum, minimum


class _Untranslatable(Exception):
    """Raised for a SymPy expression that cannot be written as a `Size` or as conditions."""


def conditions_of(extents: Sequence[Any], example: Sequence[int]) -> tuple[Condition, ...]:
    """Returns the conditions on the input dimensions under which an export is valid.

    `extents` has the exporter's int or `SymInt` for each dimension, and `example` has the values that were exported.
    """
    sizes = [Size.named(dimension_name(index)) for index in range(len(example))]
    values = {str(size): n for size, n in zip(sizes, example, strict=True)}
    # A pin fixes a dimension at its exported value. It stands in for any assumption that cannot be translated.
    pins = {str(size): Condition(size - n, "==") for size, n in zip(sizes, example, strict=True)}
    # `symbols` maps each SymPy symbol to the size of the first dimension that has it. `found` collects the conditions.
    symbols: dict[Any, int] = {}
    found, relations = [], []
    for size, extent in zip(sizes, extents, strict=True):
        # The exporter has fixed this dimension, or has derived it from other dimensions.
        if isinstance(extent, int) or not (expression := extent.node.expr).is_Symbol:
            found.append(pins[str(size)])
        # Two dimensions with the same symbol must be equal.
        elif expression in symbols:
            found.append(Condition(size - symbols[expression], "=="))
        else:
            # A new symbol has a range of values. An upper bound of 2**62 or more stands for no bound.
            symbols[expression], environment = size, extent.node.shape_env
            bounds = environment.var_to_range[expression]
            found.append(Condition(size - max(int(bounds.lower), 2), ">="))
            found += [Condition(int(bounds.upper) - size, ">=")] if bounds.upper < 2**62 else []
    # The exporter's other assumptions are its guards, which record the branches that it took on sizes, and the
    # assertions that it deferred to run time. All symbols share one `environment`.
    if symbols:
        asserted = [each for group in environment.deferred_runtime_asserts.values() for each in group]
        relations = [environment.replace(each.expr) for each in (*environment.guards, *asserted)]
    for relation in dict.fromkeys(relations):
        try:
            found += [*_conditions(relation, symbols, values)]
        except _Untranslatable:
            found += [pins[str(symbols[each])] for each in relation.free_symbols if each in symbols]
    # Repeated conditions, and conditions that mention no size, are dropped.
    return tuple({str(each): each for each in found if is_symbolic(each.size)}.values())


def _conditions(relation: Any, symbols: Mapping[Any, int], values: Mapping[str, int]) -> Iterator[Condition]:
    """Yields conditions that together imply a SymPy relation. For an `Or`, it takes a side that holds at `values`."""
    kind = type(relation).__name__
    if kind in ("And", "Or"):
        parts = [[*_conditions(each, symbols, values)] for each in relation.args]
        held = [part for part in parts if all(each.holds(values) for each in part)]
        if not held:
            raise _Untranslatable
        yield from held[0] if kind == "Or" else (each for part in parts for each in part)
    elif relation.is_Relational:
        gap = _size(relation.lhs, symbols) - _size(relation.rhs, symbols)
        # Between integers, every inequality can be written as `something >= 0`.
        sides = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
        yield Condition(sides[relation.rel_op], ">=") if relation.rel_op in sides else Condition(gap, relation.rel_op)
    elif kind != "BooleanTrue":
        raise _Untranslatable


def _size(expression: Any, symbols: Mapping[Any, int]) -> int:
    """Translates a SymPy integer expression to an int or a `Size`. `symbols` has the size for each SymPy symbol."""
    if expression.is_Integer:
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    match type(expression).__name__, [_size(each, symbols) for each in expression.args]:
        case "Add", terms:
            return sum(terms)
        case "Mul", factors:
            return math.prod(factors)
        case "Pow", [base, power] if not is_symbolic(power) and power >= 0:
            return math.prod([base] * power)
        case "FloorDiv" | "CleanDiv", [x, y] if not is_symbolic(y):
            return x // y
        case "Mod" | "PythonMod", [x, y] if not is_symbolic(y):
            return x % y
        case "Mod" | "PythonMod", _:
            return _remainder(expression.args[0], expression.args[1], symbols)
        case "Max" | "Min" as name, operands:
            return functools.reduce(maximum if name == "Max" else minimum, operands)
    raise _Untranslatable


def _remainder(x: Any, y: Any, symbols: Mapping[Any, int]) -> int:
    """Translates `x % y` for a symbolic `y`, if `y` cancels to a constant in `x / y`.

    For example, `(6*n*m) % (4*n)` becomes `(3*m % 2) * (2*n)`. A reshape with a -1 makes the exporter record
    assumptions about such remainders.
    """
    top, bottom = (x / y).cancel().as_numer_denom()
    if not bottom.is_Integer:
        raise _Untranslatable
    return _size(top, symbols) % int(bottom) * _size((y / bottom).cancel(), symbols)
