"""Gives a variable one value where several ways, or the turns of a loop, each set it.

The value is a new array. If a way leaves an older array there, the two become twins, so a program whose result depends
on their being one is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from motune.frontends.nesting import leaves, map_leaves
from motune.frontends.numpy.control.jumps import Block, Jump, Site
from motune.frontends.numpy.control.state import UNBOUND, Checkpoint, NotKept, Slot, State, StaticWrite
from motune.frontends.numpy.control.ways import Explorer, Way, is_linear, record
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
    """What a variable must keep, whatever its data."""

    form: Form
    type: TensorType
    is_contiguous: bool

    def __str__(self) -> str:
        return (
            f"a Python {type(self.type.dtype.type().item()).__name__}" if self.form is Form.NUMBER else str(self.type)
        )

    def tensor(self, r: Recorder, value: Op) -> Tensor:
        return replace((Tensor.fresh if self.is_contiguous else Tensor.unordered)(Value(r, value)), form=self.form)


def kind_of(r: Recorder, value: Any, name: str) -> Kind:
    if type(value) in (bool, float, complex) or (type(value) is int and abs(value) < 2**63):
        return Kind(Form.NUMBER, TensorType(_NUMBERS[type(value)], ()), True)
    if (tensor := _tensor(r, value)) is None:
        raise NotKept(f"{name} changes, and is a {type(value).__name__}; only numbers and arrays may")
    return Kind(tensor.form, tensor.type, tensor.is_contiguous)


def common_kind(x: Kind, y: Kind, name: str, widens: bool) -> Kind:
    """With `widens`, a Python number takes the type of the scalar that it becomes, as a sum that starts at 0 does."""
    is_alike = same(x.type.shape, y.type.shape) or (not varies((x.type, y.type)) and x.type.shape == y.type.shape)
    if x.form is y.form and x.type.dtype == y.type.dtype and is_alike:
        return replace(x, is_contiguous=x.is_contiguous and y.is_contiguous)
    for number, other in ((x, y), (y, x)) if widens else ():
        kinds = number.type.dtype.kind + other.type.dtype.kind
        fits = kinds in ("bb", "if", "ff", "fc", "ic") or number.type.dtype == other.type.dtype
        if number.form is Form.NUMBER and other.form is not Form.ARRAY and fits:
            return other
    raise NotKept(f"{name} changes from {x} to {y}; give it that type from the start")


def read(r: Recorder, value: Any, kind: Kind) -> Op:
    tensor = _tensor(r, value)
    return tensor.read().cast(kind.type.dtype).op if tensor else r.scalar(value, kind.type.dtype)


def buffers_of(r: Recorder, value: Any) -> list[Buffer]:
    """The memory that an array may be in."""
    tensor = _tensor(r, value)
    return [tensor.buffer, *tensor.buffer.twins] if tensor and tensor.form is Form.ARRAY else []


def _tensor(r: Recorder, value: Any) -> Tensor | None:
    if type(value) in PROXIES.values():
        return value._tensor  # type: ignore[no-any-return]
    return as_tensor(r, value) if isinstance(value, np.ndarray | np.generic) else None


def parts(values: Sequence[Any], name: str, before: State) -> dict[str, list[Any]]:
    """By their paths, the leaves that differ between some values, or are new. Around those, all must be built alike."""
    first, *others = flat = [leaves(value, name) for value in values]
    if any([*other] != [*first] for other in others):
        raise NotKept(f"{name} changes its length or its entries; keep them the same")
    columns = {path: [each[path] for each in flat] for path in first}
    return {path: x for path, x in columns.items() if _is_new(x[0], before) or not all(_is_same(x[0], y) for y in x)}


def _is_new(value: Any, before: State) -> bool:
    """Whether it needs an op that was recorded since, and that is of no use outside its own region."""
    if type(value) not in PROXIES.values() or (tensor := value._tensor).is_static or tensor.as_size is not None:
        return False
    return tensor.buffer not in before.buffers or any(isinstance(step, Window) for step in tensor.steps)


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is type(y) and type(x) in ATOMS and repr(x) == repr(y))


def rebuilt(value: Any, name: str, new: dict[str, Any]) -> Any:
    return map_leaves(lambda leaf, path: new.get(path, leaf), value, name)


def live_slots(before: State, ways: Iterable[Way], blocks: Iterable[Block], site: Site) -> list[Slot]:
    """What any of the ways changes, but for the function's dead variables."""
    cells = (zip(block.__code__.co_freevars, block.__closure__ or (), strict=True) for block in blocks)
    dead = {id(cell) for pairs in cells for name, cell in pairs if name in site.dead}
    changed = (slot for way in ways if way.state for slot in before.changed(way.state) if slot.address not in dead)
    return [*dict.fromkeys(changed)]


