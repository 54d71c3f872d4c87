"""Chooses the kernels and cache block sizes for a matrix product C = A·B, and returns the steps that compute it.

`plan_product` is the main entry, which lowering calls for each product. A *step* is one kernel run as parallel tasks. A
`Format` gives the packed layout for the product's precision. `Lines` are the rows of A or the columns of B, and `depth`
is their length along K, the axis that is summed over. A *slab* is the range of K that one step covers, a *tile* is the
part of C that one micro-kernel call computes, and a *panel* is a tile's width of B. `Patches` are a convolution's
windows, used as A. With a `Monitor`, the product also measures its own error for the run-time guard, from *sketches*
(`Probes`): sums of rows or columns with random signs. A last step, the *verdict*, compares the sketches of A, B and C.

A *symbolic* size is known only at run time, and `typical` gives a value for it to base heuristics on.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from motune.backends.arena import ALIGNMENT, aligned_copy, round_up
from motune.backends.cpu.gemm.driver import MAX_TASK_ROWS, Multiply, Product, Sketching
from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.operands import NO_SKETCH, Lines
from motune.backends.cpu.gemm.packers import MAX_LINES
from motune.backends.cpu.gemm.patches import Patches
from motune.backends.cpu.gemm.probes import Probes, row_sketch
from motune.backends.cpu.gemm.sketches import SketchColumns, row_sketcher
from motune.backends.cpu.gemm.spread import Target, spread_words
from motune.backends.cpu.gemm.tile import TILES
from motune.backends.cpu.gemm.vector import MOST_VECTORS, ROWS_TOGETHER, MatrixVector, VectorProduct
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import finish_words, plan_copy, plan_loop
from motune.backends.cpu.monitor import Monitor
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Word, batch_words, pick
from motune.backends.cpu.transposes import plan_transpose
from motune.backends.tensors import Address, Tensor, fold_batch
from motune.backends.work import Formula
from motune.ir.builder import replaced
from motune.ir.readings import MAX_GROUP, PROBES
from motune.ir.sizes import ceil_div, is_symbolic, maximum, minimum, typical
from motune.ir.types import TensorType

#: The bytes of one packed row of A in a slab. A tile's rows then take well under half of L1.
SLAB_BYTES = 2048
#: The most bytes of packed A to keep in the L3 cache, which the cores share.
SHARED_BYTES = 8 << 20
#: A is not packed in a separate step if `SHARED_BYTES` would cut it into parts of fewer rows than this.
MIN_SHARED_ROWS = 256
#: The rows of C in one task. It is a multiple of every full tile's height, and of the number of rows that a sketch adds
#: up together.
TASK_ROWS = 48
#: The number of accumulator vectors that keep the CPU busy. A tile with fewer waits on the latency of the
#: multiply-accumulate instruction, and takes just as long.
BUSY_SUMS = 8
#: If K is shorter than this, mirroring half of a symmetric product costs more than computing it.
MIRRORED_DEPTH = 64
#: The number of matrix elements in one task of a matrix-vector product that takes dot products of rows.
VECTOR_TASK = 1 << 16
#: The number of outputs in one task of a matrix-vector product that adds up rows. The outputs stay in L1, and each row
#: is read in runs of whole pages.
VECTOR_COLUMNS = 4096


@dataclass(frozen=True)
class PlannedProduct:
    """The steps that compute one product."""

    steps: list[Step]
    #: The name that reports show.
    kernel: str


@dataclass(frozen=True)
class Epilogue:
    """The work that is fused into storing a product. A matrix-vector product must have an empty epilogue."""

    #: The address of a scalar that multiplies the product.
    factor: Address | None = None
    #: Whether the product is added to what the result already holds.
    adds: bool = False
    #: If not None, row i is needed only up to column `i + diagonal`, as in one triangle of a symmetric product.
    diagonal: int | None = None
    #: An elementwise formula whose value then replaces the product. Its operands have the product's shape, and among
    #: them the result tensor stands for the product.
    formula: Formula | None = None
    operands: tuple[Tensor, ...] = ()
    #: Whether values that are not finite are left out of the addition, so that a subtraction can undo the addition.
    is_reversible: bool = False
    #: The matrices to which the product is then added, for Strassen's algorithm. They take the place of a formula.
    targets: tuple[Target, ...] = ()

    def on(self, view: Callable[[Tensor], Tensor]) -> Epilogue:
        """Returns this epilogue for a view of the result, by applying `view` to each of its tensors."""
        targets = tuple(each._replace(tensor=view(each.tensor)) for each in self.targets)
        return replace(self, operands=tuple(map(view, self.operands)), targets=targets)


class Sharing:
    """Caches the packed forms and the sketch of a value that is A in several products, so that each is made once."""

    def __init__(self) -> None:
        self.sketch = functools.cache(row_sketch)
        self._packed: dict[Lines, Lines] = {}

    def pack(self, lines: Lines) -> tuple[list[Step], Lines]:
        """Returns the steps that pack the lines (none if they are already packed), and the packed lines."""
        if lines in self._packed:
            return [], self._packed[lines]
        step, self._packed[lines] = lines.pack(lines.format.isa)
        return [step], self._packed[lines]


@dataclass(frozen=True)
class _Blocking:
    """The cache block sizes of one product."""

    #: The length along K of one step, and the number of columns in one task.
    slab: int
    columns: int


def preferred_result(format: Format, type: TensorType, a: Tensor) -> Tensor:
    """Allocates a product's result: in Fortran order if it is narrow and A is constant, and otherwise in C order.

    SIMD vectors run along the contiguous axis, so a narrow result fills them better in Fortran order. The product is
    then computed transposed, with A packed in panels, which pays only if A is packed at compile time.
    """
    rows, columns = map(typical, type.shape[-2:])
    if 1 < columns < min(rows, format.lanes) and a.is_constant:
        return Tensor.allocate(type, [*range(type.rank - 2), -1, -2])
    return Tensor.allocate(type)


def is_symmetric(format: Format, a: Tensor, b: Tensor) -> bool:
    """Whether a product is `a @ a.mT`, with enough tiles that half of them are worth skipping."""
    is_large = not is_symbolic(a.shape[-2]) and a.shape[-2] >= 2 * format.panel
    return is_large and a.is_same_view(b.mT) and typical(a.shape[-1]) >= MIRRORED_DEPTH


def plan_product(
    format: Format,
    c: Tensor,
    a: Tensor | Patches,
    b: Tensor,
    epilogue: Epilogue,
    shared: Sharing | None = None,
    monitor: Monitor | None = None,
    packs_ahead: bool = True,
    is_resident: bool = False,
) -> PlannedProduct:
    """Plans `c = a @ b` as a matrix-vector, a symmetric or a general blocked product.

    No extent may be 0. C must have contiguous rows, or contiguous columns if A is not patches. `shared` holds what
    other products have already packed of A. Without `packs_ahead`, a constant is packed at run time like any operand,
    and no packed copy of it is kept. `is_resident` says that a constant will still be in L2 when it is next read. A
    matrix-vector product that rounds nothing is not monitored, since a sketch would cost as much as the product.
    """
    batch, (rows, columns) = c.shape[:-2], c.shape[-2:]
    # The `outline` of patches is a tensor with A's address and shape, but no strides within a matrix.
    a, patches = (a.outline, a) if isinstance(a, Patches) else (a, None)
    a, b = a.broadcast((*batch, *a.shape[-2:])), b.broadcast((*batch, *b.shape[-2:]))
    if batch and not patches and (folded := fold_batch(b, c, a, *epilogue.operands)):
        b, c, a, *operands = folded
        epilogue, rows = replace(epilogue, operands=tuple(operands)), c.shape[0]
    # The kernels write along C's rows. If C is in Fortran order or is a single column, compute Cᵀ = Bᵀ·Aᵀ instead.
    if not patches and (not c.has_contiguous_rows or (columns == 1 != rows and c.mT.has_contiguous_rows)):
        c, a, b, epilogue, shared = c.mT, b.mT, a.mT, epilogue.on(lambda x: x.mT), None
        monitor = monitor and monitor.transposed

    suffix = f"{format.level.name}.{format.isa.name}.{format.dot.instruction}"
    is_dense = b.has_contiguous_rows or b.mT.has_contiguous_rows
    if c.shape[-2] == 1 and is_dense and not (format.is_converted or patches):
        if is_resident and b.is_constant:
            # NumPy aligns arrays to only 16 bytes, and vector loads that straddle cache lines read L2 a third slower.
            b = aligned_copy(b.mT).mT if b.mT.has_contiguous_rows else aligned_copy(b)
        steps = _plan_vector(format, c, a, b)
        return PlannedProduct(steps, f"{steps[-1].kernel}.{suffix}")
    left, right = Lines(format, True, a, patches=patches), Lines(format, False, b.mT)
    if packs_ahead:
        left, right = left.packed_if_constant(), right.packed_if_constant()
    blocking = _blocking(left, right)
    probes = Probes.of(c, a, b, (shared.sketch if shared else row_sketch)(a), blocking.columns) if monitor else None
    if probes:
        # A constant is already packed here, and its sketch is computed at compile time. Other operands are sketched by
        # the kernels that read them.
        left, right = (x if x.is_packed else replace(x, sketch=y) for x, y in ((left, probes.a), (right, probes.b)))

    def verdict_steps(probes: Probes | None) -> list[Step]:
        return [probes.verdict(format.isa, monitor, epilogue.factor)] if probes and monitor else []

    name = f"{min(typical(left.count), _tile_and_task_rows(format, left.count)[0])}x{format.panel}.{suffix}"
    if is_symmetric(format, a, b) and not (epilogue.adds or patches):
        # Compute the lower triangle and mirror it. C's sketch and the formula need all of C, so they run afterwards.
        lower = _plan_blocked(c, left, right, blocking, Epilogue(epilogue.factor, diagonal=0), shared, None)
        steps = [*lower, plan_transpose(format.isa, c, c, diagonal=1)]
        if probes:
            sketching, probes = probes.sketch_result(format.isa, c)
            steps.append(sketching)
        then = plan_loop(format.isa, epilogue.formula, c, epilogue.operands, c.shape) if epilogue.formula else []
        return PlannedProduct([*steps, *verdict_steps(probes), *then], f"syrk-{name}")
    steps = [*_plan_blocked(c, left, right, blocking, epilogue, shared, probes), *verdict_steps(probes)]
    return PlannedProduct(steps, f"{'gemv' if left.count == 1 else 'gemm'}-{name}")


def plan_lines(c: Tensor, a: Lines, b: Lines, epilogue: Epilogue) -> Iterator[Step]:
    """Plans the general blocked product whatever its shape, with no error check. C's rows must be contiguous."""
    return _plan_blocked(c, a, b, _blocking(a, b), epilogue, None, None)


