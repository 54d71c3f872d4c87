"""The `narrow` pass makes a float64 program compute and store its values in float32. Its signature stays.

Each float64 value has a form of its own, wide or narrow, and gets the other by a cast where something first needs
it. Wide are the inputs, the products that stay at fp64 and the calls into NumPy. So is whatever leads from the
inputs to one of those, or to a discrete result, without passing a product: an index computed from an argument is
as exact as it was.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from motune.cache import Cache
from motune.ir.analysis.constants import is_constant
from motune.ir.analysis.convergence import has_product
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

WIDE, NARROW = DTYPES["f64"], DTYPES["f32"]
_STEP_FUNCTIONS = {"rint", "floor", "ceil", "trunc", "floor_divide", "remainder"}


@register
@dataclass(frozen=True)
class Narrow(Pass):
    """Applies a plan's choice of float32 storage, if it has one."""

    name = "narrow"
    requires = ("apply-levels",)
    sees_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return "fp32" not in graph.plan.of_kind(STORAGE).values()

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.is_done(graph):
            return graph
        narrowing = _Narrowing(graph, context.cache)
        results = [narrowing.form(op, op.type.dtype) for op in graph.results]
        writes = [(target, narrowing.written(target, value)) for target, value in graph.writes]
        return replace(narrowing.builder.finish(results, writes).pruned(), plan=graph.plan.applied(STORAGE))


def narrowed(region: Graph, cache: Cache, wide: Container[int] = ()) -> Graph:
    """A region that takes and returns float32 in place of float64, but for the inputs with these numbers."""
    narrowing = _Narrowing(region, cache, [x for number, x in enumerate(region.inputs) if number not in wide])
    return narrowing.builder.finish([narrowing.form(op, NARROW) for op in region.results]).pruned()


class _Narrowing:
    def __init__(self, graph: Graph, cache: Cache, narrow_inputs: Collection[Op] = ()) -> None:
        self.builder, self.cache = Builder(graph.name), cache
        self.exact, self.rewritten = _exact_ops(graph, narrow_inputs), _rewritten_chains(graph)
        #: Each old op as it is computed now, and in the other of the two dtypes where something needed that.
        self.own = {op: op for op in graph.inputs}
        self.converted: dict[Op, Op] = {}
        for op in (op for op in narrow_inputs if op.type.dtype == WIDE):
            self.own[op] = Builder("").input(vars(op.operator)["name"], TensorType(NARROW, op.type.shape))
        self.builder.inputs = [*self.own.values()]
        for op in graph.ops:
            self.builder.location = op.location
            (self._add_control if isinstance(op.operator, Control) and op not in self.exact else self.add)(op)

    def _add_control(self, op: Op) -> None:
        """What it only reads stays wide if something in it needs that. The rest is cast once, outside."""
        control = op.operator
        assert isinstance(control, Control)
        exact = [_exact_ops(region, region.inputs[: control.carried]) for region in control.regions]
        pairs = zip(control.regions, exact, strict=True)
        wide = {number for region, ops in pairs for number, x in enumerate(region.inputs) if x in ops}
        regions = (in_region(region, lambda x: narrowed(x, self.cache, wide)) for region in control.regions)
        operands = [self.form(x, WIDE if number in wide else NARROW) for number, x in enumerate(op.operands, -1)]
        self.own[op] = self.builder.add(control.with_regions(regions), *operands)

    def add(self, op: Op) -> None:
        operator, dtype = op.operator, self._dtype(op)
        operands = [self.form(operand, dtype) for operand in op.operands]
        if isinstance(operator, Cast) and operator.dtype == WIDE:
            operator = Cast(dtype)
        elif isinstance(operator, Extract):
            operator = _moved(operator, op.operands[0], operands[0])
        is_needless = isinstance(operator, Cast) and operator.dtype == operands[0].type.dtype
        self.own[op] = operands[0] if is_needless else self.builder.add(operator, *operands)

    def _dtype(self, op: Op) -> DType:
        """The dtype in which an op takes its float64 operands."""
        if op in self.exact or _needs_wide(op):
            return WIDE
        # What only moves a few elements leaves the rest of the array as it is.
        if isinstance(op.operator, View | Take | Overwrite) and op not in self.rewritten:
            source = op.operands[0]
            is_looked_up = isinstance(op.operator, Take) and is_constant(source)
            return NARROW if is_looked_up or self.own[source].type.dtype == NARROW else WIDE
        return NARROW

    def form(self, op: Op, dtype: DType) -> Op:
        """A float64 value in this dtype, and any other as it is."""
        own = self.own[op]
        if op.type.dtype != WIDE or own.type.dtype == dtype:
            return own
        if op not in self.converted:
            self.converted[op] = self._convert(op, dtype)
        return self.converted[op]

    def _convert(self, op: Op, dtype: DType) -> Op:
        if isinstance(op.operator, Constant):
            return self.builder.add(self.cache.get(("narrow", op.operator), partial(_narrow_constant, op.operator)))
        # A view of a whole array shares its cast, and so stays a view of the same operand, as in `a @ a.T`.
        is_view = isinstance(op.operator, View) and not isinstance(op.operator, Extract | Part)
        if is_view and (not isinstance(op.operator, Slice) or is_constant(op)):
            return self.builder.add(op.operator, self.form(op.operands[0], dtype))
        return self.builder.add(Cast(dtype), self.own[op])

    def written(self, target: Op, value: Op) -> Op:
        """What a mutated argument ends up as. An element that the program did not change keeps all its bits."""
        add, new = self.builder.add, self.own[value]
        if new.type.dtype == target.type.dtype:
            return new
        is_unchanged = add(Elementwise("equal"), new, add(Cast(NARROW), target))
        merged = add(Select(), is_unchanged, target, add(Cast(WIDE), new))
        return add(Update((0,) * target.type.rank, (1,) * target.type.rank), target, merged)


