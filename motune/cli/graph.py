"""The `motune graph` subcommand: shows a program's matrix products and the data flow between them.

A node is a *site*, which is one product in the source, or with `--executions` a single run of a site. This file loads
or traces the program and picks the output format. `report/flow.py` builds the graph, as a `Flow`, and
`report/flow_formats.py` writes it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from typer import Argument, Option

from motune import api
from motune.cli.loading import user_code, warn
from motune.commands.tuned import TunedCommand
from motune.driver.captures import Captures
from motune.driver.pipeline import prepare
from motune.errors import ArgumentError
from motune.files import replacing
from motune.frontends import read_graph
from motune.ir.graph import Graph
from motune.passes.manager import Context
from motune.report.flow import Flow
from motune.report.flow_formats import as_dot, as_json, as_svg, as_text


class Format(enum.StrEnum):
    TEXT = "text"
    DOT = "dot"
    JSON = "json"
    SVG = "svg"


_SUFFIXES = {".txt": Format.TEXT, ".dot": Format.DOT, ".gv": Format.DOT, ".json": Format.JSON, ".svg": Format.SVG}
_WRITERS: Mapping[Format, Callable[[Flow], str]] = {
    Format.TEXT: lambda flow: as_text(flow).plain,
    Format.DOT: as_dot,
    Format.JSON: as_json,
    Format.SVG: as_svg,
}


def graph(
    program: Annotated[
        str, Argument(help="A .motune, .onnx or .moir file, file.py:function or package.module:function.")
    ],
    sample: Annotated[
        Path | None, Option("--input", metavar="NPZ", help="The call to trace a function or a model on, keyed by name.")
    ] = None,
    executions: Annotated[bool, Option("--executions", help="Show single executions, such as 3_2.")] = False,
    site: Annotated[int | None, Option(metavar="ID", help="Show only this site and those related to it.")] = None,
    format: Annotated[Format | None, Option(help="The default follows the output's suffix, or is text.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Write to this file.")] = None,
) -> None:
    """Show a program's matrix products, and the data that flows between them."""
    format = format or _format_of(output)
    flow = _read_flow(program, sample, executions)
    if site is not None:
        flow = flow.around(site)
    if output:
        with replacing(output) as file:
            file.write(_WRITERS[format](flow).encode())
    elif format is Format.TEXT:
        Console(soft_wrap=True).print(as_text(flow), end="")
    else:
        # These formats are UTF-8 whatever the terminal's encoding.
        typer.echo(_WRITERS[format](flow).encode(), nl=False)


def _format_of(output: Path | None) -> Format:
    """Returns the format that the output file's suffix names, or text if there is no file."""
    if output and output.suffix.lower() not in _SUFFIXES:
        raise ArgumentError(f"the suffix of {output} names no format; use {', '.join(_SUFFIXES)}, or give --format")
    return _SUFFIXES[output.suffix.lower()] if output else Format.TEXT


def _read_flow(program: str, sample: Path | None, executions: bool) -> Flow:
    """Builds the graph to show, from a saved `.motune` file, an IR file, or a function or model that it traces."""
    if program.endswith((".motune", ".moir")) and sample:
        raise ArgumentError(f"{program} already fixes the shapes of its inputs; leave out --input")
    if program.endswith(".motune"):
        tuned = api.load(program)
        if not executions:
            return Flow.of_report(tuned.report)
        if isinstance(tuned, TunedCommand):
            raise ArgumentError(f"{program} is a tuned command, which has only sites; leave out --executions")
        return Flow.of_executions(tuned.graph, {site.id: site.level for site in tuned.report.sites})
    # The graph goes through the same first passes as for tuning, so that its sites have the ids that `--pin` takes.
    untuned = prepare(read_graph(Path(program)), Context()) if program.endswith(".moir") else _traced(program, sample)
    return Flow.of_executions(untuned, {}) if executions else Flow.of_sites(untuned)


def _traced(reference: str, sample: Path | None) -> Graph:
    """Returns the IR of a Python function or an ONNX model on one sample, after the passes that precede tuning."""
    is_model = reference.endswith(".onnx")
    if not is_model and ".py" not in reference and ":" not in reference:
        raise ArgumentError(f"{reference!r} is not a program; give a .motune, .onnx or .moir file, or file.py:function")
    with user_code() as code:
        program = reference if is_model else code.function(reference)
        if sample is None:
            raise ArgumentError(f"{reference} is traced on one call; give its arguments with --input sample.npz")
        captures = Captures(program, Context())
        captures.add(sample, str(sample))
    warn(*captures.files.warnings)
    return captures.graph
