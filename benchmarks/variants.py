"""A tuned plan with one thing changed. A second search might not find the same plan."""

import tempfile
from dataclasses import replace
from pathlib import Path

import motune
from motune import archive
from motune.tuned import restore


def variant_of(tuned: motune.Tuned, *, threads: int | None = None, guard: bool = True) -> motune.Tuned:
    with tempfile.TemporaryDirectory() as folder:
        tuned.save(path := Path(folder, "plan.motune"))
        contents = archive.read(path)
    plan = contents.plan if guard else replace(contents.plan, guard=None)
    return restore(replace(contents, plan=plan, threads=threads or contents.threads))
