"""Holds the short explanations that a report shows for its terms: precision levels, metrics and search strategies.

The text report prints some explanations beside the terms, and the HTML page lists all its terms under "Terms".
"""

from __future__ import annotations

import re

from motune.report.palette import rank
from motune.report.records import ReportFields

#: For each pattern of level names, its explanation, which may refer to the pattern's groups.
_LEVELS = {
    r"fp(64|32|16)": r"\1-bit floats",
    r"bf16": "16-bit floats with float32's range and fewer digits",
    r"tf32": "float32 rounded to 11 bits, on a GPU's tensor cores",
    r"int(\d+)": r"\1-bit integers, scaled by row and column",
    r"int(\d+)r": r"\1-bit integers, after a rotation that evens out outliers",
    r"fp(\d+)s\d": r"\1-bit floats, with fewer multiplications by Strassen's algorithm",
    r"fp16x(\d)": r"\1 products of 16-bit floats, which correct each other's rounding",
    r"w(\d)": r"\1-bit weights",
    r"sr(\d)": r"\1-bit weights, rounded at random",
}
_METRICS = {
    "rel": "the norm of the difference from the original's result, over that result's norm",
    "max_abs": "the largest absolute difference from the original's result",
    "cosine": "1 minus the cosine between a row and the original's, for the worst row",
    "top1": "the share of rows whose largest entry is not the original's",
}
_STRATEGIES = {
    "refine": "estimates what each level adds to the error, and verifies the fastest plans that fit",
    "levelized": "lowers the sites in order, and raises those to blame for too much error",
}
_GENERAL = {
    "site": "one matrix product in the program, however often it runs",
    "level": "the precision at which a site runs",
    "plan": "a level for every site",
    "M×K×N": "an M×K matrix times a K×N one; “12 of” before it means a batch of 12 such products",
    "own error": "the relative error of a site's result, on exact operands",
    "margin": "what is added to an error for inputs that differ from the samples; more samples narrow it",
    "pin": "a level that you fix for a site, so that the search leaves it",
}


def level(name: str) -> str:
    """Returns the explanation of a precision level, such as `int8`."""
    matches = ((re.fullmatch(pattern, name), meaning) for pattern, meaning in _LEVELS.items())
    return next((match.expand(meaning) for match, meaning in matches if match), "a plug-in's level")


def metric(name: str | None) -> str:
    return _METRICS.get(name or "", "your own metric")


def strategy(name: str | None) -> str:
    """Returns what a search strategy does, as a phrase that can follow "which"."""
    return _STRATEGIES.get(name or "", "comes from a plug-in")


def terms(report: ReportFields) -> list[tuple[str, str]]:
    """Returns each term that this report's page uses, with its meaning."""
    return [
        *_GENERAL.items(),
        *([(report.metric, metric(report.metric))] if report.metric else []),
        *([(report.strategy, f"the search, which {strategy(report.strategy)}")] if report.strategy else []),
        *((name, level(name)) for name in sorted(report.levels, key=rank)),
    ]
