"""Defines `TunedCommand`, the result of tuning an external program's BLAS calls, which can run, save and export.

It holds a *plan*: for each site (one BLAS routine called from one call stack), a precision level and the limits of the
*guard*, the run-time check that redoes a call at full precision. An `LD_PRELOAD` library applies the plan.
"""

from __future__ import annotations

import subprocess
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from motune import archive
from motune.archive import CommandContents, Origin, SiteChoice
from motune.backends.cpu import Target
from motune.commands import options
from motune.commands.process import Command, CommandLine
from motune.commands.sites import library_with
from motune.errors import ArgumentError, CommandError, MotuneWarning
from motune.export import preload
from motune.export.preload import Choice, Module, Plan, Readings, Trace
from motune.report import Report
from motune.report.wording import count, printable
from motune.tuned import as_path

#: The only kind of export that a tuned command has.
PRELOAD = "preload"


class TunedCommand:
    """A precision plan for a program's BLAS calls, from `motune.tune_command` or `motune.load`.

    It stores no command line to run: the caller passes a command to `run`.
    """

    def __init__(self, plan: Plan, report: Report, target: str | None, origin: Origin) -> None:
        # `target` names the CPU to run on, or is None for the host. `origin` is the machine that timed the plan.
        self._plan, self._report, self._target, self._origin = plan, report, target, origin

    @staticmethod
    def restore(contents: CommandContents) -> TunedCommand:
        """Rebuild a tuned command from the contents of a saved file."""
        choices = {key: Choice(x.level, Readings(*x.limits) if x.limits else None) for key, x in contents.sites.items()}
        plan = Plan(choices, tuple(Module(*pair) for pair in contents.modules))
        return TunedCommand(plan, contents.report, contents.target, contents.origin)

    @property
    def report(self) -> Report:
        """The tuning report, with a warning added if the plan was timed on another instruction set."""
        moved = self._cpu_warnings(Target.named(self._target), "now runs on")
        return replace(self._report, warnings=(*self._report.warnings, *moved))

    def run(
        self,
        command: CommandLine,
        *,
        cwd: str | PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        **keywords: Any,
    ) -> subprocess.CompletedProcess[Any]:
        """Run a command under the plan, as `subprocess.run` does with these keywords. A string is split into words.

        It warns if the guard sent calls back to full precision, or if the command reached none of the lowered sites.

        Raises:
            MotuneError: The command cannot start. Or the program has been rebuilt, and so ran without the plan.
        """
        parsed, target = Command.parse(command, options.folder(cwd)), Target.named(self._target)
        target.require_runnable()
        levels = {choice.level for choice in self._plan.choices.values() if choice.level}
        with library_with(target, levels).prepare(self._plan, environment=options.variables(env)) as run:
            with parsed.starting():
                done = subprocess.run(parsed.words, cwd=cwd, env=run.environment, **{"check": False, **keywords})
            trace = run.trace()
        if trace.rebuilt:
            raise CommandError(
                f"{printable(', '.join(trace.rebuilt))} has been rebuilt since tuning, so the plan no longer finds its "
                f"calls, and {parsed} ran them at full precision; tune it again"
            )
        for message in self._run_warnings(parsed, trace) if levels and done.returncode == 0 else ():
            warnings.warn(message, MotuneWarning, stacklevel=2)
        return done

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file for `motune.load`. A failure leaves an earlier file whole."""
        sites = {key: SiteChoice(choice.level, choice.limits) for key, choice in self._plan.choices.items()}
        modules = [(module.name, module.identity) for module in self._plan.modules]
        archive.write_command(CommandContents(sites, modules, self._target, self._origin, self._report), as_path(path))

    def export(self, path: str | PathLike[str], kind: str = PRELOAD, target: str | None = None) -> Path:
        """Write a library for `LD_PRELOAD` that holds the plan and needs no Python, and return its path.

        `target` names the CPU to compile for, which need not be this machine's. The default is the target of tuning.
        """
        if kind != PRELOAD:
            raise ArgumentError(
                f"a tuned command has no code of its own to export as {kind!r}; export it with kind {PRELOAD!r}"
            )
        cpu = Target.named(self._target if target is None else target)
        preload.export_library(as_path(path), cpu, self._plan)
        for message in self._cpu_warnings(cpu, "is exported for"):
            warnings.warn(message, MotuneWarning, stacklevel=2)
        return as_path(path)

    def __repr__(self) -> str:
        levels = ", ".join(dict.fromkeys(site.level for site in self._report.sites))
        return f"<motune.TunedCommand {self._report.program}: {levels}>"

    def _cpu_warnings(self, cpu: Target, action: str) -> Iterator[str]:
        """Yields a warning if the plan was timed on another instruction set. `action` says how `cpu` is being used."""
        if cpu.instruction_set != self._origin.instruction_set:
            yield (
                f"The plan was timed on {self._origin}, and {action} {cpu.name} with {cpu.instruction_set}. "
                "Its accuracy holds, but other levels may be faster."
            )

    def _run_warnings(self, command: Command, trace: Trace) -> Iterator[str]:
        """Yields warnings about a finished run: that the guard fired, or that no call ran at a lowered precision."""
        # A call is "taken" if motune's kernels computed it, and "fired" if the guard redid it at full precision.
        taken = sum(site.taken_calls for site in trace.sites)
        if fired := sum(site.fired_calls for site in trace.sites):
            yield (
                f"The guard sent {fired:,} of {count(taken, 'lowered call')} back to full precision, since they were "
                "unlike the samples'. If this input is typical, tune with it too."
            )
        if not taken:
            yield (
                f"{command} reached no site that the plan for {self._report.program} lowers, so it ran at full "
                "precision. If it is another program, or its input is of another kind, tune with it."
            )
