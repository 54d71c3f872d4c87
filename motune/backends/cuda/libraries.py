"""Calls of cuBLASLt, cuBLAS and cuSOLVER, through their C interfaces, which are the same in CUDA 12 and 13.

CuPy has no cuBLASLt, and its wrapper of cuBLAS refuses to run while a CUDA graph is captured. The libraries work column
by column, and so see the transpose of a matrix with contiguous rows. A product is therefore asked for as Cᵀ = Bᵀ·Aᵀ.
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

#: By library, each function's parameters: p for a pointer or a handle, i for an int or an enum, l for 64 bits. All
#: return a status. `?` stands for S and D, the two float types.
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
#: By the type of the sums. None of these lets float32 become TF32.
_COMPUTE_TYPES = {"float32": CUBLAS_COMPUTE_32F, "float64": CUBLAS_COMPUTE_64F, "int32": CUBLAS_COMPUTE_32I}
#: What cuBLAS's documentation recommends for Hopper, and the most alignment that a kernel can use.
_WORKSPACE_BYTES, _BEST_ALIGNMENT = 32 << 20, 256


class HeuristicResult(ctypes.Structure):
    """`cublasLtMatmulHeuristicResult_t`."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", ctypes.c_size_t),
        ("state", c_int),
        ("wavesCount", ctypes.c_float),
        ("reserved", c_int * 4),
    )


class _Memory(Protocol):
    @property
    def address(self) -> int: ...


class _Stack(NamedTuple):
    dtype: DType
    layout: Layout
    matrices: int
    #: From one matrix to the next, in elements.
    stride: int

    @staticmethod
    def of(x: Tensor, dtype: DType) -> _Stack:
        return _Stack(dtype, _layout(x), x.shape[0], x.strides[0] // dtype.itemsize)


class _Descriptor:
    """One of cuBLASLt's, which lives as long as this object. `kind` is the stem of its functions' names."""

    def __init__(self, call: Callable[..., None], kind: str, *arguments: int) -> None:
        self._call, self._stem, self._as_parameter_ = call, f"cublasLt{kind}", c_void_p()
        call(f"{self._stem}Create", byref(self._as_parameter_), *arguments)
        weakref.finalize(self, call, f"{self._stem}Destroy", self._as_parameter_).atexit = False

    def __setitem__(self, attribute: int, value: Any) -> None:
        self._call(f"{self._stem}SetAttribute", self, attribute, byref(value), sizeof(value))


class Libraries:
    """The handles and the workspace of one device, for one thread at a time."""

    def __init__(self, symbol: Callable[[str, str], int], allocate: Callable[[int], _Memory]) -> None:
        self._symbol, self._allocate, self._workspace = symbol, allocate, allocate(_WORKSPACE_BYTES)
        self._function, self._handle = functools.cache(self._find), functools.cache(self._create)
        self._algorithm = functools.lru_cache(1024)(self._choose_algorithm)

    def run(self, step: Gemm | Trsm | Factorise, at: Callable[[Tensor], int], stream: int) -> None:
        """`at` gives a tensor's address."""
        match step:
            case Gemm():
                self._gemm(step, at, stream)
            case Trsm():
                self._trsm(step, at, stream)
            case Factorise():
                self._factorise(step, at, stream)

    def _gemm(self, step: Gemm, at: Callable[[Tensor], int], stream: int) -> None:
        tensors, sums = (step.b, step.a, step.target), step.target.dtype
        first, second, result, *bias = map(at, filter(None, [*tensors, step.bias]))
        stacks = map(_Stack.of, tensors, (step.operands, step.operands, sums))
        alignment = math.gcd(first, second, result, *bias, _BEST_ALIGNMENT)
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
        """The descriptors of a product and of its three stacks, and the kernel that cuBLASLt expects to be fastest."""
        compute = CUBLAS_COMPUTE_32F_FAST_TF32 if is_tf32 else _COMPUTE_TYPES[result.dtype.name]
        operation = _Descriptor(self._call, "MatmulDesc", compute, _DATA_TYPES[result.dtype.name])
        for attribute, stack in ((CUBLASLT_MATMUL_DESC_TRANSA, first), (CUBLASLT_MATMUL_DESC_TRANSB, second)):
            operation[attribute] = c_int(CUBLAS_OP_T if stack.layout.is_column_major else CUBLAS_OP_N)
        if has_bias:
            operation[CUBLASLT_MATMUL_DESC_EPILOGUE] = c_uint32(CUBLASLT_EPILOGUE_BIAS)
            # The heuristic takes the bias's alignment from this address, and does not read there.
            operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER] = c_void_p(alignment)
        layouts = [*map(self._describe, (first, second, result))]

        # Unless it is told otherwise, the heuristic takes every address for a multiple of 256.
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
        """Right sides with contiguous rows are solved as Xᵀ·Aᵀ = Bᵀ."""
        handle, a, x = self._handle("cublasCreate_v2"), _layout(step.triangle), _layout(step.target)
        # Setting the stream drops the workspace. Without one, cuBLAS would allocate its own in each CUDA graph.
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
        handle, (rows, columns), dtype = self._handle("cusolverDnCreate"), step.target.shape[-2:], step.target.dtype
        self._call("cusolverDnSetStream", handle, stream)
        name, size = "cusolverDn?getrf" if step.pivots else "cusolverDn?potrf", c_int()
        matrix = handle, rows if step.pivots else CUBLAS_FILL_MODE_LOWER, columns, at(step.target), rows
        self._call(f"{name}_bufferSize", *matrix, byref(size), dtype=dtype)
        workspace, info = self._allocate(size.value * dtype.itemsize), at(step.info)
        self._call(name, *matrix, workspace.address, at(step.pivots) if step.pivots else size.value, info, dtype=dtype)

    def _create(self, name: str) -> c_void_p:
        self._call(name, byref(handle := c_void_p()))
        return handle

    def _call(self, name: str, *arguments: Any, dtype: DType | None = None) -> None:
        spelling = name.replace("?", "S" if dtype == np.float32 else "D")
        status = self._function(name, spelling)(*arguments)
        if status == (CUSOLVER_STATUS_ALLOC_FAILED if name in PROTOTYPES["cusolver"] else CUBLAS_STATUS_ALLOC_FAILED):
            raise MemoryError(f"in {spelling}")
        if status:
            raise TargetError(f"{spelling} failed with status {status}; check that the driver fits the CUDA libraries")

    def _find(self, name: str, spelling: str) -> Any:
        library = next(library for library, functions in PROTOTYPES.items() if name in functions)
        parameters = (C_TYPES[letter] for letter in PROTOTYPES[library][name])
        return ctypes.CFUNCTYPE(c_int, *parameters)(self._symbol(library, spelling))


def _layout(x: Tensor) -> Layout:
    layout = layout_of(x)
    assert layout
    return layout
