"""Defines `Tuned`, the callable that `motune.tune`, `compile` and `load` return, with its saving and exporting.

A `Tuned` holds one *plan*, which gives each matrix product a precision level. A call's *signature* (its dtypes, shapes
and static arguments) selects a *variant*, which is the program compiled for it under that plan. A *general* variant has
*named sizes*, dimensions given at run time, and so serves many signatures. A *fallback* is a call that had to run at
full precision or in the original function. An *audit* runs a call at both precisions, to measure its real error. The
`Dispatcher` finds or compiles the variant for each call. A variant's `capture` is the front end's record of the
program, which also rebuilds the return value, and `prepared` is its graph before the plan is applied.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from motune import archive
from motune.archive import Contents, Origin
from motune.audit import Audit
from motune.backends.bare import MICROCONTROLLERS
from motune.backends.cpu import Target as CpuTarget
from motune.backends.targets import target_named
from motune.driver.dispatch import Dispatcher, General
from motune.driver.variants import Compiler, Variant
from motune.errors import ArgumentError, BranchError, CheckError, LinAlgError, SizeError, needing_memory, out_of_memory
from motune.export import CORE, export, export_core
from motune.export.contents import contents_of
from motune.fallbacks import Fallback, FallbackLog
from motune.frontends import fallback
from motune.frontends.device_arrays import GpuArguments
from motune.frontends.program import Call
from motune.ir.analysis.sites import planned_levels
from motune.ir.graph import Graph
from motune.ir.sizes import assuming
from motune.ir.types import Array
from motune.levels import native_level
from motune.passes.manager import Context
from motune.report import Report
from motune.search.candidates import outputs_of, written_arguments
from motune.system import AllCores


class Tuned:
    """A compiled program, from `tune`, `compile` or `load`. It takes, returns and mutates what the original does.

    Axes and ints that change between calls become run-time sizes. A call with other dtypes or static arguments is
    compiled anew under the same plan. Any thread may call it, and it survives a fork and pickling.
    """

    def __init__(
        self, dispatcher: Dispatcher, report: Report, origin: Origin | None = None, audit: Audit | None = None
    ) -> None:
        self._dispatcher, self._program, self._report, self._audit = dispatcher, dispatcher.program, report, audit
        #: The report to save. It lacks the warnings about running on another CPU, which may not apply where it is
        #: loaded.
        self._own_report = report
        #: The variant for the first sample. Its `compiler` holds the plan, the target and the thread count.
        self._first = dispatcher.first
        self._fallbacks = FallbackLog(self._program.name)
        #: The number of calls so far, which schedules audits and varies stochastic rounding. Racing threads may give
        #: two calls the same number, which is harmless.
        self._calls = 0
        #: The machine on which the program was tuned.
        self._origin = origin or Origin.here(self._first.compiler.target)
        if (here := Origin.here(self._first.compiler.target)) != self._origin:
            self._add_warnings([self._machine_warning(f"is loaded on {here}")])

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the variant for these arguments, compiling one if needed, and record any fallback.

        If the data takes a branch that was not traced, or a factorisation fails, the original function takes over where
        it can.
        """
        call_index, fallbacks = self._calls, list[Fallback]()
        self._calls = call_index + 1
        try:
            # `GpuArguments` swaps GPU arrays for NumPy placeholders, and is false if the call has no GPU array.
            device = self._first.compiler.target.device
            if device and (gpu_arguments := GpuArguments(device, (args, kwargs))):
                return self._call_on_device(gpu_arguments, fallbacks.append)
            call = self._program.bind(args, kwargs)
            variant = self._dispatcher.known.get(call.signature)
            try:
                variant = variant or self._dispatcher.variant(call)
                variant.capture.check_conditions(call)
                if self._audit and self._audit.is_due(call_index):
                    return variant.capture.returned(
                        self._audited(self._audit, variant, call, fallbacks, call_index), call
                    )
                return variant.capture.returned(variant.run(call.arrays, fallbacks.append, call_index), call)
            except (BranchError, LinAlgError) as error:
                function = self._fallback_function(variant, error)
                fallbacks.append(Fallback(functools.partial(str, str(error))))
            except SizeError:
                # The compiled code checks sizes before it writes anything, so call `self` again with another variant.
                assert variant
                self._dispatcher.replace(variant, call)
                self._calls, function = call_index, self
            except MemoryError as error:
                raise out_of_memory(error, f"run {self._program.name}") from None
            # Called outside the handlers, so that the function's own exceptions are not chained to ours.
            return function(*args, **kwargs)
        finally:
            if fallbacks:
                self._fallbacks.add(fallbacks[-1], call_index)

    def _audited(
        self, audit: Audit, variant: Variant, call: Call, fallbacks: list[Fallback], call_index: int
    ) -> list[Array]:
        """Runs a call both under the plan and at full precision, and returns the full-precision results.

        The plan's run gets copies of the arguments that it writes to. If its error is over the budget, that is added to
        `fallbacks`, and the user is warned.
        """
        graph, before = variant.prepared, self._program.copy(call)
        outputs = outputs_of(graph, call.arrays, variant.run, fallbacks.append, call_index)
        results = variant.run_exact(call.arrays)
        exact = [*results, *written_arguments(graph, call.arrays)]
        # The caller gets the full-precision results, so this call cannot have missed its budget.
        fallbacks[:] = [replace(each, is_miss=False) for each in fallbacks]
        if objection := audit.objection(self._program, variant.capture, before, exact, outputs):
            fallbacks.append(Fallback(functools.partial(str, objection)))
            audit.warn_once(objection)
        return results

    def _call_on_device(self, gpu_arguments: GpuArguments, on_fallback: Callable[[Fallback], None]) -> Any:
        """Runs a call whose arrays are already on the GPU, without copying them unless a new variant is needed.

        A failed check is raised as an error here, since the original function cannot take over on GPU arrays.
        """
        call = self._program.bind(*gpu_arguments.arguments)
        variant = self._dispatcher.known.get(call.signature) or self._dispatcher.variant(
            self._program.bind(*gpu_arguments.on_host())
        )
        variant.capture.check_conditions(call)
        results = variant.run([*map(gpu_arguments.real, call.arrays)], on_fallback)
        return gpu_arguments.restored(variant.capture.returned(gpu_arguments.for_results(results), call))

    @property
    def report(self) -> Report:
        """The levels that were chosen, with any measured errors, times and warnings."""
        return self._report

    @property
    def graph(self) -> Graph:
        """The program's graph for the first sample's signature, with the site ids that the report uses."""
        return self._first.prepared

    @property
    def fallbacks(self) -> int:
        """How many calls went back to full precision, or to the original function."""
        return self._fallbacks.count

    @property
    def last_fallback(self) -> str | None:
        """Why the latest fallback happened, with the source line, or None if there has been none."""
        return self._fallbacks.latest.cause() if self._fallbacks.latest else None

    def save(self, path: str | PathLike[str]) -> None:
        """Write a file for `motune.load`, with every signature so far. A failure leaves an earlier file whole."""
        compiler = self._first.compiler
        # A signature that a general variant serves gets None, since the general variants are saved separately.
        signatures = {
            signature: (each.capture, each.prepared) if each and not each.sizes else None
            for signature, each in self._dispatcher.listed.items()
        }
        general = [(each.family, each.variant.capture, each.variant.prepared) for each in self._dispatcher.general]
        machine = compiler.fixed_target, compiler.fixed_threads, self._origin
        contents = Contents(
            self._program, signatures, general, compiler.plan, *machine, self._own_report, compiler.passes
        )
        with needing_memory(f"save {self._program.name}"):
            archive.write(contents, as_path(path))

    def export(self, path: str | PathLike[str], kind: str = "exe", target: str | None = None) -> Path:
        """Write native code that needs no Python, and return its path.

        The code accepts each signature seen so far that has the first sample's nesting of arguments and its static
        arguments. A named size may have any value.

        Args:
            path: The file to write. For every kind but "exe", a C header goes beside it.
            kind: "exe", "lib", "obj" or "llvm"; or "core", for an integer-only program without its floats.
            target: The name of a CPU, whose code need not run here. By default the program's target.
        """
        compiler = self._first.compiler
        compiler.target.require_exportable()
        if kind == CORE or (isinstance(target, str) and target in MICROCONTROLLERS):
            return self._export_core(as_path(path), kind, target or compiler.fixed_target)
        target_named(target).require_exportable()
        cpu = CpuTarget.named(compiler.fixed_target if target is None else target)
        is_foreign = cpu.isa.name != self._origin.instruction_set
        notes = [self._machine_warning(f"is exported for {cpu.name} with {cpu.isa.name}")] if is_foreign else []
        with needing_memory(f"export {self._program.name}"):
            contents = contents_of(self._dispatcher, Context(cpu, cache=compiler.cache))
            written = export(self._program.name, contents, as_path(path), kind, cpu, compiler.fixed_threads, notes)
        self._add_warnings(notes)
        return written

    def _export_core(self, path: Path, kind: str, target: str | None) -> Path:
        """Exports the integer part of an integer-only program, between its quantised inputs and outputs."""
        plan = self._first.compiler.plan
        if plan.ranges is None:
            raise ArgumentError(f"{self._program.name} has no integer core to export; tune it with integer_only=True")
        if kind not in (CORE, "obj"):
            raise ArgumentError(f"{target} has no operating system to run a {kind!r} on; export with kind {CORE!r}")
        with needing_memory(f"export {self._program.name}"):
            return export_core(self._program.name, self._first.prepared, plan, path, target)

    def __repr__(self) -> str:
        levels = ", ".join(dict.fromkeys(site.level for site in self._report.sites))
        return f"<motune.Tuned {self._report.program}: {levels or 'no sites'}>"

    def _machine_warning(self, action: str) -> str:
        """Returns the warning that the plan was made on one machine and is used, as `action` says, on another."""
        made = "compiled" if self._report.budget is None else "timed"
        return (
            f"The plan was {made} on {self._origin}, and {action}. Its accuracy holds, but other levels may be faster."
        )

    def _add_warnings(self, warnings: list[str]) -> None:
        self._report = replace(self._report, warnings=tuple(dict.fromkeys([*self._report.warnings, *warnings])))

    def _fallback_function(self, variant: Variant | None, error: CheckError) -> Callable[..., Any]:
        """Returns the original Python function, to rerun a call that failed with `error`. Raises if it cannot be rerun.

        A rerun needs unchanged arguments. A `BranchError` always comes before any write, but a `LinAlgError` is only
        safe if the program writes to no argument.
        """
        is_branch = isinstance(error, BranchError)
        if (is_branch or not (variant and variant.prepared.writes)) and (function := fallback(self._program)):
            return function
        if not variant:
            raise error
        with assuming(variant.prepared.sizes):
            levels = planned_levels(variant.prepared, variant.compiler.plan)
        is_lowered = (level != native_level(op.type.dtype) for op, level in levels.items())
        # A factorisation may have failed only because the plan lowered a product's precision, so the message says so.
        if not is_branch and any(is_lowered):
            raise LinAlgError(f"{error}, perhaps only at the plan's lower precision; tune on such data") from None
        raise error


def restore(contents: Contents, audit: Audit | None = None) -> Tuned:
    """Rebuilds a `Tuned` from the contents of a saved file."""
    return Tuned(dispatcher_of(contents), contents.report, contents.origin, audit)


def dispatcher_of(contents: Contents) -> Dispatcher:
    """Rebuilds the table of variants from the contents of a saved file. A variant compiles on its first call."""
    threads = contents.threads or AllCores.here()
    compiler = Compiler(contents.plan, target_named(contents.target), threads, contents.passes)
    variants = {signature: pair and Variant(compiler, *pair) for signature, pair in contents.signatures.items()}
    dispatcher = Dispatcher(contents.program, variants)
    for family, capture, prepared in contents.general:
        dispatcher.add(General(contents.program, family, Variant(compiler, capture, prepared)))
    return dispatcher


def as_path(path: object) -> Path:
    """Returns a user's path argument as a `Path`, or raises an `ArgumentError` if it has another type."""
    if not isinstance(path, str | PathLike):
        raise ArgumentError(f"the path is of type {type(path).__name__}; pass a string or a Path")
    return Path(path)
