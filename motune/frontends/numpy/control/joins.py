"""Merges the values that several control-flow paths give a variable, as a phi node does.

`join` traces a branching statement into `if` ops, and `loops.py` uses the helpers here for loop-carried variables. The
statement comes as a *block*, a nested function, and a `ControlPath` is one path through it. A variable may hold nested
containers, which are merged leaf by leaf. A leaf's name is its place in the variable, such as `state['w']`.

A `Slot` is a variable, a container's entry or an attribute. A `State` is a snapshot of the slots and of each `Buffer`,
an array's allocation. A *static* buffer is real memory that depends on no argument. `NotKept` says that the statement
cannot become an op, and makes the trace start again.

A merged value is a new array. If a path leaves an older array in the variable, the two become *twins*, buffers that may
alias. A write to a buffer leaves its twins *in doubt*, with unknown contents, and a program that goes on to use them is
refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from motune.frontends.nesting import leaves, map_leaves
from motune.frontends.numpy.control.jumps import Block, Jump, Statement
from motune.frontends.numpy.control.paths import ControlPath, Explorer, is_linear, record
from motune.frontends.numpy.control.state import UNBOUND, Checkpoint, NotKept, Slot, State, StaticWrite
from motune.frontends.numpy.indirect import Window
from motune.frontends.numpy.proxies import PROXIES
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.operands import as_tensor
from motune.frontends.numpy.surroundings import ATOMS
from motune.frontends.numpy.tensor import Buffer, Form, Tensor
from motune.frontends.numpy.tracer import Tracer
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.sizes import same, varies
from motune.ir.types import DTYPES, INDEX, TensorType

_NUMBERS = {bool: DTYPES["bool"], int: INDEX, float: DTYPES["f64"], complex: DTYPES["c128"]}


@dataclass(frozen=True)
class Kind:
    """The type of a merged value: its Python form (array, NumPy scalar or number), dtype, shape and contiguity."""

    form: Form
    type: TensorType
    is_contiguous: bool

    def __str__(self) -> str:
        return (
            f"a Python {type(self.type.dtype.type().item()).__name__}" if self.form is Form.NUMBER else str(self.type)
        )

    def tensor(self, r: Recorder, value: Op) -> Tensor:
        """Wraps an op in a new tensor of this kind."""
        return replace((Tensor.fresh if self.is_contiguous else Tensor.unordered)(Value(r, value)), form=self.form)


def kind_of(r: Recorder, value: Any, name: str) -> Kind:
    """Returns the kind of a number or an array. Any other value raises `NotKept`, with `name` in the message."""
    if type(value) in (bool, float, complex) or (type(value) is int and abs(value) < 2**63):
        return Kind(Form.NUMBER, TensorType(_NUMBERS[type(value)], ()), True)
    if (tensor := _tensor(r, value)) is None:
        raise NotKept(f"{name} changes, and is a {type(value).__name__}; only numbers and arrays may")
    return Kind(tensor.form, tensor.type, tensor.is_contiguous)


def common_kind(x: Kind, y: Kind, name: str, widens: bool) -> Kind:
    """Returns the kind that can hold values of both kinds, or raises `NotKept`.

    With `widens`, a Python number may take the type of the other scalar. That allows `total = 0` before a loop that
    adds float32 values to it.
    """
    # Symbolic shapes match if they are the same expression. Unless a loop index is involved, `==` may also accept them,
    # and then records their equality as a condition on later calls.
    is_alike = same(x.type.shape, y.type.shape) or (not varies((x.type, y.type)) and x.type.shape == y.type.shape)
    if x.form is y.form and x.type.dtype == y.type.dtype and is_alike:
        return replace(x, is_contiguous=x.is_contiguous and y.is_contiguous)
    for number, other in ((x, y), (y, x)) if widens else ():
        kinds = number.type.dtype.kind + other.type.dtype.kind
        # The pairs are NumPy's dtype kinds, the number's first: "if" lets an int become a float.
        fits = kinds in ("bb", "if", "ff", "fc", "ic") or number.type.dtype == other.type.dtype
        if number.form is Form.NUMBER and other.form is not Form.ARRAY and fits:
            return other
    raise NotKept(f"{name} changes from {x} to {y}; give it that type from the start")


def read(r: Recorder, value: Any, kind: Kind) -> Op:
    """Returns a number or an array as an op of the graph, cast to the kind's dtype."""
    tensor = _tensor(r, value)
    return tensor.read().cast(kind.type.dtype).op if tensor else r.scalar(value, kind.type.dtype)


