"""The `stage-loops` pass rewrites each loop that tests for convergence, so that it still ends at lower precision.

Lower precision can put a stopping test out of reach. So the loop watches the value that it tests, and runs in *stages*,
each a copy of its body at one level. Where that value stalls, it goes on with the next stage, and the last is at full
precision. If it stalls even there, the guard fires. A plan's *schedule* names the levels of the first stages.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from motune.guard.sizes import even_sample
from motune.ir.analysis.convergence import deciding_ops, has_product, with_progress
from motune.ir.analysis.reach import reach
from motune.ir.analysis.sites import is_float_product, level_of, update_products, with_level
from motune.ir.builder import GraphBuilder, Value, where
from motune.ir.control import (
    CAPPED,
    CONVERGING,
    If,
    Loop,
    While,
    add_if,
    in_region,
    inline,
    map_regions,
    new_region,
    replace_controls,
    trimmed,
)
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import GUARD, Cast, Check, Constant, Converged, Elementwise, Input, Result, Select, SizeValue
from motune.ir.plan import SCHEDULE, Plan
from motune.ir.sizes import within
from motune.ir.types import BOOL, DTYPES
from motune.levels import level_named, native_level
from motune.passes.manager import Context, Pass, register

_FLOAT = DTYPES["f64"]
#: By the kind of stage: it has stalled after so many tests with no progress, plus this share of all the tests so far.
_STALL_LIMITS = {"schedule": (1, 0.0), "plan": (8, 0.25), "last": (64, 0.5)}
#: Once the tested value has fallen this far, a pause longer than any before it is likely to be the level's own noise.
_NEAR_FLOOR = 1e-3
#: A test counts as progress if it is lower than the best by this share. One that repeats the last counts as a fraction
#: of a test without, and one that is no number as several.
_PROGRESS, _REPEAT, _NOT_FINITE = 1e-6, 1 / 16, 16
#: A `while` that has no measure of progress gets this many turns.
MOST_TURNS = 10_000
#: The entries of a result from which its steps are measured.
_SAMPLED = 4096


@register
@dataclass(frozen=True)
class StageLoops(Pass):
    """Sets `watch` on each loop whose end a plan can change. A graph with no plan stays as it is."""

    name = "stage-loops"
    requires = "apply-levels", "narrow"
    sees_sizes = True

    def is_done(self, graph: Graph) -> bool:
        loops = [op.operator for op in graph.walk() if isinstance(op.operator, Loop)]
        return not (graph.plan.choices and loops) or any(loop.watch for loop in loops)

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.is_done(graph):
            return graph
        return replace(trimmed(_staged(graph, graph.plan, is_region=False)), plan=graph.plan.applied(SCHEDULE))


def _staged(graph: Graph, plan: Plan, is_region: bool) -> Graph:
    graph = map_regions(graph, lambda region: _staged(region, plan, is_region=True))
    inexact = set(graph.inputs if is_region or plan.is_narrowed else ())
    for op in graph.ops:
        inexact |= {op} if has_product(op) or not inexact.isdisjoint(op.operands) else set()

    def stage(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Sequence[Op] | None:
        if not isinstance(loop := op.operator, Loop):
            return None
        deciding = deciding_ops(loop)
        given = (x for x, input in zip(op.operands[1:], loop.body.inputs, strict=True) if input in deciding)
        if not any(map(has_product, deciding)) and not any(x in inexact and x.type.dtype.kind == "f" for x in given):
            return None
        outer = GraphBuilder("")
        outer.ops, outer.location = builder.ops, builder.location
        body = in_region(loop.body, lambda x: with_progress(x) or x)
        if len(body.results) > len(loop.body.results):
            return _Staging(loop, body, plan).add(outer, operands)
        return _capped(outer, loop, operands) if isinstance(loop, While) else None

    return replace_controls(graph, stage)


def _capped(builder: GraphBuilder, loop: While, operands: Sequence[Op]) -> list[Op]:
    """Adds a `while` that has no measure of progress, with a counter that stops it after `MOST_TURNS`."""
    head, *given = operands
    given.insert(0, builder.scalar(0, DTYPES["i64"]))
    inner = new_region(given, builder.location)
    turns, (goes_on, *carried) = Value(inner, inner.inputs[0]) + 1, inline(inner, loop.body, inner.inputs[1:])
    body = inner.finish([(Value(inner, goes_on) & (turns < MOST_TURNS)).op, turns.op, *carried])
    taken, *results = builder.add_results(While(loop.carried + 1, body, loop.key, CAPPED), head, *given)
    _add_guard_check(Value(builder, taken) < MOST_TURNS, f"this loop has not ended after {MOST_TURNS:,} turns")
    return results


def _add_guard_check(is_fine: Value, cause: str) -> None:
    is_fine.then(Check(GUARD, f"{is_fine.builder.location or 'a loop'}: {cause}, at the plan's precision"))


class _Watch(NamedTuple):
    """What a staged loop carries beside its own values, all as float64. An *excess* is over the tolerance."""

    stage: Value
    turns: Value
    tests: Value
    #: How many tests have brought no progress since the last that did.
    idle: Value
    #: The longest run of such tests that progress has ended.
    longest_idle: Value
    #: The greatest excess, the least since then, the least in magnitude, and the last two.
    peak: Value
    best: Value
    nearest: Value
    previous: Value
    latest: Value
    tolerance: Value
    #: 1 once the loop has ended by itself.
    has_ended: Value


class _Staging:
    """Builds the staged form of one loop."""

    def __init__(self, loop: Loop, body: Graph, plan: Plan) -> None:
        """`body` has the results of `with_progress`."""
        self._loop, self._body, self._is_guarded = loop, body, plan.guard is not None
        schedule = plan.of_kind(SCHEDULE).get(loop.key)
        with within(body.sizes):
            is_lowered = any(level_of(x) != native_level(x.type.dtype) for x in body.walk() if is_float_product(x))
            # As a loop converges, its products' sizes and errors change too much for any limits.
            first = [("plan", update_products(body, lambda _, product: replace(product, limits=())))] * is_lowered
            if schedule:
                first = [("schedule", with_level(body, level_named(name))) for name in schedule.split(",")]
            #: Each stage's kind and body.
            self._stages = [*first, ("last", with_level(body, None))]

    def add(self, builder: GraphBuilder, operands: Sequence[Op]) -> list[Op]:
        loop, (head, *given) = self._loop, operands
        start = [builder.scalar(float("inf") if name == "nearest" else 0, _FLOAT) for name in _Watch._fields]
        start += [builder.scalar(0, _FLOAT)] * loop.carried
        with within(self._body.sizes) as scope:
            body = replace(self._turn(new_region([*start, *given], builder.location), len(start)), sizes=scope.sizes)
        staged = replace(loop, carried=len(start) + loop.carried, body=body, watch=CONVERGING)
        results = [Value(builder, op) for op in builder.add_results(staged, head, *start, *given)]
        watch, steps = _Watch(*results[: len(_Watch._fields)]), results[len(_Watch._fields) : len(start)]

        # A loop may also run out of turns, if it is well on its way at the plan's own levels.
        is_steady = (watch.stage < float(self._stages[0][0] != "schedule")) & (watch.best * 2 < watch.peak)
        has_converged = ((watch.has_ended > 0) | is_steady) & watch.latest.is_finite
        _add_guard_check(has_converged | (watch.turns < 1), "this loop does not converge")
        pairs = enumerate(zip(results[len(start) :], steps, strict=True))
        return [self._result(number, x, step, watch).op for number, (x, step) in pairs]

    def _turn(self, b: GraphBuilder, count: int) -> Graph:
        """The new body. Its first `count` inputs are the `_Watch`, and the latest change of each carried value."""
        figures, inputs, carried = [Value(b, op) for op in b.inputs[:count]], b.inputs[count:], self._loop.carried
        watch, steps = _Watch(*figures[: len(_Watch._fields)]), figures[len(_Watch._fields) :]
        unknown = [b.scalar(0, dtype) for dtype in (BOOL, BOOL, _FLOAT, _FLOAT)]
        results = [Value(b, op) for op in self._run_from(0, b, [*unknown, *inputs, watch.stage.op])]
        (goes_on, is_tested, excess, tolerance), new = results[: len(unknown)], results[len(unknown) :]
        after = _updated_watch(watch, is_tested, excess, tolerance)

        stall_limit, is_scheduled = b.literal(0, _FLOAT), b.literal(False)
        for number, (kind, _) in enumerate(self._stages):
            is_now, (least, share) = watch.stage.apply("equal", number), _STALL_LIMITS[kind]
            own = after.tests * share + least
            if kind == "plan":
                own = where(
                    after.best < after.peak * _NEAR_FLOOR, own.apply("minimum", after.longest_idle * 3 + 2), own
                )
            stall_limit = where(is_now, own, stall_limit)
            is_scheduled |= is_now & (kind == "schedule")
        moves_up = where(goes_on, after.idle >= stall_limit, is_scheduled)
        after = after._replace(
            stage=watch.stage + moves_up.cast(_FLOAT),
            idle=where(moves_up, 0, after.idle),
            has_ended=(~(goes_on | moves_up)).cast(_FLOAT),
        )
        goes_on = (goes_on | moves_up) & (after.stage < len(self._stages))
        steps = [
            _latest_change(Value(b, old), x, step) for old, x, step in zip(inputs[:carried], new, steps, strict=True)
        ]
        return b.finish(x.op for x in (goes_on, *after, *steps, *new))

    def _run_from(self, number: int, b: GraphBuilder, operands: Sequence[Op]) -> list[Op]:
        """One turn of this stage or a later one. The operands are room for four figures, the body's, and the stage."""
        carried = 4 + self._loop.carried
        if number == len(self._stages) - 1:
            return self._run(number, b, operands)
        is_now = Value(b, operands[-1]).apply("equal", number).op
        ways = functools.partial(self._run, number), functools.partial(self._run_from, number + 1)
        return add_if(b, is_now, operands[:carried], operands[carried:], *ways)

    def _run(self, number: int, b: GraphBuilder, operands: Sequence[Op]) -> list[Op]:
        kind, body = self._stages[number]
        goes_on, *new, is_tested, excess, tolerance = inline(b, body, operands[4:-1])
        if kind == "schedule":
            # Only the last stage may end the loop, so a turn that would is dropped, to be done again.
            new = add_if(b, goes_on, operands[4 : 4 + len(new)], new, lambda _, x: x[len(x) // 2 :], None)
        return [goes_on, is_tested, excess, tolerance, *new]

    def _result(self, number: int, x: Value, step: Value, watch: _Watch) -> Value:
        """A result of the loop. Under a guard, it passes a `converged` op that says how the iteration went."""
        origins = set() if x.dtype.kind == "f" else _origins(self._body.results[1 + number])
        if not self._is_guarded or (x.dtype.kind != "f" and origins <= {"label"}):
            return x
        # An iteration that needs n turns to gain a factor of e magnifies an error n times, or n² if it is a Krylov one.
        gained = (watch.peak / (watch.tolerance + abs(watch.latest))).apply("log").apply("maximum", 1)
        turns_per_e = where(gained.is_nan, 1, watch.turns / gained).apply("maximum", 1)
        share = watch.tolerance / (watch.tolerance + abs(watch.previous))
        slack = where(share.is_nan, 1, share * share) * step if x.dtype.kind == "f" else step.alike(1)
        # After a change of level, the turns are no longer those of the program at its own precision.
        is_on_track = (watch.stage < 1) & ("data" not in origins)
        gap = where(is_on_track, watch.nearest / (watch.peak + watch.tolerance), 0)
        return x.then(Converged(), turns_per_e * turns_per_e * turns_per_e, slack, gap)


def _updated_watch(watch: _Watch, is_tested: Value, excess: Value, tolerance: Value) -> _Watch:
    """The figures after one more turn. A value that rises at first, and has not yet fallen, is making progress."""
    is_finite = is_tested & excess.is_finite
    rises = is_finite & (excess > watch.peak) & (watch.best * 2 >= watch.peak)
    progresses = rises | (is_finite & (excess < watch.best - abs(watch.best) * _PROGRESS))
    is_repeat = excess.apply("equal", watch.latest)
    wasted = where(is_finite, where(is_repeat, excess.alike(_REPEAT), 1), is_tested.cast(_FLOAT) * _NOT_FINITE)
    is_new = is_tested & ~is_repeat
    return watch._replace(
        turns=watch.turns + 1,
        tests=watch.tests + is_new.cast(_FLOAT),
        idle=where(progresses, 0, watch.idle + wasted),
        longest_idle=where(progresses, watch.longest_idle.apply("maximum", watch.idle), watch.longest_idle),
        peak=where(rises, excess, watch.peak),
        best=where(progresses, excess, watch.best),
        nearest=where(is_finite, abs(excess).apply("minimum", watch.nearest), watch.nearest),
        previous=where(is_new, watch.latest, watch.previous),
        latest=where(is_tested, excess, watch.latest),
        tolerance=where(is_tested, tolerance, watch.tolerance),
    )


def _latest_change(old: Value, new: Value, before: Value) -> Value:
    """The mean square of the latest change that was not 0."""
    if old.dtype.kind != "f" or not old.size:
        return before
    rows = even_sample(old.shape, _SAMPLED)
    change = (new.then(rows) - old.then(rows)).cast(_FLOAT)
    step = (change * change).overall("add") / change.size
    return where(step.apply("equal", 0), before, step)


def _origins(op: Op) -> set[str]:
    """What an integer is made from: a "label" such as the way out of a loop, a "count" of turns, or "data"."""
    match op.operator:
        case Constant() | Input():
            return {"label"}
        case SizeValue():
            return {"count"}
        case Select() if not op.type.rank:
            return _origins(op.operands[1]) | _origins(op.operands[2])
        case Result(number) if isinstance(branch := op.operands[0].operator, If):
            found = set[str]()
            for way in branch.regions:
                used = reach([way.results[number]], lambda x: x.operands)
                given = (x for x, input in zip(op.operands[0].operands[1:], way.inputs, strict=True) if input in used)
                found = found.union(_origins(way.results[number]), *(_origins(x) for x in given if x.type == op.type))
            return found
    is_counter = isinstance(op.operator, Elementwise | Cast) and all(x.type.dtype.kind != "f" for x in op.operands)
    return {"count"}.union(*map(_origins, op.operands)) if is_counter else {"data"}
