"""The CPU back end, which compiles a graph to x86-64 or AArch64 machine code through LLVM.

`Target` is its entry point. `lowering.py` turns the graph into a list of kernel launches, `encoding.py` encodes the
list, and the native function in `runtime.py` runs it on a thread pool. `executable.py` drives these stages for the
running process, and `standalone.py` compiles the same program into a library for export. Matrix products are in `gemm/`
and `low_bit/`.
"""

from motune.backends.cpu.peak import peak
from motune.backends.cpu.target import Target
