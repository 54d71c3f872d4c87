"""`Contents`, the in-memory form of a `.motune` file: everything in a tuned program except its machine code.

`writing.py` saves one, and `reading.py` loads one. A call's *signature* is its arguments' structure, dtypes, shapes and
static values, and its *family* is the same without the dimensions. A *capture* is what a front end made of the program
for a signature. A graph with *named sizes* has symbolic dimensions, and serves many signatures of one family.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from motune.backends.backend import Backend
from motune.backends.targets import target_named
from motune.frontends.program import Capture, Program
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.report import Report


@dataclass(frozen=True)
class Origin:
    """The machine on which a program was tuned: its CPU, and the instruction set of the code that ran on it."""

    cpu: str
    instruction_set: str

    @staticmethod
    def here(target: Backend) -> Origin:
        return Origin(target_named(None).name, target.instruction_set)

    def __str__(self) -> str:
        return f"{self.cpu} with {self.instruction_set}"


@dataclass(frozen=True)
class Contents:
    """A tuned program's graphs, its plan (the precisions and error limits that tuning chose) and its report."""

    program: Program
    #: For each signature, its capture and the graph to compile, which is simplified and has its matrix products
    #: labelled. The value is None if a graph in `general` serves the signature. The first sample's signature comes
    #: first.
    signatures: Mapping[Hashable, tuple[Capture, Graph] | None]
    #: The family, the capture and the graph to compile, for each graph with named sizes.
    general: Sequence[tuple[Hashable, Capture, Graph]]
    plan: Plan
    #: The target's name and the number of threads. None means the CPU, or all the cores, of the machine that runs it.
    target: str | None
    threads: int | None
    origin: Origin
    report: Report
    #: The user's own passes, as the text of a pipeline. The graph of a new signature goes through them after
    #: `simplify`.
    passes: str = ""
