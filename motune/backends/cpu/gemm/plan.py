"""Chooses a product's kernels and block sizes, and lays it out as steps."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from motune.backends.arena import ALIGNMENT, round_up
from motune.backends.cpu.gemm.driver import Multiply, Product
from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.operands import Lines
from motune.backends.cpu.gemm.packers import MAX_LINES
from motune.backends.cpu.gemm.tile import Tile
from motune.backends.cpu.gemm.vector import ROWS_TOGETHER, MatrixVector, VectorProduct
from motune.backends.cpu.loop_plan import finish_words, plan_copy, plan_loop
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Word, batch_words
from motune.backends.cpu.transposes import plan_turn
from motune.backends.fusion import Formula
from motune.backends.tensors import Address, Tensor
from motune.ir.types import TensorType

#: A slab's share of one packed row of A. A tile's rows then take well under half of L1.
SLAB_BYTES = 2048
#: The most packed A that waits in the shared cache.
SHARED_BYTES = 8 << 20
MIN_SHARED_ROWS = 256
TILES_PER_TASK = 8
#: With less of K than this, mirroring half of a symmetric product costs more than computing it.
MIRRORED_DEPTH = 64
#: Elements of the matrix in one task of a matrix-vector product.
VECTOR_TASK = 1 << 16
#: Outputs in one task that adds up rows. They stay in L1, and each row is read in runs of whole pages.
VECTOR_COLUMNS = 4096


@dataclass(frozen=True)
class PlannedProduct:
    steps: list[Step]
    #: The name that reports show.
    kernel: str


@dataclass(frozen=True)
class Epilogue:
    """What happens to a product on its way into the result. A product with a vector takes only the default."""

    #: The address of a scalar that multiplies it.
    factor: Address | None = None
    #: Whether it is added to what the result holds.
    adds: bool = False
    #: Where set, row i is needed only up to column `i + diagonal`.
    diagonal: int | None = None
    #: What then replaces it. The operands have its shape, and the result itself stands for the product among them.
    formula: Formula | None = None
    operands: tuple[Tensor, ...] = ()

    def on(self, view: Callable[[Tensor], Tensor]) -> Epilogue:
        """For the same view of the result."""
        return replace(self, operands=tuple(map(view, self.operands)))


#: Packs rows of A, or finds them packed. It gives the steps that this takes, and the packed rows.
Packer = Callable[[Lines], tuple[list[Step], Lines]]


def preferred_result(format: Format, type: TensorType, a: Tensor) -> Tensor:
    """A new result. Vectors run along its contiguous axis, so a narrow one is better in Fortran order.

    That makes A the operand which is packed in panels, and so it only pays for a constant.
    """
    rows, columns = type.shape[-2:]
    if 1 < columns < min(rows, format.lanes) and a.buffer.data is not None:
        return Tensor.allocate(type, [*range(type.rank - 2), -1, -2])
    return Tensor.allocate(type)


def is_symmetric(format: Format, a: Tensor, b: Tensor) -> bool:
    """Whether a product is `a @ a.mT`, with enough tiles that half of them are worth skipping."""
    return a.is_same_view(b.mT) and a.shape[-2] >= 2 * format.panel and a.shape[-1] >= MIRRORED_DEPTH


def plan_product(
    format: Format, c: Tensor, a: Tensor, b: Tensor, epilogue: Epilogue, shared: Packer | None
) -> PlannedProduct:
    """`c = a @ b`, for no extent of 0. C's rows or its columns are contiguous.

    `shared` packs an A that other products use too.
    """
    batch, (rows, columns) = c.shape[:-2], c.shape[-2:]
    a, b = a.broadcast((*batch, *a.shape[-2:])), b.broadcast((*batch, *b.shape[-2:]))
    if batch and not any(stride for extent, stride in zip(batch, b.strides, strict=False) if extent > 1):
        # One B serves the whole batch, so the batch is more rows of A, if they are evenly spaced.
        tall = {x: y for x in (c, a, *epilogue.operands) if (y := x.reshaped((c.size // columns, x.shape[-1])))}
        if tall.keys() >= {c, a, *epilogue.operands}:
            c, a, epilogue = tall[c], tall[a], epilogue.on(tall.__getitem__)
            b, rows = replace(b, shape=b.shape[-2:], strides=b.strides[-2:]), c.shape[0]
    if not c.has_contiguous_rows or columns == 1 < rows:
        c, a, b, epilogue, shared = c.mT, b.mT, a.mT, epilogue.on(lambda x: x.mT), None

    suffix = f"{format.level.name}.{format.isa.name}.{format.dot.instruction}"
    is_dense = b.has_contiguous_rows or b.mT.has_contiguous_rows
    if c.shape[-2] == 1 and b.buffer.data is None and is_dense and not format.is_scaled:
        steps = _plan_vector(format, c, a, b)
        return PlannedProduct(steps, f"{steps[-1].kernel}.{suffix}")
    left, right = Lines(format, True, a).packed_if_constant(), Lines(format, False, b.mT).packed_if_constant()
    name = f"{min(left.count, format.tile_rows)}x{format.panel}.{suffix}"
    if is_symmetric(format, a, b) and not epilogue.adds:
        lower = _plan_blocked(c, left, right, Epilogue(epilogue.factor, diagonal=0), shared)
        then = plan_loop(format.isa, epilogue.formula, c, epilogue.operands, c.shape) if epilogue.formula else []
        return PlannedProduct([*lower, plan_turn(format.isa, c, c, diagonal=1), *then], f"syrk-{name}")
    steps = [*_plan_blocked(c, left, right, epilogue, shared)]
    return PlannedProduct(steps, f"{'gemv' if left.count == 1 else 'gemm'}-{name}")


def _plan_vector(format: Format, y: Tensor, x: Tensor, matrix: Tensor) -> list[Step]:
    steps = []
    if not x.has_contiguous_rows:
        x, strided = Tensor.allocate(x.type), x
        steps = plan_copy(format.isa, x, strided)
    depth, outputs = matrix.shape[-2:]
    dots_rows = matrix.mT.has_contiguous_rows
    per_task = round_up(VECTOR_TASK // depth + 1, ROWS_TOGETHER) if dots_rows else VECTOR_COLUMNS
    row_stride = matrix.strides[-1 if dots_rows else -2]
    record = VectorProduct[Word](y.address, x.address, matrix.address, row_stride, outputs, depth, per_task)
    tasks = math.prod(y.shape[:-2]) * math.ceil(outputs / per_task)
    kernel = MatrixVector(format.isa, format.dtype, dots_rows, 1 if dots_rows and outputs < 4 else ROWS_TOGETHER)
    return [*steps, Step(kernel, tasks, min(per_task, outputs) * depth / 8, (*record, *batch_words(y, x, matrix)))]


def _plan_blocked(c: Tensor, a: Lines, b: Lines, epilogue: Epilogue, shared: Packer | None) -> Iterator[Step]:
    format = a.format
    block = format.level.block
    if b.is_packed and a.count <= format.tile_rows:
        # B is read once and needs no place in the cache, so each panel streams through from end to end.
        slab, columns_per_task = a.depth, format.panel
    else:
        slab = max(block, SLAB_BYTES // format.left.itemsize)
        fitting = min(MAX_LINES, format.isa.cache_bytes // format.right.nbytes(min(slab, a.depth)))
        columns_per_task = _even_parts(b.count, fitting + format.panel // 2, format.panel)

    if b.count <= columns_per_task:
        a = a.in_place_if_possible()
    for k in range(0, a.depth, slab):
        a_slab, b_slab = a.slab(k, slab), b.slab(k, slab)
        now = replace(epilogue, adds=epilogue.adds or k > 0, formula=epilogue.formula if k + slab >= a.depth else None)
        shared_rows = _shared_rows(a_slab) if shared or b.count > columns_per_task else 0
        if not shared_rows:
            yield _multiply(c, a_slab, b_slab, columns_per_task, now)
            continue
        for row in range(0, a.count, shared_rows):
            packing, packed = (shared or _pack)(a_slab.part(row, shared_rows))
            yield from packing
            below = functools.partial(_from_row, row)
            part = replace(now.on(below), diagonal=None if now.diagonal is None else now.diagonal + row)
            yield _multiply(below(c), packed, b_slab, columns_per_task, part)


def _pack(lines: Lines) -> tuple[list[Step], Lines]:
    step, packed = lines.pack(lines.format.isa)
    return [step], packed


def sharing_packer() -> Packer:
    """A packer for one value, which packs each part of it once for each format."""
    known: dict[Lines, Lines] = {}

    def pack(lines: Lines) -> tuple[list[Step], Lines]:
        if lines in known:
            return [], known[lines]
        steps, known[lines] = _pack(lines)
        return steps, known[lines]

    return pack


def _from_row(row: int, x: Tensor) -> Tensor:
    return replace(x, address=x.address + row * x.strides[-2])


def _shared_rows(a: Lines) -> int:
    """How many rows of A a step of its own should pack for all the blocks of B, or 0 if each task should."""
    if a.is_packed:
        return 0
    fitting = SHARED_BYTES // (a.pitch * math.prod(a.tensor.shape[:-2]))
    # B is packed again for each share of A, so a large batch is better taken one product at a time.
    return _even_parts(a.count, fitting, a.format.tile_rows) if fitting >= min(a.count, MIN_SHARED_ROWS) else 0


def _multiply(c: Tensor, a: Lines, b: Lines, columns_per_task: int, epilogue: Epilogue) -> Step:
    format = a.format
    rows_per_task = TILES_PER_TASK * format.tile_rows
    rows, columns = min(a.count, rows_per_task), min(b.count, columns_per_task)
    a_scratch = round_up(max(a.scratch_for_staging, b.scratch_for_staging), ALIGNMENT)
    b_scratch = a_scratch + (0 if a.is_packed else a.packed_bytes(rows))
    scratch = b_scratch + (0 if b.is_packed else b.packed_bytes(columns))

    heights, widths = _sizes(a.count, format.tile_rows), _sizes(b.count, format.panel)
    tiles = [
        Tile(
            format.isa, format, height, math.ceil(width / format.lanes), width % format.lanes > 0, bool(epilogue.factor)
        )
        for height in heights
        for width in widths
    ]
    job = Product[Word](
        *(c.address, c.strides[-2], a.count, b.count, a.depth),
        *(int(epilogue.adds), epilogue.factor or 0, b.count if epilogue.diagonal is None else epilogue.diagonal),
        *(rows_per_task, columns_per_task, format.tile_rows, format.panel, a_scratch, b_scratch),
        *tiles,
    )
    finish = finish_words(format.isa, epilogue.formula, c, epilogue.operands) if epilogue.formula else [0]
    return Step(
        Multiply(format.isa),
        tasks=math.prod(c.shape[:-2]) * math.ceil(a.count / rows) * math.ceil(b.count / columns),
        cycles=max(rows, 4) * columns * a.depth / (format.lanes * format.word),
        record=(*job, *a.words(format.isa), *b.words(format.isa), *batch_words(c, a.tensor, b.tensor), *finish),
        scratch=scratch,
    )


def _even_parts(count: int, most: int, multiple: int) -> int:
    """The size, a multiple of `multiple` and if possible at most `most`, that cuts `count` into few even parts."""
    parts = math.ceil(count / max(multiple, most // multiple * multiple))
    return round_up(math.ceil(count / parts), multiple)


def _sizes(count: int, full: int) -> tuple[int, int]:
    """The size of an inner tile and of the last one, naming no size that does not occur."""
    return min(count, full), count % full or full
