"""Compiles kernels to object code, and loads that into this process.

A kernel is a frozen dataclass that can emit itself, so it is its own cache key: equal operators share one
function, and compile time follows the number of distinct kernels.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from llvmlite import binding, ir

from motune.backends.llvm.emitter import Emitter

#: Kernels that stay loaded for reuse, at about 180 kB each, besides those that live programs use.
CACHED_KERNELS = 256
SYMBOL = "kernel"

# LLVM is not thread-safe, and a child process must not inherit it in the middle of a job.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_loaded: weakref.WeakValueDictionary[Kernel, Code] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Machine:
    """What LLVM generates code for."""

    triple: str
    cpu: str
    #: What a CPU must have to run the code.
    features: tuple[str, ...] = ()
    #: LLVM features that only steer its choice of instructions.
    tuning: tuple[str, ...] = ()

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")


class Kernel(ABC):
    #: How many 64-bit words the function takes.
    parameters: ClassVar[int]

    @property
    @abstractmethod
    def machine(self) -> Machine: ...

    @abstractmethod
    def emit(self, e: Emitter) -> None: ...


@dataclass(frozen=True, eq=False)
class Code:
    """A loaded kernel. The address is valid while this object lives."""

    address: int


@functools.cache
def host_machine() -> Machine:
    """This CPU, with every feature that it and the operating system support."""
    features = tuple(name for name, present in binding.get_host_cpu_features().items() if present)
    return Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def assembly(kernel: Kernel) -> str:
    with _lock, _optimised(kernel) as module:
        return str(_target_machine(kernel.machine).emit_assembly(module))


def object_code(kernel: Kernel) -> bytes:
    with _lock, _optimised(kernel) as module:
        return bytes(_target_machine(kernel.machine).emit_object(module))


@functools.lru_cache(CACHED_KERNELS)
def load(kernel: Kernel) -> Code:
    with _lock:
        return _loaded.get(kernel) or _loaded.setdefault(kernel, _link(kernel))


def _link(kernel: Kernel) -> Code:
    linker = binding.JITLibraryBuilder().add_object_img(object_code(kernel))
    # An engine never forgets a library, so each kernel gets its own.
    engine = binding.create_lljit_compiler(use_jit_link=True)
    library = linker.add_current_process().export_symbol(SYMBOL).link(engine, SYMBOL)
    code = Code(library[SYMBOL])
    weakref.finalize(code, _unload, library, engine).atexit = False
    return code


def _unload(library: binding.ResourceTracker, engine: binding.LLJIT) -> None:
    library.close()
    engine.close()


def _optimised(kernel: Kernel) -> binding.ModuleRef:
    machine = _target_machine(kernel.machine)
    source = ir.Module()
    source.triple, source.data_layout = kernel.machine.triple, str(machine.target_data)
    emitter = Emitter(source, SYMBOL, kernel.parameters)
    kernel.emit(emitter)
    emitter.finish()
    # A context keeps every type and constant that it has seen, so each module gets its own.
    module = binding.parse_assembly(str(source), binding.create_context())
    module.verify()
    _passes().run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return module


@functools.cache
def _passes() -> binding.ModulePassManager:
    """Kernels are vectorised and unrolled as emitted, and need only tidying. llvmlite never frees a manager."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


@functools.cache
def _target_machine(machine: Machine) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    features = ",".join(f"+{feature}" for feature in (*machine.features, *machine.tuning))
    target = binding.Target.from_triple(machine.triple)
    return target.create_target_machine(machine.cpu, features, reloc="pic", codemodel="small")
