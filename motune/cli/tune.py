"""`motune tune`: search, print the report, and save the result."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from motune import api
from motune.cli.loading import UserCode
from motune.cli.options import (
    METRIC_HELP,
    AsJson,
    Plugins,
    PrintAfterAll,
    Samples,
    TargetName,
    Threads,
    check_output,
    print_graph,
)
from motune.errors import ArgumentError
from motune.levels.options import split_outside_braces
from motune.search.strategies import STRATEGIES


def tune(
    program: Annotated[str, Argument(help="file.py:function, package.module:function, a .onnx model or a .moir file.")],
    inputs: Samples,
    budget: Annotated[float, Option(help="The largest error allowed.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the tuned program to this .motune file.")
    ] = None,
    metric: Annotated[str, Option(help=METRIC_HELP)] = "rel",
    holdout: Annotated[
        list[Path] | None, Option(metavar="NPZ", help="A sample that only checks the plan. Repeat it for more.")
    ] = None,
    levels: Annotated[str | None, Option(help="The levels to consider, such as int8,int16.")] = None,
    pin: Annotated[
        list[str] | None, Option(metavar="SITE=LEVEL", help="A level that a site must take. Repeat it for more.")
    ] = None,
    strategy: Annotated[str, Option(help=f"{' or '.join(STRATEGIES)}.")] = "refine",
    threads: Threads = None,
    target: TargetName = None,
    time_limit: Annotated[float | None, Option(help="Seconds after which the search stops.")] = None,
    seed: Annotated[int, Option(help="Picks the samples to hold out.")] = 0,
    guard: Annotated[bool, Option(help="Check each call's lowered products, and fall back to full precision.")] = True,
    integer_only: Annotated[bool, Option("--integer-only", help="Compute on int8 and int16 alone.")] = False,
    passes: Annotated[str | None, Option(metavar="PIPELINE", help="Passes to run after simplify.")] = None,
    dynamic: Annotated[
        list[str] | None,
        Option(metavar="ARGUMENT[:AXIS][=NAME]", help="An axis or an int that will change. Repeat it for more."),
    ] = None,
    plugins: Plugins = None,
    print_after_all: PrintAfterAll = False,
    as_json: AsJson = False,
) -> None:
    """Tune a program to an error budget, and print the report."""
    sources = [Path(name.rpartition(":")[0] or name) for name in (program, metric)]
    check_output(output, [*sources, *inputs, *(holdout or ()), *(plugins or ())])
    # Whatever the user's program prints must not mix with the report.
    with contextlib.redirect_stdout(sys.stderr), UserCode(plugins or ()) as code:
        tuned = api.tune(
            program if program.endswith((".moir", ".onnx")) else code.function(program),
            inputs,
            budget,
            metric=code.metric(metric),
            holdout=holdout or None,
            levels=None if levels is None else [name.strip() for name in split_outside_braces(levels)],
            pin=_parse_pins(pin or ()),
            strategy=strategy,
            threads=threads,
            target=target,
            time_limit=time_limit,
            seed=seed,
            guard=guard,
            integer_only=integer_only,
            passes=passes,
            dynamic=_parse_dynamic(dynamic or ()),
            after_pass=print_graph if print_after_all else None,
        )
    if output:
        tuned.save(output)
    typer.echo(tuned.report.to_json() if as_json else str(tuned.report))


def _parse_pins(pins: Iterable[str]) -> dict[int | str, str]:
    levels: dict[int | str, str] = {}
    for pin in pins:
        if not (match := re.fullmatch(r"(?:(\d{1,9})|([^=]*[^=\d][^=]*))=(.+)", pin)):
            raise ArgumentError(f"--pin {pin} must be a site's id or a node's name, and a level, such as --pin 2=fp32")
        levels[match[2] or int(match[1])] = match[3]
    return levels


def _parse_dynamic(items: Iterable[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in items:
        if not (match := re.fullmatch(r"([^=]+?)(?::(-?\d{1,2}))?(?:=(.+))?", item)):
            raise ArgumentError(f"--dynamic {item} must name an argument, as in --dynamic x:0=batch")
        found.setdefault(match[1], {})[match[2] and int(match[2])] = match[3] or True
    return found
