"""Compiles CPU kernels just in time, and loads them into this process.

A `Kernel` is a hashable description of one function, and can emit its LLVM IR. `load` looks for it among the loaded
kernels first, then in the on-disk cache of object code, and compiles it only if both miss.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass

from llvmlite import binding

from motune.backends.llvm.fingerprints import fingerprint
from motune.backends.llvm.module import LOCK, Kernel, Module, initialise
from motune.backends.llvm.object_cache import cached_object_code

#: How many recently used kernels stay loaded, at about 180 kB each, in addition to the kernels that live programs use.
CACHED_KERNELS = 256
SYMBOL = "kernel"


@dataclass(frozen=True, eq=False)
class Code:
    """A loaded kernel. The address is valid while this object lives."""

    address: int


#: Every kernel that is still loaded, including any that `load`'s LRU cache has dropped but a program still uses.
_loaded: weakref.WeakValueDictionary[Kernel, Code] = weakref.WeakValueDictionary()


@functools.lru_cache(CACHED_KERNELS)
def load(kernel: Kernel) -> Code:
    """Returns the kernel's loaded machine code. Equal kernels share one copy."""
    with LOCK:
        return _loaded.get(kernel) or _loaded.setdefault(kernel, _link(kernel))


def source(kernel: Kernel) -> str:
    """Returns the LLVM IR of a module that holds only this kernel."""
    module = Module(kernel.machine.triple)
    module.add(SYMBOL, kernel, is_public=True)
    return str(module)


def _link(kernel: Kernel) -> Code:
    """Links the kernel's object code into the process. It is unloaded when the returned `Code` is collected."""
    initialise()
    # The IR is emitted at most once: on a cache miss, or to serve as the key of a kernel with no fingerprint.
    emit = functools.cache(lambda: source(kernel))
    linker = binding.JITLibraryBuilder().add_object_img(cached_object_code(fingerprint(kernel) or emit(), emit))
    # A JIT engine never frees the record of a library that it has linked, so each kernel gets a separate engine, which
    # is closed with the kernel.
    engine = binding.create_lljit_compiler(use_jit_link=True)
    library = linker.add_current_process().export_symbol(SYMBOL).link(engine, SYMBOL)
    code = Code(library[SYMBOL])
    weakref.finalize(code, _unload, library, engine).atexit = False
    return code


def _unload(library: binding.ResourceTracker, engine: binding.LLJIT) -> None:
    library.close()
    engine.close()