def buffers_of(r: Recorder, value: Any) -> list[Buffer]:
    """Returns the buffers that an array may occupy: its buffer and that buffer's twins. A non-array has none."""
    tensor = _tensor(r, value)
    return [tensor.buffer, *tensor.buffer.twins] if tensor and tensor.form is Form.ARRAY else []


def _tensor(r: Recorder, value: Any) -> Tensor | None:
    """Returns the tensor for a traced or real NumPy value, and None for anything else."""
    if type(value) in PROXIES.values():
        return value._tensor  # type: ignore[no-any-return]
    return as_tensor(r, value) if isinstance(value, np.ndarray | np.generic) else None


def leaves_to_merge(values: Sequence[Any], name: str, before: State) -> dict[str, list[Any]]:
    """Returns the leaves of a variable that need merging: by each leaf's name, a list of its values.

    `values` are the alternative values of the whole variable. A leaf needs merging if it differs between them, or was
    computed after the state `before`. The containers around the leaves must have the same structure in all the values.
    """
    first, *others = flat = [leaves(value, name) for value in values]
    if any([*other] != [*first] for other in others):
        raise NotKept(f"{name} changes its length or its entries; keep them the same")
    columns = {leaf_name: [each[leaf_name] for each in flat] for leaf_name in first}
    return {
        leaf_name: x
        for leaf_name, x in columns.items()
        if _is_new(x[0], before) or not all(_is_same(x[0], y) for y in x)
    }


def _is_new(value: Any, before: State) -> bool:
    """Returns whether a value needs an op recorded after `before`. Such an op is visible only inside its branch."""
    if type(value) not in PROXIES.values() or (tensor := value._tensor).is_static or tensor.as_size is not None:
        return False
    # A `Window` is a slice with a run-time start, which may be such an op even if the buffer is old.
    return tensor.buffer not in before.buffers or any(isinstance(step, Window) for step in tensor.steps)


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is type(y) and type(x) in ATOMS and repr(x) == repr(y))


def rebuilt(value: Any, name: str, new: dict[str, Any]) -> Any:
    """Returns nested containers like `value`, with the leaves that `new` names replaced."""
    return map_leaves(lambda leaf, leaf_name: new.get(leaf_name, leaf), value, name)


def live_slots(
    before: State, paths: Iterable[ControlPath], blocks: Iterable[Block], statement: Statement
) -> list[Slot]:
    """Returns the variables, entries and attributes that any path changes, except the function's dead variables."""
    cells = (zip(block.__code__.co_freevars, block.__closure__ or (), strict=True) for block in blocks)
    dead = {id(cell) for pairs in cells for name, cell in pairs if name in statement.dead}
    changed = (slot for path in paths if path.state for slot in before.changed(path.state) if slot.address not in dead)
    return [*dict.fromkeys(changed)]


def enter_graph(r: Recorder, buffers: Iterable[Buffer]) -> None:
    """Turns the writable static buffers among these, which are real memory, into values of the graph.

    A buffer needs this before it becomes a twin: NumPy's own writes to real memory would not invalidate its twins.
    """
    for buffer in buffers:
        if isinstance(buffer.memory, np.ndarray) and buffer.memory.flags.writeable and not buffer.is_foreign:
            buffer.enter_graph(r, buffer.memory)


def make_twins(r: Recorder, new: Buffer, old: Collection[Buffer]) -> None:
    """Marks a merged value's buffer as a possible alias of each of the older buffers."""
    enter_graph(r, old)
    for buffer in old:
        new.add_twin(buffer)


def join(tracer: Tracer, statement: Statement, block: Block, widens: bool) -> Jump | None:
    """Traces every path through a block, records them as `if` ops, and assigns the merged values to the variables.

    The jump that it returns holds the merged return value, if the block returns one. `widens` is set inside a loop op,
    and is passed to `common_kind`.
    """
    while True:
        checkpoint = Checkpoint(tracer, [block])
        try:
            explorer = Explorer(tracer, checkpoint, block)
            break
        except StaticWrite:
            # The block wrote to a static array, which has since become a value of the graph. Explore again.
            continue
    r, paths = tracer.recorder, explorer.paths
    # Give up if every path raises, or if, outside a loop op, some path raises where the user's code could catch it.
    # Inside a loop op the exception is passed on, so that just the enclosing path fails.
    if not paths or (explorer.error and not widens and r.stack.has_handler()):
        if widens and explorer.error:
            raise explorer.error
        raise NotKept("the program raises an exception here")
    # If only one path ends without an exception, there is nothing to merge, and its branches become checks.
    if is_linear(explorer.tree):
        record(r, explorer.tree, [])
        assert paths[0].state
        paths[0].state.restore()
        return paths[0].jump
    before, states = checkpoint.state, [path.state for path in paths if path.state]
    variables = [
        _Variable(str(slot), before[slot], [state[slot] for state in states], slot.set)
        for slot in live_slots(before, paths, [block], statement)
    ]
    results: list[Any] = []
    variables.append(
        _Variable("the result", UNBOUND, [path.jump and path.jump.value for path in paths], results.append)
    )
    _merge_paths(tracer, before, explorer, variables, widens)
    return Jump("return", results[0])


