"""The CUDA back end: products through cuBLAS, and everything else as PTX from the same formulas as on a CPU."""

from motune.backends.cuda.target import Gpu
