"""Defines motune's public functions, which validate their options and hand the work to the layers below.

`tune` and `compile` turn a function, model or graph into native code, and `tune_command` tunes an external program's
BLAS calls. A *site* is a matrix product in the program, a *level* is a precision for it, such as `bf16` or `int8`, and
a *plan* gives each site a level. The *guard* is a run-time check that falls back to full precision. A *signature* is a
call's dtypes, shapes and static arguments, and a *named size* is a dimension that is only given at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from os import PathLike
from typing import Any

import networkx as nx

from motune import archive
from motune.audit import Audit
from motune.cache import Cache
from motune.commands import options as command_options
from motune.commands.process import CommandLine
from motune.commands.tuned import TunedCommand
from motune.commands.tuning import Request, tune_commands
from motune.driver import options
from motune.driver.captures import Captures
from motune.errors import ArgumentError, needing_memory
from motune.frontends import Program as OpenProgram
from motune.ir.analysis import sites
from motune.ir.graph import Graph
from motune.ir.limits import MEMORY
from motune.ir.text import parser
from motune.levels import level_named
from motune.passes.adjust import Adjuster
from motune.passes.manager import AfterPass, Context
from motune.report.progress import progress_bar
from motune.search.attempt import Goal
from motune.search.metrics import Outcome
from motune.tuned import Tuned, as_path, restore
from motune.tuning import compile_program, tune_program
from motune.verification import audit_of, recognisable_metric

#: A function, a module, a graph, or the path of a `.onnx` or `.moir` file. The CLI passes a front end's `Program`.
Program = Callable[..., Any] | Graph | str | PathLike[str] | OpenProgram
#: One call: a tuple of positional arguments, a dict of keyword arguments, or the path of an `.npz` file of them.
Sample = tuple[Any, ...] | Mapping[str, Any] | str | PathLike[str]
#: The dimensions that vary, keyed by argument name. A value is a size's name or True, which covers an int argument or
#: all of an array's axes. It can also be a dict of such values keyed by axis, as in `{"x": {0: "batch"}}`.
Dynamic = Mapping[str, str | bool | Mapping[int, str | bool]]

#: The most bytes of packed constants that tuning keeps cached while no candidate plan uses them.
_CACHE_BYTES = MEMORY // 8


def tune(
    program: Program,
    samples: Iterable[Sample],
    budget: float,
    *,
    metric: str | Callable[[Outcome, Outcome], float] = "rel",
    holdout: Iterable[Sample] | None = None,
    levels: Iterable[str] | None = None,
    pin: Mapping[int, str] | Mapping[str, str] | Mapping[int | str, str] | None = None,
    strategy: str = "refine",
    threads: int | None = None,
    target: str | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    guard: bool = True,
    integer_only: bool = False,
    executor: Executor | None = None,
    audit: int | None = None,
    passes: str | None = None,
    after_pass: AfterPass | None = None,
    dynamic: Dynamic | None = None,
) -> Tuned:
    """Compile a program with each matrix product at the fastest level that keeps its outputs within a budget.

    The error is measured on the samples, against the program itself. It is not proved for other inputs, but a guard
    predicts it in each call, and goes back to full precision where it would exceed the budget.

    Args:
        program: A function of NumPy arrays, a PyTorch module, a `Graph`, or the path of a `.onnx` or `.moir` file.
        samples: Typical calls, each a tuple of positional arguments, a dict of keyword arguments, or the path of an
            `.npz` file keyed by parameter name. Files are in memory one at a time.
        budget: The largest error allowed, over all samples and outputs.
        metric: "rel", "max_abs", "cosine", "top1", or a function of the reference's and the result's `Outcome`.
        holdout: Calls that only check the plan. By default a quarter of the samples, if there are four or more.
        levels: The levels to consider, besides the program's own precision. By default those that can be faster.
        pin: Levels that sites must take, by site id, or by a pattern of module paths or of a model's node names.
        strategy: "refine" or "levelized".
        threads: How many threads a call uses. By default one per available core.
        target: The name of the CPU to compile for, or "cuda" for the current GPU. By default this CPU.
        time_limit: Seconds after which the search stops with its best verified plan. Ctrl-C does the same.
        seed: Picks the samples to hold out, and the roundings of stochastic levels.
        guard: Whether each call predicts its error, and reruns at full precision if that is over the budget.
        integer_only: Whether to compute on int8 and int16 alone, between the inputs and the outputs.
        executor: Spreads the samples over its workers when a plan's error is measured. Timing stays in this process.
        audit: With N, every Nth call also runs at full precision, and the two results are compared under the metric.
        passes: A pipeline's text, such as "reassociate". It runs after `simplify`, and the budget covers its rounding.
        after_pass: Is called with each pass's name and the graph that it returned. `print` shows them all.
        dynamic: The axes and ints that will change from call to call, as in `{"x": {0: "batch"}, "position": True}`.
            Those that differ between the samples, and a model's dynamic axes, need no mention.

    Raises:
        MotuneError: The program cannot be traced, an option is wrong, or no plan meets the budget.
    """
    seed = options.seed(seed)
    pins = options.pins(pin, seed)
    # The search pass. `()` is its pins, which are filled in later: matching a pattern needs the captured program.
    adjuster = Adjuster(
        options.budget(budget), strategy, options.levels(levels, seed), (), options.flag(integer_only, "integer_only")
    )
    context = Context(
        options.target(target),
        options.threads(threads),
        metric=recognisable_metric(metric),
        guarded=options.flag(guard, "guard"),
        deadline=options.deadline(time_limit),
        executor=options.executor(executor),
        cache=Cache(_CACHE_BYTES),
        after_pass=options.after_pass(after_pass),
    )
    searched = options.samples(samples, "samples")
    held = None if holdout is None else options.samples(holdout, "holdout")
    auditor = Audit(every, context.metric, adjuster.budget) if (every := options.audit(audit)) else None
    with needing_memory("tune the program"), progress_bar() as context.progress:
        captures = Captures(program, context, options.passes(passes), options.dynamic(dynamic), adjuster.integer_only)
        return tune_program(captures, searched, held, seed, adjuster, pins, threads, auditor)


def tune_command(
    commands: str | Iterable[CommandLine],
    budget: float,
    *,
    results: str | PathLike[str] | Iterable[str | PathLike[str]] | None = None,
    match: str | None = None,
    metric: str | Callable[[Outcome, Outcome], float] = "rel",
    holdout: str | Iterable[CommandLine] | None = None,
    levels: Iterable[str] | None = None,
    pin: Mapping[int, str] | Mapping[str, str] | Mapping[int | str, str] | None = None,
    strategy: str = "refine",
    target: str | None = None,
    time_limit: float | None = None,
    timeout: float | None = command_options.DEFAULT_TIMEOUT,
    seed: int = 0,
    guard: bool = True,
    cwd: str | PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> TunedCommand:
    """Find the fastest level for each BLAS call of any program that keeps its results within a budget.

    The program needs no source and no change: each command is run many times, under a preloaded library.

    Args:
        commands: Typical runs. Each is a list of words, or a string that is split into them. There is no shell.
        budget: The largest error allowed, over all commands and results.
        results: The files to compare: `.npy`, `.npz` or text with numbers. "-" is standard output, the default.
        match: A regular expression. Only the lines of text in which it finds something are compared.
        metric: As for `tune`. A function gets each `Outcome.value` as a dict from the results' names to arrays.
        holdout: Commands that only check the plan. By default a quarter of the commands, if there are four or more.
        levels: The levels to consider. By default those that the CPU multiplies natively.
        pin: Levels that sites must take, by site id, or by a pattern of their sources in the report.
        timeout: Seconds after which a run is killed, or None to wait for ever.
        cwd: The folder in which the commands run, and from which the results' paths start.
        env: The commands' whole environment, in place of this process's.

    The other arguments are as for `tune`.

    Raises:
        MotuneError: A command fails, calls no BLAS or has no repeatable result, or an option is wrong.
    """
    folder, seed = command_options.folder(cwd), options.seed(seed)
    searched = command_options.commands(commands, "commands", folder)
    held = None if holdout is None else command_options.commands(holdout, "holdout", folder)
    running = command_options.Running.checked(results, match, timeout, env, folder)
    request = Request(
        Goal(options.budget(budget), strategy, options.levels(levels, seed)),
        options.pins(pin, seed),
        recognisable_metric(metric),
        target,
        options.flag(guard, "guard"),
        seed,
        options.deadline(time_limit),
    )
    with needing_memory("tune the command"), progress_bar() as request.progress:
        return tune_commands(searched, held, running, request)


def compile(
    program: Program,
    sample: Sample,
    level: str | Mapping[int, str] | None = None,
    *,
    threads: int | None = None,
    target: str | None = None,
    guard: bool = False,
    passes: str | None = None,
    after_pass: AfterPass | None = None,
    dynamic: Dynamic | None = None,
) -> Tuned:
    """Compile a program at the given levels. There is no search, and so no promise about the error.

    `level` is one name for every site that can take it, a dict from site ids to names, or None for the
    program's own precision. A guard takes its limits from the one sample. The other arguments are as for `tune`.
    """
    levels = str(level_named(level)) if isinstance(level, str) else options.levels_by_site(level, "level")
    context = Context(options.target(target), options.threads(threads), guarded=options.flag(guard, "guard"))
    context.after_pass, context.cache = options.after_pass(after_pass), Cache(_CACHE_BYTES)
    with needing_memory("compile the program"):
        captures = Captures(program, context, options.passes(passes), options.dynamic(dynamic))
        return compile_program(captures, sample, levels)


def trace(program: Program, sample: Sample, *, dynamic: Dynamic | None = None) -> Graph:
    """Return the program's graph for one call, checked against the program, simplified, and labelled with site ids.

    The dimensions that `dynamic` declares, as in `tune`, become named sizes.
    """
    with needing_memory("trace the program"):
        captures = Captures(program, Context(), dynamic=options.dynamic(dynamic))
        captures.add(sample, "sample")
        return captures.sized_graph()


def parse(text: str) -> Graph:
    """Parse the IR's text form, which `str(graph)` prints, into a graph."""
    if not isinstance(text, str):
        raise ArgumentError(f"parse takes a graph's text, and got {type(text).__name__}; read the file first")
    return parser.parse(text)


