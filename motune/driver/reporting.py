"""Builds the tuning report from a program's compiled variants and from what the search measured.

A *variant* is the program compiled for one set of argument shapes and types. The report has a record for each *site*,
the matrix products from one place in the source, with the precision *level* at which it runs. In the search, a
*decision* is one thing to choose (a site's level, or the storage type of a float64 program), a *setting* has a choice
index for each decision, and a *trial* is a setting with its measured errors. Index 0 is the most accurate choice. A
*probe* measures the outputs' errors with only one decision *lowered* from index 0. A site's *local error* is the error
of that product alone, given exact operands.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Literal

import networkx as nx
import numpy as np

from motune.driver.notes import notes
from motune.driver.pipeline import run_passes
from motune.driver.structure import operators_before, scopes
from motune.driver.variants import Variant
from motune.ir.analysis.corrections import correctables
from motune.ir.analysis.sites import Site, related, sites
from motune.ir.graph import Graph
from motune.ir.plan import REFINEMENT, SCHEDULE, STORAGE, Plan
from motune.levels import level_named
from motune.report import Attempt, Candidate, Change, Comparison, Repair, Report
from motune.report import Site as SiteRecord
from motune.report.comparison import compare
from motune.report.flow import essential_reads
from motune.search.candidates import outputs_of
from motune.search.corrections import describe_correction
from motune.search.evaluator import Errors, Profile, Setting
from motune.search.findings import Ending, Findings
from motune.search.metrics import Sample, relative_error
from motune.search.state import Trial

_STOPS: dict[Ending, Literal["time_limit", "interrupt"]] = {
    Ending.OUT_OF_TIME: "time_limit",
    Ending.INTERRUPTED: "interrupt",
}


def describe(name: str, variants: Collection[Variant]) -> Report:
    """Returns the part of the report that needs no measurement: the sites, their data flow, and source-line notes.

    The levels and kernels are read from the compiled variants, so they are what really runs.
    """
    records: dict[str, SiteRecord] = {}
    flow: nx.DiGraph[int] = nx.DiGraph()
    for variant in variants:
        plan, ids = variant.compiler.plan, {}
        graph = run_passes("apply-levels", variant.prepared, Plan(plan.choices))
        corrections = _corrections(variant.prepared, plan)
        scope, operators = scopes(variant.prepared), operators_before(variant.prepared)
        for site in sites(graph):
            # A key identifies a site in all the variants. `ids` maps this graph's site ids to the report's.
            if site.key not in records:
                records[site.key] = replace(
                    _record(len(records) + 1, site, variant),
                    correction=corrections.get(site.key),
                    scope=scope.get(site.key, ()),
                    operators=operators.get(site.key, ()),
                )
            ids[site.id] = records[site.key].id
        flow.add_nodes_from(ids.values())
        flow.add_edges_from((ids[a], ids[b]) for a, b in related(graph).edges)
    # For each site, the sites whose results it reads, thinned where there are many.
    reads = essential_reads(flow)
    linked = tuple(replace(record, reads=reads[record.id]) for record in records.values())
    remarks = notes(variant.capture.graph for variant in variants)
    compiler = variant.compiler
    report = Report(name, compiler.target.name, compiler.threads, linked, notes=remarks, guard=bool(plan.guard))
    return replace(report, integer_only=plan.ranges is not None)


def _corrections(graph: Graph, plan: Plan) -> dict[str, str]:
    """Returns, by site key, a description of the loop schedule or iterative refinement that covers the site."""
    chosen = {(x.kind, x.key): describe_correction(x) for x in plan.choices if x.kind in (SCHEDULE, REFINEMENT)}
    parts = (part for part in correctables(graph) if (part.kind, part.key) in chosen) if chosen else ()
    return {key: chosen[part.kind, part.key] for part in parts for key in part.sites}


def _record(id: int, site: Site, variant: Variant) -> SiteRecord:
    """Returns a site's basic record. Its shape and kernel are those of its largest product."""
    largest = max(site.executions, key=lambda op: math.prod(site.extents(op)))
    source, code = (str(site.location), site.location.code) if site.location else ("", "")
    kernel, level = variant.executable.kernel(vars(largest.operator)["id"]), site.level
    return SiteRecord(
        id, source, code, site.extents(largest), kernel, len(site.executions), level.name, options=level.options
    )


def compare_outputs(variant: Variant, sample: Sample, held_out: bool, seed: int) -> Comparison | None:
    """Runs a sample, and compares its least accurate float output with the original's, if there is such an output."""
    outputs = outputs_of(variant.finalized, sample.arrays, variant.run)
    floats = [index for index, output in enumerate(outputs) if output.dtype.kind in "fc" and output.size]
    worst = max(floats, key=lambda index: relative_error(sample.reference[index], outputs[index]), default=None)
    if worst is None:
        return None
    return compare(worst, sample.reference[worst], outputs[worst], held_out=held_out, seed=seed)


