"""Captures a program's graph for each signature among its sample calls, and later compiles them all.

A *signature* is a call's shapes, dtypes and static arguments. A *capture* is the front end's graph for one signature.
It is checked against the original program on each sample, and then *prepared*: run through the passes that precede the
search for precisions. Once tuning has chosen a *plan*, with a precision for each *site* (the matrix products from one
place in the source), `Captures.compile` builds the `Dispatcher` that serves calls. A *variant* is the compiled code for
one graph. A site's *key* is a string that identifies it in all the graphs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from motune.audit import outcome_of
from motune.driver.dispatch import Dispatcher
from motune.driver.pipeline import prepare, split_sites
from motune.driver.sample_files import ArraysOf, SampleFiles
from motune.driver.variants import Compiler
from motune.frontends import bind_sample, capture_sized, open_program
from motune.frontends.device_arrays import GpuArguments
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
from motune.search.metrics import Sample

T = TypeVar("T")


@dataclass(frozen=True)
class _Signature:
    """What is kept for one signature: its capture, its prepared graph, and a function that fetches its first call."""

    capture: Capture
    prepared: Graph
    call: Callable[[], Call]


@dataclass(frozen=True)
class Example:
    """A sample call whose capture has been checked, with its reference outputs in `sample`.

    `call` fetches the arguments on demand, so an example from a file holds none of its input arrays.
    """

    signature: Hashable
    call: Callable[[], Call]
    sample: Sample
    #: Whether the user passed arrays on the target's device, such as a GPU. `call` then returns host copies of them.
    is_on_device: bool = False


class Captures:
    """Collects a program's graphs, one for each signature, as samples are added.

    The first sample's signature is the main one: the search runs on its graph, which numbers the sites.
    """

    def __init__(
        self,
        program: Any,
        context: Context,
        passes: str = "",
        dynamic: Sequence[Declaration] = (),
        is_flat: bool = False,
    ) -> None:
        """Opens the program with the front end that fits it.

        `passes` is the text of the user's extra passes, and `dynamic` the dimensions declared to vary between calls.
        With `is_flat`, tracing unrolls loops and records only the branches taken, as it does for a target that cannot
        compile control flow.
        """
        self.program: Program = open_program(program)
        if isinstance(self.program, FunctionProgram):
            self.program.keeps_control = context.target.takes_control and not is_flat
            # The block sizes with which factorisations and solves are traced.
            self.program.solver_blocks = context.target.solver_blocks or self.program.solver_blocks
        self.files = SampleFiles(self.program)
        self.context, self._passes, self._dynamic = context, passes, dynamic
        self._signatures: dict[Hashable, _Signature] = {}

    @property
    def graph(self) -> Graph:
        """The prepared graph of the main signature."""
        return next(iter(self._signatures.values())).prepared

    @property
    def sites(self) -> list[Site]:
        """The sites of all the signatures so far, merged by key."""
        return merge_sites(self.context.analysis(sites, known.prepared) for known in self._signatures.values())

    def add(self, sample: Any, place: str) -> tuple[Call, Sample]:
        """Adds a sample through `example`, and returns its bound call and the `Sample` that a search measures."""
        example = self.example(sample, place)
        return example.call(), example.sample

    def example(self, sample: Any, place: str) -> Example:
        """Adds a sample: captures its signature if that is new, and checks the capture against the original on it.

        `sample` is a call's arguments or the path of an .npz file. `place` names it in error messages.
        """
        fetch: Callable[[], Call]
        device = self.context.target.device
        # `GpuArguments` takes a call's (args, kwargs), and is true if any GPU array is among them.
        if on_device := device and GpuArguments(device, ((sample,), {})):
            (sample,), _ = on_device.on_host()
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
                # Called only for its error, if `dynamic` names an axis or an int that the first sample lacks.
                declared(self._dynamic, extents_of(self.program.leaves(call)), strict=True)
            capture = self.program.capture(call)
            prepared = prepare(capture.graph, self.context, self._passes)
            self._signatures[call.signature] = _Signature(capture, prepared, fetch)
        known = self._signatures[call.signature]
        reference = self.program.check(self._as_defined(known.capture), call)
        outcome = functools.partial(outcome_of, self.program, known.capture, fetch, by_keyword)
        return self.with_current_graph(
            Example(call.signature, fetch, Sample(arrays, reference, outcome), bool(on_device))
        )

    def _as_defined(self, capture: Capture) -> Capture:
        """Returns the capture from which to compute reference outputs.

        A program given as a graph may already have precision levels on its products. A GPU rounds differently from a
        CPU at the same level, so `DefineLevels` makes the interpreter use the target's rounding.
        """
        if not isinstance(capture, GraphProgram) or DefineLevels.name not in self.context.target.lowering:
            return capture
        return GraphProgram(DefineLevels().run(capture.graph, self.context))

    def captured(self, example: Example) -> Graph:
        """Returns the example's graph as the front end made it, before any pass."""
        return self._signatures[example.signature].capture.graph

    def with_current_graph(self, example: Example) -> Example:
        """Returns the example with `sample.graph` set to its signature's current graph (None for the main graph)."""
        graph = self._signatures[example.signature].prepared
        return replace(example, sample=replace(example.sample, graph=None if graph is self.graph else graph))

    def split(self, examples: Sequence[Example]) -> tuple[str, ...]:
        """Splits in two each site that has few rows in some examples and many in others. Returns these sites' keys.

        Each half can then take a different precision, as when a language model decodes one token or reads a whole
        prompt. The graphs change, so pass earlier examples through `with_current_graph` again.
        """
        graphs = dict.fromkeys(self._signatures[each.signature].prepared for each in examples)
        keys = tuple(keys_to_split(site for graph in graphs for site in self.context.analysis(sites, graph)))
        for signature, known in self._signatures.items():
            self._signatures[signature] = replace(known, prepared=split_sites(known.prepared, keys, self.context))
        return keys

    def compile(self, plan: Plan, is_hurried: bool = False) -> Dispatcher:
        """Compiles every signature under a plan, and returns the dispatcher that holds the results.

        It also makes the *general* variants, whose symbolic dimensions serve calls of other shapes. With `is_hurried`,
        general variants are compiled only when a call first needs them.
        """
        context, known = self.context, self._signatures
        compiler = Compiler(plan, context.target, context.threads, self._passes, context.cache)
        variants = {key: compiler.compile(x.capture, x.prepared, context.after_pass) for key, x in known.items()}
        dispatcher = Dispatcher(self.program, variants, self._dynamic)
        for each in known.values():
            # Makes a general variant for this call's dynamic dimensions. An extent of 1 stays a plain number here.
            dispatcher.ensure_general(each.call(), symbolic_ones=False, is_lazy=is_hurried)
        # A guard, the run-time error check, can rerun a call at full precision. That code is compiled in advance too,
        # so that a server or a decoder does not pause at its first rerun.
        for general in dispatcher.general if plan.guard and not is_hurried else ():
            general.variant.compile_exact()
        # A saved or exported function cannot be traced again, so a dynamic extent of 1 also gets a general variant
        # here, for larger batches. An ONNX model needs no such variant, since it can be imported again without a
        # sample.
        for each in known.values() if isinstance(self.program, FunctionProgram) else ():
            dispatcher.ensure_general(each.call(), symbolic_ones=True)
        context.cache.release()
        return dispatcher

    def sized_graph(self) -> Graph:
        """Returns the main signature's prepared graph, with symbolic sizes for the dimensions declared dynamic."""
        call = next(iter(self._signatures.values())).call()
        extents = extents_of(self.program.leaves(call))
        # An axis must not be empty, and an int argument (whose `axis` is None) must not be negative.
        names = {x: name for x, name in declared(self._dynamic, extents).items() if extents[x] >= (x.axis is not None)}
        capture = capture_sized(self.program, call, names) if names else None
        return prepare(capture.graph, self.context, self._passes) if capture else self.graph


def split_holdout(samples: Sequence[T], seed: int) -> tuple[list[T], list[T]]:
    """Returns the samples to search on, and a random quarter of the samples to hold out of the search.

    The first sample is never held out, since it numbers the sites.
    """
    held = set(np.random.default_rng(seed).permutation(range(1, len(samples)))[: len(samples) // 4].tolist())
    return [each for index, each in enumerate(samples) if index not in held], [samples[index] for index in sorted(held)]
