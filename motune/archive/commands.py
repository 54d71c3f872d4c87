"""Saves and loads the `.motune` file of a tuned command: an executable whose BLAS calls motune intercepts.

The file has no graph and nothing to run. It holds the tuning report and a *manifest*, the JSON index that `manifest.py`
defines. For each *site* (a BLAS or LAPACK call, identified by a *key* that hashes its call stack), the manifest has a
*level* (the precision to run the call at) and the limits of the *guard*, the run-time error check.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from motune.archive import manifest
from motune.archive.container import Writer
from motune.archive.contents import Origin
from motune.archive.manifest import CallSiteEntry, ChoiceEntry, CommandEntry, Manifest, read_limit, spell_limit
from motune.backends.cpu import Target, blas
from motune.files import replacing
from motune.ir.plan import LEVEL
from motune.levels import LEVELS, BlockedLevel
from motune.report import Report


@dataclass(frozen=True)
class SiteChoice:
    """What tuning chose for one site."""

    #: The level, or None to leave the site to the BLAS that the program is linked with.
    level: BlockedLevel | None
    #: The guard's five limits: on the four statistics in `ir.readings.Readings` (the result's magnitude and three
    #: measures of its error), and on a solver's condition estimate. None means that the site has no guard.
    limits: tuple[float, ...] | None


@dataclass(frozen=True)
class CommandContents:
    """Everything that the file of a tuned command holds."""

    #: The choice for each site, by the site's key.
    sites: Mapping[str, SiteChoice]
    #: The file name of each binary on the sites' call stacks, and a hash that changes when the binary is rebuilt.
    modules: Sequence[tuple[str, str]]
    #: The name of the CPU to generate code for, or None for the CPU of the machine that loads the file.
    target: str | None
    #: The machine on which the command was tuned.
    origin: Origin
    report: Report


def write_command(contents: CommandContents, path: Path) -> None:
    """Writes the contents to `path`, replacing any earlier file atomically."""
    sites = [
        CallSiteEntry(key, [*map(spell_limit, x.limits)] if x.limits else None) for key, x in contents.sites.items()
    ]
    file_manifest = Manifest(
        format="motune",
        version=manifest.VERSION,
        program=CommandEntry(sites, list(contents.modules)),
        plan=[ChoiceEntry(LEVEL, key, site.level.name) for key, site in contents.sites.items() if site.level],
        target=contents.target,
        threads=None,
        origin=contents.origin,
        report=manifest.REPORT,
    )
    with replacing(path) as file, Writer(file) as archive:
        archive.add_manifest(file_manifest, contents.report)


def read_command(file_manifest: Manifest, entry: CommandEntry, report: Report) -> CommandContents:
    """Returns the contents that a command's manifest describes, after checking its target, sites and levels."""
    Target.named(file_manifest.target)
    keys, levels = {site.key for site in entry.sites}, {}
    for choice in file_manifest.plan:
        level = LEVELS.get(choice.choice)
        # A command's plan may only set the levels of its sites, to levels at which motune can run a float64 BLAS call.
        if choice.kind != LEVEL or choice.key not in keys or not (level and blas.takes(level, LEVELS["fp64"].operands)):
            raise ValueError(f"a command has no site {choice.key[:40]!r} that can take {choice.choice[:40]!r}")
        levels[choice.key] = level

    def limits(site: CallSiteEntry) -> tuple[float, ...] | None:
        return None if site.limits is None else tuple(map(read_limit, site.limits))

    sites = {site.key: SiteChoice(levels.get(site.key), limits(site)) for site in entry.sites}
    return CommandContents(sites, entry.modules, file_manifest.target, file_manifest.origin, report)
