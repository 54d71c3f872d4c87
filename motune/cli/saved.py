"""The subcommands that take a saved `.motune` file: `run`, `verify`, `export` and `report`.

Such a file holds the result of `motune tune`. That is either a compiled program, or a *tuned command*: the precisions
chosen for the BLAS calls of an external executable. The subcommands' docstrings are their `--help` text.
"""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

from motune import api, archive
from motune.cli.calls import load_call
from motune.cli.commands import run_command, warnings_as_messages
from motune.cli.loading import user_code, warn
from motune.cli.options import METRIC_HELP, SAMPLES, AsJson, check_output, refuse_options
from motune.commands.tuned import PRELOAD, TunedCommand
from motune.errors import ArgumentError
from motune.export import KINDS
from motune.files import replacing
from motune.frontends.nesting import leaves
from motune.frontends.onnx import ModelProgram
from motune.frontends.program import Call
from motune.ir.graph import Graph
from motune.ir.types import Array
from motune.tuned import restore
from motune.verification import Verifier, criterion

SavedFile = Annotated[Path, Argument(help="A .motune file, from `motune tune -o` or Tuned.save.")]


def run(
    file: SavedFile,
    sample: Annotated[
        Path | None, Option("--input", metavar="NPZ", help="The arguments, keyed by parameter name.")
    ] = None,
    command: Annotated[
        str | None, Option("--command", metavar="COMMAND", help="What to run, if the file is a tuned command.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="NPZ", help="Write the outputs here, instead of showing them.")
    ] = None,
) -> None:
    """Call a saved program once, or run a command under a saved plan."""
    check_output(output, [file, *filter(None, [sample])])
    contents = archive.read(file)
    if isinstance(contents, archive.CommandContents):
        refuse_options("a tuned command", {"--input": sample, "--output": output})
        if command is None:
            raise ArgumentError(f"{file} is a tuned command; say what to run, as in --command './solver a.dat'")
        raise typer.Exit(run_command(TunedCommand.restore(contents), command))
    if command is not None or sample is None:
        raise ArgumentError(f"{file} holds a program, and not a tuned command; give its arguments with --input only")
    tuned, call = restore(contents), load_call(sample, contents.program)
    warn(*tuned.report.warnings)
    arrays = tuned(*call.args, **call.kwargs)
    # An ONNX model already returns its arrays by name. Any other program's results need names.
    if not isinstance(contents.program, ModelProgram):
        arrays = _outputs(arrays, call, contents.program.capture(call).graph)
    if output:
        _save_arrays(output, arrays)
        return
    for name, array in arrays.items():
        typer.echo(f"{name}: {array.dtype} of shape {array.shape}\n{np.array2string(array, threshold=100)}")


def verify(
    file: SavedFile,
    inputs: Annotated[list[Path], SAMPLES],
    budget: Annotated[float | None, Option(help="The largest error allowed. The default is the saved one.")] = None,
    metric: Annotated[str | None, Option(help=f"{METRIC_HELP} The default is the saved one.")] = None,
) -> None:
    """Measure a saved program's error on new samples. The exit status is 0 only if that is within the budget."""
    contents = archive.read(file)
    if isinstance(contents, archive.CommandContents):
        raise ArgumentError(f"{file} is a tuned command; to check its plan on more runs, tune with --holdout COMMAND")
    with user_code() as code:
        chosen, budget = criterion(contents.report, metric and code.metric(metric), budget)
        verifier = Verifier(contents, chosen)
        errors = [verifier.add(_as_sample(load_call(path, contents.program)), str(path)) for path in inputs]
    for path, error in zip(inputs, errors, strict=True):
        typer.echo(f"{error:<9.3g} {path}")
    passed = verifier.error <= budget
    verdict = "within" if passed else "OVER"
    typer.echo(f"The error under {chosen.name} is {verifier.error:.3g}, {verdict} the budget of {budget:g}.")
    raise typer.Exit(0 if passed else 1)


def export(
    file: SavedFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")],
    kind: Annotated[
        str | None, Option(help=f"{', '.join(KINDS)}, of which exe is the default; or {PRELOAD}, for a tuned command.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="CPU", help="A CPU's name, such as haswell. Its code need not run here.")
    ] = None,
) -> None:
    """Write a saved program as native code that needs no Python."""
    check_output(output, [file])
    tuned = api.load(file)
    if isinstance(tuned, TunedCommand):
        with warnings_as_messages():
            tuned.export(output, PRELOAD if kind is None else kind, target)
        return
    if kind == PRELOAD:
        raise ArgumentError(f"only a tuned command can be preloaded, and {file} holds a program; use --kind lib")
    tuned.export(output, "exe" if kind is None else kind, target)
    warn(*tuned.report.warnings)


def report(
    file: SavedFile,
    as_json: AsJson = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report as one page of HTML.")] = None,
) -> None:
    """Show a saved program's report."""
    check_output(html, [file])
    saved = api.load(file).report
    if html:
        with replacing(html) as page:
            page.write(saved.to_html().encode())
    if as_json or not html:
        typer.echo(saved.to_json() if as_json else str(saved))


def _as_sample(call: Call) -> Any:
    """Returns a call as a sample for the verifier, as a dict if it has only keyword arguments.

    A custom metric then sees the arguments in the same form as it did during tuning.
    """
    return call if call.args else call.kwargs


def _outputs(value: Any, call: Call, graph: Graph) -> dict[str, Array]:
    """Returns a call's results keyed by their paths, such as `result[0]`, and then its mutated arguments by name."""
    # The target of each write is an `Input` op, which has the argument's name.
    written = {vars(target.operator)["name"]: call.arrays[graph.inputs.index(target)] for target, _ in graph.writes}
    # Underscores are put in front until no result's path can clash with an argument's name.
    root = "result"
    while any(name.startswith(root) for name in written):
        root = f"_{root}"
    results = {path: np.asarray(leaf) for path, leaf in leaves(value, root).items()}
    # A result that is not numeric, such as None, cannot be saved and is left out.
    return {path: array for path, array in results.items() if array.dtype != object} | written


def _save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes the arrays as an `.npz` file, which replaces `path` atomically."""
    # `np.savez` takes the names as keywords, so an array named `file` would clash with its own parameter.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as npz:
        for name, array in arrays.items():
            with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
