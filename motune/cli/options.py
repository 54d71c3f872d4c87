"""Declares the options that several `motune` subcommands share, and the checks on their values.

Each option is an `Annotated` type, which Typer reads from a subcommand's signature.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from motune.errors import ArgumentError
from motune.files import require_writable
from motune.ir.graph import Graph
from motune.search.metrics import METRICS

METRIC_HELP = f"{', '.join(METRICS)}, or file.py:function."
SAMPLES = Option("--input", metavar="NPZ", help="One sample, keyed by parameter name. Repeat it for more.")

TargetName = Annotated[
    str | None, Option(metavar="CPU", help="A CPU's name, such as haswell. The default is this CPU.")
]
Threads = Annotated[int | None, Option(help="Threads per call. The default is one per core.")]
Plugins = Annotated[
    list[Path] | None,
    Option("--load", metavar="PY", help="A file that registers passes, levels or strategies. Repeat it for more."),
]
PrintAfterAll = Annotated[bool, Option("--print-after-all", help="Print the IR to standard error after each pass.")]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]


def print_graph(name: str, graph: Graph) -> None:
    """Prints the IR after the pass `name` to standard error. It is the callback behind `--print-after-all`."""
    echo(f"// IR after {name}\n{graph}".encode(), err=True)


def refuse_options(subject: str, options: Mapping[str, object]) -> None:
    """Raises an error if any of these options was given, saying that it does not apply to `subject`.

    `options` maps flags to their values. None, False and [] mean that a flag was not given.
    """
    for name, value in options.items():
        if value is not None and value is not False and value != []:
            raise ArgumentError(f"{name} does not apply to {subject}; leave it out")


def check_output(output: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Refuses, before any work is done, an output file that cannot be written or that is one of the inputs."""
    if output is None:
        return
    require_writable(output)
    if output.is_file() and any(input.is_file() and output.samefile(input) for input in inputs):
        raise ArgumentError(f"{output} is one of this command's inputs; write to another file")
