"""Branches and loops. They become the IR's own, unless the import can or must follow them itself."""

from __future__ import annotations

from collections.abc import Sequence

from motune.errors import IRError
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.loops import Turn, item_of, placeholder, repeat, stacked
from motune.frontends.onnx.model import Subgraph
from motune.frontends.onnx.rules.table import apply_rules, rule
from motune.ir.builder import Value, where
from motune.ir.control import If, zeros
from motune.ir.ops import require
from motune.ir.sizes import surely, tentatively
from motune.ir.types import BOOL, INDEX, DType

#: A loop that cannot be kept is unrolled, for at most this many turns.
MAX_UNROLLED = 1024
#: Exporters write a `while` as a loop of at least this many turns.
_ENDLESS = 2**62

_OPEN_LENGTH = "it stacks the results of its turns, so their number must follow from constants and shapes"


@rule("If")
def branch(e: Importer, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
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
    require(0 < num_scan_inputs <= len(inputs), f"it cannot scan {num_scan_inputs} of {len(inputs)} inputs")
    states, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    scanned = tuple(x.move_axis(axis, 0) for x, axis in _paired(scanned, scan_input_axes))
    count = scanned[0].shape[0]
    require(all(x.shape[0] == count for x in scanned), "the inputs that it scans differ in length")

    def step(turn: int, old: Sequence[Value]) -> Turn:
        def place(is_backward: int) -> int:
            return count - 1 - turn if is_backward else turn

        items = [item_of(x, place(way)) for x, way in _paired(scanned, scan_input_directions)]
        new = _inlined(e, body, [*old, *items])
        return Turn(new[: len(old)], [(x, place(way)) for x, way in _paired(new[len(old) :], scan_output_directions)])

    results = repeat(e, count, states, step)
    stacks = (x.move_axis(0, axis) for x, axis in _paired(results[len(states) :], scan_output_axes))
    return [*results[: len(states)], *stacks]


@rule("Loop", static=["count", "condition"], may_vary=True)
def loop(
    e: Importer, count: Value | None = None, condition: Value | None = None, *starts: Value, body: Subgraph
) -> list[Value]:
    require(len(body.outputs) > len(starts), "its body must return a condition, and each value that it carries")
    count, condition = count and _scalar("the count", count, INDEX), condition and _scalar("cond", condition, BOOL)
    node = e.node
    try:
        with tentatively():
            return _kept(e, count, condition, starts, body)
    except IRError:
        at_fault = e.node
        e.enter(node)
        if (results := _unrolled(e, count, condition, starts, body)) is not None:
            return results
        e.enter(at_fault)
        raise


def _kept(
    e: Importer, count: Value | None, condition: Value | None, starts: Sequence[Value], body: Subgraph
) -> list[Value]:
    def step(turn: int, old: Sequence[Value]) -> Turn:
        goes_on, *new = _turn(e, body, old[0], condition, old[1:])
        require(not has_stacks or _is_true(goes_on), _OPEN_LENGTH)
        require(not (is_endless and _is_true(goes_on)), "it never ends")
        return Turn([old[0] + 1, *new[: len(starts)]], [(x, turn) for x in new[len(starts) :]], goes_on)

    has_stacks = len(body.outputs) > 1 + len(starts)
    entries = e.entries(count.op) if count else None
    most = entries.item() if entries is not None else 0 if count else _ENDLESS
    first, is_endless = condition or e.literal(True), surely(most, _ENDLESS)
    head: Value | int
    if has_stacks:
        require(entries is not None and first.array is not None, _OPEN_LENGTH)
        head = max(most, 0) if first.array else 0
    else:
        head = where(first, count.apply("maximum", 0), 0) if count and not is_endless else first
    return repeat(e, head, [e.literal(0, INDEX), *starts], step)[1:]


def _unrolled(
    e: Importer, count: Value | None, condition: Value | None, starts: Sequence[Value], body: Subgraph
) -> list[Value] | None:
    """Each turn then has shapes of its own, and knows its number. None if data decides when it ends, or it is long."""
    most = e.entries(count.op) if count else e.literal(_ENDLESS).array
    goes_on, carried, items = condition or e.literal(True), starts, list[Sequence[Value]]()
    for number in range(MAX_UNROLLED + 1):
        if most is None or goes_on.array is None:
            break
        if not goes_on.array or number >= most.item():
            stacks = [stacked(each, 0) for each in zip(*items, strict=True)]
            return [*carried, *stacks] if items or len(body.outputs) == 1 + len(starts) else None
        goes_on, *new = _turn(e, body, e.literal(number, INDEX), condition, carried)
        carried = new[: len(starts)]
        items.append(new[len(starts) :])
    return None


def _turn(e: Importer, body: Subgraph, number: Value, condition: Value | None, carried: Sequence[Value]) -> list[Value]:
    """The body's outputs. The condition that it is given is true, or it would not run."""
    goes_on, *results = _inlined(e, body, [number, e.literal(True), *carried])
    goes_on = _scalar("the body's condition", goes_on, BOOL)
    disagree = "its body computes a condition, and it has no `cond` input; runtimes disagree on that, so give it one"
    require(bool(condition) or _is_true(goes_on), disagree)
    return [goes_on, *results]


def _inlined(e: Importer, graph: Subgraph, inputs: Sequence[Value]) -> list[Value]:
    """Adds a subgraph's nodes, and gives its outputs."""
    require(len(inputs) == len(graph.inputs), f"its subgraph takes {len(graph.inputs)} inputs, and gets {len(inputs)}")
    # Nested loops over constants can take any time, and yet add no op.
    e.charge(1 + len(graph.nodes))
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
    require(x.dtype == dtype and x.size == 1, f"{name} is {x.op.type}, and must be one {dtype}")
    return x.reshape(())


def _is_true(flag: Value) -> bool:
    return flag.array is not None and bool(flag.array)


def _paired(values: Sequence[Value], settings: Sequence[int]) -> list[tuple[Value, int]]:
    """Each value with its entry in an attribute, or with 0 if that is left out."""
    require(len(settings) in (0, len(values)), f"an attribute has {len(settings)} entries for {len(values)} values")
    return list(zip(values, settings or [0] * len(values), strict=True))
