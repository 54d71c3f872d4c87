"""The schema of `manifest.json`, the index of a saved `.motune` file, as msgspec structs. `Manifest` is the root.

Every field name here is part of the format, which `docs/formats.md` specifies. An unknown JSON key is an error, since a
reader that ignored the key might compute something else.

A *member* is a file in the zip. A *signature* is the argument types, shapes and static values that a graph was made
for, and *named sizes* are symbolic dimensions. A *site* is a matrix product in the source, identified by a string
`key`, and a *level* is a precision for a site. The *plan* is the list of what tuning chose, and the *guard* is the
run-time error check.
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
    """One parameter of the Python function, or of the PyTorch module's `forward`."""

    name: str
    #: One of `PARAMETER_KINDS`.
    kind: str
    optional: bool


class IdentityEntry(Record, frozen=True):
    """An `a is b` test on two arrays that the function made while it was traced.

    `holds` is the test's outcome, which every later call must repeat, and `place` is its source line.
    """

    #: The indices of the two arrays among the graph's inputs. `other` is None if the second array was a constant.
    argument: int
    other: int | None
    holds: bool
    place: str


class SignatureEntry(Record, frozen=True):
    """One trace of a Python function: its graph, and how its arguments and results map to the graph's."""

    #: The member that holds the graph.
    graph: str
    #: The call's arguments and its return value, as `values.py` encodes them.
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
    #: From version 2 on: the member with the original graph if it has named sizes, and the text of the pipeline of
    #: passes that the user added.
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
    #: The call's arguments and its return value, as `values.py` encodes them, with `...` for each tensor.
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

    #: The routine's name, a hash of the call stack, and perhaps a class of shapes.
    key: Annotated[str, Meta(max_length=200)]
    #: The guard's five limits: the four that `SiteLimitsEntry` has, and a limit on a factorisation's condition
    #: estimate. None means that the site has no guard.
    limits: Annotated[list[Limit], Meta(min_length=5, max_length=5)] | None


class CommandEntry(Record, frozen=True, tag_field="kind", tag="command"):
    """A tuned command: an executable whose BLAS calls motune intercepts. It exists from version 2 on."""

    sites: list[CallSiteEntry]
    #: The file name of each binary on the sites' call stacks, and a hash that changes when the binary is rebuilt.
    modules: list[tuple[str, Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]]]


ProgramEntry = FunctionEntry | GraphEntry | ModelEntry | ModuleEntry


class ChoiceEntry(Record, frozen=True):
    """One decision of the plan. It mirrors `ir.plan.Choice`.

    `key` says what the decision is for. By `kind`, `choice` is the level of a site ("level"), the level at which a
    linear solve factorises ("refinement"), the levels of a loop's early iterations, as in `int16,fp32` ("schedule"), or
    the type in which the program stores its values ("storage").
    """

    kind: str
    key: str
    choice: str

    def __post_init__(self) -> None:
        # `level_named` raises an error for an unknown level. This check also runs when saving, so a decision that the
        # format lacks cannot produce a file that fails to load.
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
    """The guard's limits on one site's products.

    `size` and `error` limit the root mean square of the result and of its error, and `relative` limits their ratio.
    `residual` limits the error relative to the result without its dominant components (see `ir.readings.Readings`).
    `depths` is the least and the greatest inner dimension K at which the limits were measured.
    """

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
    #: From version 2 on: the limit on each output's predicted error, whether the limits on float outputs are absolute
    #: instead of relative, and whether the limits in `sites` apply to every call.
    outputs: list[Limit] | None = None
    absolute: bool = False
    watches_products: bool = True


class ServedEntry(Record, frozen=True):
    """A signature that was called, and has no graph of its own because a graph with named sizes served it.

    It is kept so that a native library exported from the loaded program has a function for this signature.
    """

    #: `place` is the signature's position among all the signatures. `like` is the index of a stored signature that
    #: differs from this one only in `dimensions`, the extents and the int arguments.
    place: Annotated[int, Meta(ge=1)]
    like: Annotated[int, Meta(ge=0)]
    dimensions: list[int]


class Manifest(Header, frozen=True, forbid_unknown_fields=True):
    """The whole of `manifest.json`."""

    program: ProgramEntry | CommandEntry
    plan: list[ChoiceEntry]
    #: The name of the CPU or GPU to compile for, and the number of threads. None leaves each to the loading machine.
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
    #: For a program that was quantised to integers throughout: each tensor's calibrated `(low, high, least_peak)`, as
    #: in `ir.plan.TensorRange`. The dict's key is a digest of the operators of the graphs that the ranges are for.
    ranges: (
        dict[str, list[tuple[Annotated[float, Meta(ge=-sys.float_info.max, le=0)], _Magnitude, _Magnitude]]] | None
    ) = None
