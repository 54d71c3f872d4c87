"""Implements `motune.tune` and `motune.compile`: captures a program, chooses its precisions and builds the `Tuned`.

`motune.api` has validated the options by then. A *site* is a matrix product in the program, a *level* is a precision
for it, and a *plan* gives each site a level. A *signature* is a call's dtypes, shapes and static arguments. The *rival*
is what the user would run without motune, such as the original function or ONNX Runtime. *Held-out* samples take no
part in the search, and only check its result.
"""

from __future__ import annotations

import contextlib
import gc
import math
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

from motune.audit import Audit
from motune.driver.captures import Captures, Example, split_holdout
from motune.driver.pins import pins_by_id
from motune.driver.pipeline import choose_plan
from motune.driver.reporting import compare_outputs, describe, with_findings
from motune.driver.rivals import Rival
from motune.driver.size_report import with_sizes
from motune.driver.speedup import measure_speedup
from motune.errors import ArgumentError, BranchError
from motune.frontends.onnx import ModelProgram
from motune.frontends.torch import ModuleProgram
from motune.levels import level_named
from motune.passes.adjust import Adjuster
from motune.passes.split_sites import pins_for_split_sites
from motune.search.baseline import Baseline
from motune.search.decisions import can_run_at, check_levels, level_plan
from motune.tuned import Tuned

#: The time allowed for measuring the speedup over the original, unless the minimum number of rounds takes longer.
_TIMING_SECONDS = 1.0
#: If the time left is under this share of the time spent, code for other shapes is only compiled when a call needs it.
_HURRY_SHARE = 0.25
#: The number of new objects between two runs of the garbage collector during tuning.
_YOUNG_OBJECTS = 50_000


@contextlib.contextmanager
def _less_gc() -> Iterator[None]:
    """Makes the garbage collector run seldom during the block, and hides the existing objects from it.

    Each candidate plan allocates so many objects that Python would otherwise scan them, and all imported modules, again
    and again. Nothing is hidden if the user has frozen some objects already.
    """
    with contextlib.ExitStack() as undo:
        young, *older = gc.get_threshold()
        undo.callback(gc.set_threshold, young, *older)
        # A threshold of 0 means that the user has turned collection off.
        gc.set_threshold(young and max(young, _YOUNG_OBJECTS), *older)
        if not gc.get_freeze_count():
            undo.callback(gc.unfreeze)
            gc.freeze()
        yield


@_less_gc()
def tune_program(
    captures: Captures,
    samples: Sequence[Any],
    holdout: Sequence[Any] | None,
    seed: int,
    adjuster: Adjuster,
    pins: Mapping[int | str, str],
    original_threads: int | None,
    audit: Audit | None,
) -> Tuned:
    """Searches for the fastest plan within the budget, compiles it, and returns it with its report.

    `adjuster` is the search pass, and holds the budget. `pins` are the levels that the user fixes. If `holdout` is
    None, the held-out samples are drawn from `samples` by `seed`. `original_threads` is the thread count for running
    the rival.
    """
    if not samples:
        raise ArgumentError("samples is empty; give the arguments of at least one call, such as [(a, b)]")
    start, context, references = time.monotonic(), captures.context, Baseline()
    rival, left_out = Rival(captures.program, original_threads), list[str]()
    checked_signatures = set[Hashable]()

    def add(calls: Sequence[Any], name: str) -> Iterator[Example]:
        """Captures and checks each call, and yields it with its reference outputs.

        A call that takes a branch which tracing did not record is left out, with a warning for the report.
        """
        for index, arguments in enumerate(calls):
            place = str(arguments) if isinstance(arguments, str | PathLike) else f"{name}[{index}]"
            try:
                example = captures.example(arguments, place)
            except BranchError as error:
                left_out.append(f"{place} was left out, since such a call runs the original function. {error}.")
            else:
                # Under a time limit, only the first sample of each signature is checked against the rival.
                if context.deadline == math.inf or example.signature not in checked_signatures:
                    rival.check(captures.captured(example), example)
                    checked_signatures.add(example.signature)
                # `references` moves the outputs to disk once they take too much memory.
                kept = replace(example.sample, reference=references.keep(example.sample.reference))
                # Drop the in-memory reference outputs before the next sample runs.
                example = replace(example, sample=kept)
                yield example

    given = list(add(samples, "samples"))
    if holdout is None:
        given, held = split_holdout(given, seed)
    else:
        held = list(add(holdout, "holdout"))
    # A site with few rows in some samples and many in others becomes two sites, so each can have a different level.
    split = captures.split(given) if context.target.takes_sizes and not adjuster.integer_only else ()
    given, held = [*map(captures.with_current_graph, given)], [*map(captures.with_current_graph, held)]
    pinned = pins_by_id(pins, captures.sites, isinstance(captures.program, ModelProgram | ModuleProgram))
    adjuster = replace(adjuster, pin=pins_for_split_sites(pinned, captures.sites))
    context.samples, context.holdout = [each.sample for each in given], [each.sample for each in held]

    plan = replace(choose_plan(captures.graph, context, adjuster), split=split)
    now = time.monotonic()
    dispatcher = captures.compile(plan, is_hurried=context.deadline - now < _HURRY_SHARE * (now - start))
    # The compiled code for each of the samples' signatures.
    variants = dispatcher.fixed
    assert context.findings
    keys = [site.key for site in captures.sites]
    report = with_findings(describe(captures.program.name, variants.values()), keys, context.findings)
    report = replace(report, budget=adjuster.budget, metric=context.metric.name, strategy=adjuster.strategy)
    report = replace(report, warnings=(*report.warnings, *left_out, *captures.files.warnings))
    report = with_sizes(report, dispatcher, (x.call() for x in {x.signature: x for x in (*given, *held)}.values()))
    report = rival.named_in(report)

    # The plan is settled, so Ctrl-C here only loses the report's output comparison and speedup.
    with contextlib.suppress(KeyboardInterrupt):
        context.progress("timing the result", report.runs, report.runs)
        shown = (held or given)[0]
        comparison = compare_outputs(variants[shown.signature], shown.sample, report.holdout_error is not None, seed)
        report = replace(report, comparison=comparison)
        tuned = Tuned(dispatcher, report)
        timing_seconds = min(_TIMING_SECONDS, context.deadline - time.monotonic())
        with rival.running() as original:
            if original:
                speedup = measure_speedup(
                    captures.program, tuned, original, given, original_threads, timing_seconds, context.target
                )
                report = replace(report, speedup=speedup)
    return Tuned(dispatcher, report, audit=audit)


def compile_program(captures: Captures, sample: Any, levels: str | Mapping[int, str]) -> Tuned:
    """Compiles a program at the given levels, with no search.

    `levels` is one level's name, for every site that can take it, or a dict from site ids to names.
    """
    context = captures.context
    for name in [levels] if isinstance(levels, str) else levels.values():
        context.target.require_level(name)
    call, checked = captures.add(sample, "sample")
    context.samples = [checked]
    sites = captures.sites
    if isinstance(levels, str):
        levels = {site.id: levels for site in sites if can_run_at(site, level_named(levels))}
    check_levels(sites, levels, "level")
    # With None for the search pass, `choose_plan` keeps these levels, and only adds a guard if one was asked for.
    dispatcher = captures.compile(choose_plan(replace(captures.graph, plan=level_plan(sites, levels)), context, None))
    return Tuned(dispatcher, with_sizes(describe(captures.program.name, [dispatcher.first]), dispatcher, [call]))