def _needs_wide(op: Op) -> bool:
    if is_float_product(op):
        return not level_of(op).accepts(native_level(NARROW), has_constant_matrix=True)
    return isinstance(op.operator, HostCall | Complex)


def _is_discrete(op: Op) -> bool:
    """Whether the last bit of a float operand can change the result by a whole step."""
    if isinstance(op.operator, Elementwise) and op.operator.function in _STEP_FUNCTIONS:
        return True
    return isinstance(op.operator, Pointwise) and op.type.dtype.kind != "f"


def _exact_ops(graph: Graph, inexact: Iterable[Op]) -> set[Op]:
    """The ops that come before any product, and lead to something that is discrete or wide."""
    tuned = set(inexact)
    for op in graph.ops:
        if has_product(op) or not tuned.isdisjoint(op.operands):
            tuned.add(op)
    exact = {op for op in graph.ops if op not in tuned and (_is_discrete(op) or op.regions)}
    for op in reversed(graph.ops):
        if op in exact or _needs_wide(op):
            exact.update(operand for operand in op.operands if operand not in tuned)
    return exact


def _rewritten_chains(graph: Graph) -> set[Op]:
    """The overwrites whose chain writes at least as much as its array holds, which repays a cast of all of it."""
    roots: dict[Op, Op] = {}
    volumes: Counter[Op] = Counter()
    for op in graph.ops:
        if isinstance(op.operator, Overwrite):
            roots[op] = roots.get(op.operands[0], op)
            volumes[roots[op]] += op.operands[-1].type.size
    return {op for op, root in roots.items() if current(volumes[root]) >= current(op.type.size)}


def _moved(extract: Extract, old: Op, new: Op) -> Extract:
    """The `extract` of the same result from an op whose results may now be narrower, and so lie elsewhere."""
    if not isinstance(old.operator, Bundled) or isinstance(old.operator, HostCall):
        return extract
    assert isinstance(new.operator, Bundled)
    before, after = (x.extracts(*(y.type for y in op.operands)) for x, op in ((old.operator, old), (new.operator, new)))
    return after[before.index(extract)]


@np.errstate(all="ignore")
def _narrow_constant(constant: Constant) -> Constant:
    return replace(constant, value=np.broadcast_to(unbroadcast(constant.value).astype(NARROW), constant.value.shape))
