"""Runs a GPU program's matrix products, triangular solves and factorisations through cuBLASLt, cuBLAS and cuSOLVER.

It calls their C interfaces, which are the same in CUDA 12 and 13, through ctypes. CuPy has no cuBLASLt, and its wrapper
of cuBLAS refuses to run while a CUDA graph is captured. The libraries are column-major, and so see the transpose of a
matrix with contiguous rows. A product is therefore requested as Cᵀ = Bᵀ·Aᵀ.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable
from ctypes import byref, c_int, c_int64, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any, NamedTuple, Protocol

import numpy as np

from motune.backends.cuda.steps import Factorise, Gemm, Layout, Trsm, layout_of
from motune.backends.tensors import Tensor
from motune.errors import TargetError
from motune.ir.types import DType

#: The parameter types of each library's functions: p for a pointer or a handle, i for an int or an enum, l for a 64-bit
#: integer. All return a status. A `?` in a name stands for S (float32) or D (float64).
PROTOTYPES = {
    "cublasLt": {
        "cublasLtCreate": "p",
        "cublasLtMatmulDescCreate": "pii",
        "cublasLtMatmulDescSetAttribute": "pipl",
        "cublasLtMatmulDescDestroy": "p",
        "cublasLtMatrixLayoutCreate": "pilll",
        "cublasLtMatrixLayoutSetAttribute": "pipl",
        "cublasLtMatrixLayoutDestroy": "p",
        "cublasLtMatmulPreferenceCreate": "p",
        "cublasLtMatmulPreferenceSetAttribute": "pipl",
        "cublasLtMatmulPreferenceDestroy": "p",
        "cublasLtMatmulAlgoGetHeuristic": "pppppppipp",
        "cublasLtMatmul": "pppppppppppppplp",
    },
    "cublas": {
        "cublasCreate_v2": "p",
        "cublasSetStream_v2": "pp",
        "cublasSetWorkspace_v2": "ppl",
        "cublas?trsm_v2": "piiiiiippipi",
    },
    "cusolver": {
        "cusolverDnCreate": "p",
        "cusolverDnSetStream": "pp",
        "cusolverDn?potrf_bufferSize": "piipip",
        "cusolverDn?potrf": "piipipip",
        "cusolverDn?getrf_bufferSize": "piipip",
        "cusolverDn?getrf": "piipippp",
    },
}
C_TYPES = {"p": c_void_p, "i": c_int, "l": c_int64}

CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_8I, CUDA_R_32I, CUDA_R_16BF = 0, 1, 2, 3, 10, 14
CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_COMPUTE_32I, CUBLAS_COMPUTE_32F_FAST_TF32 = 68, 70, 72, 77
CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
CUBLAS_SIDE_LEFT, CUBLAS_SIDE_RIGHT = 0, 1
CUBLAS_FILL_MODE_LOWER, CUBLAS_FILL_MODE_UPPER = 0, 1
CUBLAS_DIAG_NON_UNIT, CUBLAS_DIAG_UNIT = 0, 1
CUBLAS_STATUS_ALLOC_FAILED, CUSOLVER_STATUS_ALLOC_FAILED = 3, 2
CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB = 3, 4
CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_MATMUL_DESC_BIAS_POINTER, CUBLASLT_EPILOGUE_BIAS = 7, 8, 4
CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 5, 8

_DATA_TYPES = {
    "float32": CUDA_R_32F,
    "float64": CUDA_R_64F,
    "float16": CUDA_R_16F,
    "int8": CUDA_R_8I,
    "int32": CUDA_R_32I,
    "bfloat16": CUDA_R_16BF,
}
#: cuBLAS's compute type for each type of result. None of these types lets cuBLAS round float32 operands to TF32.
_COMPUTE_TYPES = {"float32": CUBLAS_COMPUTE_32F, "float64": CUBLAS_COMPUTE_64F, "int32": CUBLAS_COMPUTE_32I}
#: The workspace size that cuBLAS's documentation recommends for Hopper, and the largest alignment that a cuBLASLt
#: kernel can benefit from.
_WORKSPACE_BYTES, _BEST_ALIGNMENT = 32 << 20, 256


class HeuristicResult(ctypes.Structure):
    """The C struct `cublasLtMatmulHeuristicResult_t`, which holds an algorithm that cuBLASLt proposes."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", ctypes.c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


class _Memory(Protocol):
    """A device allocation, which stays valid while the object lives."""

    @property
    def address(self) -> int: ...


