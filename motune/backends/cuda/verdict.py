"""Emits and plans the GPU kernels for a program's run-time checks, and for the guard, which measures products' errors.

No step waits for the host. A check that fails only writes its number to the call's *verdict*, an int64 on the device.
The later steps run on whatever values there are, which is safe: their indices are clipped, and they write to no
argument. The guard accumulates its measurements in float64 *cells*. The verdict and the cells make up the *ledger*,
which the host reads once, at the end.

The guard compares two 16×16 *sketches* of a product C = A·B, the expected (U·A)·(B·V) and the actual U·C·V. U and V add
up rows and columns, with random signs, into 16 sums called *probes*. The scheme is that of `motune.ir.readings`, except
that both U and V assign whole *strips* of neighbouring rows or columns to a probe. The kernel in `strips.py` has
already summed each strip.

A batch's sketches are added up, each with a random sign, so a product has one set of four *readings*: the root mean
square of C (`size`) and of its error (`error`), their ratio (`relative`), and the error relative to C without its
dominant components (`residual`). A guarded product has a *limit* for each reading, and fails the call if a reading
exceeds its limit.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from motune.backends.cuda.elements import Walk, add_to_cell, walk_words
from motune.backends.cuda.kernels import MOST_WORDS, THREADS, Block, Kernel
from motune.backends.cuda.steps import Launch, Step, Words
from motune.backends.cuda.strips import with_sign
from motune.backends.llvm.terms import apply_terms
from motune.backends.llvm.values import F64, I32, I64, Pointer, Value
from motune.backends.tensors import Address, Tensor
from motune.ir.graph import Op
from motune.ir.ops import MatMul
from motune.ir.readings import PROBES, Readings, Squares, components_of, sampling_tolerance
from motune.ir.sizes import ceil_div
from motune.ir.strides import axes_of, merge_axes
from motune.ir.types import BOOL, Array, DType, Shape, TensorType

#: The limits on the thread blocks that add to one sketch, and on the kernels that are merged into one launch.
_SKETCH_BLOCKS, _LONGEST_CHAIN = 512, 8
#: The seeds that `with_sign` takes for the signs of columns, and for the signs of the matrices of a batch.
_COLUMNS, _MATRICES = 1, 2
#: A lower bound on divisors, which avoids a division by zero.
_TINY = 2.0**-1000


@dataclass(frozen=True)
class Sketches(Kernel):
    """The kernel that computes a product's expected and actual sketches from the strips' sums of A, B and C.

    Each thread of a block has one entry of each sketch, and the blocks add their shares atomically. The kernel also
    adds estimates of the mean squares of A and B, each times the number of C's entries, to two cells.
    """

    dtype: DType
    batch_rank: int

    def emit(self, block: Block) -> None:
        e, probe, offset = block.e, block.thread // PROBES, block.thread % PROBES
        # The blocks form groups of `pieces`. The groups divide the batch's matrices, and a group's blocks divide each
        # matrix's depth (K) and columns. `height` is the number of columns in a strip of B.
        matrices, pieces, row_strips, column_strips, height, rows, depth, columns = block.words(8)
        origins, walk, sketches = block.words(3), Walk(block, 3, self.batch_rank), block.pointer(F64)
        group, first = block.index // pieces, block.index % pieces * PROBES
        expected, found, a_squares, b_squares = (e.variable(e.constant(0, F64)) for _ in range(4))
        left, right = (block.shared(F64, PROBES * (PROBES + 1)) for _ in range(2))

        def probed(sums: Value, strips: Value, extent: Value, position: Value) -> Value:
            """Returns the thread's probe at `position`: the total of every 16th strip's sum, or 0 past `extent`."""
            total = e.variable(e.constant(0, F64))
            with e.range(probe, (position < extent).select(strips, 0), PROBES) as strip:
                total.value += block.memory(sums, self.dtype)[strip * extent + position].cast(F64)
            return total.value

        def multiplied(x: Value, y: Value) -> Value:
            """Returns the thread's entry of the 16×16 product X·Yᵀ, given its entries of X and Y."""
            row, column = left + probe * (PROBES + 1), right + offset * (PROBES + 1)
            row[offset], right[probe * (PROBES + 1) + offset] = x, y
            block.barrier()
            total = sum((row[n] * column[n] for n in range(1, PROBES)), row[0] * column[0])
            block.barrier()
            return total

        with e.range(group, matrices, block.count // pieces) as matrix:
            a, b, c = walk.advance(origins, matrix)
            with e.range(first, depth, pieces * PROBES) as start:
                ua, bv = probed(a, row_strips, depth, start + offset), probed(b, column_strips, depth, start + offset)
                expected.value += with_sign(multiplied(ua, bv), matrix, _MATRICES)
                a_squares.value, b_squares.value = a_squares.value + ua * ua, b_squares.value + bv * bv
            with e.range(first, columns, pieces * PROBES) as start:
                # V's entry is ±1 if this column's strip belongs to the thread's probe, and 0 otherwise.
                v = with_sign(((start + offset) // height % PROBES == probe).cast(F64), start + offset, _COLUMNS)
                uc = probed(c, row_strips, columns, start + offset)
                found.value += with_sign(multiplied(uc, v), matrix, _MATRICES)

        # A small matrix fills only one corner of a sketch, so each group of matrices is shifted to other entries.
        entry = sketches + (block.thread + group * (PROBES + 1)) % THREADS
        block.atomic("fadd", entry, expected.value)
        block.atomic("fadd", entry + THREADS, found.value)
        for cell, squares, others in zip(block.words(2), (a_squares, b_squares), (columns, rows), strict=True):
            add_to_cell(block, cell, squares.value * others.cast(F64) / depth.cast(F64))


@dataclass(frozen=True)
class Compare(Kernel):
    """Computes a product's readings from its two sketches, and sets the verdict if a reading exceeds its limit.

    It also adds the squared norms of the error and of the product to the product's first two cells.
    """

    #: How many dominant components are removed from the sketch for the reading `residual`, which is the error relative
    #: to the rest of the sketch.
    components: int

    def emit(self, block: Block) -> None:
        e, sketches, cells, verdict = block.e, block.pointer(F64), block.pointer(F64), block.pointer(I64)
        # `number` is this product's verdict, and `entries` counts C's elements. Each limit is a float64's bits.
        number, entries, *limits = block.words(2 + len(Readings._fields))
        expected, found = sketches[block.thread], sketches[block.thread + THREADS]
        # Both sketches are divided by their largest magnitude, `unit`, so that their squares stay in range.
        unit = block.reduce(abs(expected).max(abs(found)), Value.max).max(_TINY)
        rest = expected / unit
        error, size = (_norm(block, x) for x in (found / unit - rest, rest))
        for _ in range(self.components):
            rest = _without_longest_row(block, rest)
        residual = _norm(block, rest).max(error) if self.components else size.max(error)
        per_entry, ratios = unit / entries.cast(F64).intrinsic("sqrt"), (size, residual)
        readings = size * per_entry, error * per_entry, *((error == 0).select(0, error / x) for x in ratios)
        with e.when(block.thread == 0):
            for reading, limit in zip(readings, limits, strict=True):
                # If a sketch is not finite, every reading counts as infinite.
                _fail(block, verdict, number, (error + size < math.inf).select(reading, math.inf) > limit.view(F64))
            error, size = error * unit, size * unit
            # An error whose square could underflow is recorded as NaN, since 0 would mean no error at all.
            cells[0] += ((error != 0) & (error < 2.0**-500)).select(math.nan, error * error)
            cells[1] += size * size


def _norm(block: Block, entry: Value) -> Value:
    """Returns the Frobenius norm of a sketch, of which each thread holds one entry."""
    return block.reduce(entry * entry, operator.add).intrinsic("sqrt")


def _without_longest_row(block: Block, entry: Value) -> Value:
    """Subtracts from each row of a sketch its projection on the longest row, and returns the thread's entry."""
    squares = block.reduce(entry * entry, operator.add, PROBES)
    most, row = block.reduce(squares, Value.max), block.thread // PROBES
    entries = block.shared(F64, THREADS)
    entries[block.thread] = entry
    longest = block.reduce((squares == most).select(row, PROBES - 1), Value.min)
    along = entries[longest * PROBES + block.thread % PROBES]
    return entry - block.reduce(entry * along, operator.add, PROBES) * along / most.max(_TINY)


def _fail(block: Block, verdict: Pointer, number: Value, fails: Value) -> None:
    """Sets the verdict to `number` if `fails`, unless it is set already: later failures may follow from the first."""
    with block.e.when(fails & (verdict[0] == 0)):
        verdict[0] = number


@dataclass(frozen=True)
class Require(Kernel):
    """The kernel for a run-time check. It sets the verdict to the check's number if its condition is false."""

    def emit(self, block: Block) -> None:
        condition, verdict, (number,) = block.pointer(BOOL), block.pointer(I64), block.words(1)
        with block.e.when(block.thread == 0):
            _fail(block, verdict, number, ~condition[0])


@dataclass(frozen=True)
class Terms(Kernel):
    """The kernel for an `estimate` op, which predicts errors by applying a table of terms to the cells, on one thread.

    After a failure the kernel does nothing, so that the host can explain the failure from the cells as they were.
    """

    def emit(self, block: Block) -> None:
        cells, table, result, verdict = map(block.pointer, (F64, F64, F64, I64))
        e, (count,) = block.e, block.words(1)
        with e.when(block.thread == 0):
            apply_terms(e, table, (verdict[0] == 0).select(count, 0), cells, result)


@dataclass(frozen=True)
class Chain(Kernel):
    """Several kernels merged into one launch. All blocks run the first, and the last block to finish runs the rest."""

    kernels: tuple[Kernel, ...]

    def __str__(self) -> str:
        return "+".join(map(str, self.kernels))

    def emit(self, block: Block) -> None:
        # `finished` counts the blocks that have run the first kernel.
        e, finished, is_last = block.e, block.pointer(I32), block.shared(BOOL, 1)
        self.kernels[0].emit(block)
        block.fence()
        block.barrier()
        with e.when(block.thread == 0):
            is_last[0] = block.atomic("add", finished, 1).cast(I64) == block.count - 1
            block.fence()
        block.barrier()
        with e.when(is_last[0]):
            # The other kernels see a grid of just this block.
            block.index, block.count = e.constant(0), e.constant(1)
            for kernel in self.kernels[1:]:
                kernel.emit(block)
                block.barrier()


class Ledger:
    """The device memory that starts each call at zero, and the planner of the launches that use it."""

    def __init__(self, cells: int) -> None:
        #: The part that the host reads: the verdict, an int64, and then the cells.
        self.report = Tensor.allocate(TensorType(F64, (1 + cells,)))
        self.verdict = Tensor(self.report.address, I64, (), ())
        #: Every buffer that must be zero at the start of a call: the report, the sketches and the chains' counters.
        self.zeroed = [self.report.buffer]
        #: The ops that can fail a call: checks, `warn` ops and guarded products. A verdict is 0, or an index into this
        #: list counted from 1.
        self.stops: list[Op] = []

    def cell(self, number: int) -> Tensor:
        return Tensor(self.report.address + (1 + number) * F64.itemsize, F64, (), ())

    def plan_check(self, op: Op, condition: Tensor) -> Launch:
        """Returns the launch that sets the verdict to `op`'s number if the scalar `condition` is false."""
        return Launch(Require(), 1, (condition.address, self.verdict.address, self._stop(op)), (), is_scalar=True)

    def plan_estimate(self, terms: Array, result: Tensor) -> Launch:
        """Returns the launch that applies an `estimate` op's terms, and copies the last updated cell to `result`."""
        tensors = self.cell(0), Tensor.constant(np.ascontiguousarray(terms)), result, self.verdict
        return Launch(Terms(), 1, (*(x.address for x in tensors), len(terms)), (result,), is_scalar=True)

    def plan_readings(self, op: Op, shape: Shape, sums: Sequence[Tensor], column_height: int) -> list[Launch]:
        """Returns the two launches that measure the error of the product `op` and compare it with its limits.

        `shape` is that of the result, `sums` has the strips' sums of A, B and C, and `column_height` is the number of
        columns in a strip of B.
        """
        product, (*batch, rows, columns), (a, b, c) = op.operator, shape, sums
        assert isinstance(product, MatMul)
        matrices, depth, strips = math.prod(batch), a.shape[-1], (a.shape[-2], b.shape[-2])
        axes = merge_axes(axes_of(tuple(batch), (x.broadcast((*batch, *x.shape[-2:])).strides[:-2] for x in sums)))
        groups = min(matrices, THREADS)
        pieces = min(ceil_div(max(depth, columns), PROBES), _SKETCH_BLOCKS // groups)
        sketches = self._zeros(F64, 2 * THREADS)
        # A product adds to four consecutive cells (see `Squares`). If it has no cells, it gets scratch memory.
        first = self.cell(product.cell).address if product.cell >= 0 else self._zeros(F64, len(Squares._fields))
        cells = Squares(*(first + n * F64.itemsize for n in Squares.from_cell(0)))

        sizes = matrices, pieces, *strips, column_height, rows, depth, columns
        words: Words = *sizes, a.address, b.address, c.address, *walk_words(axes), sketches, cells.a, cells.b
        # A sketch with few `filled` entries is a noisier estimate, so the limits are widened to match. A product with
        # no limits gets infinite ones.
        filled = min(matrices * math.prod(min(count, PROBES) for count in strips), THREADS)
        limits = Readings(
            *(x * sampling_tolerance(filled) for x in product.limits or [math.inf] * len(Readings._fields))
        )
        compare = Compare(components_of(rows, depth, columns) if limits.residual < math.inf else 0)
        compare_words = self._stop(op), math.prod(shape), *np.array(limits).view(I64).tolist()
        return [
            Launch(Sketches(c.dtype, len(axes)), groups * pieces, words, (), is_scalar=False),
            Launch(compare, 1, (sketches, cells.error, self.verdict.address, *compare_words), (), is_scalar=True),
        ]

    def chained(self, first: Step, second: Step) -> Launch | None:
        """Merges two consecutive steps into one launch, or returns None if they cannot be merged.

        `second` must be a tiny launch (`is_scalar`). `first` must be tiny too, or must start with `Sketches`.
        """
        if not (isinstance(first, Launch) and isinstance(second, Launch) and second.is_scalar):
            return None
        kernels = first.kernel.kernels if isinstance(first.kernel, Chain) else (first.kernel,)
        fits = len(kernels) < _LONGEST_CHAIN and len(first.words) + len(second.words) < MOST_WORDS
        if not (fits and (first.is_scalar or isinstance(kernels[0], Sketches))):
            return None
        # A chain's first word is its counter of finished blocks. If `first` is a chain, it has that word already.
        words = *([] if kernels[1:] else [self._zeros(I32, 1)]), *first.words, *second.words
        return Launch(
            Chain((*kernels, second.kernel)), first.blocks, words, first.written + second.written, first.is_scalar
        )

    def _zeros(self, dtype: DType, count: int) -> Address:
        """Allocates an array that is zero at the start of each call, and returns its address."""
        tensor = Tensor.allocate(TensorType(dtype, (count,)))
        self.zeroed.append(tensor.buffer)
        return tensor.address

    def _stop(self, op: Op) -> int:
        """Registers an op that can fail the call, and returns the verdict that stands for it."""
        self.stops.append(op)
        return len(self.stops)
