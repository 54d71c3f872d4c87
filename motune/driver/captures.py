"""Captures and prepares a program's graph for each signature among its samples, and checks it against the original."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from motune.audit import outcome_of
from motune.driver.pipeline import prepare
from motune.driver.sample_files import ArraysOf, SampleFiles
from motune.driver.variants import Compiler, Variant
from motune.frontends import bind_sample, open_program
from motune.frontends.program import Call, Capture, Program
from motune.ir.analysis.sites import Site, sites
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.types import Array
from motune.passes.manager import Context
from motune.search.decisions import merge_sites
from motune.search.metrics import Outcome, Sample


@dataclass(frozen=True)
class _Signature:
    capture: Capture
    prepared: Graph


@dataclass(frozen=True)
class Example:
    """A sample that has been checked. If it is a file, this holds none of its arrays."""

    signature: Hashable
    call: Callable[[], Call]
    sample: Sample


class Captures:
    """The first sample's signature is the main one: the pipeline runs on its graph, which numbers the sites."""

    def __init__(self, program: Any, context: Context, passes: str = "") -> None:
        self.program: Program = open_program(program)
        self.files = SampleFiles(self.program)
        self._context, self._passes = context, passes
        self._signatures: dict[Hashable, _Signature] = {}

    @property
    def graph(self) -> Graph:
        return next(iter(self._signatures.values())).prepared

    @property
    def sites(self) -> list[Site]:
        return merge_sites(self._context.analysis(sites, known.prepared) for known in self._signatures.values())

    def add(self, sample: Any, place: str) -> tuple[Call, Sample]:
        example = self.example(sample, place)
        return example.call(), example.sample

    def example(self, sample: Any, place: str) -> Example:
        """Capture a sample's signature if it is new, and check the capture against the original on it."""
        fetch: Callable[[], Call]
        if isinstance(sample, str | PathLike):
            fetch = functools.partial(self.files.call, Path(sample))
            call = fetch()
            arrays: Sequence[Array] = ArraysOf(fetch)
            by_keyword = not call.args
        else:
            call = bind_sample(self.program, sample, place)
            fetch, arrays, by_keyword = lambda: call, call.arrays, isinstance(sample, Mapping)
        if call.signature not in self._signatures:
            capture = self.program.capture(call)
            self._signatures[call.signature] = _Signature(capture, prepare(capture.graph, self._context, self._passes))
        known = self._signatures[call.signature]
        reference = self.program.check(known.capture, call)
        outcome = functools.partial(_outcome, self.program, known.capture, fetch, by_keyword)
        graph = None if known.prepared is self.graph else known.prepared
        return Example(call.signature, fetch, Sample(arrays, reference, outcome, graph))

    def compile(self, plan: Plan) -> dict[Hashable, Variant]:
        """Every signature, under a plan."""
        context, known = self._context, self._signatures
        compiler = Compiler(plan, context.target, context.threads, self._passes, context.cache)
        variants = {key: compiler.compile(x.capture, x.prepared, context.after_pass) for key, x in known.items()}
        context.cache.release()
        return variants


def _outcome(
    program: Program, capture: Capture, fetch: Callable[[], Call], by_keyword: bool, outputs: Sequence[Array]
) -> Outcome:
    return outcome_of(program, capture, fetch(), by_keyword, outputs)


def choose_holdout(count: int, seed: int) -> set[int]:
    """The indices of a quarter of the samples. The first stays in the search, since it numbers the sites."""
    return set(np.random.default_rng(seed).permutation(range(1, count))[: count // 4].tolist())