def enter_graph(r: Recorder, buffers: Iterable[Buffer]) -> None:
    """For arrays that are to be twins. NumPy's own writes to a fixed array would put no twin in doubt."""
    for buffer in buffers:
        if isinstance(buffer.memory, np.ndarray) and buffer.memory.flags.writeable and not buffer.is_foreign:
            buffer.enter_graph(r, buffer.memory)


def entwine(r: Recorder, new: Buffer, old: Collection[Buffer]) -> None:
    enter_graph(r, old)
    for buffer in old:
        new.add_twin(buffer)


def join(tracer: Tracer, site: Site, block: Block, widens: bool) -> Jump | None:
    """Traces every way through a block, and leaves the state in which they meet."""
    while True:
        checkpoint = Checkpoint(tracer, [block])
        try:
            explorer = Explorer(tracer, checkpoint, block)
            break
        except StaticWrite:
            continue
    r, ways = tracer.recorder, explorer.ways
    if not ways or (explorer.error and not widens and r.stack.has_handler()):
        if widens and explorer.error:
            raise explorer.error
        raise NotKept("the program raises an exception here")
    if is_linear(explorer.tree):
        record(r, explorer.tree, [])
        assert ways[0].state
        ways[0].state.restore()
        return ways[0].jump
    before, states = checkpoint.state, [way.state for way in ways if way.state]
    variables = [
        _Variable(str(slot), before[slot], [state[slot] for state in states], slot.set)
        for slot in live_slots(before, ways, [block], site)
    ]
    results: list[Any] = []
    variables.append(_Variable("the result", UNBOUND, [way.jump and way.jump.value for way in ways], results.append))
    _meet(tracer, before, explorer, variables, widens)
    return Jump("return", results[0])


@dataclass(frozen=True)
class _Variable:
    name: str
    before: Any
    #: On each way.
    values: Sequence[Any]
    assign: Callable[[Any], None]


@dataclass(eq=False)
class _Column:
    """One leaf of a variable, on each way."""

    values: Sequence[Any]
    kind: Kind
    initial: Op | TensorType
    #: On each way, the memory that it may be in.
    memory: list[Collection[Buffer]] = field(default_factory=list)


def _meet(tracer: Tracer, before: State, explorer: Explorer, variables: Sequence[_Variable], widens: bool) -> None:
    r, ways, states = tracer.recorder, explorer.ways, [way.state for way in explorer.ways if way.state]
    #: Variables that hold the same objects on every way share a column, and so stay one object.
    columns: dict[tuple[int, ...], _Column] = {}

    def column_of(variable: _Variable, path: str, values: list[Any]) -> _Column:
        if (key := tuple(map(id, values))) not in columns:
            kind = functools.reduce(lambda x, y: common_kind(x, y, path, widens), (kind_of(r, x, path) for x in values))
            old = _tensor(r, leaves(variable.before, variable.name).get(path))
            # A way that leaves the value as it was, or updates it, can then do so in place.
            is_start = old and not old.buffer.doubt and not old.steps and same(old.type, kind.type)
            columns[key] = _Column(values, kind, old.read().op if old and is_start else kind.type)
        return columns[key]

    paths = [{path: column_of(x, path, values) for path, values in _parts(x, before).items()} for x in variables]
    written = [*dict.fromkeys(buffer for state in states for buffer in before.written(state))]
    for number, way in enumerate(ways):
        with way.resumed(r) as state:
            way.values = [read(r, x.values[number], x.kind) for x in columns.values()]
            way.values += filter(None, (state.buffers[buffer].value for buffer in written))
            for column in columns.values():
                column.memory.append({*buffers_of(r, column.values[number])})
    before.restore()
    joined = record(
        r, explorer.tree, [*(x.initial for x in columns.values()), *filter(None, (x.value for x in written))]
    )
    for buffer, value in zip(written, joined[len(columns) :], strict=True):
        buffer.value = value
    for buffer in before.buffers:
        buffer.doubt = max(state.buffers[buffer].doubt for state in states)
    tensors = {column: column.kind.tensor(r, value) for column, value in zip(columns.values(), joined, strict=False)}
    for column, tensor in tensors.items():
        entwine(r, tensor.buffer, [x for each in column.memory for x in each if x in before.buffers or x.is_foreign])
        for other in (x for x in tensors if any(map(set.intersection, map(set, x.memory), column.memory))):
            tensor.buffer.add_twin(tensors[other].buffer)
    proxies = {column: tracer.proxy(tensor) for column, tensor in tensors.items()}
    for variable, own in zip(variables, paths, strict=True):
        variable.assign(rebuilt(variable.values[0], variable.name, {path: proxies[x] for path, x in own.items()}))


def _parts(variable: _Variable, before: State) -> dict[str, list[Any]]:
    if any(value is UNBOUND for value in variable.values):
        raise NotKept(f"{variable.name} is not set on every way; give it a value before")
    return parts(variable.values, variable.name, before)
