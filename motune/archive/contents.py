"""`Contents`, the in-memory form of a `.motune` file: everything in a tuned program except its machine code.

`writing.py` saves a `Contents`, and `reading.py` loads it. A call's *signature* is its arguments' nesting, dtypes,
shapes and static (non-array) values. Its *family* is the signature without the extents and the ints. A *capture* is the
graph that a front end made of the program for a signature, with the means to rebuild the program's return value. A
graph with *named sizes* has symbolic dimensions, and serves many signatures of one family.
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
        """Returns the origin of a program that is tuned on this machine, with code generated for `target`."""
        return Origin(target_named(None).name, target.instruction_set)

    def __str__(self) -> str:
        return f"{self.cpu} with {self.instruction_set}"


@dataclass(frozen=True)
class Contents:
    """A tuned program's graphs, its plan (the precisions and error limits that tuning chose) and its report."""

    #: The front end's wrapper of the function, graph, ONNX model or PyTorch module that was tuned.
    program: Program
    #: For each signature, its capture and the graph to compile, which is the capture's graph after simplification and
    #: with its matrix products labelled. The value is None if a graph in `general` serves the signature. The first
    #: entry is for the first sample call that the program was tuned on.
    signatures: Mapping[Hashable, tuple[Capture, Graph] | None]
    #: The family, the capture and the graph to compile, for each graph with named sizes.
    general: Sequence[tuple[Hashable, Capture, Graph]]
    plan: Plan
    #: The name of the CPU or GPU to compile for, and the number of threads. None means the CPU, or all the cores, of
    #: the machine that runs the program.
    target: str | None
    threads: int | None
    origin: Origin
    report: Report
    #: The passes that the user added, as the text of a pipeline. The graph of a new signature goes through them after
    #: the `simplify` pass.
    passes: str = ""
