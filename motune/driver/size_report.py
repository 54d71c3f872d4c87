"""Adds a program's dynamic dimensions to its tuning report.

A dimension (an argument's axis, or an int argument) is dynamic if it is declared so or varies between the samples. It
normally becomes a *named size*, a symbol that the compiled code reads in each call, so that new values need no
compiling.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from motune.driver.dispatch import Dispatcher
from motune.frontends.dimensions import Dimension, declared, extents_of, split_signature
from motune.frontends.program import Call
from motune.report import Report, SizeRange


def with_sizes(report: Report, dispatcher: Dispatcher, calls: Iterable[Call]) -> Report:
    """Returns the report with the range of values that each dynamic dimension has in `calls`.

    It also adds a warning wherever a named size was not possible, since each new value then costs a compilation.
    """
    values: dict[Dimension, list[int]] = {}
    names: dict[Dimension, str] = {}
    warnings = [f"Each new shape is compiled, since {cause}" for cause in dispatcher.refusals.values()]
    for call in calls:
        extents, family = extents_of(dispatcher.program.leaves(call)), split_signature(call.signature)[0]
        # A *general* variant is code with named sizes, for one *family* of calls: those that differ only in their
        # dimensions. `free` collects the dimensions that are symbolic in any of them.
        free = {each for general in dispatcher.general_in(family) for each in general.symbolic(extents)}
        for each, name in dispatcher.dynamic(call, extents).items():
            names[each] = name
            values.setdefault(each, []).append(extents[each])
        if dispatcher.first.compiler.takes_sizes and family not in dispatcher.refusals:
            # These were declared dynamic, but became plain numbers because the program uses their values.
            pinned = [x for x in declared(dispatcher.declarations, extents) if x not in free and extents[x] > 0]
            warnings += [f"The program needs the value of {x}, so each new one is compiled." for x in pinned]
    ranges: dict[object, SizeRange] = {}
    for each, name in names.items():
        ranges.setdefault(name or each, SizeRange(name, *each, min(values[each]), max(values[each])))
    return replace(report, sizes=tuple(ranges.values()), warnings=(*report.warnings, *dict.fromkeys(warnings)))
