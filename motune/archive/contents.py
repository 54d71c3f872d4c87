"""All that a tuned program is, besides its machine code."""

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
    """Where a plan was made: the machine's CPU, and the instruction set of the code that ran on it."""

    cpu: str
    instruction_set: str

    @staticmethod
    def here(target: Backend) -> Origin:
        return Origin(target_named(None).name, target.instruction_set)

    def __str__(self) -> str:
        return f"{self.cpu} with {self.instruction_set}"


@dataclass(frozen=True)
class Contents:
    program: Program
    #: For each signature, the first sample's first: its capture, and the simplified, marked graph that is compiled.
    #: It is None where a graph with named sizes takes the call.
    signatures: Mapping[Hashable, tuple[Capture, Graph] | None]
    #: The same for each graph with named sizes, after the family of its calls.
    general: Sequence[tuple[Hashable, Capture, Graph]]
    plan: Plan
    #: None is the CPU, and all the cores, of whichever machine runs the program.
    target: str | None
    threads: int | None
    origin: Origin
    report: Report
    #: The passes that a new signature goes through after `simplify`, as a pipeline's text.
    passes: str = ""
