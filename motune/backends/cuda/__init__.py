"""The CUDA back end: products through cuBLAS, and everything else as PTX from the same formulas as on a CPU."""

from motune.backends.cuda.device import Gpu
from motune.backends.cuda.executable import Executable

__all__ = ["Executable", "Gpu"]
