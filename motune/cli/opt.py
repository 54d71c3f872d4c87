"""The `motune opt` subcommand: parses a graph from IR text (`.moir`), runs the named passes, and prints the result.

Like LLVM's `opt`, it is for testing and inspecting passes. A pass that measures errors, such as `adjust` (the search
for precisions), runs the graph on the samples given with `--input`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from motune.cli.calls import load_call
from motune.cli.loading import user_code
from motune.cli.options import METRIC_HELP, Plugins, PrintAfterAll, TargetName, Threads, check_output, print_graph
from motune.driver import options
from motune.driver.captures import Captures
from motune.errors import ArgumentError
from motune.files import replacing
from motune.ir.graph import Graph
from motune.ir.text.parser import parse
from motune.passes.manager import Context, Pipeline

_STANDARD_STREAM = Path("-")


def opt(
    file: Annotated[Path, Argument(help="A .moir file, or - for standard input.", allow_dash=True)],
    passes: Annotated[
        str | None, Option(metavar="PIPELINE", help="Such as simplify,mark,adjust{budget=1e-3},finalize.")
    ] = None,
    inputs: Annotated[
        list[Path] | None, Option("--input", metavar="NPZ", help="A sample, for adjust. Repeat it for more.")
    ] = None,
    plugins: Plugins = None,
    print_after_all: PrintAfterAll = False,
    time_passes: Annotated[bool, Option("--time-passes", help="Print each pass's time to standard error.")] = False,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", allow_dash=True, help="Write the IR here.")] = (
        _STANDARD_STREAM
    ),
    metric: Annotated[str, Option(help=METRIC_HELP)] = "rel",
    threads: Threads = None,
    target: TargetName = None,
) -> None:
    """Run passes on a graph, and print the result."""
    inputs, plugins = inputs or [], plugins or []
    check_output(None if output == _STANDARD_STREAM else output, [*inputs, *plugins])
    graph = _read(file)
    with user_code(plugins) as code:
        pipeline = Pipeline.parse(passes or "")
        context = Context(options.target(target), options.threads(threads), metric=options.metric(code.metric(metric)))
        captures = Captures(graph, context)
        # `add` returns the bound call and a `Sample`, which has the inputs and the graph's reference outputs.
        context.samples = [captures.add(load_call(path, captures.program), str(path))[1] for path in inputs]
        context.after_pass = print_graph if print_after_all else None
        graph = pipeline.run(graph, context)
    if time_passes:
        _print_times(context.timings)
    # The text form is UTF-8 whatever the terminal's encoding.
    if output == _STANDARD_STREAM:
        typer.echo(str(graph).encode(), nl=False)
    else:
        with replacing(output) as written:
            written.write(str(graph).encode())


def _read(file: Path) -> Graph:
    if file == _STANDARD_STREAM:
        return parse(sys.stdin.buffer.read(), "<stdin>")
    try:
        return parse(file.read_bytes(), str(file))
    except OSError as error:
        raise ArgumentError(f"cannot read {file}: {error.strerror}") from None


def _print_times(timings: Sequence[tuple[str, float]]) -> None:
    """Prints each pass's time and its share of the total to standard error, as IR comments."""
    total = sum(seconds for _, seconds in timings)
    for name, seconds in [*timings, ("total", total)]:
        typer.echo(f"// {1e3 * seconds:10.2f} ms {seconds / (total or 1):6.1%}  {name}", err=True)
