"""The pass infrastructure: the `Pass` base class, the registry of passes, and the pass manager, `Pipeline`.

A pipeline's text is a comma-separated list of pass names, each with its options in braces:
`simplify,mark,adjust{budget=1e-3 levels=int8,int16 pin=2:fp32},finalize`.

A graph may have *named sizes* (symbolic dimensions), with *conditions* on them that a call must meet. The manager adds
to those conditions whatever a pass assumes when it compares sizes.
"""

from __future__ import annotations

import dataclasses
import re
import time
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import NoneType, UnionType
from typing import Any, ClassVar, TypeVar

from motune.backends.backend import Executable
from motune.errors import ArgumentError, IRError, unknown_name
from motune.guard.insertion import Guarded
from motune.guard.observation import Observed
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.sizes import assuming
from motune.ir.verifier import Checked, verify
from motune.levels.options import split_outside_braces
from motune.search.environment import Environment
from motune.search.findings import Findings

#: A callback that gets each pass's name, and the graph that it returned.
AfterPass = Callable[[str, Graph], None]


@dataclass
class Context(Environment):
    """The settings that the passes of one pipeline share, and the results that they leave besides the graph.

    `Environment` supplies the target, the thread count, the samples, the error metric and the cache.
    """

    after_pass: AfterPass | None = None
    #: Whether the IR verifier runs after each pass. It is off for the many candidate plans that a search compiles, and
    #: on for the chosen plan.
    verifies: bool = True
    #: The name and seconds of each pass that has run. A pass's time includes that of any passes that it runs itself.
    timings: list[tuple[str, float]] = field(default_factory=list)
    #: These four are set by the passes `adjust`, `insert-guards`, `observe` and `codegen`, in that order.
    findings: Findings | None = None
    guard: Guarded | None = None
    observed: Observed | None = None
    executable: Executable | None = None

    def compile(self, graph: Graph, plan: Plan, **options: Any) -> tuple[Executable, Observed | None]:
        """Compiles a graph under a plan (tuning's choice of precisions) for the search, in a fresh context.

        `options` go to the `finalize` pass. If they make the `observe` pass run, the second result is the object that
        reads a call's predicted errors. Otherwise it is None.
        """
        own = Context(self.target, self.threads, cache=self.cache, verifies=False)
        Pipeline((PASSES["finalize"](**options),)).run(replace(graph, plan=plan), own)
        assert own.executable
        return own.executable, own.observed


@dataclass(frozen=True)
class Pass(ABC):
    """A transformation from one graph to the next. A pass is a frozen dataclass whose fields are its options."""

    #: The name in a pipeline's text.
    name: ClassVar[str]
    #: The names of the passes that it builds on. The manager first runs any of them that is not yet done.
    requires: ClassVar[tuple[str, ...]] = ()
    #: If the pass needs sample inputs, what it does with them, such as "measures errors", for the error message.
    uses_samples: ClassVar[str] = ""
    #: Whether the pass can take fused ops. If not, the manager runs `unfuse` first. Loops and branches stay either way.
    supports_regions: ClassVar[bool] = False
    #: Whether the pass is written for named sizes, where `n == m` is false for different expressions even though some
    #: call may make them equal. If not, each `==` on sizes is decided by the values in the call being compiled, and the
    #: outcome becomes a condition of the graph.
    supports_named_sizes: ClassVar[bool] = False

    @abstractmethod
    def run(self, graph: Graph, context: Context) -> Graph: ...

    def is_done(self, graph: Graph) -> bool:
        """Returns whether the graph already has this pass's effect. If so, the pass is not run as a requirement."""
        return False


P = TypeVar("P", bound=Pass)

_NAME = r"[\w-]+"

#: Every pass that a pipeline's text can name.
PASSES: dict[str, type[Pass]] = {}


def register(cls: type[P]) -> type[P]:
    """A class decorator that adds a pass to `PASSES`."""
    if not re.fullmatch(_NAME, str(getattr(cls, "name", ""))):
        raise ArgumentError(f'{cls.__name__} needs a name of letters, digits and dashes, as in name = "my-pass"')
    if isinstance(cls.requires, str):
        raise ArgumentError(f"{cls.__name__}.requires must be a tuple; write ({cls.requires!r},) with its comma")
    if PASSES.setdefault(cls.name, cls) is not cls:
        raise ArgumentError(f"there is already a pass named {cls.name!r}; give {cls.__name__} another name")
    return cls


@dataclass(frozen=True)
class Pipeline(Pass):
    """The pass manager. It runs passes in order, each after its requirements, and verifies each result."""

    name = "pipeline"
    supports_regions = supports_named_sizes = True
    passes: tuple[Pass, ...]

    @classmethod
    def parse(cls, text: str) -> Pipeline:
        return cls(tuple(_parse_pass(item) for item in split_outside_braces(text)) if text.strip() else ())

    def run(self, graph: Graph, context: Context) -> Graph:
        run = _PipelineRun(graph, context)
        for step in self.passes:
            run.step(step)
        return run.graph


