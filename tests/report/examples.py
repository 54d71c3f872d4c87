"""Reports to show, built without a search."""

import math
from dataclasses import replace

import numpy as np

import motune
from motune.report import Attempt, Candidate, Change, Repair, Site
from motune.report.comparison import compare

#: Text that means something in HTML, XML, JavaScript, CSS, DOT, Jinja or rich.
MARKUP = """</script><script>window.hit=1</script><img src=x> "'*/ ]]> --> &amp; {{ 7 }} [/bold] :cat: \\N \\"""

SITE = Site(
    id=1,
    source="/home/ada/solver.py:12",
    code="c = a @ b",
    shape=(1024, 512, 256),
    kernel="gemm.int16.avx512vnni",
    executions=3,
    level="int16",
    seconds=0.0052,
    error=1.4e-4,
    reason="int8 gives 1.1e-02, over the budget",
    candidates=(Candidate("int16", 0.0052, 1.4e-4), Candidate("int8", 0.003, math.inf, math.inf)),
    error_share=0.9,
)
_VALUES = np.linspace(-1, 1, 20).reshape(4, 5)
REPORT = motune.Report(
    "solve",
    "znver5",
    1,
    (SITE,),
    budget=1e-3,
    metric="rel",
    strategy="refine",
    error=2e-4,
    holdout_error=3e-4,
    speedup=1.9,
    precision_speedup=1.8,
    runs=7,
    attempts=(
        Attempt((Change(1, "int16", "int8"),), 0.003, math.inf, False),
        Attempt((Change(1, "int8", "int16"),), 0.006, 2e-4, True),
    ),
    repairs=(Repair((1,), (Change(1, "int8", "int16"),)),),
    other_seconds=0.0008,
    comparison=compare(0, _VALUES, _VALUES.round(2), held_out=True, seed=0),
    warnings=("The plan was timed on another CPU.",),
)


def with_reads(*reads):
    """A report with one site for each tuple of the ids that it reads."""
    sites = (replace(SITE, id=id, code=f"x{id} = a @ b", reads=tuple(ids)) for id, ids in enumerate(reads, 1))
    return replace(REPORT, sites=tuple(sites))


def saying(text):
    """A report with `text` wherever a saved file could hold it."""
    change = Change(1, text, text)
    texts = dict.fromkeys(("source", "code", "kernel", "level", "reason", "assumption", "correction"), text)
    site = replace(SITE, **texts, candidates=(Candidate(text, 1.0, 1.0),), scope=(f"loop {text}",), operators=(text,))
    return replace(
        REPORT,
        **dict.fromkeys(("program", "target", "metric", "strategy"), text),
        sites=(site,),
        attempts=(Attempt((change,), 1.0, 1.0, False),),
        repairs=(Repair((1,), (change,)),),
        warnings=(text,),
    )
