"""The routines of cuBLASLt, cuBLAS and cuSOLVER that motune calls, in NumPy, behind the same C interface.

They hold their arguments to the rules in NVIDIA's documentation. Where that leaves a result open, they give a bad one.
"""

import ctypes
import itertools
from types import SimpleNamespace

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import as_strided
from scipy.linalg import get_lapack_funcs, solve_triangular

from motune.backends.cuda import libraries as c
from motune.levels.tensor import to_tf32

F64, F32, F16, BF16, I32, I8 = map(np.dtype, ("f8", "f4", "f2", ml_dtypes.bfloat16, "i4", "i1"))
TYPES = {
    c.CUDA_R_64F: F64,
    c.CUDA_R_32F: F32,
    c.CUDA_R_16F: F16,
    c.CUDA_R_16BF: BF16,
    c.CUDA_R_32I: I32,
    c.CUDA_R_8I: I8,
}
#: What `cublasLtMatmul` takes together: the compute type, and the types of the operands and of the result and scalars.
COMBINATIONS = {
    (c.CUBLAS_COMPUTE_64F, F64, F64),
    *((c.CUBLAS_COMPUTE_32F, operands, F32) for operands in (F32, F16, BF16)),
    (c.CUBLAS_COMPUTE_32F_FAST_TF32, F32, F32),
    (c.CUBLAS_COMPUTE_32I, I8, I32),
}
ALIGNMENTS = range(c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, c.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES + 1)
#: For each kind of descriptor, its attributes' types and defaults.
ATTRIBUTES = {
    "MatmulDesc": {
        c.CUBLASLT_MATMUL_DESC_TRANSA: np.int32(c.CUBLAS_OP_N),
        c.CUBLASLT_MATMUL_DESC_TRANSB: np.int32(c.CUBLAS_OP_N),
        c.CUBLASLT_MATMUL_DESC_EPILOGUE: np.uint32(1),
        c.CUBLASLT_MATMUL_DESC_BIAS_POINTER: np.int64(0),
    },
    "MatrixLayout": {
        c.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT: np.int32(1),
        c.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: np.int64(0),
    },
    "MatmulPreference": {c.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: np.uint64(0)}
    | dict.fromkeys(ALIGNMENTS, np.uint32(256)),
}
INVALID_VALUE, WORKSPACE_ELEMENTS = 7, 100
#: How much of K one instruction of the tensor cores sums before it truncates.
STEP_BYTES = 32


def at(address, dtype, shape=(), strides=()):
    """The elements there, with strides in elements."""
    assert address % dtype.itemsize == 0
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), f"u{dtype.itemsize}")
    return as_strided(first, shape, [dtype.itemsize * stride for stride in strides]).view(dtype)


def matrix(address, dtype, rows, columns, leading):
    assert leading >= rows > 0 < columns
    return at(address, dtype, (rows, columns), (1, leading))


def on_tensor_cores(a, b, step):
    """Each step's sum is exact, and is truncated toward zero as it joins the float32 total."""
    total = np.zeros((*a.shape[:-1], b.shape[-1]))
    for start in range(0, a.shape[-1], step):
        total += a[..., start : start + step] @ b[..., start : start + step, :]
        total.view(np.int64)[...] &= -1 << 29
    return total


