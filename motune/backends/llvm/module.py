"""Builds LLVM modules from kernels, and compiles their IR to optimised IR, assembly or object code.

A kernel is a frozen dataclass that emits one function, so the kernel itself can be the cache key for that function. Ops
with equal kernels share one function, and compile time grows only with the number of distinct kernels.
"""

from __future__ import annotations

import functools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

from llvmlite import binding, ir

from motune.backends.llvm.emitter import OPTIMISE, Emitter, Kind
from motune.backends.llvm.machine import Machine
from motune.backends.llvm.values import I64

#: The LLVM passes that run on every module. Kernels are emitted already vectorised and unrolled, and need only
#: clean-up.
PASSES = ("sroa", "instruction_combine", "simplify_cfg")
#: Everything besides a module's text that its object code depends on.
COMPILER = f"LLVM {binding.llvm_version_info} {PASSES} pic small"

#: Serialises all use of LLVM, which is not thread-safe. A fork waits for this lock too, so that no child process
#: inherits LLVM in the middle of a job.
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class Kernel(ABC):
    """The description of one native function that takes 64-bit integers and returns nothing."""

    #: How many 64-bit integers the function takes.
    parameters: ClassVar[int]

    @property
    @abstractmethod
    def machine(self) -> Machine:
        """The processor to generate the function for."""

    @abstractmethod
    def emit(self, e: Emitter) -> None:
        """Emits the function's body, without the final return."""


class Module:
    """An LLVM module under construction. `str(module)` is its IR."""

    def __init__(self, triple: str) -> None:
        self._triple, self._llvm = triple, ir.Module("motune")
        self._llvm.triple = triple

    def add(self, name: str, kernel: Kernel, is_public: bool = False) -> None:
        """Emits a kernel as the function `name`."""
        emitter = Emitter(self._llvm, kernel.machine, name, [I64] * kernel.parameters, None, is_public)
        kernel.emit(emitter)
        emitter.finish()

    def public(
        self, name: str, parameters: Sequence[Kind], result: Kind | None, machine: Machine | None = None
    ) -> Emitter:
        """Starts an exported function, and returns its emitter. By default, any CPU of the architecture can run it."""
        return Emitter(self._llvm, machine or Machine(self._triple), name, parameters, result, is_public=True)

    def __str__(self) -> str:
        return str(self._llvm)


def optimised_text(text: str) -> str:
    with _optimised(text) as module:
        return str(module)


def assembly(text: str) -> str:
    with _optimised(text) as module:
        return str(_target_machine(module.triple).emit_assembly(module))


def object_code(text: str) -> bytes:
    with _optimised(text) as module:
        return bytes(_target_machine(module.triple).emit_object(module))


@contextmanager
def _optimised(text: str) -> Iterator[binding.ModuleRef]:
    """Parses and verifies LLVM IR, runs the passes on it, and yields the module while holding `LOCK`.

    Functions with the attribute `OPTIMISE` also go through LLVM's standard function passes at -O2.
    """
    # A context keeps every type and constant that it has seen, so each module gets a new context.
    with LOCK, binding.parse_assembly(text, binding.create_context()) as module:
        machine = _target_machine(module.triple)
        module.data_layout = str(machine.target_data)
        module.verify()
        _pass_manager().run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        for function in module.functions if OPTIMISE in text else ():
            if OPTIMISE.encode() in b" ".join(function.attributes):
                builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=2))
                builder.getFunctionPassManager().run(function, builder)
        yield module


@functools.cache
def _pass_manager() -> binding.ModulePassManager:
    """Returns the pass manager that all modules share, since llvmlite never frees a pass manager."""
    manager = binding.create_new_module_pass_manager()
    for name in PASSES:
        getattr(manager, f"add_{name}_pass")()
    return manager


@functools.cache
def _target_machine(triple: str) -> binding.TargetMachine:
    initialise()
    # PTX names its architecture once, for the whole module.
    cpu = "sm_80" if triple.startswith("nvptx") else ""
    return binding.Target.from_triple(triple).create_target_machine(cpu, reloc="pic", codemodel="small")


@functools.cache
def initialise() -> None:
    """Registers LLVM's targets, once in a process."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
