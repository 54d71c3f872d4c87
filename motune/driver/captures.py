"""Captures and prepares a program's graph for each signature among its samples, and checks it against the original."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from motune.audit import outcome_of
from motune.driver.dispatch import Dispatcher
from motune.driver.pipeline import prepare, split_sites
from motune.driver.sample_files import ArraysOf, SampleFiles
from motune.driver.variants import Compiler
from motune.frontends import bind_sample, capture_sized, open_program
from motune.frontends.device_arrays import StandIns
from motune.frontends.dimensions import Declaration, declared, extents_of
from motune.frontends.graph_program import GraphProgram
from motune.frontends.numpy import FunctionProgram
from motune.frontends.program import Call, Capture, Program
from motune.ir.analysis.sites import Site, sites
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.types import Array
from motune.passes.define_levels import DefineLevels
from motune.passes.manager import Context
from motune.passes.split_sites import keys_to_split
from motune.search.decisions import merge_sites
from motune.search.metrics import Outcome, Sample


@dataclass(frozen=True)
class _Signature:
    capture: Capture
    prepared: Graph
    call: Callable[[], Call]


@dataclass(frozen=True)
class Example:
    """A sample that has been checked. If it is a file, this holds none of its arrays."""

    signature: Hashable
    call: Callable[[], Call]
    sample: Sample
    #: Whether the user passed arrays on the target's device. `call` has copies of them.
    is_on_device: bool = False


class Captures:
    """The first sample's signature is the main one: the pipeline runs on its graph, which numbers the sites."""

    def __init__(
        self,
        program: Any,
        context: Context,
        passes: str = "",
        dynamic: Sequence[Declaration] = (),
        is_flat: bool = False,
    ) -> None:
        """With `is_flat`, a trace keeps no loop or branch, as for a target that takes none."""
        self.program: Program = open_program(program)
        if isinstance(self.program, FunctionProgram):
            self.program.keeps_control = context.target.takes_control and not is_flat
            self.program.solver_blocks = context.target.solver_blocks or self.program.solver_blocks
        self.files = SampleFiles(self.program)
        self._context, self._passes, self._dynamic = context, passes, dynamic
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
        device = self._context.target.device
        if lent := device and StandIns(device, ((sample,), {})):
            (sample,), _ = lent.on_host()
        if isinstance(sample, str | PathLike):
            fetch = functools.partial(self.files.call, Path(sample))
            call = fetch()
            arrays: Sequence[Array] = ArraysOf(fetch)
            by_keyword = not call.args
        else:
            call = bind_sample(self.program, sample, place)
            fetch, arrays, by_keyword = lambda: call, call.arrays, isinstance(sample, Mapping)
        if call.signature not in self._signatures:
            if not self._signatures:
                declared(self._dynamic, extents_of(self.program.leaves(call)), strict=True)
            capture = self.program.capture(call)
            prepared = prepare(capture.graph, self._context, self._passes)
            self._signatures[call.signature] = _Signature(capture, prepared, fetch)
        known = self._signatures[call.signature]
        reference = self.program.check(self._as_defined(known.capture), call)
        outcome = functools.partial(_outcome, self.program, known.capture, fetch, by_keyword)
        return self.placed(Example(call.signature, fetch, Sample(arrays, reference, outcome), bool(lent)))

    def _as_defined(self, capture: Capture) -> Capture:
        """A graph may have levels of its own, and its reference must compute those as the target does."""
        if not isinstance(capture, GraphProgram) or DefineLevels.name not in self._context.target.lowering:
            return capture
        return GraphProgram(DefineLevels().run(capture.graph, self._context))

    def captured(self, example: Example) -> Graph:
        """The graph as the front end made it."""
        return self._signatures[example.signature].capture.graph

    def placed(self, example: Example) -> Example:
        """With the present graph of its signature."""
        graph = self._signatures[example.signature].prepared
        return replace(example, sample=replace(example.sample, graph=None if graph is self.graph else graph))

    def split(self, examples: Sequence[Example]) -> tuple[str, ...]:
        """Splits each site that has few rows in some of these examples and many in others, and gives their keys."""
        graphs = dict.fromkeys(self._signatures[each.signature].prepared for each in examples)
        keys = tuple(keys_to_split(site for graph in graphs for site in self._context.analysis(sites, graph)))
        for signature, known in self._signatures.items():
            self._signatures[signature] = replace(known, prepared=split_sites(known.prepared, keys, self._context))
        return keys

    def compile(self, plan: Plan, is_hurried: bool = False) -> Dispatcher:
        """Every signature under a plan, and the general variants for calls of other sizes.

        In a hurry, the general variants are left to compile when a call first needs them.
        """
        context, known = self._context, self._signatures
        compiler = Compiler(plan, context.target, context.threads, self._passes, context.cache)
        variants = {key: compiler.compile(x.capture, x.prepared, context.after_pass) for key, x in known.items()}
        dispatcher = Dispatcher(self.program, variants, self._dynamic)
        for each in known.values():
            dispatcher.cover(each.call(), names_ones=False, is_lazy=is_hurried)
        # A server or a decoder must not stop to compile when the guard first fires.
        for general in dispatcher.general if plan.guard and not is_hurried else ():
            general.variant.compile_exact()
        # A file or an export cannot trace again for the first batch of two. A model needs no sample for that.
        for each in known.values() if isinstance(self.program, FunctionProgram) else ():
            dispatcher.cover(each.call(), names_ones=True)
        context.cache.release()
        return dispatcher

    def sized_graph(self) -> Graph:
        """The first signature's, with named sizes for the dimensions that are declared."""
        call = next(iter(self._signatures.values())).call()
        extents = extents_of(self.program.leaves(call))
        names = {x: name for x, name in declared(self._dynamic, extents).items() if extents[x] >= (x.axis is not None)}
        capture = capture_sized(self.program, call, names) if names else None
        return prepare(capture.graph, self._context, self._passes) if capture else self.graph


def _outcome(
    program: Program, capture: Capture, fetch: Callable[[], Call], by_keyword: bool, outputs: Sequence[Array]
) -> Outcome:
    return outcome_of(program, capture, fetch(), by_keyword, outputs)


def choose_holdout(count: int, seed: int) -> set[int]:
    """The indices of a quarter of the samples. The first stays in the search, since it numbers the sites."""
    return set(np.random.default_rng(seed).permutation(range(1, count))[: count // 4].tolist())