def with_findings(report: Report, keys: Sequence[str], findings: Findings) -> Report:
    """Returns the report with the search's errors, times and attempts added.

    `keys` identify the sites of `report.sites`, in order, and match them to the search's decisions. An *attempt* is the
    report's record of a trial, and a *repair* is a step in which the search gave some sites more precision. A site that
    only held-out samples reach was not searched, and gets no measurements.
    """
    decided = {decision.key: index for index, decision in enumerate(findings.decisions)}
    indices = [decided.get(key) for key in keys]
    ids = {index: site.id for site, index in zip(report.sites, indices, strict=True)}
    storage = next((index for index, decision in enumerate(findings.decisions) if decision.kind == STORAGE), None)
    shares = _error_shares(findings)

    def changes(before: Setting, after: Setting) -> tuple[Change, ...]:
        """Returns the sites whose levels differ between two settings."""
        moves = enumerate(zip(findings.decisions, before, after, strict=True))
        return tuple(
            Change(ids[index], *(level_named(decision.choices[choice]).name for choice in (old, new)))
            for index, (decision, old, new) in moves
            if old != new and index != storage
        )

    def stored(setting: Setting) -> str | None:
        """Returns a setting's storage type, such as "fp32", or None if the program has no such decision."""
        return None if storage is None else findings.decisions[storage].choices[setting[storage]]

    def attempt(last: Trial, trial: Trial) -> Attempt:
        now, error = trial.setting, trial.errors.expected
        bound = float(max((error, *trial.errors.bounds)))
        return Attempt(changes(last.setting, now), seconds(now), error, trial.is_valid, stored(now), bound)

    def seconds(setting: Setting) -> float | None:
        if findings.profile is None:
            return None
        chosen = zip(findings.profile.costs, setting, strict=True)
        return findings.profile.other_seconds + sum(costs[choice].seconds for costs, choice in chosen)

    return replace(
        report,
        sites=tuple(
            record if index is None else _with_measurements(record, index, findings, shares[index])
            for record, index in zip(report.sites, indices, strict=True)
        ),
        error=findings.error,
        holdout_error=findings.holdout_error,
        holdout_used=findings.used_holdout,
        precision_speedup=findings.speedup,
        runs=findings.runs,
        warnings=(*report.warnings, *_executor_warnings(findings.executor_failure)),
        stopped_by=_STOPS.get(findings.ending),
        # Each attempt lists its changes from the previous trial. The first lists those from the chosen plan.
        attempts=tuple(map(attempt, [findings.chosen, *findings.trials], findings.trials)),
        repairs=tuple(
            Repair(tuple(ids[index] for index in repair.blamed if index != storage), moves)
            for repair in findings.repairs
            if (moves := changes(repair.before, repair.after))
        ),
        other_seconds=_other_seconds(findings.profile, storage) if findings.profile else None,
        storage=stored(findings.chosen.setting),
        storage_reason=None if storage is None or findings.chosen.setting[storage] else findings.reasons[storage],
    )


def _executor_warnings(failure: str | None) -> list[str]:
    return [f"The executor failed ({failure}), so the rest of the search ran on this machine."] if failure else []


def _other_seconds(profile: Profile, storage: int | None) -> float:
    """Returns the time per call that is spent outside the sites, with the program's own storage type."""
    # If there is a storage decision, the profile counts that time as the decision's cost.
    return profile.other_seconds + (0 if storage is None else profile.costs[storage][0].seconds)


def _seconds_if_timed(profile: Profile | None, decision: int, choice: int) -> float | None:
    return seconds if profile and math.isfinite(seconds := profile.costs[decision][choice].seconds) else None


def _with_measurements(record: SiteRecord, index: int, findings: Findings, share: float | None) -> SiteRecord:
    """Returns a site's record with the time and errors of each candidate level, and the reason for the chosen one."""
    # By choice, the errors at the outputs when only this site is lowered.
    probes = findings.probes[index]
    candidates = tuple(
        Candidate(
            level_named(name).name,
            _seconds_if_timed(findings.profile, index, choice),
            findings.local_errors[index][choice] if findings.local_errors else None,
            probes[choice].expected if choice in probes else None,
        )
        for choice, name in enumerate(findings.decisions[index].choices)
    )
    chosen, reason = candidates[findings.chosen.setting[index]], findings.reasons[index]
    record = replace(record, seconds=chosen.seconds, error=chosen.error, reason=reason, candidates=candidates)
    return replace(record, error_share=share, assumption=findings.assumptions.get(index))


def _error_shares(findings: Findings) -> list[float | None]:
    """Returns each decision's share of the worst output's error, or None where that is unknown.

    The rounding error that remains at full precision is charged to no decision. A decision's share comes from its
    probe. If the probe was not at the chosen level, it is scaled by the squared ratio of the site's local errors at the
    two levels. Sites that were never probed divide the remaining share in proportion to the search strategy's
    estimates, if it made any.
    """
    chosen, local_errors, probes = findings.chosen, findings.local_errors, findings.probes
    if not local_errors or not chosen.errors.worst > 0:
        return [None] * len(probes)
    output = chosen.errors.measured.index(chosen.errors.worst)

    def load(errors: Errors) -> float:
        """Returns an error over the chosen plan's, raised to the exponent (usually 2) at which errors add up."""
        return float(np.power(max(errors.measured[output], 0) / chosen.errors.worst, errors.power))

    def added(index: int, now: int) -> float | None:
        """Estimates the share that decision `index` adds at choice `now`, from its nearest probe."""
        own = np.array(local_errors[index])
        nearest = sorted(probes[index], key=lambda choice: abs(choice - now))
        scale = {choice: 1 if choice == now else np.square(own[now] / own[choice]) for choice in nearest}
        estimates = (float(max(load(probes[index][choice]) - floor, 0) * scale[choice]) for choice in nearest)
        return next(filter(math.isfinite, estimates), None) if own[now] else 0.0

    with np.errstate(all="ignore"):
        # The share of the error that remains at full precision.
        floor = next((load(trial.errors) for trial in findings.trials if not any(trial.setting)), 0.0)
        loads = [added(index, now) for index, now in enumerate(chosen.setting)]
    estimates = {n: float(x[output]) for n, x in enumerate(findings.loads or ()) if loads[n] is None}
    if 0 < (estimated := sum(estimates.values())) < math.inf:
        rest = max(1 - floor - sum(filter(None, loads)), 0)
        loads = [rest * estimates[n] / estimated if n in estimates else load for n, load in enumerate(loads)]
    total = max(1.0, floor + sum(filter(None, loads)))
    return [None if load is None else load / total for load in loads]
