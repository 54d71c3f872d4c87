"""The command line. It mirrors the API."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from motune import api
from motune.cli.doctor import describe_machine
from motune.cli.loading import UserCode, load_sample, parse_pins
from motune.errors import MotuneError
from motune.passes.metrics import METRICS
from motune.passes.strategies import STRATEGIES

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

TargetOption = Annotated[
    str | None, Option(metavar="CPU", help="A CPU's name, such as haswell. The default is this CPU.")
]


def main() -> None:
    app(prog_name="motune")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"motune {version('motune')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Make matrix-heavy NumPy programs as fast as their error budget allows."""


@app.command()
def tune(
    program: Annotated[str, Argument(help="file.py:function, or a .moir file.")],
    inputs: Annotated[
        list[Path],
        Option("--input", metavar="NPZ", help="One sample, keyed by parameter name. Repeat it for more."),
    ],
    budget: Annotated[float, Option(help="The largest error allowed.")],
    metric: Annotated[str, Option(help=f"{', '.join(METRICS)}, or file.py:function.")] = "rel",
    holdout: Annotated[
        list[Path] | None, Option(metavar="NPZ", help="A sample that only checks the plan. Repeat it for more.")
    ] = None,
    levels: Annotated[str | None, Option(help="The levels to consider, such as int8,int16.")] = None,
    pin: Annotated[
        list[str] | None, Option(metavar="SITE=LEVEL", help="A level that a site must take. Repeat it for more.")
    ] = None,
    strategy: Annotated[str, Option(help=f"{' or '.join(STRATEGIES)}.")] = "refine",
    threads: Annotated[int | None, Option(help="Threads per call. The default is one per core.")] = None,
    target: TargetOption = None,
    time_limit: Annotated[float | None, Option(help="Seconds after which the search stops.")] = None,
    seed: Annotated[int, Option(help="Picks the samples to hold out.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Tune a program to an error budget, and print the report."""
    # Whatever the user's program prints must not mix with the report.
    with _errors_as_messages(), UserCode() as code, contextlib.redirect_stdout(sys.stderr):
        is_graph = program.endswith(".moir")
        tuned = api.tune(
            program if is_graph else code.function(program),
            [load_sample(path, scalars=not is_graph) for path in inputs],
            budget,
            metric=code.function(metric) if ":" in metric else metric,
            holdout=[load_sample(path, scalars=not is_graph) for path in holdout] if holdout else None,
            levels=None if levels is None else [name.strip() for name in levels.split(",")],
            pin=parse_pins(pin or ()),
            strategy=strategy,
            threads=threads,
            target=target,
            time_limit=time_limit,
            seed=seed,
        )
    typer.echo(tuned.report.to_json() if as_json else str(tuned.report))


@app.command()
def doctor(target: TargetOption = None) -> None:
    """Show the CPU, its native levels and their measured speeds."""
    with _errors_as_messages():
        describe_machine(target)


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    try:
        yield
    except MotuneError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
