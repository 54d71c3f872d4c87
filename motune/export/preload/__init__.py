"""The library that is preloaded into a program to take its BLAS calls: how to build it, run under it, and export it.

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
