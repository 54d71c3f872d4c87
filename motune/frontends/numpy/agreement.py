"""Decides whether a graph's outputs differ from the original program's by more than rounding explains.

The NumPy and ONNX front ends use this to check a captured graph. No fixed tolerance would do: graph and program may sum
in different orders, and a program may amplify that without bound, as in a cancellation or a comparison. So where the
outputs differ, the graph is run again with noise of the size of a rounding error added to every inexact op. How far the
noise moves an output sets that output's tolerance.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from motune.errors import CheckError
from motune.ir.arrays import pieces
from motune.ir.graph import Graph, Op
from motune.ir.interpreter import interpret, with_op_limit
from motune.ir.ops import (
    Check,
    Cholesky,
    Complex,
    Constant,
    Elementwise,
    HostCall,
    MatMul,
    PanelLU,
    Reduce,
    TriangularSolve,
)
from motune.ir.ops.functions import EXACT_FUNCTIONS
from motune.ir.types import Array, TensorType

#: The size of the added errors in each run, in machine epsilons. All runs draw the same noise, so the alternating signs
#: push a near tie both ways.
_AMPLITUDES = (2, -4, 16, -16)
#: A difference passes if it is at most this many times the change that the added errors caused.
_MARGIN = 4
#: The factorisations whose result vectors have arbitrary signs. The key is the function's name and its number of
#: results. The value maps the index of each such result to the axis that counts its vectors.
_FREE_SIGNS = {
    ("svd", 3): {0: -1, 2: -2},
    ("qr", 2): {0: -1, 1: -2},
    **{(name, 2): {1: -1} for name in ("eig", "eigh", "eigh_tridiagonal")},
    **{(name, 1): {0: -1} for name in ("null_space", "orth")},
}


def first_disagreement(
    graph: Graph,
    inputs: Sequence[Array],
    computed: Sequence[Array],
    expected: Sequence[Array],
    max_iterations: int | None = None,
) -> tuple[int, float] | None:
    """Returns the index and largest difference of the first output that rounding does not explain, or None.

    `computed` are the graph's outputs on `inputs`, and `expected` the original's. `max_iterations` is the cap on each
    loop's iterations that both runs had, if any.
    """
    # `gaps` has the differences that are still unexplained, by output. Each noisy run may explain some more.
    gaps = {i: _distance(ours, theirs) for i, (ours, theirs) in enumerate(zip(computed, expected, strict=True))}
    gaps = {i: gap for i, gap in gaps.items() if gap > _negligible_difference(expected[i])}
    for amplitude in _AMPLITUDES:
        # A library function may refuse operands that the noise has pushed out of its domain. That run is skipped.
        with contextlib.suppress(CheckError):
            if gaps:
                noisy = interpret(graph, inputs, with_op_limit(graph, _NoisyEvaluator(amplitude)), max_iterations)
                gaps = {i: gap for i, gap in gaps.items() if gap > _MARGIN * _distance(noisy[i], computed[i])}
    return next(iter(gaps.items()), None)


def _distance(a: Array, b: Array) -> float:
    """Returns the largest absolute difference. It is infinite if the arrays differ in a NaN or an infinity."""
    # `pieces` yields matching chunks of the two arrays, which avoids large temporaries.
    return max(itertools.starmap(_piece_distance, pieces(a, b)), default=0.0)


def _piece_distance(a: Array, b: Array) -> float:
    # Two NaNs count as equal.
    differ = (a != b) & ((a == a) | (b == b))
    if not differ.any():
        return 0.0
    with np.errstate(all="ignore"):
        gaps = np.abs(np.subtract(a[differ], b[differ], dtype=complex if a.dtype.kind == "c" else float))
    # Large integers can differ and still convert to the same float, so unequal integers are at least 1 apart.
    return max(float(np.where(np.isnan(gaps), np.inf, gaps).max()), float(a.dtype.kind not in "fc"))


def _negligible_difference(array: Array) -> float:
    """Returns a difference small enough to accept without another run: a few epsilons of the largest finite entry."""
    if array.dtype.kind not in "fc":
        return 0.0
    peaks = (np.abs(x).max(where=np.isfinite(x), initial=0) for x, _ in pieces(array, array))
    return _MARGIN * float(np.finfo(array.dtype).eps) * float(max(peaks, default=0))


class _NoisyEvaluator:
    """Evaluates ops for the interpreter, with noise in proportion to each one's rounding error. It skips checks."""

    def __init__(self, amplitude: float) -> None:
        self.amplitude = amplitude
        self.random = np.random.default_rng(0)

    def __call__(self, op: Op, operands: Sequence[Array]) -> Array:
        if isinstance(op.operator, Check):
            return np.array(True)
        if isinstance(op.operator, Cholesky | TriangularSolve | PanelLU | HostCall):
            # Solvers and host calls (NumPy or SciPy functions that the graph calls uncompiled) get noise on their
            # operands: a backward-stable algorithm gives the exact answer for operands a few roundings off.
            value = op.operator.evaluate(*map(self._perturbed_operand, operands))
            if isinstance(op.operator, HostCall):
                self._flip_signs(op.operator, [operand.type for operand in op.operands], value)
            return value
        value = op.operator.evaluate(*operands)
        scale = _error_scale(op, operands, value) if value.dtype.kind in "fc" else None
        return value if scale is None else self._with_noise(value, scale)

    def _perturbed_operand(self, x: Array) -> Array:
        """Perturbs a solver's operand by a few rounding errors, more for a larger matrix."""
        growth = 1 + math.sqrt(max(x.shape, default=0)) / 4
        return self._with_noise(x, growth * np.abs(x)) if x.dtype.kind in "fc" else x

    def _flip_signs(self, call: HostCall, operands: Sequence[TensorType], bundle: Array) -> None:
        """Negates, in place, a random half of the result vectors whose sign is arbitrary, such as eigenvectors.

        Any rounding can flip such a vector. Runs of opposite amplitude flip opposite halves. `bundle` is the one array
        that packs all the call's results.
        """
        results = [extract.evaluate(bundle) for extract in call.extracts(*operands)]
        axes = _FREE_SIGNS.get((call.function.rpartition(".")[2], len(results)), {})
        count = max((results[index].shape[axis] for index, axis in axes.items()), default=0)
        signs = np.copysign(1, self.amplitude * (self.random.random(count) - 0.5))
        for index, axis in axes.items():
            vectors = results[index].swapaxes(axis, -1)
            vectors *= signs[: vectors.shape[-1]]

    def _with_noise(self, value: Array, scale: Array) -> Array:
        """Adds to each element an error of random sign, of 0.5 to 1 times `amplitude * eps * scale`."""
        if value.dtype.kind == "c":
            return Complex().evaluate(self._with_noise(value.real, scale), self._with_noise(value.imag, scale))
        noise = self.random.random(value.shape, np.float32) - 0.5
        error = (noise + np.copysign(0.5, noise)) * (self.amplitude * np.finfo(value.dtype).eps) * scale
        return np.where(np.isfinite(error), value + error, value).astype(value.dtype)


def _error_scale(op: Op, operands: Sequence[Array], value: Array) -> Array | None:
    """Returns the magnitude to which an op's rounding error is proportional, or None for an exact op."""
    match op.operator:
        case MatMul():
            terms = operands[0].shape[-1]
        case Reduce("add" | "multiply", axes):
            terms = math.prod(operands[0].shape[axis] for axis in axes)
        case Elementwise(function) if function not in EXACT_FUNCTIONS:
            return np.asarray(np.abs(value))
        # NumPy may have computed an unnamed constant during the trace, from a copy with other strides than the user's
        # array, and so have rounded it differently.
        case Constant(_, "") if value.ndim:
            return np.asarray(np.abs(value))
        case _:
            return None
    # A sum's error follows the sum of its terms' magnitudes, and grows with the square root of their number.
    return op.operator.evaluate(*map(np.abs, operands)) * (1 + math.sqrt(terms) / 4)
