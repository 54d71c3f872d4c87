"""The schema of `manifest.json`. Every name here is part of the format.

An unknown key is an error, since a reader that passed over one might compute something else.
"""

from __future__ import annotations

import math
import sys
from inspect import Parameter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from motune.archive.contents import Origin
from motune.levels import LEVELS, level_named

NAME, REPORT = "manifest.json", "report.json"
#: It rises with any change that an earlier release cannot read. Every earlier version must stay readable.
VERSION = 2

PARAMETER_KINDS = {
    "positional": Parameter.POSITIONAL_ONLY,
    "either": Parameter.POSITIONAL_OR_KEYWORD,
    "*": Parameter.VAR_POSITIONAL,
    "keyword": Parameter.KEYWORD_ONLY,
    "**": Parameter.VAR_KEYWORD,
}


class Header(Struct, frozen=True):
    """What the manifest of every version has."""

    format: Literal["motune"]
    version: Annotated[int, Meta(ge=1)]


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class ParameterEntry(Record, frozen=True):
    name: str
    #: One of `PARAMETER_KINDS`.
    kind: str
    optional: bool


class IdentityEntry(Record, frozen=True):
    #: The indices of two inputs. The second is None for a constant.
    argument: int
    other: int | None
    holds: bool
    place: str


class SignatureEntry(Record, frozen=True):
    #: The member that holds the graph.
    graph: str
    #: These three hold values as `values` spells them.
    args: list[Any]
    kwargs: dict[str, Any]
    returns: Any
    #: From version 2 on.
    identities: tuple[IdentityEntry, ...] = ()


class FunctionEntry(Record, frozen=True, tag_field="kind", tag="function"):
    name: str
    parameters: list[ParameterEntry]
    signatures: Annotated[list[SignatureEntry], Meta(min_length=1)]


class GraphEntry(Record, frozen=True, tag_field="kind", tag="graph"):
    graph: str
    #: From version 2 on, if the program has named sizes: the member that holds it as it came, and the user's passes.
    source: str | None = None
    passes: str = ""


class ModelEntry(Record, frozen=True, tag_field="kind", tag="model"):
    #: The member that holds a `models.ModelFile`.
    model: str
    #: For each, the shape of every input.
    signatures: Annotated[list[tuple[tuple[int, ...], ...]], Meta(min_length=1)]
    #: From version 2 on: the user's passes, which each import of the model goes through.
    passes: str = ""


class ExportEntry(Record, frozen=True):
    model: str
    #: These three hold values as `values` spells them, with `...` for each tensor.
    args: Any
    kwargs: Any
    returns: Any
    #: Each compares a size with 0. The names `d0`, `d1` and so on are the axes of all inputs, in order.
    conditions: list[tuple[str, Literal[">=", "!=", "=="]]]


class ModuleEntry(Record, frozen=True, tag_field="kind", tag="module"):
    """From version 2 on."""

    name: str
    parameters: list[ParameterEntry]
    exports: list[ExportEntry]
    #: For each, the index of an export with its static arguments, and the shape of every input.
    signatures: Annotated[list[tuple[int, tuple[tuple[int, ...], ...]]], Meta(min_length=1)]
    passes: str


#: A limit, or None for no limit: JSON has no infinity.
Limit = Annotated[float, Meta(ge=0)] | None


def spell_limit(limit: float) -> Limit:
    return limit if math.isfinite(limit) else None


def read_limit(limit: Limit) -> float:
    return math.inf if limit is None else limit


class CallSiteEntry(Record, frozen=True):
    key: Annotated[str, Meta(max_length=200)]
    #: On the size, the error, the relative error, the residual and the condition.
    limits: Annotated[list[Limit], Meta(min_length=5, max_length=5)] | None


class CommandEntry(Record, frozen=True, tag_field="kind", tag="command"):
    """From version 2 on."""

    sites: list[CallSiteEntry]
    #: The name and the identity of each binary.
    modules: list[tuple[str, Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]]]


ProgramEntry = FunctionEntry | GraphEntry | ModelEntry | ModuleEntry


class ChoiceEntry(Record, frozen=True):
    kind: str
    key: str
    choice: str

    def __post_init__(self) -> None:
        # This also runs in writing, so a decision that the format lacks never makes a file that cannot be loaded.
        if self.kind in ("level", "refinement"):
            level_named(self.choice[:200])
        elif self.kind == "schedule":
            for name in self.choice.split(",", len(LEVELS)):
                level_named(name[:200])
        elif self.kind != "storage" or self.choice not in ("fp64", "fp32", "int16", "int8"):
            raise ValueError(f"there is no decision {self.kind[:40]!r} with the choice {self.choice[:40]!r}")


_Magnitude = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_Depth = Annotated[int, Meta(ge=1)]


class SiteLimitsEntry(Record, frozen=True):
    key: str
    size: Limit
    error: Limit
    relative: Limit
    residual: Limit
    depths: tuple[_Depth, _Depth]


class ArgumentRangeEntry(Record, frozen=True):
    name: str
    low: Annotated[float, Meta(ge=0)]
    high: Limit


class GuardEntry(Record, frozen=True):
    sites: list[SiteLimitsEntry]
    arguments: list[ArgumentRangeEntry]
    #: From version 2 on.
    outputs: list[Limit] | None = None
    absolute: bool = False
    watches_products: bool = True


class ServedEntry(Record, frozen=True):
    """A call that a graph with named sizes took. An export has a function for it."""

    #: Its place among all the signatures, and the index of a stored one of its family.
    place: Annotated[int, Meta(ge=1)]
    like: Annotated[int, Meta(ge=0)]
    dimensions: list[int]


class Manifest(Header, frozen=True, forbid_unknown_fields=True):
    program: ProgramEntry | CommandEntry
    plan: list[ChoiceEntry]
    target: str | None
    threads: Annotated[int, Meta(ge=1)] | None
    origin: Origin
    #: The member that holds the report.
    report: str
    guard: GuardEntry | None = None
    #: These two are from version 2 on.
    split: tuple[str, ...] = ()
    served: tuple[ServedEntry, ...] = ()
    #: By structure: the low, the high and the least peak of each tensor of an integer-only program.
    ranges: (
        dict[str, list[tuple[Annotated[float, Meta(ge=-sys.float_info.max, le=0)], _Magnitude, _Magnitude]]] | None
    ) = None
