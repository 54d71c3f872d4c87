"""Gives searches a table of times in place of a clock. Errors stay real, and plans are the same on every CPU."""

import contextlib
from collections.abc import Iterator
from unittest import mock

from motune.backends.cpu import Target
from motune.ir.plan import LEVEL
from motune.levels import LOW_BIT_LEVELS, STRASSEN_LEVELS, level_named
from motune.search.evaluator import Cost, Profile
from motune.search.measured import MeasuredEvaluator

#: In the ratios of the instruction peaks with AVX-512 VNNI and BF16.
SECONDS = {"fp64": 8.0, "fp32": 4.0, "int16": 2.0, "fp16": 4.1, "bf16": 2.0, "int8r": 1.0, "int8": 1.0}
#: There, these have int8's instruction, and so are offered only by name.
SEVEN_BITS = {"int7r": 1.0, "int7": 1.0}
SECONDS |= SEVEN_BITS | {name: SECONDS[name[:4]] * (7 / 8) ** x.halvings for name, x in STRASSEN_LEVELS.items()}
#: These go by their bytes, as a product with a vector does.
SECONDS |= {name: level.bits / 8 for name, level in LOW_BIT_LEVELS.items()}


@contextlib.contextmanager
def steady_times() -> Iterator[None]:
    def profile_levels(calls, decisions, *_):
        return Profile([[Cost(SECONDS[level_named(name).name], 0.1) for name in d.choices] for d in decisions], 1.0)

    def race(machine, plans):
        names = [plan.of_kind(LEVEL) for plan in plans]
        return [
            sum(SECONDS[level_named(n.get(site.key, site.level.name)).name] for site in machine.sites) for n in names
        ]

    with (
        mock.patch("motune.search.measured.profile_levels", profile_levels),
        mock.patch.object(MeasuredEvaluator, "race", race),
        mock.patch.object(Target, "can_gain", lambda _, level, streams_constant: level.name not in SEVEN_BITS),
    ):
        yield
