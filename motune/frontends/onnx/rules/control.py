"""Imports ONNX's control flow, `If`, `Scan` and `Loop`, as the IR's branches and loops.

An `If` on a constant is replaced by the branch that it takes. A `Loop` is unrolled if the IR cannot express it, as when
its shapes change between iterations. A *stack* is a scan output, which collects one item from each iteration.

Each rule gets the graph builder `e`, and then a node's inputs and attributes. A value's `.array` is its contents if it
is constant, and otherwise None. `e.entries` also gives contents that hold symbolic dimensions. A `Value` is always
truthy, so `if count` tests only whether that input is given. `repeat` builds an IR loop from a callback that records
the body.
"""

from __future__ import annotations

from collections.abc import Sequence

from motune.errors import IRError
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.loops import Iteration, item_of, placeholder, repeat, stacked
from motune.frontends.onnx.model import Subgraph
from motune.frontends.onnx.rules.table import apply_rules, rule
from motune.ir.builder import Value, where
from motune.ir.control import If, zeros
from motune.ir.ops import require
from motune.ir.sizes import surely, tentatively
from motune.ir.types import BOOL, INDEX, DType

#: The most iterations for which a `Loop` is unrolled, when it cannot become an IR loop.
MAX_UNROLLED = 1024
#: A trip count of at least this means no limit. Exporters write such a count for a `while` loop.
_ENDLESS = 2**62

#: The error for a `Loop` with stacks whose trip count is not known at import.
_OPEN_LENGTH = "it stacks the results of its iterations, so their number must follow from constants and shapes"


