"""Lowers a matrix product for the CPU: picks its family of kernels, allocates its result, and adds its error check.

`lowering.py` calls it for each product, and it emits *steps* (kernel launches) through `gemm/` and `low_bit/`. A
product's *level* is the precision at which it runs. Its *epilogue* is the work fused into its stores: a scalar factor,
an addend or an elementwise formula. The *guard* is the run-time accuracy check. A guarded product has a `Monitor`,
which adds the measured error to per-call sums (*cells*) and compares the error with the product's *limits*. A product
that exceeds its limits either stops the call or is redone at full precision.

A `ProductWork` is the product with all that is fused into it: `addend ± factor · (a @ b)`, or the formula `then`. A
`Format` is the layout into which a level's operands are rounded and packed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.cpu.gemm import plan as gemm
from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.patches import Patches
from motune.backends.cpu.gemm.plan import Epilogue, PlannedProduct, Sharing, plan_product
from motune.backends.cpu.gemm.strassen import plan_strassen
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import plan_copy
from motune.backends.cpu.low_bit.plan import plan_low_bit
from motune.backends.cpu.monitor import Monitor
from motune.backends.cpu.schedule import STOP_FLAG, Step
from motune.backends.placement import Placement
from motune.backends.tensors import Address, Tensor
from motune.backends.work import Formula, ProductWork
from motune.backends.writer import Writer
from motune.errors import TargetError
from motune.ir.analysis.sites import level_of
from motune.ir.graph import Op
from motune.ir.ops import Cast, Elementwise, MatMul
from motune.ir.ops.integers import I32
from motune.ir.readings import Readings, Squares
from motune.ir.sizes import is_symbolic, typical
from motune.ir.types import Shape, TensorType
from motune.levels import LEVELS, BlockedLevel, LowBitLevel, native_level

_ADD, _SUBTRACT, _MULTIPLY, _NEGATIVE = map(Elementwise, ("add", "subtract", "multiply", "negative"))
#: `redirect` cuts a product into a batch only if each matrix has at least this many rows, so that few of the
#: micro-kernel's tiles are partly empty.
MIN_REDIRECTED_ROWS = 24
#: The most bytes of operands that may stay in a core's L2 cache from one run of a graph or loop body to the next.
RESIDENT_BYTES = 2 << 20


@dataclass(frozen=True)
class _Redirectable:
    """A product with a constant B, with all that `redirect` needs to plan it again for another destination."""

    op: Op
    format: Format
    result: Tensor
    a: Tensor
    b: Tensor
    epilogue: Epilogue
    steps: list[Step]


def _as_matrices(a: Tensor, shape: Shape, c: Tensor) -> Tensor | Patches | None:
    """Returns A reshaped to `shape`, as a view or as a convolution's windows, or None if that takes a copy."""
    if a.shape == shape:
        return a
    # The kernels can read windows (`Patches`) only if the result `c` has contiguous rows and several columns.
    return a.reshaped(shape) or (Patches.of(a, shape) if c.has_contiguous_rows and c.shape[-1] != 1 else None)


