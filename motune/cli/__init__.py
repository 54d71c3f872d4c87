"""The `motune` command line: builds the Typer application and registers its subcommands.

Each subcommand is a function in a module of this package, and most are thin wrappers of the Python API. Their
docstrings are the `--help` text.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated

import typer
from typer import Option

from motune.cli import doctor, graph, opt, saved, tune
from motune.cli.loading import user_code
from motune.cli.options import Plugins
from motune.errors import MotuneError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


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
    plugins: Plugins = None,
) -> None:
    """Make matrix-heavy NumPy programs as fast as their error budget allows."""
    with _errors_as_messages(), user_code(plugins):
        # Entering `user_code` loads the plug-ins, before any subcommand runs.
        pass


@contextlib.contextmanager
def _errors_as_messages() -> Iterator[None]:
    """Turns an error that the user can cause into a message on standard error and exit status 1, with no traceback."""
    try:
        yield
    except MotuneError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    except MemoryError as error:
        typer.echo(f"error: there is not enough memory for this program's tensors. {error}", err=True)
        raise typer.Exit(1) from None


for _command in (tune.tune, saved.run, saved.verify, saved.export, graph.graph, saved.report, opt.opt, doctor.doctor):
    app.command()(_errors_as_messages()(_command))
