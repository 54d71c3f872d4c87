"""Plans a product of vectors with a constant matrix that is quantised to a few bits.

Lowering calls it for a product whose precision *level* is a `LowBitLevel`. It packs the weights at compile time, and
returns the *steps* (kernel launches) that round the vectors, multiply, and optionally estimate the error.
"""

from __future__ import annotations

from motune.backends.cpu.gemm.plan import PlannedProduct
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.low_bit.dot import Unpacking
from motune.backends.cpu.low_bit.estimate import ErrorWeights, ExpectedError
from motune.backends.cpu.low_bit.kernels import BLOCKS_PER_GROUP, Indexed, MultiplyCodes, Prepare, Vectors, Weights
from motune.backends.cpu.low_bit.lookup import Lookup
from motune.backends.cpu.low_bit.method import Method
from motune.backends.cpu.low_bit.weights import pack
from motune.backends.cpu.monitor import Monitor
from motune.backends.cpu.schedule import CALL_NUMBER, Step
from motune.backends.cpu.tasks import Word
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.types import Array
from motune.levels import LowBitLevel

#: The multiplication algorithms, by the name that a level gives as its `kernel`.
METHODS: dict[str, type[Method]] = {method.name: method for method in (Lookup, Unpacking)}


def plan_low_bit(
    isa: Isa, level: LowBitLevel, site: str, y: Tensor, x: Tensor, lines: Tensor, monitor: Monitor | None
) -> PlannedProduct:
    """Plans `y = x @ lines.T`, where `lines` is the constant. `y` must be dense, and the rows of `x` contiguous.

    `site` names the product's place in the program, and seeds stochastic rounding. With a `monitor`, a last step
    reports the expected error to the run-time guard.
    """
    method, dtype, (rows, depth), count = METHODS[level.kernel](isa, level.bits), y.dtype, x.shape, y.shape[-1]
    packed = pack(method, level, site, lines)
    # A group is 128 weights along the summed axis, or two blocks of 64. A strip is the rows of `lines` that are
    # processed together, and a tile is the strips of one parallel task.
    _, tiles, groups, strips, _ = packed.codes.shape
    blocks = groups * BLOCKS_PER_GROUP
    # Temporaries for each block of `x`: its rounded form, and its scale and sum.
    prepared, terms = (Address(Buffer(rows * blocks * size)) for size in (method.prepared_bytes, 2 * dtype.itemsize))
    vectors = Vectors[Word](x.address, x.strides[0], rows, depth, blocks, prepared, terms)

    def indexed(versions: Array) -> Indexed[Word]:
        """Returns the arguments for an array of stored roundings, of which a call picks one by its number."""
        return Indexed(packed.address(versions), versions.strides[0], len(versions), CALL_NUMBER)

    # Dithers are the noise that stochastic rounding adds to `x`.
    dithers = () if packed.dithers is None else indexed(packed.dithers)
    # Grids are the weights' scales and offsets. If all groups share theirs, the stride between groups is 0.
    grids, (tile_stride, group_stride, *_) = packed.address(packed.grids), packed.grids.strides
    weights = Weights[Word](count, strips, grids, tile_stride, group_stride * (packed.grids.shape[1] > 1), y.address)
    cycles = strips * blocks * method.block_bytes // 8
    # A step has a kernel, a number of tasks, the estimated cycles of one task, and the kernel's arguments.
    steps = [
        Step(Prepare(isa, method, dtype, bool(dithers)), rows, 2 * depth, (*vectors, *dithers)),
        Step(MultiplyCodes(isa, method, dtype), tiles * rows, cycles, (*vectors, *weights, *indexed(packed.codes))),
    ]
    if monitor:
        error_weights = ErrorWeights[Word](
            packed.address(packed.by_place), packed.address(packed.by_block), y.address, y.size
        )
        steps.append(
            Step(ExpectedError(isa, dtype), 1, x.size + y.size, (*monitor.words(y.size), *vectors, *error_weights))
        )
    return PlannedProduct(steps, f"{method.name}-{strips * method.width}.{level.name}.{isa.name}.{method.instruction}")