def load(
    path: str | PathLike[str], *, audit: int | None = None, metric: Callable[[Outcome, Outcome], float] | None = None
) -> Tuned | TunedCommand:
    """Load a program that `save` wrote. This needs neither the source nor a search, and runs no code from the file.

    Each signature is compiled when it is first called, for this machine unless the program was tuned with a `target` or
    `threads`. `audit` is as for `tune`. A file holds no code, so if the program was tuned with a function as its
    metric, an audit needs that function again as `metric`.
    """
    with needing_memory(f"load {path}"):
        contents = archive.read(as_path(path))
        if isinstance(contents, archive.CommandContents):
            if audit is not None:
                raise ArgumentError(f"{path} is a tuned command, which has no calls to audit; leave out audit")
            return TunedCommand.restore(contents)
        return restore(contents, audit_of(contents.report, options.audit(audit), metric))


def related(graph: Graph) -> nx.DiGraph[int]:
    """Return the data flow between a graph's sites: a node for each site id, and an edge a→b where b reads a's result.

    The data may pass through other operators on the way, and loops make cycles. A site's "related sites" are its
    ancestors in the returned graph.
    """
    if not isinstance(graph, Graph):
        got = type(graph).__name__
        raise ArgumentError(f"related takes a Graph, and got {got}; use motune.trace(...) or tuned.graph")
    return sites.related(graph)
