"""Provides the baseline, or *rival*, that a tuned program is checked and timed against.

The rival is whatever the user would run without motune. Tuning uses it for the speedup in the report.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from motune.driver.captures import Example
from motune.frontends.numpy import FunctionProgram
from motune.frontends.onnx import ModelProgram
from motune.frontends.program import Program
from motune.frontends.torch import ModuleProgram
from motune.ir.graph import Graph
from motune.report import Report


class Rival:
    """The baseline of one program.

    For a NumPy function or a PyTorch module, the baseline is the original itself. For an ONNX file it is another ONNX
    runtime, if any can run the model. A program given as a motune graph has no baseline.
    """

    def __init__(self, program: Program, threads: int | None) -> None:
        self._program, self._threads, self._reference = program, threads, None
        if isinstance(program, ModelProgram) and program.path:
            from motune.frontends.onnx.reference import Reference

            self._reference = Reference(program.path, program.model, threads)

    def check(self, graph: Graph, example: Example) -> None:
        """Checks an imported ONNX model against the other runtime on one sample.

        It does nothing for a function or a module, which was checked against the original when it was captured.
        """
        if self._reference:
            self._reference.check(graph, example.call().arrays, example.sample.reference)

    def named_in(self, report: Report) -> Report:
        """Returns the report with the names of what its errors and its speedup are measured against."""
        if isinstance(self._program, FunctionProgram | ModuleProgram):
            return replace(report, reference="original", speedup_over="original")
        if (name := self._reference.name if self._reference else "interpreter") == "onnxruntime":
            return replace(report, reference=name, speedup_over=name)
        # Only ONNX Runtime is timed. Without it, the speedup is over motune's code at full precision.
        return replace(report, reference=name, speedup_over="full precision", speedup=report.precision_speedup)

    @contextlib.contextmanager
    def running(self) -> Iterator[Callable[..., Any] | None]:
        """A context that gives the baseline as a callable to time, or None if there is none worth timing."""
        if isinstance(self._program, ModuleProgram) and (source := self._program.source):
            with source.with_threads(self._threads):
                yield source
        elif isinstance(self._program, FunctionProgram):
            yield self._program.original
        else:
            yield self._reference if self._reference and self._reference.name == "onnxruntime" else None