def _plan_vector(format: Format, y: Tensor, x: Tensor, matrix: Tensor) -> list[Step]:
    """Plans `y = x @ matrix` for a row vector `x`, with the matrix read in place."""
    steps = []
    if not x.has_contiguous_rows:
        x, strided = Tensor.allocate(x.type), x
        steps = plan_copy(format.isa, x, strided)
    depth, outputs = matrix.shape[-2:]
    # If K is the matrix's contiguous axis, each output is a dot product. Otherwise the kernel adds up scaled rows.
    dots_rows = matrix.mT.has_contiguous_rows
    per_task = round_up(VECTOR_TASK // depth + 1, ROWS_TOGETHER) if dots_rows else VECTOR_COLUMNS
    row_stride = matrix.strides[-1 if dots_rows else -2]
    # The kernel reads `together` rows of the matrix side by side, for `vectors` vectors. `apart` has the bytes between
    # those vectors in y and in x.
    together, vectors, apart = 1 if dots_rows and typical(outputs) < 4 else ROWS_TOGETHER, 1, (0, 0)
    # If a few vectors along the last batch axis share one matrix, a single pass over the matrix serves them all.
    if matrix.strides[-3:-2] == (0,) and y.shape[-3] in {*range(2, MOST_VECTORS + 1)}:
        together, vectors, apart = max(together // 2, 1), y.shape[-3], (y.strides[-3], x.strides[-3])
        y, x, matrix = (replace(each, shape=replaced(each.shape, len(each.shape) - 3, 1)) for each in (y, x, matrix))
    record = VectorProduct[Word](y.address, x.address, matrix.address, row_stride, outputs, depth, per_task, *apart)
    tasks = math.prod(y.shape[:-2]) * ceil_div(outputs, per_task)
    kernel = MatrixVector(format.isa, format.dtype, dots_rows, together, vectors)
    return [
        *steps,
        Step(kernel, tasks, minimum(per_task, outputs) * vectors * depth // 8, (*record, *batch_words(y, x, matrix))),
    ]


def slab_depth(format: Format) -> int:
    """Returns the length along K of a full slab."""
    return max(format.level.block, SLAB_BYTES // format.left.itemsize)


def _blocking(a: Lines, b: Lines) -> _Blocking:
    """Chooses the slab's depth, and a number of columns per task for which packed B fits the L2 cache."""
    format = a.format
    unit = math.lcm(format.panel, PROBES)
    if b.is_packed and typical(a.count) <= format.tile_rows:
        # B is read once and needs no place in the cache, so each panel streams through from end to end.
        return _Blocking(a.depth, unit)
    # The number of steps is fixed at compile time, so a symbolic depth is one slab, with fewer columns per task.
    slab = a.depth if is_symbolic(a.depth) else min(slab_depth(format), a.depth)
    fitting = minimum(MAX_LINES, format.isa.cache_bytes // format.right.nbytes(slab))
    return _Blocking(slab, _even_part_size(b.count, fitting + format.panel // 2, unit))


def _plan_blocked(
    c: Tensor,
    a: Lines,
    b: Lines,
    blocking: _Blocking,
    epilogue: Epilogue,
    shared: Sharing | None,
    probes: Probes | None,
) -> Iterator[Step]:
    """Yields the steps of a blocked product, slab by slab.

    If A is multiplied by several blocks of B, or is used in several products, a separate step packs A first, in parts
    that fit the L3 cache. Otherwise each task packs the rows that it needs.
    """
    slab, columns_per_task = blocking.slab, blocking.columns
    is_one_block = typical(b.count - columns_per_task) <= 0
    if is_one_block or a.patches:
        a = a.in_place_if_possible()
    for k in _starts(a.depth, slab):
        a_slab, b_slab = a.slab(k, slab), b.slab(k, slab)
        is_last = k + slab >= a.depth
        # Each slab after the first adds to C. The formula and the targets need the finished product, so only the last
        # slab has them.
        slab_epilogue = replace(
            epilogue if is_last else replace(epilogue, formula=None, targets=()), adds=epilogue.adds or k > 0
        )
        # If C holds an addend, each slab sketches its terms before adding them. Otherwise the last slab sketches C.
        probing = _Probing(probes, True, k > 0) if epilogue.adds else _Probing(probes if is_last else None, False)
        shared_rows = _shared_rows(a_slab) if shared or not is_one_block else 0
        if shared_rows == 0:
            yield _multiply_step(c, a_slab, b_slab, columns_per_task, slab_epilogue, probing)
            continue
        for row in _starts(a.count, shared_rows):
            packing, packed = (shared or Sharing()).pack(a_slab.part(row, shared_rows))
            yield from packing
            below = functools.partial(_from_row, row)
            part = replace(
                slab_epilogue.on(below),
                diagonal=None if slab_epilogue.diagonal is None else slab_epilogue.diagonal + row,
            )
            yield _multiply_step(below(c), packed, b_slab, columns_per_task, part, replace(probing, row=row))
            # B is sketched only once, with the first part of A.
            b_slab = replace(b_slab, sketch=None)


@dataclass(frozen=True)
class _Probing:
    """Says how one step contributes to C's sketch. With `probes` None, the step contributes nothing."""

    probes: Probes | None
    #: Whether the micro-kernel sketches its results before it adds them to C. Otherwise C holds the product alone, and
    #: its finished rows are sketched, which costs less.
    of_terms: bool
    #: Whether the step adds to the sketch that earlier slabs left.
    accumulates: bool = False
    #: The row of C at which the step starts.
    row: int = 0

    def words(self, isa: Isa) -> tuple[tuple[Word, Word, Word, Word], Sketching[Word]]:
        """Returns the last four fields of the `Product` record, and the `Sketching` of C's rows."""
        if not self.probes:
            return (0, 0, 0, 0), NO_SKETCH
        rows = self.probes.a.from_line(self.row)
        # C's sketch is indexed by group of rows where an operand's is indexed by K, so `from_depth` skips groups.
        parts = self.probes.c.from_depth(self.row // rows.lines_per_part)
        kernel, pitch = row_sketcher(isa, parts.tensor.dtype, rows.lines_per_part), PROBES * parts.tensor.dtype.itemsize
        sketching = Sketching[Word](kernel, rows.signs, parts.tensor.address, rows.lines_per_part, pitch)
        columns: Word = 0 if self.of_terms else SketchColumns(isa, parts.tensor.dtype)
        return (parts.signs, parts.tensor.strides[-2], int(self.accumulates), columns), sketching


def _from_row(row: int, x: Tensor) -> Tensor:
    return replace(x, address=x.address + row * x.strides[-2])


def _shared_rows(a: Lines) -> int:
    """Returns how many rows of A one packing step should pack for all blocks of B, or 0 for no such step."""
    if a.is_packed:
        return 0
    fitting = SHARED_BYTES // typical(a.pitch * math.prod(a.tensor.shape[:-2]))
    # B is packed again for each part of A. If few rows fit, as with a large batch, it is faster to let the tasks pack
    # A.
    if fitting < min(typical(a.count), MIN_SHARED_ROWS):
        return 0
    return (
        a.count if is_symbolic(a.count) else _even_part_size(a.count, fitting, math.lcm(a.format.tile_rows, MAX_GROUP))
    )


def _starts(count: int, step: int) -> Iterable[int]:
    """Returns `range(0, count, step)`, in a way that also works if both are the same symbolic size."""
    return [0] if step == count else range(0, count, step)


def _multiply_step(c: Tensor, a: Lines, b: Lines, columns_per_task: int, epilogue: Epilogue, probing: _Probing) -> Step:
    """Returns the `Multiply` step for one slab, with its record of arguments and the scratch memory that it needs."""
    format, isa = a.format, a.format.isa
    tile_rows, rows_per_task = _tile_and_task_rows(format, a.count)
    assert rows_per_task <= MAX_TASK_ROWS
    rows, columns = minimum(a.count, rows_per_task), minimum(b.count, columns_per_task)
    # A thread's scratch memory holds a buffer for reordering strided operands, then packed A, and then packed B.
    a_scratch = round_up(max(a.scratch_for_staging, b.scratch_for_staging), ALIGNMENT)
    b_scratch = a_scratch + (0 if a.is_packed else a.packed_bytes(rows))
    scratch = b_scratch + (0 if b.is_packed else b.packed_bytes(columns))

    is_probed, reads_patches = bool(probing.probes) and probing.of_terms, bool(a.patches) and a.is_packed
    # The micro-kernel's flags `has_factor`, `is_probed`, `is_reversible` and `has_patches`.
    options = bool(epilogue.factor), is_probed, epilogue.is_reversible, reads_patches
    tile, right, bottom, corner = _tile_kernels(format, tile_rows, a.count, b.count, options)
    probed, c_sketch = probing.words(isa)
    job = Product[Word](
        *(c.address, c.strides[-2], a.count, b.count, a.depth),
        *(int(epilogue.adds), epilogue.factor or 0, b.count if epilogue.diagonal is None else epilogue.diagonal),
        *(rows_per_task, columns_per_task, tile_rows, format.panel, a_scratch, b_scratch),
        *(tile, right, bottom, corner),
        *probed,
    )
    operands = *a.words(isa), *b.words(isa), *a.sketch_words(isa), *b.sketch_words(isa), *c_sketch
    walk = batch_words(c, a.tensor, b.tensor, a.sketched, b.sketched, probing.probes.c.tensor if probing.probes else c)
    # The epilogue's kernel and its arguments, or 0 for no epilogue kernel.
    finish = finish_words(isa, epilogue.formula, c, epilogue.operands) if epilogue.formula else [0]
    finish = spread_words(isa, c, epilogue.targets) if epilogue.targets else finish
    return Step(
        Multiply(isa, bool(a.patches)),
        tasks=math.prod(c.shape[:-2]) * ceil_div(a.count, rows_per_task) * ceil_div(b.count, columns_per_task),
        cycles=maximum(rows, 4) * columns * a.depth // (format.lanes * format.word),
        record=(*job, *operands, *walk, *a.patch_words(), *finish),
        scratch=scratch,
    )


def _even_part_size(count: int, most: int, multiple: int) -> int:
    """Returns a part size that cuts `count` into few, nearly equal parts.

    The size is a multiple of `multiple`, and if possible at most `most`.
    """
    parts = ceil_div(count, maximum(multiple, most // multiple * multiple))
    return round_up(ceil_div(count, parts), multiple)


def _tile_and_task_rows(format: Format, rows: int) -> tuple[int, int]:
    """Returns the number of rows in a tile and in a task.

    A matrix with few rows is one task, with a tile height that leaves no very short tile at the end.
    """
    if is_symbolic(rows) or rows > MAX_TASK_ROWS:
        return format.tile_rows, TASK_ROWS
    least = min(ceil_div(BUSY_SUMS, format.isa.tile[1]), format.tile_rows)

    def cost(height: int) -> int:
        """Returns the rows of all tiles, where a tile shorter than `least` rows costs as much as `least`."""
        return sum(max(min(height, rows - row), least) for row in range(0, rows, height))

    return min(range(format.tile_rows, least - 1, -format.dot.rows), key=cost), MAX_TASK_ROWS


def _tile_kernels(format: Format, tile_rows: int, rows: int, columns: int, options: tuple[bool, ...]) -> Iterator[Word]:
    """Yields the micro-kernels for the interior of C, its right edge, its bottom edge and their corner."""
    tile = functools.partial(TILES[format.dot.tile], format.isa, format)
    for height, width in itertools.product(
        _inner_and_last_size(rows, tile_rows), _inner_and_last_size(columns, format.panel)
    ):
        # A tile is ragged if its width ends inside a SIMD vector.
        vectors, is_ragged = ceil_div(width, format.lanes), width % format.lanes != 0
        # For a symbolic size, all kernels that it may need are compiled, and one is picked at run time.
        heights = range(1, tile_rows + 1) if is_symbolic(height) else [height]
        widths = range(1, format.panel // format.lanes + 1) if is_symbolic(vectors) else [vectors]
        index = (height - heights[0]) * len(widths) + vectors - widths[0]
        yield pick(index, [tile(down, across, is_ragged, *options) for down in heights for across in widths])


def _inner_and_last_size(count: int, full: int) -> tuple[int, int]:
    """Returns the size of an inner tile and of the last tile along an axis of `count` elements.

    `full` is the size of a full tile. If `count` is fixed and smaller, both sizes are `count`, so that no unused kernel
    is compiled.
    """
    return full if is_symbolic(count) else min(count, full), (count - 1) % full + 1
