"""The `narrow` pass makes a float64 program compute and store its values in float32, if tuning chose that.

The graph's inputs and outputs keep their types. Each float64 value is computed either *wide* (float64) or *narrow*
(float32), and is cast to the other dtype where an op first needs it so. The inputs, the matrix products that stay at
fp64 and the calls into NumPy are wide.

The *exact* ops are wide too. They depend on no matrix product, and lead to an fp64 product, a call into NumPy or a
discrete result, such as a comparison. An index computed from an argument is therefore unchanged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from motune.cache import Cache
from motune.ir.analysis.constants import is_constant
from motune.ir.analysis.convergence import inexact_ops
from motune.ir.analysis.sites import is_float_product, level_of
from motune.ir.arrays import unbroadcast
from motune.ir.control import Control, in_region
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import (
    Bundled,
    Cast,
    Complex,
    Constant,
    Elementwise,
    Extract,
    HostCall,
    Overwrite,
    Part,
    Pointwise,
    Select,
    Slice,
    Take,
    Update,
    View,
)
from motune.ir.plan import STORAGE
from motune.ir.sizes import current
from motune.ir.types import DTYPES, DType, TensorType
from motune.levels import native_level
from motune.passes.manager import Context, Pass, register

F64, F32 = DTYPES["f64"], DTYPES["f32"]
#: The functions with a float result that jumps.
_STEP_FUNCTIONS = {"rint", "floor", "ceil", "trunc", "floor_divide", "remainder"}


@register
@dataclass(frozen=True)
class Narrow(Pass):
    """Rewrites the graph to float32 storage if its plan, the record of tuning's choices, asks for that."""

    name = "narrow"
    requires = ("apply-levels",)
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return "fp32" not in graph.plan.of_kind(STORAGE).values()

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.is_done(graph):
            return graph
        narrowing = _Narrowing(graph, context.cache)
        results = [narrowing.in_dtype(op, op.type.dtype) for op in graph.results]
        writes = [(target, narrowing.written_back(target, value)) for target, value in graph.writes]
        return replace(narrowing.builder.finish(results, writes).pruned(), plan=graph.plan.applied(STORAGE))


def narrowed(region: Graph, cache: Cache, wide: Container[int] = ()) -> Graph:
    """Returns a region that takes and returns float32 in place of float64, except for the inputs numbered in `wide`."""
    narrowing = _Narrowing(region, cache, [x for number, x in enumerate(region.inputs) if number not in wide])
    return narrowing.builder.finish([narrowing.in_dtype(op, F32) for op in region.results]).pruned()


class _Narrowing:
    """Rebuilds a graph's ops in float32, in `self.builder`, as it is constructed. The caller then adds the outputs.

    `narrow_inputs` are the inputs that become float32 themselves, such as the inputs of a loop's body.
    """

    def __init__(self, graph: Graph, cache: Cache, narrow_inputs: Collection[Op] = ()) -> None:
        self.builder, self.cache = Builder(graph.name), cache
        self.exact, self.rewritten = _exact_ops(graph, narrow_inputs), _rewritten_chains(graph)
        #: `primary` maps each old op to the new op that computes it. `converted` maps an old op to its value in the
        #: other of the two dtypes, if some user needed that dtype.
        self.primary = {op: op for op in graph.inputs}
        self.converted: dict[Op, Op] = {}
        for op in (op for op in narrow_inputs if op.type.dtype == F64):
            self.primary[op] = Builder("").input(vars(op.operator)["name"], TensorType(F32, op.type.shape))
        self.builder.inputs = [*self.primary.values()]
        for op in graph.ops:
            self.builder.location = op.location
            (self._add_control if isinstance(op.operator, Control) and op not in self.exact else self.add)(op)

    def _add_control(self, op: Op) -> None:
        """Adds a loop or a branch with narrowed regions.

        An operand that is not loop-carried stays wide if an exact op in a region reads it. The other operands are cast
        to float32 once, outside the regions.
        """
        control = op.operator
        assert isinstance(control, Control)
        exact = [_exact_ops(region, region.inputs[: control.carried]) for region in control.regions]
        pairs = zip(control.regions, exact, strict=True)
        wide = {number for region, ops in pairs for number, x in enumerate(region.inputs) if x in ops}
        regions = (in_region(region, lambda x: narrowed(x, self.cache, wide)) for region in control.regions)
        # The first operand is the condition or trip count, so counting from -1 gives the regions' input numbers.
        operands = [self.in_dtype(x, F64 if number in wide else F32) for number, x in enumerate(op.operands, -1)]
        self.primary[op] = self.builder.add(control.with_regions(regions), *operands)

    def add(self, op: Op) -> None:
        """Adds the new form of an op, with its float64 operands in the dtype that `_dtype` picks."""
        operator, dtype = op.operator, self._dtype(op)
        operands = [self.in_dtype(operand, dtype) for operand in op.operands]
        if isinstance(operator, Cast) and operator.dtype == F64:
            operator = Cast(dtype)
        elif isinstance(operator, Extract):
            operator = _remapped_extract(operator, op.operands[0], operands[0])
        is_needless = isinstance(operator, Cast) and operator.dtype == operands[0].type.dtype
        self.primary[op] = operands[0] if is_needless else self.builder.add(operator, *operands)

    def _dtype(self, op: Op) -> DType:
        """Returns the dtype in which an op takes its float64 operands."""
        if op in self.exact or _needs_wide(op):
            return F64
        # An op that only moves a few elements follows its source's dtype, which saves a cast of the whole array. A
        # lookup in a constant table is narrow, since the table is cast at compile time.
        if isinstance(op.operator, View | Take | Overwrite) and op not in self.rewritten:
            source = op.operands[0]
            is_looked_up = isinstance(op.operator, Take) and is_constant(source)
            return F32 if is_looked_up or self.primary[source].type.dtype == F32 else F64
        return F32

    def in_dtype(self, op: Op, dtype: DType) -> Op:
        """Returns an old op's new value: in this dtype if the old op was float64, and otherwise unchanged in type."""
        primary = self.primary[op]
        if op.type.dtype != F64 or primary.type.dtype == dtype:
            return primary
        if op not in self.converted:
            self.converted[op] = self._convert(op, dtype)
        return self.converted[op]

    def _convert(self, op: Op, dtype: DType) -> Op:
        """Adds an op's value in its other dtype. A constant is converted at compile time."""
        if isinstance(op.operator, Constant):
            return self.builder.add(self.cache.get(("narrow", op.operator), partial(_narrow_constant, op.operator)))
        # A view of a whole array is rebuilt on that array's cast. So in `a @ a.T`, both operands share one cast.
        is_view = isinstance(op.operator, View) and not isinstance(op.operator, Extract | Part)
        if is_view and (not isinstance(op.operator, Slice) or is_constant(op)):
            return self.builder.add(op.operator, self.in_dtype(op.operands[0], dtype))
        return self.builder.add(Cast(dtype), self.primary[op])

    def written_back(self, target: Op, value: Op) -> Op:
        """Returns the final value of a mutated argument. An element that the program did not change keeps its bits."""
        add, new = self.builder.add, self.primary[value]
        if new.type.dtype == target.type.dtype:
            return new
        is_unchanged = add(Elementwise("equal"), new, add(Cast(F32), target))
        merged = add(Select(), is_unchanged, target, add(Cast(F64), new))
        # This update covers the whole array: it starts at 0 with step 1 on every axis.
        return add(Update((0,) * target.type.rank, (1,) * target.type.rank), target, merged)