@dataclass(frozen=True)
class _Variable:
    """A variable to merge, or the block's return value: what it held before and after, and how to set it."""

    name: str
    before: Any
    #: The value at the end of each path.
    values: Sequence[Any]
    assign: Callable[[Any], None]


@dataclass(eq=False)
class _Phi:
    """One leaf to merge, with its value on each path. It becomes one result of the `if` op."""

    values: Sequence[Any]
    kind: Kind
    #: The leaf's value before the block, if the `if` op can start from that, and otherwise just its type.
    initial: Op | TensorType
    #: For each path, the buffers that the leaf may occupy.
    memory: list[Collection[Buffer]] = field(default_factory=list)


def _merge_paths(
    tracer: Tracer, before: State, explorer: Explorer, variables: Sequence[_Variable], widens: bool
) -> None:
    """Records the explored paths as `if` ops, and gives the variables and the written buffers their merged values."""
    r, paths, states = tracer.recorder, explorer.paths, [path.state for path in explorer.paths if path.state]
    #: Leaves that hold the same objects on every path share one phi, and so stay one object.
    phis: dict[tuple[int, ...], _Phi] = {}

    def phi_of(variable: _Variable, name: str, values: list[Any]) -> _Phi:
        if (key := tuple(map(id, values))) not in phis:
            kind = functools.reduce(lambda x, y: common_kind(x, y, name, widens), (kind_of(r, x, name) for x in values))
            old = _tensor(r, leaves(variable.before, variable.name).get(name))
            # Starting from the old value lets a path that keeps or updates it do so in place.
            is_start = old and not old.buffer.doubt and not old.steps and same(old.type, kind.type)
            phis[key] = _Phi(values, kind, old.read().op if old and is_start else kind.type)
        return phis[key]

    # For each variable, the phi of each leaf that needs one.
    leaf_phis = [
        {name: phi_of(x, name, values) for name, values in _variable_leaves(x, before).items()} for x in variables
    ]
    written = [*dict.fromkeys(buffer for state in states for buffer in before.written(state))]
    # Each path yields its value for every phi, and then the contents of every buffer that any path wrote to.
    for number, path in enumerate(paths):
        with path.resumed(r) as state:
            path.values = [read(r, x.values[number], x.kind) for x in phis.values()]
            path.values += filter(None, (state.buffers[buffer].value for buffer in written))
            for phi in phis.values():
                phi.memory.append({*buffers_of(r, phi.values[number])})
    before.restore()
    joined = record(r, explorer.tree, [*(x.initial for x in phis.values()), *filter(None, (x.value for x in written))])
    for buffer, value in zip(written, joined[len(phis) :], strict=True):
        buffer.value = value
    # A buffer is in doubt if any path left it so. `doubt` is the location of the write, or "".
    for buffer in before.buffers:
        buffer.doubt = max(state.buffers[buffer].doubt for state in states)
    tensors = {phi: phi.kind.tensor(r, value) for phi, value in zip(phis.values(), joined, strict=False)}
    # A merged array may alias the older buffers that it had on any path, and other merged arrays that shared a buffer
    # with it on some path.
    for phi, tensor in tensors.items():
        make_twins(r, tensor.buffer, [x for each in phi.memory for x in each if x in before.buffers or x.is_foreign])
        for other in (x for x in tensors if any(map(set.intersection, map(set, x.memory), phi.memory))):
            tensor.buffer.add_twin(tensors[other].buffer)
    proxies = {phi: tracer.proxy(tensor) for phi, tensor in tensors.items()}
    for variable, own in zip(variables, leaf_phis, strict=True):
        variable.assign(rebuilt(variable.values[0], variable.name, {name: proxies[x] for name, x in own.items()}))


def _variable_leaves(variable: _Variable, before: State) -> dict[str, list[Any]]:
    """Returns a variable's leaves that need merging. It raises `NotKept` if some path leaves the variable unset."""
    if any(value is UNBOUND for value in variable.values):
        raise NotKept(f"{variable.name} is not set on every path; give it a value before")
    return leaves_to_merge(variable.values, variable.name, before)
