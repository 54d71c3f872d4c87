"""Describes an operand of a blocked matrix product at compile time, and plans how it is sliced and packed.

`plan.py` cuts these operands into blocks, and passes their `words` as arguments to the kernels of `driver.py`. A *line*
is a row of A or a column of B, and `depth` is its length along K, the axis that is summed over. A *packer* rounds lines
and lays them out for the micro-kernel, and a *stager* first copies a strided source into row-major order. A *sketch* is
a sum of lines with random signs, for the run-time error check (the *guard*). A `Format` is the packed layout for the
product's precision, and its `Side` gives the sizes for A or for B.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.arena import aligned_bytes, round_up
from motune.backends.cpu.encoding import encode
from motune.backends.cpu.gemm.driver import STAGED_LINES, Operand, Pack, Packing, Sketching, staging_bytes
from motune.backends.cpu.gemm.formats import Format, Side
from motune.backends.cpu.gemm.packers import PackColumns, PackRows
from motune.backends.cpu.gemm.patches import Patches, StagePatches
from motune.backends.cpu.gemm.sketches import Sketch, row_sketcher
from motune.backends.cpu.gemm.staging import Gather, Sum, Transpose
from motune.backends.cpu.isa import Isa, host_isa
from motune.backends.cpu.runner import Runner
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import CpuKernel, Word, walk_words
from motune.backends.llvm.emitter import CACHE_LINE
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.sizes import at_least, ceil_div, minimum
from motune.ir.strides import axes_of, merge_axes
from motune.ir.types import Array

#: If the pitch (the distance between lines) is a multiple of this many bytes, the lines fall on few of the L1 cache's
#: sets. Packed A avoids such a pitch.
ALIASING_STRIDE = 1024
#: All its addresses are 0. `lines_per_part` is 1 because the kernels divide by it.
NO_SKETCH = Sketching[Word](0, 0, 0, 1, 0)


@dataclass(frozen=True)
class Lines:
    """The rows of A or the columns of B, packed or not, as a tensor whose last two axes are the lines and K."""

    format: Format
    #: Whether the operand is A.
    is_left: bool
    #: Once packed, the tensor has `pitch` as its line stride, and no stride along K.
    tensor: Tensor
    is_packed: bool = False
    #: Where to write the lines' sketch, if the guard needs a sketch that is yet to be made.
    sketch: Sketch | None = None
    #: Where the lines are, if they are a convolution's windows. `tensor` then has no strides along its last two axes.
    patches: Patches | None = None
    #: The (byte offset from `tensor`, sign) of other matrices that are added to it as it is packed, for Strassen.
    terms: tuple[tuple[int, int], ...] = ()

    @property
    def side(self) -> Side:
        return self.format.left if self.is_left else self.format.right

    @property
    def count(self) -> int:
        return self.tensor.shape[-2]

    @property
    def depth(self) -> int:
        return self.tensor.shape[-1]

    @property
    def pitch(self) -> int:
        """The bytes from one packed line to the next."""
        if self.is_packed:
            return self.tensor.strides[-2]
        nbytes = self.side.nbytes(self.depth)
        # Adds a cache line for A if `nbytes % ALIASING_STRIDE == 0`, written without a branch since it may be symbolic.
        return nbytes + CACHE_LINE * self.is_left * (1 - at_least(nbytes % ALIASING_STRIDE, 1))

    @property
    def scratch_for_staging(self) -> int:
        return staging_bytes(self.side.block, self.format.dtype.itemsize) if self._stager(self.format.isa) else 0

    def packed_bytes(self, count: int) -> int:
        return round_up(count, self.side.group) * self.pitch

    def words(self, isa: Isa) -> Operand[Word]:
        """Returns the kernel arguments that describe the operand, with its packer and its stager."""
        format, side = self.format, self.side
        packer = 0 if self.is_packed else (PackRows if self.is_left else PackColumns)(isa, format)
        stager = self._stager(isa) or 0
        terms = Tensor.constant(np.array(self.terms, np.int64)).address if self.terms else 0
        sizes = format.dtype.itemsize, side.block, side.block_bytes * side.group, self.pitch
        line_stride, depth_stride = self.tensor.strides[-2:]
        return Operand(self.tensor.address, line_stride, depth_stride, packer, stager, terms, *sizes)

    def patch_words(self) -> list[Word]:
        return [*self.patches.words()] if self.patches else []

    def sketch_words(self, isa: Isa) -> Sketching[Word]:
        """Returns the kernel arguments for the sketch. Lines that no packer reads get a sketching kernel."""
        if not (sketch := self.sketch):
            return NO_SKETCH
        dtype, (size, tensor) = self.format.dtype, (sketch.lines_per_part, sketch.tensor)
        kernel = row_sketcher(isa, dtype, size) if self.is_packed else 0
        return Sketching(kernel, sketch.signs, tensor.address, size, tensor.strides[-2])

    @property
    def sketched(self) -> Tensor:
        """The tensor whose batch strides locate each matrix's sketch. With no sketch, it is a placeholder."""
        return self.sketch.tensor if self.sketch else self.tensor

    def part(self, first: int, count: int) -> Lines:
        """Returns at most `count` lines from line `first`, which must start both a packed group and a sketch's part."""
        shape = (*self.tensor.shape[:-2], minimum(count, self.count - first), self.depth)
        address = self.tensor.address + first * self.tensor.strides[-2]
        sketch, patches = self.sketch and self.sketch.from_line(first), self.patches and self.patches.after(first, 0)
        return replace(self, tensor=replace(self.tensor, address=address, shape=shape), sketch=sketch, patches=patches)

    def slab(self, first: int, depth: int) -> Lines:
        """Returns at most `depth` values along K from index `first`, which must start a packed block."""
        side = self.side
        offset = side.nbytes(first) * side.group if self.is_packed else first * self.tensor.strides[-1]
        shape = (*self.tensor.shape[:-1], minimum(depth, self.depth - first))
        sketch, patches = self.sketch and self.sketch.from_depth(first), self.patches and self.patches.after(0, first)
        tensor = replace(self.tensor, address=self.tensor.address + (0 if patches else offset), shape=shape)
        return replace(self, tensor=tensor, sketch=sketch, patches=patches)

    def pack(self, isa: Isa) -> tuple[Step, Lines]:
        """Returns a step (a kernel launch) that packs the lines into a new buffer, and the packed lines.

        `isa` is the instruction set of the packing code, which need not be the format's.
        """
        # A matrix that is broadcast over the batch is packed once, and gets a stride of 0.
        batch = self.tensor.distinct.shape[:-2]
        item_bytes = self.packed_bytes(self.count)
        strides = [item_bytes * math.prod(batch[axis + 1 :]) * (n != 1) for axis, n in enumerate(batch)]
        address = Address(Buffer(item_bytes * math.prod(batch)))
        packed = replace(self.tensor, address=address, strides=(*strides, self.pitch, 0))

        per_task = STAGED_LINES if self.is_left else 4 * STAGED_LINES
        walk = walk_words(merge_axes(axes_of(batch, [strides, self.tensor.strides[:-2], self.sketched.strides[:-2]])))
        job = Packing[Word](address, self.count, self.depth, per_task)
        step = Step(
            Pack(isa, self.is_left, bool(self.patches)),
            tasks=math.prod(batch) * ceil_div(self.count, per_task),
            cycles=minimum(per_task, self.count) * self.depth,
            record=(*job, *self.words(isa), *self.sketch_words(isa), *walk, *self.patch_words()),
            scratch=self.scratch_for_staging,
        )
        return step, replace(self, tensor=packed, is_packed=True, sketch=None, patches=None, terms=())

    def in_place_if_possible(self) -> Lines:
        """Marks the lines as packed if the micro-kernel can read them as they are.

        The lines must be rows of A, contiguous or windows (`patches`), that need no rounding and have no `terms` to
        add.
        """
        is_ready = self.is_left and not self.format.is_converted and (self.patches or self.tensor.has_contiguous_rows)
        return replace(self, is_packed=True) if is_ready and not self.terms else self

    def packed_if_constant(self) -> Lines:
        """Packs a constant at compile time, or finds it in the cache. Other lines are returned unchanged."""
        source = self.tensor
        if not source.is_constant:
            return self
        # The target may be a CPU whose code cannot run here, so the host's instructions write the target's format.
        step, lines = self.pack(host_isa())

        def pack() -> Array:
            data = aligned_bytes(lines.tensor.buffer.nbytes)
            Runner(encode([step], [lines.tensor.buffer]), threads=1).run([data])
            return data

        # A search returns to the same levels again and again, so it keeps the rounded copies, which are small.
        keep_bytes = lines.tensor.buffer.nbytes if self.format.is_converted else 0
        data = source.derived((self.format, self.is_left), pack, keep_bytes)
        return replace(lines, tensor=replace(lines.tensor, address=Address(Buffer(data.nbytes, data))))

    def _stager(self, isa: Isa) -> CpuKernel | None:
        """Returns the kernel that copies the source into row-major order, or None if none is needed."""
        if self.patches:
            # Patches that are read in place are staged only to be sketched.
            return StagePatches(isa, self.format.dtype)
        tensor = self.tensor if self.is_left else self.tensor.mT
        if self.is_packed or (tensor.has_contiguous_rows and not self.terms):
            return None
        kind = Sum if tensor.has_contiguous_rows else Transpose if tensor.mT.has_contiguous_rows else Gather
        return kind(isa, self.format.dtype, len(self.terms))
