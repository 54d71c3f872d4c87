"""Passes, their registry, and pipelines.

A pipeline's text is pass names between commas, each with its options in braces:
`simplify,mark,adjust{budget=1e-3 levels=int8,int16 pin=2:fp32},finalize`.
"""

from __future__ import annotations

import dataclasses
import re
import time
import typing
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from motune.errors import ArgumentError, IRError
from motune.ir.graph import Graph
from motune.ir.verifier import verify
from motune.levels.options import split_outside_braces

if TYPE_CHECKING:
    from motune.passes.context import Context


@dataclass(frozen=True)
class Pass(ABC):
    """A step from one graph to the next. A pass is a frozen dataclass whose fields are its options."""

    #: The name in a pipeline's text.
    name: ClassVar[str]

    @abstractmethod
    def run(self, graph: Graph, context: Context) -> Graph: ...


P = TypeVar("P", bound=Pass)

_NAME = r"[\w-]+"

#: Every pass that a pipeline's text can name.
PASSES: dict[str, type[Pass]] = {}


def register(cls: type[P]) -> type[P]:
    """A class decorator that adds a pass to `PASSES`."""
    if not re.fullmatch(_NAME, str(getattr(cls, "name", ""))):
        raise ArgumentError(f'{cls.__name__} needs a name of letters, digits and dashes, as in name = "my-pass"')
    if PASSES.setdefault(cls.name, cls) is not cls:
        raise ArgumentError(f"there is already a pass named {cls.name!r}; give {cls.__name__} another name")
    return cls


@dataclass(frozen=True)
class Pipeline(Pass):
    """Runs passes in order, timing each and verifying what it returns."""

    name = "pipeline"
    passes: tuple[Pass, ...]

    @classmethod
    def parse(cls, text: str) -> Pipeline:
        return cls(tuple(_parse_pass(item) for item in split_outside_braces(text)))

    def run(self, graph: Graph, context: Context) -> Graph:
        for step in self.passes:
            start = time.perf_counter()
            before, graph = graph, step.run(graph, context)
            context.timings.append((step.name, time.perf_counter() - start))
            try:
                _verify_result(before, graph)
            except IRError as error:
                raise IRError(f"the pass {step.name!r} left an invalid graph: {error}") from error
            context.after_pass(step.name, graph)
        return graph


def _verify_result(before: Graph, after: object) -> None:
    if not isinstance(after, Graph):
        raise IRError(f"it returned {type(after).__name__}; return a Graph")
    verify(after)
    # Callers and samples are matched to a graph by position.
    if _interface(after) != _interface(before):
        raise IRError(
            f"a pass must keep the inputs, the results' types and the writes of {before!r}, and got {after!r}"
        )


def _interface(graph: Graph) -> tuple[object, ...]:
    inputs = [(vars(op.operator)["name"], op.type) for op in graph.inputs]
    return inputs, [op.type for op in graph.results], [graph.inputs.index(target) for target, _ in graph.writes]


def _parse_pass(text: str) -> Pass:
    match = re.fullmatch(rf"\s*({_NAME})\s*(?:\{{(.*)\}})?\s*", text, re.DOTALL)
    if not match:
        raise ArgumentError(f"{text!r} is not a pass; write name or name{{option=value}}")
    name, body = match[1], (match[2] or "").strip()
    if name not in PASSES:
        raise ArgumentError(f"there is no pass {name!r}; choose from {', '.join(sorted(PASSES))}")
    fields = {field.name: field for field in dataclasses.fields(PASSES[name])}
    options = {}
    for item in split_outside_braces(body, r"[\s,]+(?=\w+=)") if body else ():
        option, _, value = item.partition("=")
        if option not in fields:
            raise ArgumentError(f"{name} has no option {option!r}; it takes {', '.join(fields) or 'none'}")
        try:
            options[option] = _parse_value(value, _option_type(PASSES[name], option))
        except (ValueError, KeyError):
            raise ArgumentError(f"{name}'s {option} is {fields[option].type}, and not {value!r}") from None
    for option, field in fields.items():
        if option not in options and field.default is field.default_factory is dataclasses.MISSING:
            raise ArgumentError(f"{name} needs a value for {option}; write {name}{{{option}=...}}")
    return PASSES[name](**options)


def _option_type(cls: type[Pass], option: str) -> Any:
    """An option's type, without its `| None`."""
    hint = typing.get_type_hints(cls)[option]
    if isinstance(hint, UnionType):
        return next(member for member in typing.get_args(hint) if member is not NoneType)
    return hint


def _parse_value(text: str, kind: Any) -> Any:
    """Lists are `a,b`, pairs are `a:b`, and anything else is what its type makes of the text."""
    if typing.get_origin(kind) is not tuple:
        return {"true": True, "false": False}[text] if kind is bool else kind(text)
    members = typing.get_args(kind)
    if members[-1] is ...:
        return tuple(_parse_value(item, members[0]) for item in split_outside_braces(text))
    return tuple(_parse_value(*pair) for pair in zip(text.split(":"), members, strict=True))
