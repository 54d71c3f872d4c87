"""Decodes the binary trace that the `LD_PRELOAD` library writes during a run into a `Trace` of Python records.

The trace has a slot for each *site* (one BLAS routine called from one call stack), with its counts and times. After a
*survey* run, a slot also has the time and error of each precision level that was tried there.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from motune.export.preload.encoding import DTYPES, ROUTINES, RawSite, RawTrace
from motune.export.preload.places import describe
from motune.export.preload.records import Module, Readings, Site, Survey, Trace, Trial
from motune.levels import BlockedLevel


def read_trace(data: bytes, levels: Sequence[BlockedLevel]) -> Trace:
    """Decodes a trace from a library built with `levels`. Entries that a killed process left partial are skipped."""
    raw = RawTrace.from_buffer_copy(data)
    # A module is an executable or a shared library. `is_ready`, and a site's `order`, are set once an entry is whole.
    paths = {module.identity: Path(os.fsdecode(module.path)) for module in raw.modules if module.is_ready}
    keys = {slot: str(site.key) for slot, site in enumerate(raw.sites) if site.order and site.calls}
    sites = sorted((raw.sites[slot] for slot in keys), key=lambda site: site.order)
    return Trace(
        is_loaded=bool(raw.is_loaded),
        sites=tuple(_site(site, keys, paths, levels) for site in sites),
        modules=tuple(Module(path.name, f"{identity:016x}") for identity, path in paths.items()),
        # Each counter is padded to a cache line, and only its first word is used.
        small_calls=sum(counter[0] for counter in raw.small_calls),
        unrecorded_calls=raw.unrecorded_calls,
        rebuilt=tuple(paths[x.identity].name for x in raw.modules if x.is_ready and x.is_rebuilt),
        has_unknown_blas=bool(raw.has_unknown_blas),
    )


def _site(raw: RawSite, keys: Mapping[int, str], paths: Mapping[int, Path], levels: Sequence[BlockedLevel]) -> Site:
    """Decodes one site. `keys` maps slot numbers to site keys, and `paths` maps module identities to their files."""
    python = raw.python.decode(errors="replace").splitlines()
    native = [describe(paths[x.module], x.module, x.offset) for x in raw.frames if x.module in paths]
    return Site(
        key=str(raw.key),
        routine=ROUTINES[raw.key.routine],
        dtype=[*DTYPES.values()][raw.key.type],
        description=(python or native or ["unknown code"])[0],
        stack=(*native, *python),
        shape=tuple(raw.shape),
        calls=raw.calls,
        taken_calls=raw.taken_calls,
        fired_calls=raw.fired_calls,
        operations=raw.operations,
        seconds=raw.seconds,
        # `raw.reads` is a bit set over the slots, in words of 64 bits.
        reads=frozenset(key for slot, key in keys.items() if raw.reads[slot // 64] >> slot % 64 & 1),
        readings=Readings(*raw.seen),
        survey=_survey(raw, levels),
    )


def _survey(raw: RawSite, levels: Sequence[BlockedLevel]) -> Survey | None:
    """Returns each level's time and error at a site, or None if no call was surveyed there.

    Only some calls are surveyed, so the times are scaled up to all the site's calls by their operation counts.
    """
    # The first trial is that of the program's BLAS. The others follow the order of `levels`.
    own, *others = raw.trials
    if not own.executions or not raw.surveyed_operations:
        return None
    scale = raw.operations / raw.surveyed_operations
    trials = {
        level: Trial(trial.seconds * scale, trial.error)
        for level, trial in zip(levels, others, strict=False)
        # Keep a level only if it ran every surveyed call, and lowered at least one. Only a lowered call has `seen`
        # readings (the measurements of the run-time error check), and a call can be too small to lower.
        if trial.executions >= own.executions and any(trial.seen)
    }
    return Survey(own.seconds * scale, trials)
