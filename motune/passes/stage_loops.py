"""The `stage-loops` pass rewrites each loop that tests for convergence, so that it still ends at lower precision.

Lower precision can put a stopping test such as `norm(r) < tolerance` out of reach. So the rewritten loop tracks the
tested value, and runs in *stages*, each a copy of the body at one precision *level*. When that value stalls, the loop
moves on to the next stage. If it stalls in the last stage too, a guard check fails, and the whole call runs again at
full precision.

The graph's *plan* holds tuning's choices. There are three kinds of stage. If the plan gives the loop a *schedule*, a
list of levels, each of them gets a "schedule" stage. Otherwise, if the plan lowers any product in the body, the body as
planned is a "plan" stage. The "last" stage runs every product at the full precision of its dtype.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from motune.guard.sizes import even_sample
from motune.ir.analysis.convergence import deciding_ops, has_product, inexact_ops, with_progress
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
#: For each kind of stage, a pair (n, share). The stage has stalled once the stopping test has shown no progress n
#: times, plus that share of all the tests so far.
_STALL_LIMITS = {"schedule": (1, 0.0), "plan": (8, 0.25), "last": (64, 0.5)}
#: Once the tested value has fallen to this share of its peak, a pause in progress that is much longer than any earlier
#: pause probably means that the value has reached the level's rounding noise.
_NEAR_FLOOR = 1e-3
#: A test is progress if its value is below the best by the share `_LEAST_GAIN`. A test without progress counts as 1
#: towards a stall, but as `_REPEAT_WEIGHT` if it repeats the last value, and as `_NOT_FINITE_WEIGHT` if not finite.
_LEAST_GAIN, _REPEAT_WEIGHT, _NOT_FINITE_WEIGHT = 1e-6, 1 / 16, 16
#: A `while` loop that has no measure of progress gets at most this many iterations.
MAX_ITERATIONS = 10_000
#: The most entries of a loop-carried value that are sampled to measure its change per iteration.
_SAMPLED = 4096


@register
@dataclass(frozen=True)
class StageLoops(Pass):
    """Rewrites each loop whose termination the plan can affect, and marks it by setting its `watch` attribute.

    A graph with no plan stays as it is.
    """

    name = "stage-loops"
    requires = "apply-levels", "narrow"
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        loops = [op.operator for op in graph.walk() if isinstance(op.operator, Loop)]
        return not (graph.plan.choices and loops) or any(loop.watch for loop in loops)

    def run(self, graph: Graph, context: Context) -> Graph:
        if self.is_done(graph):
            return graph
        return replace(trimmed(_staged(graph, graph.plan, is_region=False)), plan=graph.plan.applied(SCHEDULE))


def _staged(graph: Graph, plan: Plan, is_region: bool) -> Graph:
    """Returns the graph with each loop whose stopping test depends on an inexact value staged or capped.

    A loop is staged if its test compares a float with a tolerance. A `while` with any other test gets a cap on its
    iterations. A value is inexact if it depends on a matrix product, on a region's input, or on an input of a float64
    program that is stored in float32.
    """
    graph = map_regions(graph, lambda region: _staged(region, plan, is_region=True))
    inexact = inexact_ops(graph, graph.inputs if is_region or plan.is_narrowed else ())

    def stage(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Sequence[Op] | None:
        if not isinstance(loop := op.operator, Loop):
            return None
        deciding = deciding_ops(loop)
        given = (x for x, input in zip(op.operands[1:], loop.body.inputs, strict=True) if input in deciding)
        if not any(map(has_product, deciding)) and not any(x in inexact and x.type.dtype.kind == "f" for x in given):
            return None
        outer = GraphBuilder.appending_to(builder)
        # `with_progress` adds three results to the body if it finds a comparison with a tolerance.
        body = in_region(loop.body, lambda x: with_progress(x) or x)
        if len(body.results) > len(loop.body.results):
            return _Staging(loop, body, plan).add(outer, operands)
        return _capped(outer, loop, operands) if isinstance(loop, While) else None

    return replace_controls(graph, stage)


def _capped(builder: GraphBuilder, loop: While, operands: Sequence[Op]) -> list[Op]:
    """Adds a copy of a `while` loop that fails a guard check after `MAX_ITERATIONS`, and returns its results."""
    # `head` says whether the loop runs at all. An iteration counter goes in front of the loop-carried values.
    head, *given = operands
    given.insert(0, builder.scalar(0, DTYPES["i64"]))
    inner = new_region(given, builder.location)
    iterations, (goes_on, *carried) = Value(inner, inner.inputs[0]) + 1, inline(inner, loop.body, inner.inputs[1:])
    body = inner.finish([(Value(inner, goes_on) & (iterations < MAX_ITERATIONS)).op, iterations.op, *carried])
    taken, *results = builder.add_results(While(loop.carried + 1, body, loop.key, CAPPED), head, *given)
    _add_guard_check(
        Value(builder, taken) < MAX_ITERATIONS, f"this loop has not ended after {MAX_ITERATIONS:,} iterations"
    )
    return results


def _add_guard_check(is_fine: Value, cause: str) -> None:
    """Adds a check that sends the call back to full precision unless `is_fine` holds."""
    is_fine.then(Check(GUARD, f"{is_fine.builder.location or 'a loop'}: {cause}, at the plan's precision"))


class _Progress(NamedTuple):
    """The extra loop-carried values with which a staged loop tracks its convergence, all float64 scalars.

    An *excess* is the tested value minus the tolerance.
    """

    #: The current stage's index, the iterations so far, and the stopping tests so far that gave a new value.
    stage: Value
    iterations: Value
    tests: Value
    #: How many tests have passed since the last progress, weighted as described at `_LEAST_GAIN`.
    idle: Value
    #: The longest run of tests without progress after which progress resumed.
    longest_idle: Value
    #: The greatest excess, and the least excess since that peak.
    peak: Value
    best: Value
    #: The least magnitude of any excess, which is how near the stopping test came to a tie.
    nearest: Value
    #: The last two distinct excesses, and the latest tolerance.
    previous: Value
    latest: Value
    tolerance: Value
    #: This is 1 once the loop has ended by the program's stopping test, and not by stalling.
    has_ended: Value


class _Staging:
    """Builds the staged form of one loop."""

    def __init__(self, loop: Loop, body: Graph, plan: Plan) -> None:
        """`body` is the loop's body plus three results: whether the test ran, the excess, and the tolerance."""
        self._loop, self._body, self._is_guarded = loop, body, plan.guard is not None
        schedule = plan.of_kind(SCHEDULE).get(loop.key)
        with within(body.sizes):
            is_lowered = any(level_of(x) != native_level(x.type.dtype) for x in body.walk() if is_float_product(x))
            if schedule:
                first = [("schedule", with_level(body, level_named(name))) for name in schedule.split(",")]
            elif is_lowered:
                # As a loop converges, its products' sizes and errors change too much for the guard's limits on them.
                first = [("plan", update_products(body, lambda _, product: replace(product, limits=())))]
            else:
                first = []
            #: Each stage's kind and body.
            self._stages = [*first, ("last", with_level(body, None))]

    def add(self, builder: GraphBuilder, operands: Sequence[Op]) -> list[Op]:
        """Adds the staged loop and a check that it converged, and returns the original loop's results."""
        loop, (head, *given) = self._loop, operands
        start = [builder.scalar(float("inf") if name == "nearest" else 0, _FLOAT) for name in _Progress._fields]
        # Each original loop-carried value also gets a *step*: the mean square of its latest change.
        start += [builder.scalar(0, _FLOAT)] * loop.carried
        with within(self._body.sizes) as scope:
            body = replace(
                self._loop_body(new_region([*start, *given], builder.location), len(start)), sizes=scope.sizes
            )
        staged = replace(loop, carried=len(start) + loop.carried, body=body, watch=CONVERGING)
        results = [Value(builder, op) for op in builder.add_results(staged, head, *start, *given)]
        progress, steps = _Progress(*results[: len(_Progress._fields)]), results[len(_Progress._fields) : len(start)]

        # A loop may also end by reaching its trip count. That is accepted if it is still in its first stage, that stage
        # is not from a schedule, and the excess has at least halved.
        is_steady = (progress.stage < float(self._stages[0][0] != "schedule")) & (progress.best * 2 < progress.peak)
        has_converged = ((progress.has_ended > 0) | is_steady) & progress.latest.is_finite
        _add_guard_check(has_converged | (progress.iterations < 1), "this loop does not converge")
        pairs = enumerate(zip(results[len(start) :], steps, strict=True))
        return [self._result(number, x, step, progress).op for number, (x, step) in pairs]

    def _loop_body(self, b: GraphBuilder, count: int) -> Graph:
        """Builds the staged loop's body: it runs the current stage, updates the progress, and may advance the stage.

        Its first `count` inputs are the `_Progress`, and the latest change of each loop-carried value.
        """
        state, inputs, carried = [Value(b, op) for op in b.inputs[:count]], b.inputs[count:], self._loop.carried
        progress, steps = _Progress(*state[: len(_Progress._fields)]), state[len(_Progress._fields) :]
        # Placeholders for the results goes_on, is_tested, excess and tolerance.
        unknown = [b.scalar(0, dtype) for dtype in (BOOL, BOOL, _FLOAT, _FLOAT)]
        results = [Value(b, op) for op in self._run_from(0, b, [*unknown, *inputs, progress.stage.op])]
        (goes_on, is_tested, excess, tolerance), new = results[: len(unknown)], results[len(unknown) :]
        after = _updated_progress(progress, is_tested, excess, tolerance)

        stall_limit, is_scheduled = b.literal(0, _FLOAT), b.literal(False)
        for number, (kind, _) in enumerate(self._stages):
            is_now, (least, share) = progress.stage.apply("equal", number), _STALL_LIMITS[kind]
            own = after.tests * share + least
            if kind == "plan":
                own = where(
                    after.best < after.peak * _NEAR_FLOOR, own.apply("minimum", after.longest_idle * 3 + 2), own
                )
            stall_limit = where(is_now, own, stall_limit)
            is_scheduled |= is_now & (kind == "schedule")
        # The loop takes the next stage if it has stalled, or if a "schedule" stage would end it.
        moves_up = where(goes_on, after.idle >= stall_limit, is_scheduled)
        after = after._replace(
            stage=progress.stage + moves_up.cast(_FLOAT),
            idle=where(moves_up, 0, after.idle),
            has_ended=(~(goes_on | moves_up)).cast(_FLOAT),
        )
        goes_on = (goes_on | moves_up) & (after.stage < len(self._stages))
        steps = [
            _latest_change(Value(b, old), x, step) for old, x, step in zip(inputs[:carried], new, steps, strict=True)
        ]
        return b.finish(x.op for x in (goes_on, *after, *steps, *new))

    def _run_from(self, number: int, b: GraphBuilder, operands: Sequence[Op]) -> list[Op]:
        """Adds a chain of branches that runs one iteration of the current stage, whose index is at least `number`.

        The operands are placeholders for the first four results of `_run`, the body's inputs, and the stage's index.
        """
        carried = 4 + self._loop.carried
        if number == len(self._stages) - 1:
            return self._run(number, b, operands)
        is_now = Value(b, operands[-1]).apply("equal", number).op
        arms = functools.partial(self._run, number), functools.partial(self._run_from, number + 1)
        return add_if(b, is_now, operands[:carried], operands[carried:], *arms)

    def _run(self, number: int, b: GraphBuilder, operands: Sequence[Op]) -> list[Op]:
        """Inlines one stage's body. It returns goes_on, is_tested, excess and tolerance, then the carried values."""
        kind, body = self._stages[number]
        goes_on, *new, is_tested, excess, tolerance = inline(b, body, operands[4:-1])
        if kind == "schedule":
            # A "schedule" stage may not end the loop. So the new values are taken only if the loop goes on. Otherwise
            # the old values stay, and the next stage repeats the iteration.
            new = add_if(b, goes_on, operands[4 : 4 + len(new)], new, lambda _, x: x[len(x) // 2 :], None)
        return [goes_on, is_tested, excess, tolerance, *new]

    def _result(self, number: int, x: Value, step: Value, progress: _Progress) -> Value:
        """Returns result `number` of the loop, wrapped in a `converged` op if the plan's guard needs that op.

        The guard is the run-time accuracy check. The op gives its error model three numbers: how much the iteration
        magnifies error variances, how far the result could move and still pass the stopping test (`slack`), and how
        near that test came to a tie (`gap`). `step` is the mean square of the result's latest change.
        """
        # An integer result that only picks among constants, such as a status code, is taken to have no error.
        origins = set() if x.dtype.kind == "f" else _origins(self._body.results[1 + number])
        if not self._is_guarded or (x.dtype.kind != "f" and origins <= {"label"}):
            return x
        # If the tested value needs n iterations to fall by a factor of e, the iteration magnifies an error n times, or
        # n² times in a Krylov method. The variance is multiplied by n³, which lies between the two cases.
        gained = (progress.peak / (progress.tolerance + abs(progress.latest))).apply("log").apply("maximum", 1)
        iterations_per_e = where(gained.is_nan, 1, progress.iterations / gained).apply("maximum", 1)
        share = progress.tolerance / (progress.tolerance + abs(progress.previous))
        slack = where(share.is_nan, 1, share * share) * step if x.dtype.kind == "f" else step.coerce(1)
        # A gap of 0 tells the guard that the result probably differs from the full-precision program's. That is so
        # after a change of stage, and for an integer computed from the data.
        is_on_track = (progress.stage < 1) & ("data" not in origins)
        gap = where(is_on_track, progress.nearest / (progress.peak + progress.tolerance), 0)
        return x.then(Converged(), iterations_per_e * iterations_per_e * iterations_per_e, slack, gap)


def _updated_progress(progress: _Progress, is_tested: Value, excess: Value, tolerance: Value) -> _Progress:
    """Returns the tracked values after one more iteration. A rise before the first real fall counts as progress."""
    is_finite = is_tested & excess.is_finite
    # A new peak counts only until the excess has first fallen to half of the peak.
    rises = is_finite & (excess > progress.peak) & (progress.best * 2 >= progress.peak)
    progresses = rises | (is_finite & (excess < progress.best - abs(progress.best) * _LEAST_GAIN))
    is_repeat = excess.apply("equal", progress.latest)
    wasted = where(
        is_finite, where(is_repeat, excess.coerce(_REPEAT_WEIGHT), 1), is_tested.cast(_FLOAT) * _NOT_FINITE_WEIGHT
    )
    is_new = is_tested & ~is_repeat
    return progress._replace(
        iterations=progress.iterations + 1,
        tests=progress.tests + is_new.cast(_FLOAT),
        idle=where(progresses, 0, progress.idle + wasted),
        longest_idle=where(progresses, progress.longest_idle.apply("maximum", progress.idle), progress.longest_idle),
        peak=where(rises, excess, progress.peak),
        best=where(progresses, excess, progress.best),
        nearest=where(is_finite, abs(excess).apply("minimum", progress.nearest), progress.nearest),
        previous=where(is_new, progress.latest, progress.previous),
        latest=where(is_tested, excess, progress.latest),
        tolerance=where(is_tested, tolerance, progress.tolerance),
    )


def _latest_change(old: Value, new: Value, before: Value) -> Value:
    """Returns the mean square of `new - old` on a sample of entries, or the earlier value `before` if that is 0."""
    if old.dtype.kind != "f" or not old.size:
        return before
    rows = even_sample(old.shape, _SAMPLED)
    change = (new.then(rows) - old.then(rows)).cast(_FLOAT)
    step = (change * change).overall("add") / change.size
    return where(step.apply("equal", 0), before, step)


def _origins(op: Op) -> set[str]:
    """Classifies what an integer or bool result of a loop's body is computed from.

    The kinds are "label" (a constant, such as a code for how the loop ended, or an input passed on unchanged), "count"
    (the loop index, or integer arithmetic as in `n + 1`) and "data" (anything else).
    """
    match op.operator:
        case Constant() | Input():
            return {"label"}
        case SizeValue():
            return {"count"}
        case Select() if not op.type.rank:
            return _origins(op.operands[1]) | _origins(op.operands[2])
        case Result(number) if isinstance(branch := op.operands[0].operator, If):
            found = set[str]()
            for arm in branch.regions:
                used = reach([arm.results[number]], lambda x: x.operands)
                given = (x for x, input in zip(op.operands[0].operands[1:], arm.inputs, strict=True) if input in used)
                found = found.union(_origins(arm.results[number]), *(_origins(x) for x in given if x.type == op.type))
            return found
    is_counter = isinstance(op.operator, Elementwise | Cast) and all(x.type.dtype.kind != "f" for x in op.operands)
    return {"count"}.union(*map(_origins, op.operands)) if is_counter else {"data"}
