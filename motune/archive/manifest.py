"""The schema of `manifest.json`, the index of a saved `.motune` file, as msgspec structs. `Manifest` is the root.

Every field name here is part of the format, which `docs/formats.md` specifies. An unknown key is an error, since a
reader that ignored one might compute something else.

A *member* is a file in the zip. A *signature* is the argument types, shapes and static values that a graph was made
for, and *named sizes* are symbolic dimensions. A *site* is a matrix product in the source, and a *level* is a precision
for it. The *guard* is the run-time error check.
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
#: The format's version. It rises with any change that an earlier release cannot read. Every earlier version must stay
#: readable.
VERSION = 2

PARAMETER_KINDS = {
    "positional": Parameter.POSITIONAL_ONLY,
    "either": Parameter.POSITIONAL_OR_KEYWORD,
    "*": Parameter.VAR_POSITIONAL,
    "keyword": Parameter.KEYWORD_ONLY,
    "**": Parameter.VAR_KEYWORD,
}


class Header(Struct, frozen=True):
    """The fields that every version has. They are read first, so that a file that is too new gets a clear error."""

    format: Literal["motune"]
    version: Annotated[int, Meta(ge=1)]


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of the entries, which rejects unknown keys."""


class ParameterEntry(Record, frozen=True):
    """One parameter of the program's Python signature."""

    name: str
    #: One of `PARAMETER_KINDS`.
    kind: str
    optional: bool


class IdentityEntry(Record, frozen=True):
    """An `a is b` test on arrays that the traced function made at `place`. Later calls must also get `holds`."""

    #: The indices of two inputs. The second is None for a constant.
    argument: int
    other: int | None
    holds: bool
    place: str


class SignatureEntry(Record, frozen=True):
    """One trace of a Python function: its graph, and how its arguments and results map to the graph's."""

    #: The member that holds the graph.
    graph: str
    #: These three are encoded by `values.py`.
    args: list[Any]
    kwargs: dict[str, Any]
    returns: Any
    #: From version 2 on.
    identities: tuple[IdentityEntry, ...] = ()


class FunctionEntry(Record, frozen=True, tag_field="kind", tag="function"):
    """A program that was traced from a Python function."""

    name: str
    parameters: list[ParameterEntry]
    signatures: Annotated[list[SignatureEntry], Meta(min_length=1)]


class GraphEntry(Record, frozen=True, tag_field="kind", tag="graph"):
    """A program that was given as IR. `graph` is the member that holds the graph to compile."""

    graph: str
    #: From version 2 on: the member with the original graph, if that has named sizes, and the user's own passes.
    source: str | None = None
    passes: str = ""


class ModelEntry(Record, frozen=True, tag_field="kind", tag="model"):
    """A program that was imported from an ONNX model."""

    #: The member that holds a `models.ModelFile`.
    model: str
    #: For each signature, the shape of every input.
    signatures: Annotated[list[tuple[tuple[int, ...], ...]], Meta(min_length=1)]
    #: From version 2 on: the user's passes, which each import of the model goes through.
    passes: str = ""


class ExportEntry(Record, frozen=True):
    """One export of a PyTorch module to ONNX. `model` is the member that holds the model."""

    model: str
    #: These three are encoded by `values.py`, with `...` for each tensor.
    args: Any
    kwargs: Any
    returns: Any
    #: The export is valid where all of these hold. Each compares an expression with 0, in which the names `d0`, `d1`
    #: and so on are the axes of all inputs, in order.
    conditions: list[tuple[str, Literal[">=", "!=", "=="]]]


class ModuleEntry(Record, frozen=True, tag_field="kind", tag="module"):
    """A program that was exported from a PyTorch module. It exists from version 2 on."""

    name: str
    parameters: list[ParameterEntry]
    exports: list[ExportEntry]
    #: For each signature, the index of an export with the same static arguments, and the shape of every input.
    signatures: Annotated[list[tuple[int, tuple[tuple[int, ...], ...]]], Meta(min_length=1)]
    passes: str


#: A limit, or None for no limit: JSON has no infinity.
Limit = Annotated[float, Meta(ge=0)] | None


def spell_limit(limit: float) -> Limit:
    """Encodes a limit for JSON. `read_limit` is the inverse."""
    return limit if math.isfinite(limit) else None


def read_limit(limit: Limit) -> float:
    return math.inf if limit is None else limit


class CallSiteEntry(Record, frozen=True):
    """One BLAS or LAPACK call site of a tuned command."""

    key: Annotated[str, Meta(max_length=200)]
    #: The guard's limits on the result's magnitude, its error, its relative error, its residual error and the condition
    #: estimate. None means that the site has no guard.
    limits: Annotated[list[Limit], Meta(min_length=5, max_length=5)] | None


class CommandEntry(Record, frozen=True, tag_field="kind", tag="command"):
    """A tuned command: an executable whose BLAS calls motune intercepts. It exists from version 2 on."""

    sites: list[CallSiteEntry]
    #: The file name of each binary on the sites' call stacks, and a hash that changes when it is rebuilt.
    modules: list[tuple[str, Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]]]


ProgramEntry = FunctionEntry | GraphEntry | ModelEntry | ModuleEntry


class ChoiceEntry(Record, frozen=True):
    """One decision of the tuned plan, such as the level of the site with this key. It mirrors `ir.plan.Choice`."""

    kind: str
    key: str
    choice: str

    def __post_init__(self) -> None:
        # This also runs when saving, so a decision that the format lacks cannot produce a file that fails to load.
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
    """The guard's limits on one site's products. `depths` is the range of K at which they were measured."""

    key: str
    size: Limit
    error: Limit
    relative: Limit
    residual: Limit
    depths: tuple[_Depth, _Depth]


class ArgumentRangeEntry(Record, frozen=True):
    """The interval in which the guard requires an argument's largest absolute value to lie."""

    name: str
    low: Annotated[float, Meta(ge=0)]
    high: Limit


class GuardEntry(Record, frozen=True):
    """All the guard's limits. It mirrors `ir.plan.Guard`."""

    sites: list[SiteLimitsEntry]
    arguments: list[ArgumentRangeEntry]
    #: From version 2 on.
    outputs: list[Limit] | None = None
    absolute: bool = False
    watches_products: bool = True


class ServedEntry(Record, frozen=True):
    """A signature that a graph with named sizes served. It is kept so that a native export has a function for it."""

    #: `place` is its position among all the signatures. `like` is the index of a stored one that differs from it only
    #: in its dimensions.
    place: Annotated[int, Meta(ge=1)]
    like: Annotated[int, Meta(ge=0)]
    dimensions: list[int]


class Manifest(Header, frozen=True, forbid_unknown_fields=True):
    """The whole of `manifest.json`."""

    program: ProgramEntry | CommandEntry
    plan: list[ChoiceEntry]
    target: str | None
    threads: Annotated[int, Meta(ge=1)] | None
    origin: Origin
    #: The member that holds the report.
    report: str
    guard: GuardEntry | None = None
    #: From version 2 on: the keys of the sites that have a second level for products with few rows, and the signatures
    #: that have no graph of their own.
    split: tuple[str, ...] = ()
    served: tuple[ServedEntry, ...] = ()
    #: For an integer-only program, the fields of each tensor's `ir.plan.TensorRange`, by a digest of the graph's
    #: operators.
    ranges: (
        dict[str, list[tuple[Annotated[float, Meta(ge=-sys.float_info.max, le=0)], _Magnitude, _Magnitude]]] | None
    ) = None
