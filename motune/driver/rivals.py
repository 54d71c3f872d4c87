"""What a tuned program is checked and timed against: whatever its user would run without motune."""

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
    """A function or a module is its own. A model has another runtime, if any takes it, and a graph has none."""

    def __init__(self, program: Program, threads: int | None) -> None:
        self._program, self._threads, self._reference = program, threads, None
        if isinstance(program, ModelProgram) and program.path:
            from motune.frontends.onnx.reference import Reference

            self._reference = Reference(program.path, program.model, threads)

    def check(self, graph: Graph, example: Example) -> None:
        """Functions and modules have been checked as they were captured."""
        if self._reference:
            self._reference.check(graph, example.call().arrays, example.sample.reference)

    def named_in(self, report: Report) -> Report:
        if isinstance(self._program, FunctionProgram | ModuleProgram):
            return replace(report, reference="original", speedup_over="original")
        if (name := self._reference.name if self._reference else "interpreter") == "onnxruntime":
            return replace(report, reference=name, speedup_over=name)
        return replace(report, reference=name, speedup_over="full precision", speedup=report.precision_speedup)

    @contextlib.contextmanager
    def running(self) -> Iterator[Callable[..., Any] | None]:
        """It gives None if there is no rival worth timing."""
        if isinstance(self._program, ModuleProgram) and (source := self._program.source):
            with source.held_to(self._threads):
                yield source
        elif isinstance(self._program, FunctionProgram):
            yield self._program.original
        else:
            yield self._reference if self._reference and self._reference.name == "onnxruntime" else None
