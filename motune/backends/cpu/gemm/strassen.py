"""Plans a matrix product by Strassen's algorithm, as 7 or 49 ordinary blocked products.

Lowering calls it for a product whose precision *level* is a `StrassenLevel`, which halves the matrices once or twice
and lists the products. A `Term` names one block of a matrix by its row and column in the grid of blocks, with a sign.
The result is a list of *steps*, which are kernel launches.

As in Huang, Smith, Henry and van de Geijn's "Strassen's Algorithm Reloaded", the sums need no separate passes over
memory. Sums of blocks of A and B are formed as they are packed, and each product is added to its blocks of C strip by
strip.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.operands import Lines
from motune.backends.cpu.gemm.plan import Epilogue, PlannedProduct, is_symmetric, plan_lines, plan_product
from motune.backends.cpu.gemm.probes import Probes, row_sketch
from motune.backends.cpu.gemm.spread import Target
from motune.backends.cpu.loop_plan import plan_loop
from motune.backends.cpu.monitor import Monitor
from motune.backends.cpu.schedule import Step
from motune.backends.tensors import Address, Tensor
from motune.ir.readings import PROBES, probe_matrix
from motune.ir.sizes import is_symbolic
from motune.levels import StrassenLevel, native_level
from motune.levels.strassen import Term


def plan_strassen(
    format: Format, c: Tensor, a: Tensor, b: Tensor, epilogue: Epilogue, monitor: Monitor | None
) -> PlannedProduct:
    """Plans `c = a @ b`. The epilogue must not add to C. With a `monitor`, the product also measures its error.

    A product that is too small to cut, is symmetric, or has sizes known only at run time does not use Strassen's
    algorithm.
    """
    level, batch = format.level, c.shape[:-2]
    assert isinstance(level, StrassenLevel)
    assert not epilogue.adds
    # The block products run at the full precision of the operands' type. Each axis is cut into `grid` blocks.
    format, grid = replace(format, level=native_level(level.operands)), 1 << level.halvings
    extents = *a.shape[-2:], b.shape[-1]
    if is_symbolic(c, a, b) or min(extents) < grid or is_symmetric(format, a, b):
        return plan_product(format, c, a, b, epilogue, monitor=monitor)
    a, b = a.broadcast((*batch, *a.shape[-2:])), b.broadcast((*batch, *b.shape[-2:]))
    # The kernels write along C's rows, so compute Cᵀ = Bᵀ·Aᵀ instead.
    if not c.has_contiguous_rows:
        c, a, b, epilogue, monitor = c.mT, b.mT, a.mT, epilogue.on(lambda x: x.mT), monitor and monitor.transposed
    steps = [
        *_block_products(format, level, c, a, b, epilogue.factor),
        *_remainder_products(format, grid, c, a, b, epilogue.factor),
    ]
    if monitor:
        steps += _error_check(format, c, a, b, monitor, epilogue.factor)
    if epilogue.formula:
        steps += plan_loop(format.isa, epilogue.formula, c, epilogue.operands, c.shape)
    name = f"strassen-{format.tile_rows}x{format.panel}.{level.name}.{format.isa.name}.{format.dot.instruction}"
    return PlannedProduct(steps, name)


def _submatrix(x: Tensor, row: int, column: int, rows: int, columns: int) -> Tensor:
    address = x.address + (row * x.strides[-2] + column * x.strides[-1])
    return replace(x, address=address, shape=(*x.shape[:-2], rows, columns))


def _block_products(
    format: Format, level: StrassenLevel, c: Tensor, a: Tensor, b: Tensor, factor: Address | None
) -> Iterator[Step]:
    """Yields the steps of Strassen's products. Each multiplies two sums of blocks, and adds to blocks of C."""

    def block(x: Tensor, term: Term) -> Tensor:
        rows, columns = (extent >> level.halvings for extent in x.shape[-2:])
        return _submatrix(x, term.row * rows, term.column * columns, rows, columns)

    def summed(x: Tensor, terms: Sequence[Term], is_left: bool) -> Lines:
        """Returns the operand that is the signed sum of these blocks of `x`."""
        first, *others = (block(x, term) for term in terms)
        offsets = (other.address.offset - first.address.offset for other in others)
        signed = tuple(zip(offsets, (term.sign for term in terms[1:]), strict=True))
        return Lines(format, is_left, first if is_left else first.mT, terms=signed)

    # `product` is a temporary for one block product. `written` has the blocks of C that already hold a term: the first
    # term overwrites a block, and later terms add to it.
    product, written = Tensor.allocate(block(c, Term(0, 0, 1)).type), set[tuple[int, int]]()
    for left, right, terms in level.products():
        targets = tuple(Target(block(c, term), term.sign, term[:2] in written) for term in terms)
        written.update(term[:2] for term in terms)
        yield from plan_lines(
            product, summed(a, left, True), summed(b, right, False), Epilogue(factor, targets=targets)
        )


def _remainder_products(
    format: Format, grid: int, c: Tensor, a: Tensor, b: Tensor, factor: Address | None
) -> Iterator[Step]:
    """Yields ordinary products for the depth, rows and columns left over when each is cut into `grid` equal parts."""
    rows, depth, columns = whole = *a.shape[-2:], b.shape[-1]
    m, k, n = (extent - extent % grid for extent in whole)
    # Each entry is a start and a size, as (rows, K, columns): the last values of K, the last rows, and the last
    # columns.
    for (row, start, column), (down, deep, across) in (
        ((0, k, 0), (m, depth - k, n)),
        ((m, 0, 0), (rows - m, depth, columns)),
        ((0, 0, n), (m, depth, columns - n)),
    ):
        if down and deep and across:
            left, right = _submatrix(a, row, start, down, deep), _submatrix(b, start, column, deep, across)
            lines = Lines(format, True, left), Lines(format, False, right.mT)
            yield from plan_lines(_submatrix(c, row, column, down, across), *lines, Epilogue(factor, adds=start > 0))


def _error_check(
    format: Format, c: Tensor, a: Tensor, b: Tensor, monitor: Monitor, factor: Address | None
) -> Iterator[Step]:
    """Yields the steps that measure the product's error for the run-time guard, by comparing U·C·V with (U·A)·(B·V).

    U and V are thin matrices of random signs. Packing kernels normally compute U·A and B·V as they go, but here they
    see only sums of blocks, so U·A and B·V are computed as separate products.
    """
    exact, batch, depth = replace(format, level=native_level(c.dtype)), c.shape[:-2], a.shape[-1]
    u, v = (probe_matrix(count, c.dtype, is_left) for count, is_left in zip(c.shape[-2:], (True, False), strict=True))
    # A small C does not use all rows of U. Drop the rows of zeros.
    u = u[u.any(axis=1)]
    left, right = (Tensor.allocate(c.type.with_shape((*batch, *shape))) for shape in ((len(u), depth), (depth, PROBES)))
    yield from plan_product(exact, left, Tensor.constant(u), a, Epilogue()).steps
    yield from plan_product(exact, right, b, Tensor.constant(v).mT, Epilogue()).steps
    # `Probes` holds the three thin products (the *sketches*). Put U·A and B·V in it, and let `sketch_result` add U·C·V.
    probes, flat = Probes.of(c, a, b, row_sketch(a), c.shape[-1]), right.reshaped((*batch, 1, depth * PROBES))
    assert flat
    probes = replace(probes, a=replace(probes.a, tensor=left), b=replace(probes.b, tensor=flat))
    sketching, probes = probes.sketch_result(format.isa, c)
    yield from (sketching, probes.verdict(format.isa, monitor, factor))
