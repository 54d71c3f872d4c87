"""Builds, runs and exports the `LD_PRELOAD` library that intercepts a program's BLAS calls to lower their precision.

The library's C source is in `c/`, and `motune.commands` uses it to tune external programs. A run takes a `Plan`, which
gives a precision level to each site (one routine called from one call stack), and leaves a `Trace` of the sites that it
reached. A survey is a run that also times every level. For example:

    library = build(target, levels)
    with library.prepare(survey=True) as run:
        subprocess.run(command, env=run.environment)
        trace = run.trace()
    plan = Plan({site.key: Choice(levels[0]) for site in trace.sites}, trace.modules)
    export_library(Path("libtuned.so"), target, plan)
"""

from motune.export.preload.building import build, export_library
from motune.export.preload.library import Library, Run
from motune.export.preload.records import Choice, Module, Plan, Readings, Site, Survey, Trace, Trial

__all__ = [
    "Choice",
    "Library",
    "Module",
    "Plan",
    "Readings",
    "Run",
    "Site",
    "Survey",
    "Trace",
    "Trial",
    "build",
    "export_library",
]
