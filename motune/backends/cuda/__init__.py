"""The CUDA back end. Matrix products call cuBLASLt, and most other ops are PTX kernels that LLVM generates.

Those kernels use the same elementwise formulas as the CPU's. `target.py` is the entry point, `lowering.py` turns a
graph into steps (kernel launches and library calls), and `executable.py` runs them.
"""

from motune.backends.cuda.target import Gpu
