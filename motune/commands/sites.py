"""The sites that some sample commands reach, and the levels that each can take."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from motune.backends.cpu import Target, blas
from motune.commands.samples import SampleCommand
from motune.errors import ArgumentError, CommandError
from motune.export.preload import Library, Site, build
from motune.levels import LEVELS, BlockedLevel, level_named, native_level
from motune.report.wording import count

#: The type that can take every level that any type can.
_WIDEST = LEVELS["fp64"].operands


def offered_levels(target: Target, names: Collection[str] | None, option: str) -> list[BlockedLevel]:
    """The levels with these names that lower some type. For None, those that can be faster on the target."""
    possible = [level for level in LEVELS.values() if blas.takes(level, _WIDEST)]
    if names is None:
        return [level for level in possible if target.can_gain(level, streams_constant=False)]
    wanted = {*map(level_named, names)} - {native_level(_WIDEST)}
    if other := next((level for level in wanted if level not in possible), None):
        known = ", ".join(level.name for level in possible)
        raise ArgumentError(f"{option} has {other}, at which a command's products cannot run; choose from {known}")
    return [level for level in possible if level in wanted]


def library_with(target: Target, levels: Iterable[BlockedLevel]) -> Library:
    """It also has the default levels, so that one build in the cache serves most searches and plans."""
    wanted = {*levels, *offered_levels(target, None, "")}
    return build(target, [level for level in LEVELS.values() if level in wanted])


def surveyed_sites(samples: Sequence[SampleCommand]) -> list[Site]:
    """In order of first call. A sample is surveyed only if it reaches a site that no earlier one does."""
    found: dict[str, Site] = {}
    for sample in samples:
        sites = sample.baseline.trace.sites
        if any(site.key not in found for site in sites) and not sample.is_surveyed:
            sample.trace(survey=True)
        for site in sample.baseline.trace.sites:
            found.setdefault(site.key, site)
    if not found:
        raise _no_sites(samples[0])
    return list(found.values())


def site_places(sites: Sequence[Site]) -> list[str]:
    """Where each site is, for people. Sites in one wrapper go by the innermost caller that tells them apart."""
    frames: dict[str, Counter[str]] = defaultdict(Counter)
    for site in sites:
        frames[site.description].update({site.description, *site.stack})

    def place(site: Site) -> str:
        own = (frame for frame in (site.description, *site.stack) if frames[site.description][frame] == 1)
        # A frame with no source line, such as one inside an interpreter, would say less than the description.
        return next((frame for frame in own if "+0x" not in frame), site.description)

    return [*map(place, sites)]


def site_levels(
    sites: Sequence[Site], offered: Sequence[BlockedLevel], pins: Mapping[int, str]
) -> list[list[BlockedLevel]]:
    """For each site its pinned level, or else its own and then the offered ones that the survey could run."""
    if (id := next((id for id in pins if not 1 <= id <= len(sites)), None)) is not None:
        raise ArgumentError(f"pin names site {id}, but the sites are 1 to {len(sites)}; see a report")

    def levels(id: int, site: Site) -> list[BlockedLevel]:
        own = native_level(site.real_dtype)
        if id not in pins:
            return [own, *(level for level in offered if site.survey and level in site.survey.trials)]
        possible = [own, *(level for level in LEVELS.values() if blas.takes(level, site.real_dtype))]
        if pinned := [level for level in possible if level == level_named(pins[id])]:
            return pinned
        known = ", ".join(level.name for level in possible)
        raise ArgumentError(f"pin: site {id} ({site.description}) cannot run at {pins[id]}; choose from {known}")

    return [levels(id, site) for id, site in enumerate(sites, 1)]


def _no_sites(sample: SampleCommand) -> CommandError:
    trace = sample.baseline.trace
    if not trace.is_loaded:
        cause = "It does not load a preloaded library, so it is statically linked or setuid; link it dynamically"
    elif trace.small_calls:
        cause = f"Its {count(trace.small_calls, 'call')} were too small or too thin to gain; give it a larger sample"
    elif trace.has_unknown_blas:
        cause = "The width of its BLAS's integers could not be found; link it to OpenBLAS or the reference BLAS"
    else:
        cause = (
            "motune takes gemm, syrk, trsm, potrf, getrf, posv and gesv. If the program calls those, its BLAS is "
            "linked statically, or a script clears LD_PRELOAD; link it to a shared BLAS, as with -lopenblas"
        )
    return CommandError(f"no BLAS call that could be tuned was seen in {sample.command}. {cause}")