@rule("If")
def branch(e: Importer, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    """Imports `If`. Unless the condition is constant, both branches must give outputs of the same types."""
    condition = _scalar("the condition", condition, BOOL)
    if condition.array is not None:
        return _inlined(e, then_branch if condition.array else else_branch, [])
    with e.region() as then:
        then.results = [x.op for x in _inlined(e, then_branch, [])]
    with e.region() as otherwise:
        otherwise.results = [x.op for x in _inlined(e, else_branch, [])]
    require(len(then.results) == len(otherwise.results), "its branches differ in their number of outputs")
    for x, y in zip(then.results, otherwise.results, strict=True):
        differ = f"its branches give {x.type} and {y.type}"
        require(x.type == y.type, f"{differ}, which must be alike where an input's data decides between them")
    # The IR's `If` has the form of a loop: its results are carried values, which need initial values. Neither branch
    # reads the initial values, so they are zeros.
    carried = [zeros(e, x.type) for x in then.results]
    regions, read = e.closed([then, otherwise], [placeholder(e, x.type).op for x in then.results])
    return [Value(e, op) for op in e.add_results(If(len(carried), *regions), condition.op, *carried, *read)]


@rule("Scan")
def scan(
    e: Importer,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    """Imports `Scan` as a loop over one axis of the scanned inputs. It returns the final states, then the stacks."""
    require(0 < num_scan_inputs <= len(inputs), f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    scanned = tuple(x.move_axis(axis, 0) for x, axis in _paired(scanned, scan_input_axes))
    count = scanned[0].shape[0]
    require(all(x.shape[0] == count for x in scanned), "the inputs that it scans differ in length")

    def step(iteration: int, old: Sequence[Value]) -> Iteration:
        def place(is_backward: int) -> int:
            return count - 1 - iteration if is_backward else iteration

        items = [item_of(x, place(direction)) for x, direction in _paired(scanned, scan_input_directions)]
        new = _inlined(e, body, [*old, *items])
        return Iteration(
            new[: len(old)],
            [(x, place(direction)) for x, direction in _paired(new[len(old) :], scan_output_directions)],
        )

    results = repeat(e, count, states, step)
    stacks = (x.move_axis(0, axis) for x, axis in _paired(results[len(states) :], scan_output_axes))
    return [*results[: len(states)], *stacks]


@rule("Loop")
def loop(
    e: Importer, count: Value | None = None, condition: Value | None = None, *starts: Value, body: Subgraph
) -> list[Value]:
    """Imports `Loop` as an IR loop, or else by unrolling it. If neither works, it raises the first attempt's error.

    `count` is the most iterations to run, `condition` says whether the first iteration runs, and `starts` has the
    initial values of the loop-carried variables.
    """
    require(len(body.outputs) > len(starts), "its body must return a condition, and each value that it carries")
    count, condition = count and _scalar("the count", count, INDEX), condition and _scalar("cond", condition, BOOL)
    node = e.node
    try:
        # If the attempt fails, `tentatively` discards whatever it assumed about symbolic dimensions.
        with tentatively():
            return _as_ir_loop(e, count, condition, starts, body)
    except IRError:
        at_fault = e.node
        e.enter(node)
        if (results := _unrolled(e, count, condition, starts, body)) is not None:
            return results
        e.enter(at_fault)
        raise


def _as_ir_loop(
    e: Importer, count: Value | None, condition: Value | None, starts: Sequence[Value], body: Subgraph
) -> list[Value]:
    """Imports a `Loop` as an IR loop, and raises `IRError` if it cannot be one.

    The iteration number is an extra loop-carried value. A loop with stacks needs a trip count that is known at import.
    """

    def step(iteration: int, old: Sequence[Value]) -> Iteration:
        keep_going, *new = _import_iteration(e, body, old[0], condition, old[1:])
        require(not has_stacks or _is_true(keep_going), _OPEN_LENGTH)
        require(not (is_endless and _is_true(keep_going)), "it never ends")
        return Iteration([old[0] + 1, *new[: len(starts)]], [(x, iteration) for x in new[len(starts) :]], keep_going)

    has_stacks = len(body.outputs) > 1 + len(starts)
    entries = e.entries(count.op) if count else None
    # A count that depends on run-time data gets 0 here, which only says that the loop is not endless.
    max_trips = entries.item() if entries is not None else 0 if count else _ENDLESS
    # `surely(a, b)` says that a >= b in every call.
    first, is_endless = condition or e.literal(True), surely(max_trips, _ENDLESS)
    # `head` is an int for a trip count known at import, an integer value for a run-time count, or a bool for a `while`.
    head: Value | int
    if has_stacks:
        require(entries is not None and first.array is not None, _OPEN_LENGTH)
        head = max(max_trips, 0) if first.array else 0
    else:
        head = where(first, count.apply("maximum", 0), 0) if count and not is_endless else first
    # The iteration number starts at 0, and is dropped from the results.
    return repeat(e, head, [e.literal(0, INDEX), *starts], step)[1:]


def _unrolled(
    e: Importer, count: Value | None, condition: Value | None, starts: Sequence[Value], body: Subgraph
) -> list[Value] | None:
    """Imports a `Loop` by unrolling it, so that each iteration has its own shapes and a constant iteration number.

    It returns None if run-time data decides when the loop ends, if it passes `MAX_UNROLLED` iterations, or if it has
    stacks and never runs.
    """
    max_trips = e.entries(count.op) if count else e.literal(_ENDLESS).array
    keep_going, carried, items = condition or e.literal(True), starts, list[Sequence[Value]]()
    for number in range(MAX_UNROLLED + 1):
        if max_trips is None or keep_going.array is None:
            break
        if not keep_going.array or number >= max_trips.item():
            stacks = [stacked(each, 0) for each in zip(*items, strict=True)]
            return [*carried, *stacks] if items or len(body.outputs) == 1 + len(starts) else None
        keep_going, *new = _import_iteration(e, body, e.literal(number, INDEX), condition, carried)
        carried = new[: len(starts)]
        items.append(new[len(starts) :])
    return None


def _import_iteration(
    e: Importer, body: Subgraph, number: Value, condition: Value | None, carried: Sequence[Value]
) -> list[Value]:
    """Imports one iteration of a `Loop`'s body, and returns its condition followed by its other outputs.

    The body's condition input is always true, since otherwise the iteration would not run.
    """
    keep_going, *results = _inlined(e, body, [number, e.literal(True), *carried])
    keep_going = _scalar("the body's condition", keep_going, BOOL)
    disagree = "its body computes a condition, and it has no `cond` input; runtimes disagree on that, so give it one"
    require(bool(condition) or _is_true(keep_going), disagree)
    return [keep_going, *results]


def _inlined(e: Importer, graph: Subgraph, inputs: Sequence[Value]) -> list[Value]:
    """Imports a subgraph's nodes on these inputs, in a scope of their own, and returns its outputs."""
    require(len(inputs) == len(graph.inputs), f"its subgraph takes {len(graph.inputs)} inputs, and gets {len(inputs)}")
    # Nodes count towards the operator limit even if they fold, since nested loops over constants could run for ever.
    e.charge(1 + len(graph.nodes))
    # `e.values` maps ONNX names to values. The subgraph's names go into a child scope, which hides outer names.
    node, outer = e.node, e.values
    e.values = outer.new_child({name: Value(e, e.add(weight)) for name, weight in graph.weights.items()})
    e.values.update(zip(graph.inputs, inputs, strict=True))
    try:
        apply_rules(e, graph.nodes)
        e.enter(node)
        return [e.tensor(name) for name in graph.outputs]
    finally:
        e.values = outer


def _scalar(name: str, x: Value, dtype: DType) -> Value:
    """Returns a one-element tensor of `dtype` as a scalar. `name` describes it in the error for anything else."""
    require(x.dtype == dtype and x.size == 1, f"{name} is {x.op.type}, and must be one {dtype}")
    return x.reshape(())


def _is_true(flag: Value) -> bool:
    """Returns whether `flag` is known at import to be true."""
    return flag.array is not None and bool(flag.array)


def _paired(values: Sequence[Value], settings: Sequence[int]) -> list[tuple[Value, int]]:
    """Pairs each value with its entry in a list attribute, or with 0 if the attribute is left out."""
    require(len(settings) in (0, len(values)), f"an attribute has {len(settings)} entries for {len(values)} values")
    return list(zip(values, settings or [0] * len(values), strict=True))
