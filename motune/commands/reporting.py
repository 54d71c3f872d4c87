"""Builds the `Report` for a tuned command from the results of its precision search.

The report has a row for each site (one BLAS routine called from one call stack) with the precision level chosen for it,
and warnings about failed runs and calls that could not be tuned. `commands/tuning.py` calls this after the search.
"""

from __future__ import annotations

import itertools
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from motune.commands.evaluator import CommandEvaluator
from motune.commands.samples import SampleCommand
from motune.commands.sites import site_places
from motune.driver.reporting import with_findings
from motune.export.preload import Site
from motune.levels import BlockedLevel, native_level
from motune.report import Report
from motune.report import Site as SiteRecord
from motune.report.flow import essential_reads
from motune.report.wording import count
from motune.search.findings import Findings
from motune.system import available_threads

#: The letter with which a BLAS routine's name starts, for each dtype.
_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_THREAD_VARIABLES = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "OMP_NUM_THREADS"


def program_name(samples: Sequence[SampleCommand]) -> str:
    """Returns the words that all commands start with, such as `python fit.py`, or else the first command's program."""
    columns = zip(*(sample.command.words for sample in samples), strict=False)
    shared = [words[0] for words in itertools.takewhile(lambda words: len({*words}) == 1, columns)]
    return shlex.join(shared or samples[0].command.words[:1])


def blas_threads(environment: Mapping[str, str] | None) -> int:
    """Guesses the BLAS's thread count from the usual environment variables. A program may change it as it runs."""
    values = ((os.environ if environment is None else environment).get(name, "") for name in _THREAD_VARIABLES)
    return next((int(value) for value in values if value.isdecimal() and int(value)), available_threads())


def completed(report: Report, evaluator: CommandEvaluator, findings: Findings, held: Sequence[SampleCommand]) -> Report:
    """Returns the report with its sites, the search's findings, the speedup and the warnings filled in.

    `held` are the held-out samples, which only checked the chosen plan. The report's plot of tuned against original
    values comes from the first held-out sample, or else from the first sample.
    """
    # A setting has the index of each site's level, 0 being the most accurate. `reads` omits implied edges.
    setting, reads = findings.chosen.setting, essential_reads(evaluator.flow)
    records = (
        _record(index + 1, site, place, evaluator.levels[index][setting[index]], reads[index])
        for index, (site, place) in enumerate(zip(evaluator.sites, site_places(evaluator.sites), strict=True))
    )
    report = with_findings(replace(report, sites=tuple(records)), [site.key for site in evaluator.sites], findings)
    comparison = (held or evaluator.samples)[0].measure(evaluator.plan(setting)).comparison
    return replace(
        report,
        runs=max(sample.runs for sample in (*evaluator.samples, *held)),
        speedup=findings.speedup,
        comparison=comparison and replace(comparison, held_out=bool(held)),
        warnings=tuple(dict.fromkeys([*report.warnings, *_warnings(evaluator, findings)])),
    )


def _record(id: int, site: Site, place: str, level: BlockedLevel, reads: Sequence[int]) -> SiteRecord:
    """Builds one site's row. `place` is its source location, and `reads` the indices of the sites that feed it."""
    (m, n, k), routine = site.shape, _PREFIXES[site.dtype.name] + site.routine
    kernel = f"the program's own {routine}" if level == native_level(site.real_dtype) else f"motune's {routine}"
    sources = tuple(index + 1 for index in reads)
    # A command has no line of source to show, so the row's `code` is the rest of the call stack, innermost first.
    callers = " < ".join(frame for frame in site.stack if frame != place)
    return SiteRecord(id, place, callers, (m, k, n), kernel, site.calls, level.name, reads=sources)


def _warnings(evaluator: CommandEvaluator, findings: Findings) -> Iterator[str]:
    """Yields warnings about runs that failed, a search in which no lower level passed, and untunable BLAS calls."""
    runs = [each for sample in evaluator.samples for each in sample.measurements]
    if failures := [str(each.failure).partition("\n")[0] for each in runs if each.failure]:
        yield f"The search rejected {count(len(failures), 'plan')} whose run went wrong. In the first, {failures[0]}."
    scored = [each for each in runs if each.scores]
    # Lowered plans were scored, but nothing is lowered in the chosen plan or in any plan that met the budget.
    if scored and not any(findings.chosen.setting) and not any(x.is_valid and any(x.setting) for x in findings.trials):
        nearest = min(scored, key=lambda each: each.error)
        yield (
            f"No lower level passed. The nearest had an error of {nearest.error:.1e}, at {nearest.worst_place}. "
            "A single number needs a wide margin, which more samples narrow."
        )
    for sample in evaluator.samples:
        trace = sample.baseline.trace
        if not trace.sites:
            yield f"{sample.command} made no BLAS call that could be tuned, so it checks nothing."
        if trace.unrecorded_calls:
            yield f"{sample.command} has more sites than a trace holds. The rest stay at full precision."
        if trace.has_unknown_blas:
            yield f"{sample.command} also calls a BLAS whose integers' width is unknown. Those calls are not tuned."
