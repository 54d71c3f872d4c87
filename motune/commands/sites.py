"""Lists the sites that sample commands reach, and the precision levels that the search may give each.

A *site* is one BLAS routine called from one call stack, and a *level* is a precision at which a matrix product can run,
such as `fp32` or `int8`. Sites are found by running the commands under the `LD_PRELOAD` library. A *survey* is such a
run that also tries every level on copies of each site's operands. A sample's `baseline` is its run under the library
with nothing lowered, which may be a survey. A *pin* is a level that the user fixes for a site.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from motune.backends.cpu import Target, blas
from motune.commands.samples import SampleCommand
from motune.errors import ArgumentError, CommandError
from motune.export.preload import Library, Site, build
from motune.levels import LEVELS, BlockedLevel, level_named, native_level
from motune.report.wording import count

#: The dtype float64. The levels below it include the levels below every other dtype.
_WIDEST = LEVELS["fp64"].operands


def offered_levels(target: Target, names: Collection[str] | None, option: str) -> list[BlockedLevel]:
    """Returns the levels to which the search may lower a site: the levels in `names`, other than fp64.

    If `names` is None, returns the default: every level that can be faster on the target CPU. A level that the
    preloaded library cannot run is an error. `option` is the name of the user's option, for that error's message.
    """
    possible = [level for level in LEVELS.values() if blas.takes(level, _WIDEST)]
    if names is None:
        return [level for level in possible if target.can_gain(level, streams_constant=False)]
    wanted = {*map(level_named, names)} - {native_level(_WIDEST)}
    if other := next((level for level in wanted if level not in possible), None):
        known = ", ".join(level.name for level in possible)
        raise ArgumentError(f"{option} has {other}, at which a command's products cannot run; choose from {known}")
    return [level for level in possible if level in wanted]


def library_with(target: Target, levels: Iterable[BlockedLevel]) -> Library:
    """Builds the preloaded library with kernels for these levels, or finds it in the cache.

    The default levels are always included, so that one cached build serves most searches and plans.
    """
    wanted = {*levels, *offered_levels(target, None, "")}
    return build(target, [level for level in LEVELS.values() if level in wanted])


def surveyed_sites(samples: Sequence[SampleCommand]) -> list[Site]:
    """Returns all the samples' sites in order of first call, and raises an error if there are none.

    Every site must be surveyed once. So a sample that reaches a new site is rerun as a survey, if it has not been yet.
    """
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
    """Returns a source location for each site, to show in reports and to match pins against.

    That is normally the site's `description`, its innermost frame. Where sites share a description, as calls through
    one wrapper do, each gets its innermost frame that is in none of the other sites' stacks.
    """
    # For each description, how many of the sites with that description have each frame.
    frames: dict[str, Counter[str]] = defaultdict(Counter)
    for site in sites:
        frames[site.description].update({site.description, *site.stack})

    def place(site: Site) -> str:
        own = (frame for frame in (site.description, *site.stack) if frames[site.description][frame] == 1)
        # A frame with no source line, such as `python3+0x11d5`, would say less than the description.
        return next((frame for frame in own if "+0x" not in frame), site.description)

    return [*map(place, sites)]


def site_levels(
    sites: Sequence[Site], offered: Sequence[BlockedLevel], pins: Mapping[int, str]
) -> list[list[BlockedLevel]]:
    """Returns each site's candidate levels. `pins` maps site ids, which count from 1, to level names.

    A pinned site has only its pinned level. Any other site has the level of its dtype first, and then the offered
    levels that the survey could run at that site.
    """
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
    """Returns the error for a command with no tunable BLAS call, with the likeliest cause that its trace shows."""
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
