"""The `motune tune` subcommand: searches for the fastest precisions within an error budget, and prints the report.

It tunes either a program on `.npz` samples, through `api.tune`, or with `--command` an external executable that calls a
BLAS, through `api.tune_command`. Each mode refuses the other's options. `--output` saves the result.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from motune import api
from motune.cli.commands import check_command_output, exiting_on_signals
from motune.cli.loading import user_code
from motune.cli.options import (
    METRIC_HELP,
    SAMPLES,
    AsJson,
    Plugins,
    PrintAfterAll,
    TargetName,
    Threads,
    check_output,
    print_graph,
    refuse_options,
)
from motune.commands.options import DEFAULT_TIMEOUT
from motune.commands.tuned import TunedCommand
from motune.errors import ArgumentError
from motune.levels.options import split_outside_braces
from motune.search.strategies import STRATEGIES
from motune.tuned import Tuned


def tune(
    budget: Annotated[float, Option(help="The largest error allowed.")],
    program: Annotated[
        str | None, Argument(help="file.py:function, package.module:function, a .onnx model or a .moir file.")
    ] = None,
    inputs: Annotated[list[Path] | None, SAMPLES] = None,
    commands: Annotated[
        list[str] | None,
        Option("--command", metavar="COMMAND", help="One run of any program that calls a BLAS. Repeat it for more."),
    ] = None,
    results: Annotated[
        list[Path] | None,
        Option("--result", metavar="FILE", help="A file that a command writes. The default is its output, or -."),
    ] = None,
    match: Annotated[
        str | None, Option(metavar="PATTERN", help="Compare only the lines that this regular expression finds.")
    ] = None,
    timeout: Annotated[
        float | None, Option(help=f"Seconds after which a command is killed. The default is {DEFAULT_TIMEOUT:g}.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the tuned program to this .motune file.")
    ] = None,
    metric: Annotated[str, Option(help=METRIC_HELP)] = "rel",
    holdout: Annotated[
        list[str] | None,
        Option(metavar="NPZ|COMMAND", help="A sample that only checks the plan. Repeat it for more."),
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
    """Tune a program, or a command, to an error budget, and print the report."""
    # The files of the program and of a custom metric, without any `:function`. The output must not overwrite them.
    sources = [Path(name.rpartition(":")[0] or name) for name in (program or "", metric)]
    names = None if levels is None else [name.strip() for name in split_outside_braces(levels)]
    shared: dict[str, Any] = {"levels": names, "pin": _parse_pins(pin or ()), "strategy": strategy, "target": target}
    shared |= {"time_limit": time_limit, "seed": seed, "guard": guard}
    tuned: Tuned | TunedCommand
    with user_code(plugins) as code:
        if commands:
            if program is not None:
                raise ArgumentError(f"{program} follows --command; put the whole command in quotes, or leave it out")
            if threads is not None:
                raise ArgumentError("a command keeps its BLAS's threads; set OMP_NUM_THREADS in place of --threads")
            unused = {"--input": inputs, "--integer-only": integer_only, "--passes": passes, "--dynamic": dynamic}
            refuse_options("a command", unused | {"--print-after-all": print_after_all})
            check_command_output(output, [*commands, *(holdout or ())], [*sources, *(plugins or ())], results or ())
            with exiting_on_signals():
                tuned = api.tune_command(
                    commands,
                    budget,
                    results=results,
                    match=match,
                    metric=code.metric(metric),
                    holdout=holdout or None,
                    timeout=DEFAULT_TIMEOUT if timeout is None else timeout,
                    **shared,
                )
        elif program is None or not inputs:
            raise typer.BadParameter("give a program with --input sample.npz, or --command './solver a.dat'")
        else:
            refuse_options("a program with --input", {"--result": results, "--match": match, "--timeout": timeout})
            held = [*map(Path, holdout or ())]
            check_output(output, [*sources, *inputs, *held, *(plugins or ())])
            tuned = api.tune(
                program if program.endswith((".moir", ".onnx")) else code.function(program),
                inputs,
                budget,
                metric=code.metric(metric),
                holdout=held or None,
                threads=threads,
                integer_only=integer_only,
                passes=passes,
                dynamic=_parse_dynamic(dynamic or ()),
                after_pass=print_graph if print_after_all else None,
                **shared,
            )
    if output:
        tuned.save(output)
    typer.echo(tuned.report.to_json() if as_json else str(tuned.report))


def _parse_pins(pins: Iterable[str]) -> dict[int | str, str]:
    """Parses each `--pin SITE=LEVEL`, which fixes a matrix product's precision.

    A SITE of only digits is an id. Any other is a pattern of names, such as a model's node or a source location.
    """
    levels: dict[int | str, str] = {}
    for pin in pins:
        if not (match := re.fullmatch(r"(?:(\d{1,9})|([^=]*[^=\d][^=]*))=(.+)", pin)):
            raise ArgumentError(f"--pin {pin} must be a site's id or a node's name, and a level, such as --pin 2=fp32")
        levels[match[2] or int(match[1])] = match[3]
    return levels


def _parse_dynamic(items: Iterable[str]) -> dict[str, Any]:
    """Parses each `--dynamic ARGUMENT[:AXIS][=NAME]` into `{argument: {axis: name}}`, for `api.tune`.

    The option declares a size that will change between calls. `x:0=batch` gives `{"x": {0: "batch"}}`. With no AXIS the
    key is None, which means every axis or an int argument. With no NAME the value is True.
    """
    found: dict[str, Any] = {}
    for item in items:
        if not (match := re.fullmatch(r"([^=]+?)(?::(-?\d{1,2}))?(?:=(.+))?", item)):
            raise ArgumentError(f"--dynamic {item} must name an argument, as in --dynamic x:0=batch")
        found.setdefault(match[1], {})[match[2] and int(match[2])] = match[3] or True
    return found