class _Stack(NamedTuple):
    """The layout of a batch of evenly spaced matrices, without its address. It is part of the algorithm cache's key."""

    dtype: DType
    layout: Layout
    matrices: int
    #: The distance from one matrix to the next, in elements.
    stride: int

    @staticmethod
    def of(x: Tensor, dtype: DType) -> _Stack:
        return _Stack(dtype, _layout(x), x.shape[0], x.strides[0] // dtype.itemsize)


class _Descriptor:
    """A cuBLASLt descriptor, which is destroyed with this object. Assigning to an item sets an attribute.

    `kind` selects the C functions: `MatrixLayout` gives `cublasLtMatrixLayoutCreate` and so on. ctypes passes the
    object to C as its `_as_parameter_`, the handle.
    """

    def __init__(self, call: Callable[..., None], kind: str, *arguments: int) -> None:
        self._call, self._stem, self._as_parameter_ = call, f"cublasLt{kind}", c_void_p()
        call(f"{self._stem}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, call, f"{self._stem}Destroy", self._as_parameter_).atexit = False

    def __setitem__(self, attribute: int, value: Any) -> None:
        self._call(f"{self._stem}SetAttribute", self, attribute, byref(value), sizeof(value))


class Libraries:
    """Makes the library calls for one device, and owns their handles and workspace. It is not thread-safe.

    `symbol(library, name)` returns a function's address, and `allocate(nbytes)` returns device memory.
    """

    def __init__(self, symbol: Callable[[str, str], int], allocate: Callable[[int], _Memory]) -> None:
        self._symbol, self._allocate, self._workspace = symbol, allocate, allocate(_WORKSPACE_BYTES)
        self._function, self._handle = functools.cache(self._find), functools.cache(self._create)
        self._algorithm = functools.lru_cache(1024)(self._choose_algorithm)

    def run(self, step: Gemm | Trsm | Factorise, at: Callable[[Tensor], int], stream: int) -> None:
        """Queues one library call on `stream`. `at` returns a tensor's device address."""
        match step:
            case Gemm():
                self._gemm(step, at, stream)
            case Trsm():
                self._trsm(step, at, stream)
            case Factorise():
                self._factorise(step, at, stream)

    def _gemm(self, step: Gemm, at: Callable[[Tensor], int], stream: int) -> None:
        """Queues a product with cuBLASLt. B is passed first, since the library computes the transpose."""
        tensors, sums = (step.b, step.a, step.target), step.target.dtype
        first, second, result, *bias = map(at, filter(None, [*tensors, step.bias]))
        stacks = map(_Stack.of, tensors, (step.operands, step.operands, sums))
        alignment = math.gcd(first, second, result, *bias, _BEST_ALIGNMENT)
        # Each `of_…` is the layout descriptor of that matrix.
        operation, (of_first, of_second, of_result), algorithm = self._algorithm(
            *stacks, step.is_tf32, bool(bias), alignment
        )
        if bias:
            operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER] = c_void_p(*bias)
        alpha, beta = (np.array(x, sums) for x in (step.alpha, step.beta))
        self._call(
            "cublasLtMatmul",
            *(self._handle("cublasLtCreate"), operation, alpha.ctypes.data, first, of_first, second, of_second),
            *(beta.ctypes.data, result, of_result, result, of_result),
            *(algorithm.algo, self._workspace.address, _WORKSPACE_BYTES, stream),
        )

    def _choose_algorithm(
        self, first: _Stack, second: _Stack, result: _Stack, is_tf32: bool, has_bias: bool, alignment: int
    ) -> tuple[_Descriptor, list[_Descriptor], HeuristicResult]:
        """Returns a product's descriptor, its three layout descriptors, and the algorithm that cuBLASLt ranks first."""
        compute = CUBLAS_COMPUTE_32F_FAST_TF32 if is_tf32 else _COMPUTE_TYPES[result.dtype.name]
        operation = _Descriptor(self._call, "MatmulDesc", compute, _DATA_TYPES[result.dtype.name])
        for attribute, stack in ((CUBLASLT_MATMUL_DESC_TRANSA, first), (CUBLASLT_MATMUL_DESC_TRANSB, second)):
            operation[attribute] = c_int(CUBLAS_OP_T if stack.layout.is_column_major else CUBLAS_OP_N)
        if has_bias:
            operation[CUBLASLT_MATMUL_DESC_EPILOGUE] = c_uint32(CUBLASLT_EPILOGUE_BIAS)
            # The heuristic takes the bias's alignment from this address, and does not read there.
            operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER] = c_void_p(alignment)
        layouts = [*map(self._describe, (first, second, result))]

        # Unless it is told otherwise, the heuristic assumes that every address is a multiple of 256.
        preference = _Descriptor(self._call, "MatmulPreference")
        preference[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES] = c_uint64(_WORKSPACE_BYTES)
        for attribute in range(
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES + 1
        ):
            preference[attribute] = c_uint32(alignment)
        handle, best, count = self._handle("cublasLtCreate"), HeuristicResult(), c_int()
        descriptors = operation, *layouts, layouts[-1], preference
        self._call("cublasLtMatmulAlgoGetHeuristic", handle, *descriptors, 1, byref(best), byref(count))
        if not count.value:
            size = f"{result.layout.columns}×{result.layout.rows}"
            raise TargetError(f"cuBLASLt has no kernel for a {size} product of {first.dtype}; leave that level out")
        return operation, layouts, best

    def _describe(self, stack: _Stack) -> _Descriptor:
        descriptor = _Descriptor(self._call, "MatrixLayout", _DATA_TYPES[stack.dtype.name], *stack.layout[:3])
        if stack.matrices > 1:
            descriptor[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT] = c_int(stack.matrices)
            descriptor[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET] = c_int64(stack.stride)
        return descriptor

    def _trsm(self, step: Trsm, at: Callable[[Tensor], int], stream: int) -> None:
        """Queues the triangular solve A·X = B. Right-hand sides with contiguous rows are solved as Xᵀ·Aᵀ = Bᵀ."""
        handle, a, x = self._handle("cublasCreate_v2"), _layout(step.triangle), _layout(step.target)
        # Setting the stream drops the workspace. Without a workspace, cuBLAS would allocate memory in each CUDA graph.
        self._call("cublasSetStream_v2", handle, stream)
        self._call("cublasSetWorkspace_v2", handle, self._workspace.address, _WORKSPACE_BYTES)
        one = np.ones((), step.target.dtype)
        self._call(
            "cublas?trsm_v2",
            handle,
            CUBLAS_SIDE_LEFT if x.is_column_major else CUBLAS_SIDE_RIGHT,
            CUBLAS_FILL_MODE_LOWER if step.solve.lower == a.is_column_major else CUBLAS_FILL_MODE_UPPER,
            CUBLAS_OP_N if x.is_column_major == a.is_column_major else CUBLAS_OP_T,
            CUBLAS_DIAG_UNIT if step.solve.unit else CUBLAS_DIAG_NON_UNIT,
            *(x.rows, x.columns, one.ctypes.data, at(step.triangle), a.leading, at(step.target), x.leading),
            dtype=one.dtype,
        )

    def _factorise(self, step: Factorise, at: Callable[[Tensor], int], stream: int) -> None:
        """Queues cuSOLVER's LU factorisation if the step has pivots, and otherwise its Cholesky factorisation."""
        handle, (rows, columns), dtype = self._handle("cusolverDnCreate"), step.target.shape[-2:], step.target.dtype
        self._call("cusolverDnSetStream", handle, stream)
        name, size = "cusolverDn?getrf" if step.pivots else "cusolverDn?potrf", c_int()
        # `getrf` takes (handle, m, n, A, lda, workspace, pivots, info), and `potrf` takes (handle, uplo, n, A, lda,
        # workspace, workspace size, info).
        matrix = handle, rows if step.pivots else CUBLAS_FILL_MODE_LOWER, columns, at(step.target), rows
        self._call(f"{name}_bufferSize", *matrix, byref(size), dtype=dtype)
        workspace, info = self._allocate(size.value * dtype.itemsize), at(step.info)
        self._call(name, *matrix, workspace.address, at(step.pivots) if step.pivots else size.value, info, dtype=dtype)

    def _create(self, name: str) -> c_void_p:
        """Returns a new library handle from the function `name`."""
        self._call(name, byref(handle := c_void_p()))
        return handle

    def _call(self, name: str, *arguments: Any, dtype: DType | None = None) -> None:
        """Calls a function in `PROTOTYPES`, and raises an error if it fails. `dtype` resolves a `?` in its name."""
        spelling = name.replace("?", "S" if dtype == np.float32 else "D")
        status = self._function(name, spelling)(*arguments)
        if status == (CUSOLVER_STATUS_ALLOC_FAILED if name in PROTOTYPES["cusolver"] else CUBLAS_STATUS_ALLOC_FAILED):
            raise MemoryError(f"in {spelling}")
        if status:
            raise TargetError(f"{spelling} failed with status {status}; check that the driver fits the CUDA libraries")

    def _find(self, name: str, spelling: str) -> Any:
        """Returns the ctypes function for the symbol `spelling`, whose prototype is listed under `name`."""
        library = next(library for library, functions in PROTOTYPES.items() if name in functions)
        parameters = (C_TYPES[letter] for letter in PROTOTYPES[library][name])
        return ctypes.CFUNCTYPE(c_int, *parameters)(self._symbol(library, spelling))


def _layout(x: Tensor) -> Layout:
    layout = layout_of(x)
    assert layout
    return layout