class Nvidia:
    def __init__(self, device):
        self._device, self._objects, self._numbers = device, {}, itertools.count(0x1000, 0x10)
        self._callbacks, self._failure = [], None
        #: The operands, as cuBLASLt sees them, and the options of each product.
        self.products = []
        #: Whether `potrf` sets `info` when it fails. cuSOLVER's need not for a NaN, and in CUDA 12.0.0 for others too.
        self.potrf_reports = True

    def symbol(self, library, name):
        generic, dtype = name, None
        for letter, kind in (("S", F32), ("D", F64)):
            for pattern in (x for x in c.PROTOTYPES[library] if "?" in x and x.replace("?", letter) == name):
                generic, dtype = pattern, kind
        kind = next((x for x in ATTRIBUTES if generic.startswith(f"cublasLt{x}")), None)
        routine = getattr(self, f"_{generic.removeprefix(f'cublasLt{kind}').replace('?', 'X')}")

        def callback(*arguments):
            try:
                routine(*(x for x in (kind, dtype) if x is not None), *arguments)
            except Exception as error:
                self._failure = error
                return INVALID_VALUE
            return 0

        parameters = (c.C_TYPES[letter] for letter in c.PROTOTYPES[library][generic])
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(callback))
        return ctypes.cast(self._callbacks[-1], ctypes.c_void_p).value

    def raise_failure(self):
        """An exception cannot pass through C."""
        failure, self._failure = self._failure, None
        if failure:
            raise failure

    def _new(self, result, kind, **fields):
        at(result, np.dtype(np.int64))[()] = number = next(self._numbers)
        self._objects[number] = SimpleNamespace(kind=kind, **fields)

    def _get(self, number, kind):
        assert self._objects[number].kind == kind
        return self._objects[number]

    def _Create(self, kind, result, *arguments):
        self._new(result, kind, arguments=arguments, attributes=dict(ATTRIBUTES[kind]))

    def _SetAttribute(self, kind, descriptor, attribute, value, nbytes):
        dtype = ATTRIBUTES[kind][attribute].dtype
        assert nbytes == dtype.itemsize
        self._get(descriptor, kind).attributes[attribute] = at(value, dtype)[()]

    def _Destroy(self, kind, descriptor):
        self._get(descriptor, kind)
        del self._objects[descriptor]

    def _cublasLtCreate(self, result):
        self._new(result, "cublasLt")

    def _cublasLtMatmulAlgoGetHeuristic(self, handle, operation, *arguments):
        """The algorithm that it gives holds what it may assume."""
        *_, preference, wanted, result, count = arguments
        self._get(handle, "cublasLt")
        assert wanted == 1
        limits = self._get(preference, "MatmulPreference").attributes
        bias = self._get(operation, "MatmulDesc").attributes[c.CUBLASLT_MATMUL_DESC_BIAS_POINTER]
        c.HeuristicResult.from_address(result).algo[:6] = [*map(int, limits.values()), np.gcd(bias, 256)]
        at(count, I32)[()] = 1

    def _stack(self, address, layout):
        (type, rows, columns, leading), attributes = (x := self._get(layout, "MatrixLayout")).arguments, x.attributes
        count, stride = map(int, attributes.values())
        assert leading >= rows > 0 < columns
        assert 0 < count < 2**16
        assert stride >= 0
        if TYPES[type].itemsize < 4:
            # What int8 requires, and what the fastest kernels for every narrow type do.
            assert not np.remainder([address, rows, leading, stride], 16).any()
        return at(address, TYPES[type], (count, rows, columns), (stride, 1, leading))

    def _cublasLtMatmul(self, handle, operation, alpha, a, of_a, b, of_b, beta, old, of_old, new, of_new, *rest):
        (algorithm, workspace, workspace_bytes, stream), operation = rest, self._get(operation, "MatmulDesc")
        self._get(handle, "cublasLt")
        (compute, scalars), (*transposes, epilogue, bias) = operation.arguments, map(int, operation.attributes.values())
        assumed_bytes, *alignments = c.HeuristicResult.from_address(algorithm).algo[:6]
        assert assumed_bytes <= workspace_bytes
        assert not np.remainder([workspace, a, b, old, new, bias], [256, *alignments]).any()
        assert (old, of_old) == (new, of_new)
        a, b, result = itertools.starmap(self._stack, ((a, of_a), (b, of_b), (new, of_new)))
        a, b = (x.mT if transpose == c.CUBLAS_OP_T else x for x, transpose in zip((a, b), transposes, strict=True))
        alpha, beta = (at(x, TYPES[scalars]).item() for x in (alpha, beta))
        assert (compute, a.dtype, result.dtype) in COMBINATIONS
        assert (b.dtype, TYPES[scalars]) == (a.dtype, result.dtype)
        assert (*a.shape, *b.shape[::2]) == (*result.shape[:2], b.shape[1], *result.shape[::2])
        assert len(result) == 1 or result.strides[0]
        assert not any(np.shares_memory(x, result) for x in (a, b))
        assert a.dtype != I8 or (transposes, alpha, beta, bias) == ([c.CUBLAS_OP_T, c.CUBLAS_OP_N], 1, 0, 0)
        has_bias, is_tf32 = epilogue == c.CUBLASLT_EPILOGUE_BIAS, compute == c.CUBLAS_COMPUTE_32F_FAST_TF32
        assert not has_bias or (bias % 16 == 0 and 1 not in (*a.shape[1:], b.shape[2]))
        self.products.append(SimpleNamespace(a=a, b=b, alpha=alpha, beta=beta, has_bias=has_bias))

        @np.errstate(all="ignore")
        def multiply():
            left, right = ((to_tf32(x.copy()) if is_tf32 else x).astype(float) for x in (a, b))
            truncates = is_tf32 or a.dtype in (F16, BF16)
            sums = on_tensor_cores(left, right, STEP_BYTES // a.itemsize) if truncates else left @ right
            sums = (alpha * sums if alpha else 0) + (beta * result if beta else 0)
            result[...] = sums + (at(bias, result.dtype, (result.shape[1], 1), (1, 0)) if has_bias else 0)

        self._device.queue("gemm", multiply, stream)

    def _cublasCreate_v2(self, result):
        self._new(result, "cublas", stream=None, workspace=None)

    def _cublasSetStream_v2(self, handle, stream):
        vars(self._get(handle, "cublas")).update(stream=stream, workspace=None)

    def _cublasSetWorkspace_v2(self, handle, workspace, nbytes):
        assert workspace % 256 == 0
        self._get(handle, "cublas").workspace = workspace

    def _cublasXtrsm_v2(self, dtype, handle, side, fill, transpose, diagonal, m, n, alpha, a, lda, b, ldb):
        """op(A)·X = alpha·B on the left, and X·op(A) = alpha·B on the right."""
        handle, is_left, alpha = self._get(handle, "cublas"), side == c.CUBLAS_SIDE_LEFT, at(alpha, dtype).item()
        assert handle.workspace
        a, b = matrix(a, dtype, *[m if is_left else n] * 2, lda), matrix(b, dtype, m, n, ldb)
        assert not np.shares_memory(a, b)

        def solve():
            sides, is_lower, is_unit = (
                b if is_left else b.T,
                fill == c.CUBLAS_FILL_MODE_LOWER,
                diagonal == c.CUBLAS_DIAG_UNIT,
            )
            if not is_unit and not a.diagonal().all():
                sides[...] = np.nan
                return
            is_transposed = (transpose == c.CUBLAS_OP_T) == is_left
            sides[...] = solve_triangular(a, alpha * sides, int(is_transposed), is_lower, is_unit, check_finite=False)

        self._device.queue("trsm", solve, handle.stream)

    def _cusolverDnCreate(self, result):
        self._new(result, "cusolver", stream=None)

    def _cusolverDnSetStream(self, handle, stream):
        self._get(handle, "cusolver").stream = stream

    def _cusolverDnXpotrf_bufferSize(self, dtype, handle, *arguments):
        self._get(handle, "cusolver")
        at(arguments[-1], I32)[()] = WORKSPACE_ELEMENTS

    _cusolverDnXgetrf_bufferSize = _cusolverDnXpotrf_bufferSize

    def _cusolverDnXpotrf(self, dtype, handle, fill, n, a, lda, workspace, size, info):
        assert (fill, size) == (c.CUBLAS_FILL_MODE_LOWER, WORKSPACE_ELEMENTS)
        a = matrix(a, dtype, n, n, lda)

        def factorise():
            factor, failed = get_lapack_funcs("potrf", [a])(a, lower=True)
            return np.where(np.tri(n), factor, np.nan), failed

        self._factorise("potrf", handle, a, workspace, info, factorise)

    def _cusolverDnXgetrf(self, dtype, handle, m, n, a, lda, workspace, pivots, info):
        a, pivots = matrix(a, dtype, m, n, lda), at(pivots, I32, (min(m, n),), (1,))

        def factorise():
            factors, swaps, failed = get_lapack_funcs("getrf", [a])(a)
            pivots[...] = swaps + 1
            return factors, failed

        self._factorise("getrf", handle, a, workspace, info, factorise)

    def _factorise(self, name, handle, a, workspace, info, factorise):
        def run():
            at(workspace, a.dtype, (WORKSPACE_ELEMENTS,), (1,)).fill(np.nan)
            factors, failed = factorise()
            a[...], at(info, I32)[()] = np.nan if failed else factors, failed * (name != "potrf" or self.potrf_reports)

        submissions = self._device.submissions
        self._device.queue(name, run, self._get(handle, "cusolver").stream)
        assert self._device.submissions > submissions, "cuSOLVER is called during a capture"