def _needs_wide(op: Op) -> bool:
    """Returns whether an op must take float64: a product at fp64, a call into NumPy, or a complex value's assembly."""
    if is_float_product(op):
        # A precision level that a float32 product cannot run at is more accurate than float32.
        return not level_of(op).accepts(native_level(F32), has_constant_matrix=True)
    return isinstance(op.operator, HostCall | Complex)


def _is_discrete(op: Op) -> bool:
    """Returns whether the last bit of a float operand can make the result jump, as in a rounding or a comparison."""
    if isinstance(op.operator, Elementwise) and op.operator.function in _STEP_FUNCTIONS:
        return True
    return isinstance(op.operator, Pointwise) and op.type.dtype.kind != "f"


def _exact_ops(graph: Graph, inexact: Iterable[Op]) -> set[Op]:
    """Returns the ops that stay in float64 because they lead to a discrete result, control flow or a wide op.

    Ops that depend on a product, or on one of the `inexact` inputs, are approximate anyway and are left out.
    """
    approximate = inexact_ops(graph, inexact)
    exact = {op for op in graph.ops if op not in approximate and (_is_discrete(op) or op.regions)}
    for op in reversed(graph.ops):
        if op in exact or _needs_wide(op):
            exact.update(operand for operand in op.operands if operand not in approximate)
    return exact


def _rewritten_chains(graph: Graph) -> set[Op]:
    """Returns the overwrites that are worth casting their whole array to float32.

    Successive overwrites of one array, such as `x[i] = y` for many `i`, form a chain. The cast pays if the chain writes
    at least as many elements as the array holds.
    """
    roots: dict[Op, Op] = {}
    volumes: Counter[Op] = Counter()
    for op in graph.ops:
        if isinstance(op.operator, Overwrite):
            roots[op] = roots.get(op.operands[0], op)
            volumes[roots[op]] += op.operands[-1].type.size
    return {op for op, root in roots.items() if current(volumes[root]) >= current(op.type.size)}


def _remapped_extract(extract: Extract, old: Op, new: Op) -> Extract:
    """Returns the `extract` that takes the same result from `new`, the narrowed form of the multi-result op `old`.

    An `extract` holds a dtype and a byte offset, which both change when the results become float32.
    """
    if not isinstance(old.operator, Bundled) or isinstance(old.operator, HostCall):
        return extract
    assert isinstance(new.operator, Bundled)
    before, after = (x.extracts(*(y.type for y in op.operands)) for x, op in ((old.operator, old), (new.operator, new)))
    return after[before.index(extract)]


@np.errstate(all="ignore")
def _narrow_constant(constant: Constant) -> Constant:
    return replace(constant, value=np.broadcast_to(unbroadcast(constant.value).astype(F32), constant.value.shape))
