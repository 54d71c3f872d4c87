"""Turns compiled programs and a search's findings into a report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal

from motune.ir.graph import Op
from motune.ir.sites import Site, sites
from motune.passes.evaluator import Setting
from motune.passes.findings import Ending, Findings
from motune.report import Attempt, Candidate, Repair, Report
from motune.report import Site as SiteRecord
from motune.tuned import Variant

_STOPS: dict[Ending, Literal["time_limit", "interrupt"]] = {
    Ending.OUT_OF_TIME: "time_limit",
    Ending.INTERRUPTED: "interrupt",
}


def describe(name: str, variants: Iterable[Variant]) -> Report:
    """What is known without measuring. It reads the finalised graphs, so it tells what really runs."""
    records: dict[str, SiteRecord] = {}
    for variant in variants:
        for site in sites(variant.finalized):
            if site.key not in records:
                records[site.key] = _record(len(records) + 1, site, variant)
    return Report(name, variant.compiler.target.name, variant.compiler.threads, tuple(records.values()))


def _record(id: int, site: Site, variant: Variant) -> SiteRecord:
    largest = max(site.executions, key=lambda op: math.prod(_extents(op)))
    source, code = (str(site.location), site.location.code) if site.location else ("", "")
    kernel = variant.executable.kernel(largest)
    return SiteRecord(id, source, code, _extents(largest), kernel, len(site.executions), site.level.name)


def _extents(product: Op) -> tuple[int, ...]:
    *batch, m, n = product.type.shape
    return (*batch, m, product.operands[0].type.shape[-1], n)


def with_findings(report: Report, all_sites: Sequence[Site], findings: Findings) -> Report:
    """The report with what the search measured. It did not see a site that only held-out samples reach."""
    decided = {decision.key: index for index, decision in enumerate(findings.decisions)}
    indices = [decided.get(site.key) for site in all_sites]
    ids = {index: site.id for site, index in zip(all_sites, indices, strict=True)}

    def levels(setting: Setting) -> tuple[str, ...]:
        return tuple(
            record.level if index is None else findings.decisions[index].choices[setting[index]]
            for record, index in zip(report.sites, indices, strict=True)
        )

    def seconds(setting: Setting) -> float | None:
        if findings.profile is None:
            return None
        chosen = zip(findings.profile.costs, setting, strict=True)
        return findings.profile.other_seconds + sum(costs[choice].seconds for costs, choice in chosen)

    return replace(
        report,
        sites=tuple(
            record if index is None else _measured(record, index, findings)
            for record, index in zip(report.sites, indices, strict=True)
        ),
        error=findings.chosen.errors.worst,
        holdout_error=findings.holdout_error,
        holdout_used=findings.used_holdout,
        precision_speedup=findings.speedup,
        runs=findings.runs,
        stopped_by=_STOPS.get(findings.ending),
        attempts=tuple(
            Attempt(levels(trial.setting), seconds(trial.setting), trial.errors.worst, trial.is_valid)
            for trial in findings.trials
        ),
        repairs=tuple(
            Repair(tuple(ids[index] for index in repair.blamed), levels(repair.before), levels(repair.after))
            for repair in findings.repairs
        ),
    )


def _measured(record: SiteRecord, index: int, findings: Findings) -> SiteRecord:
    candidates = tuple(
        Candidate(
            name,
            findings.profile.costs[index][choice].seconds if findings.profile else None,
            findings.local_errors[index][choice] if findings.local_errors else None,
        )
        for choice, name in enumerate(findings.decisions[index].choices)
    )
    chosen, reason = candidates[findings.chosen.setting[index]], findings.reasons[index]
    return replace(record, seconds=chosen.seconds, error=chosen.error, reason=reason, candidates=candidates)