class Products:
    """Lowers the matrix products of one graph."""

    def __init__(
        self,
        isa: Isa,
        out: Writer[Step],
        places: Placement,
        products: Sequence[ProductWork],
        orders: Mapping[Op, Sequence[int] | None],
        limited: list[Op],
    ) -> None:
        """Takes all the graph's products, to find the left operands that several share and can pack once.

        `places` has each value's tensor. `orders` has the values whose order of axes in memory is already decided, with
        None for C order. Each product that has limits is appended to `limited`, and a call reports it by its position
        there, counted from 1.
        """
        self.out, self.isa, self.places = out, isa, places
        self.orders, self.limited = orders, limited
        #: For each value that is A in several products, a cache of its packed forms.
        self.packers = {a: Sharing() for a, uses in Counter(work.a for work in products).items() if uses > 1}
        operands = {x for work in products for x in (work.a, work.b)}
        self._is_resident = sum(typical(x.type.nbytes) for x in operands) <= RESIDENT_BYTES
        #: The most recent product that `redirect` could plan again.
        self._latest: _Redirectable | None = None

    def lower(self, op: Op, work: ProductWork, result: Tensor | None) -> Tensor:
        """Emits a float product's steps, and returns its tensor. `result` is memory that it may be computed into."""
        families: dict[str, Callable[..., Tensor]] = {
            "blocked": self._blocked,
            "strassen": self._strassen,
            "low-bit": self._low_bit,
        }
        if (level := level_of(work.product)).family not in families:
            raise TargetError(f"{op.location or 'a product'}: only the target cuda has the level {level.name}")
        return families[level.family](op, work, level, result)

    def _blocked(self, op: Op, work: ProductWork, level: BlockedLevel, result: Tensor | None) -> Tensor:
        """Lowers a product at an ordinary level, whose operands are packed and rounded in blocks."""
        source, b, owner = self.places[work.a], self.places[work.b], work.product
        format = Format(self.isa, level, op.type.dtype)
        addend = work.addend and self.places[work.addend]
        # `source` has another shape than `work.a_shape` only if it is a convolution's windows, yet to be reshaped.
        if addend and source.shape == work.a_shape and gemm.is_symmetric(format, source, b):
            # A symmetric product computes one triangle and mirrors it, which would overwrite half of the addend.
            return self._added_afterwards(op, work, addend, result)
        result = result or self._result(op, format, source)
        a = _as_matrices(source, work.a_shape, result) or self.out.copy(op, source).reshaped(work.a_shape)
        assert a
        if addend:
            self.out.move(op, result, addend)
        monitor, epilogue, redo = self._guard(work, format, result, a, self._epilogue(work, result))
        shared = self.packers.get(work.a)
        planned = plan_product(format, result, a, b, epilogue, shared, monitor, is_resident=self._is_resident)
        self._emit(owner, planned, redo)
        # Remember the product for `redirect`, if it is unguarded, has no addend, and shares no packed A.
        if b.is_constant and len(b.shape) == 2 and not (monitor or addend or work.a in self.packers):
            self._latest = _Redirectable(
                owner, format, result, source if isinstance(a, Patches) else a, b, epilogue, planned.steps
            )
        return result

    def _strassen(self, op: Op, work: ProductWork, level: BlockedLevel, result: Tensor | None) -> Tensor:
        """Lowers a product at a level that uses Strassen's algorithm."""
        if work.addend:
            # The error check reads the finished product, which must not have the addend mixed in.
            return self._added_afterwards(op, work, self.places[work.addend], result)
        a, b, format = self.places[work.a], self.places[work.b], Format(self.isa, level, op.type.dtype)
        result = result or self._result(op, format, a)
        monitor, epilogue, redo = self._guard(work, format, result, a, self._epilogue(work, result))
        self._emit(work.product, plan_strassen(format, result, a, b, epilogue, monitor), redo)
        return result

    def _added_afterwards(self, op: Op, work: ProductWork, addend: Tensor, result: Tensor | None) -> Tensor:
        """Lowers the product alone, and then adds it to the addend, or subtracts it, in a separate loop."""
        term = self.lower(op, ProductWork(work.product, work.a, work.b, work.factor), None)
        self.out.loop(op, Formula.of(_SUBTRACT if work.is_subtracted else _ADD, 2), result or term, [addend, term])
        return result or term

    def _result(self, op: Op, format: Format, a: Tensor) -> Tensor:
        """Allocates a product's result, with the order of axes in `orders`, or else the fastest order."""
        is_settled = op in self.orders
        return Tensor.allocate(op.type, self.orders[op]) if is_settled else gemm.preferred_result(format, op.type, a)

    def _epilogue(self, work: ProductWork, result: Tensor) -> Epilogue:
        """Returns the work to fuse into the product's stores. In a formula, `result` stands for the product."""
        epilogue = Epilogue(self._factor(work), adds=work.addend is not None)
        if not work.then:
            return epilogue
        operands = (result if x is work.product else self.places[x].broadcast(result.shape) for x in work.then.operands)
        return replace(epilogue, formula=work.then.formula, operands=tuple(operands))

    def redirect(self, value: Tensor, place: Tensor) -> bool:
        """Makes the product that has just computed `value` write to `place` instead. Returns whether it could.

        That saves a copy. The rows of `place` need not be evenly spaced, as inside a padded image, and the product then
        becomes a batch.
        """
        latest, lowered = self._latest, self.out.lowered
        if not latest or lowered.steps[-1] is not latest.steps[-1] or is_symbolic(value, place, latest.a):
            return False
        old, shape = latest.result, place.shape
        # `value` must be the product's whole result, perhaps reshaped, and `place` must have the same columns.
        is_whole = old.is_dense and value.is_dense and (old.address, old.size) == (value.address, value.size)
        has_rows = len(shape) > 1 and shape[-2] >= MIN_REDIRECTED_ROWS and shape[-1] == old.shape[-1] > 1
        if not (
            is_whole and has_rows and place.has_contiguous_rows and (value.shape, old.dtype) == (shape, place.dtype)
        ):
            return False
        a = _as_matrices(latest.a, (*shape[:-1], latest.b.shape[0]), place)
        # The epilogue's operands must take the new shape too, without a copy.
        views = {x: y for x in latest.epilogue.operands if (y := place if x is old else x.reshaped(shape))}
        if not a or views.keys() != {*latest.epilogue.operands}:
            return False
        del lowered.steps[-len(latest.steps) :], lowered.owners[-len(latest.steps) :]
        self._emit(
            latest.op, plan_product(latest.format, place, a, latest.b, latest.epilogue.on(views.__getitem__)), []
        )
        return True

    def integer(self, op: Op) -> Tensor:
        """Lowers an `IntegerMatMul`. Operands are widened to int32, since the packing kernels read that type."""
        level = LEVELS[op.operands[0].type.dtype.name]
        a, b = (self._widened(op, self.places[operand]) for operand in op.operands)
        result = Tensor.allocate(op.type, self.orders.get(op))
        if a.size and b.size:
            self._emit(op, plan_product(Format(self.isa, level, I32), result, a, b, Epilogue()), [])
        else:
            self.out.move(op, result, Tensor.constant(np.zeros((), I32)))
        return result

    def _widened(self, op: Op, x: Tensor) -> Tensor:
        """Returns `x` as int32. A constant is converted at compile time."""
        if x.buffer.data is not None:
            return Tensor.constant(
                x.array().astype(I32), (x.buffer.origin, x.address.offset, x.strides), x.buffer.cache
            )
        wide = Tensor.allocate(TensorType(I32, x.shape), x.order if 0 not in x.strides else None)
        self.out.loop(op, Formula.of(Cast(I32)), wide, [x])
        return wide

    def _low_bit(self, op: Op, work: ProductWork, level: LowBitLevel, result: Tensor | None) -> Tensor:
        """Lowers a product whose constant operand is quantised to a few bits. If that is A, it is done transposed."""
        a, b = self.places[work.a], self.places[work.b]
        assert isinstance(op.operator, MatMul)
        # The kernels compute `y = x @ lines.T`, where `lines` is the constant, with one row for each output.
        if op.operator.weights == "b":
            y = result = Tensor.allocate(op.type)
            x, lines = a, b.mT
        else:
            result = Tensor.allocate(op.type, [*range(op.type.rank - 2), -1, -2])
            y, x, lines = result.mT, b.mT, a
        # The format is used only for a retry, which runs at full precision.
        monitor, _, redo = self._guard(work, Format(self.isa, native_level(y.dtype), y.dtype), result, a, Epilogue())
        matrices = self._rows(op, y), self._rows(op, x), lines.reshaped(lines.shape[-2:]) or lines
        self._emit(op, plan_low_bit(self.isa, level, op.operator.site, *matrices, monitor), redo)
        return result

    def _rows(self, op: Op, x: Tensor) -> Tensor:
        """Returns `x` as one matrix with contiguous rows, copying it if need be."""
        matrix = x.reshaped((x.size // x.shape[-1], x.shape[-1]))
        return matrix if matrix and matrix.has_contiguous_rows else self._rows(op, self.out.copy(op, x))

    def _emit(self, op: Op, planned: PlannedProduct, redo: list[Step]) -> None:
        self.out.emit(op, [*planned.steps, *redo])
        self.out.lowered.kernels[op] = planned.kernel

    def _guard(
        self, work: ProductWork, format: Format, result: Tensor, a: Tensor | Patches, epilogue: Epilogue
    ) -> tuple[Monitor | None, Epilogue, list[Step]]:
        """Returns the product's monitor (or None), the epilogue to use with it, and any steps that redo the product."""
        product = work.product.operator
        assert isinstance(product, MatMul)
        # `cell` is the first of the cells that the product adds to, or −1 for none.
        if not product.limits and product.cell < 0:
            return None, epilogue, []
        cells = Squares.from_cell(product.cell) if product.cell >= 0 else None
        monitor = Monitor(cells, self.places[work.factor].address if work.factor else None)
        if not product.limits:
            return monitor, epilogue, []
        self.limited.append(work.product)
        monitor = replace(monitor, limits=Readings(*product.limits), alarm=STOP_FLAG, number=len(self.limited))
        # Without `redo`, an exceeded limit sets the stop flag and so ends the call.
        if not product.redo:
            return monitor, epilogue, []
        alarm, epilogue, redo = self._redo(work, format, result, a, epilogue)
        return replace(monitor, alarm=alarm), epilogue, redo

    def _redo(
        self, work: ProductWork, format: Format, result: Tensor, a: Tensor | Patches, epilogue: Epilogue
    ) -> tuple[Address, Epilogue, list[Step]]:
        """Plans a retry at full precision, for when the product exceeds its limits.

        Returns the address of a cleared flag for the monitor to set, the epilogue for the first try, and the steps that
        run only if the flag is set.
        """
        b, addend = self.places[work.b], work.addend and self.places[work.addend]
        alarm = self.out.copy(work.product, Tensor.constant(np.zeros((), np.int64))).address
        first_try, restore = epilogue, []
        if addend and addend.is_same_view(result) and format.level.rotation == 1:
            # To retry `C += A @ B`, the approximate product is subtracted again, so the old C needs no copy. Rounding
            # at most doubles a value, so adding and subtracting it loses about as much as a product at full precision
            # does. A level that mixes its operands' values by a Hadamard rotation has no such bound.
            first_try = replace(epilogue, is_reversible=True)
            factor = self._factor(replace(work, is_subtracted=not work.is_subtracted))
            restore = plan_product(format, result, a, b, replace(first_try, factor=factor)).steps
        elif addend:
            restore = plan_copy(self.isa, result, self.out.copy_if_overlapping(work.product, addend, result))
        # The retry is rare, so `packs_ahead=False` avoids keeping a second packed copy of a constant operand.
        exact = replace(format, level=native_level(format.dtype))
        steps = [*restore, *plan_product(exact, result, a, b, epilogue, packs_ahead=False).steps]
        return alarm, first_try, [replace(step, condition=alarm) for step in steps]

    def _factor(self, work: ProductWork) -> Address | None:
        """Returns the address of the product's scalar factor, negated for a subtraction, or None if it is 1."""
        if not work.factor:
            return Tensor.constant(np.array(-1, work.product.type.dtype)).address if work.is_subtracted else None
        factor = self.places[work.factor]
        if not work.is_subtracted:
            return factor.address
        negated = Tensor.allocate(factor.type)
        self.out.loop(work.product, Formula.of(_NEGATIVE), negated, [factor])
        return negated.address