class _PipelineRun:
    """The state of one run of a pipeline, with the current graph."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        #: What the verifier has already checked, and the name of the pass that produced the current graph.
        self.checked, self.latest = Checked(), ""

    def step(self, step: Pass, waiting: tuple[str, ...] = ()) -> None:
        """Runs one pass after its requirements, then records its time, verifies its result and calls `after_pass`."""
        with assuming(self.graph.sizes):
            context, before = self.context, self.prepare(step, waiting)
        # Restoring this copy afterwards drops the entries of any passes that `step` runs itself.
        start, timings = time.perf_counter(), [*context.timings]
        self.graph, self.latest = _apply(step, before, context), step.name
        context.timings = [*timings, (step.name, time.perf_counter() - start)]
        try:
            if context.verifies and (self.graph is not before or not self.checked):
                _verify_result(before, self.graph, self.checked)
        except IRError as error:
            raise IRError(f"the pass {step.name!r} left an invalid graph: {error}") from error
        if context.after_pass:
            context.after_pass(step.name, self.graph)

    def prepare(self, step: Pass, waiting: tuple[str, ...]) -> Graph:
        """Runs the passes that `step` requires, and returns the graph. It raises if samples are needed and missing.

        `waiting` names the passes that are waiting for `step`, to detect a cycle of requirements.
        """
        if step.name in waiting:
            raise ArgumentError(f"the passes {', '.join(waiting)} require each other; drop one of the requirements")
        if step.uses_samples and not self.context.samples:
            raise ArgumentError(f"{step.name} {step.uses_samples} on samples, and there are none; give at least one")
        # `unfuse` runs before the requirements, since fused ops would hide their members from `is_done`, and again
        # after them, since a required pass may fuse ops.
        flat = [] if step.supports_regions else ["unfuse"]
        for needed in map(_parse_pass, [*flat, *step.requires, *flat] if step.requires else flat):
            if needed.name != self.latest and not needed.is_done(self.graph):
                self.step(needed, (*waiting, step.name))
        return self.graph


def _apply(step: Pass, graph: Graph, context: Context) -> Graph:
    """Runs a pass, and adds to the graph's conditions whatever the pass assumed of its sizes."""
    with assuming(graph.sizes, decides_equality=not step.supports_named_sizes) as scope:
        result = step.run(graph, context)
    if not graph.sizes or not isinstance(result, Graph):
        return result
    for condition in result.sizes.conditions:
        scope.add(condition)
    return replace(result, sizes=scope.sizes)


def _verify_result(before: Graph, after: object, checked: Checked) -> None:
    """Raises `IRError` unless a pass returned a valid graph with an unchanged interface."""
    if not isinstance(after, Graph):
        raise IRError(f"it returned {type(after).__name__}; return a Graph")
    verify(after, checked)
    # Callers and samples are matched to a graph by position.
    if _interface(after) != _interface(before):
        raise IRError(
            f"a pass must keep the inputs, the results' types and the writes of {before!r}, and got {after!r}"
        )


def _interface(graph: Graph) -> tuple[object, ...]:
    """Returns what no pass may change: the inputs' names and types, the results' types, and the written inputs."""
    inputs = [(vars(op.operator)["name"], op.type) for op in graph.inputs]
    return inputs, [op.type for op in graph.results], [graph.inputs.index(target) for target, _ in graph.writes]


def _parse_pass(text: str) -> Pass:
    """Builds a pass from its text, such as `calibrate{budget=1e-3}`."""
    # The groups are the name, and the text inside the optional braces.
    match = re.fullmatch(rf"\s*({_NAME})\s*(?:\{{(.*)\}})?\s*", text, re.DOTALL)
    if not match:
        raise ArgumentError(f"{text!r} is not a pass; write name or name{{option=value}}")
    name, body = match[1], (match[2] or "").strip()
    if name not in PASSES:
        raise unknown_name("pass", name, sorted(PASSES))
    fields = {each.name: each for each in dataclasses.fields(PASSES[name])}
    options = {}
    # A space or comma separates options only if `name=` follows, so `levels=int8,int16` stays whole.
    for item in split_outside_braces(body, r"[\s,]+(?=\w+=)") if body else ():
        option, _, value = item.partition("=")
        if option not in fields:
            raise ArgumentError(f"{name} has no option {option!r}; it takes {', '.join(fields) or 'none'}")
        try:
            options[option] = _parse_value(value, _option_type(PASSES[name], option))
        except (ValueError, KeyError):
            raise ArgumentError(f"{name}'s {option} is {fields[option].type}, and not {value!r}") from None
    for option, each in fields.items():
        if option not in options and each.default is each.default_factory is dataclasses.MISSING:
            raise ArgumentError(f"{name} needs a value for {option}; write {name}{{{option}=...}}")
    return PASSES[name](**options)


def _option_type(cls: type[Pass], option: str) -> Any:
    """Returns an option's declared type, without its `| None`."""
    hint = typing.get_type_hints(cls)[option]
    if isinstance(hint, UnionType):
        return next(member for member in typing.get_args(hint) if member is not NoneType)
    return hint


def _parse_value(text: str, kind: Any) -> Any:
    """Parses an option's value as the type `kind`. Lists are `a,b`, pairs are `a:b`, and bools `true` or `false`."""
    if typing.get_origin(kind) is not tuple:
        return {"true": True, "false": False}[text] if kind is bool else kind(text)
    members = typing.get_args(kind)
    if members[-1] is ...:
        return tuple(_parse_value(item, members[0]) for item in split_outside_braces(text))
    return tuple(_parse_value(*pair) for pair in zip(text.split(":"), members, strict=True))
