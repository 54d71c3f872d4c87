"""Loads kernels into this process."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass

from llvmlite import binding

from motune.backends.llvm.fingerprints import fingerprint
from motune.backends.llvm.module import LOCK, Kernel, Module, initialise
from motune.backends.llvm.object_cache import cached_object_code

#: Kernels that stay loaded for reuse, at about 180 kB each, besides those that live programs use.
CACHED_KERNELS = 256
SYMBOL = "kernel"


@dataclass(frozen=True, eq=False)
class Code:
    """A loaded kernel. The address is valid while this object lives."""

    address: int


_loaded: weakref.WeakValueDictionary[Kernel, Code] = weakref.WeakValueDictionary()


@functools.lru_cache(CACHED_KERNELS)
def load(kernel: Kernel) -> Code:
    with LOCK:
        return _loaded.get(kernel) or _loaded.setdefault(kernel, _link(kernel))


def source(kernel: Kernel) -> str:
    """The LLVM IR of a module with this kernel alone."""
    module = Module(kernel.machine.triple)
    module.add(SYMBOL, kernel, is_public=True)
    return str(module)


def _link(kernel: Kernel) -> Code:
    initialise()
    emit = functools.cache(lambda: source(kernel))
    linker = binding.JITLibraryBuilder().add_object_img(cached_object_code(fingerprint(kernel) or emit(), emit))
    # An engine never forgets a library, so each kernel gets its own.
    engine = binding.create_lljit_compiler(use_jit_link=True)
    library = linker.add_current_process().export_symbol(SYMBOL).link(engine, SYMBOL)
    code = Code(library[SYMBOL])
    weakref.finalize(code, _unload, library, engine).atexit = False
    return code


def _unload(library: binding.ResourceTracker, engine: binding.LLJIT) -> None:
    library.close()
    engine.close()
