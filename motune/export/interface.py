"""Describes the C interface of an exported program, and renders its header and glue code from Jinja templates.

An export has one run function for each fixed set of shapes. A program with *named sizes* (dimensions that are given at
run time) also has a `run_sized` function. All C names start with a prefix that is made from the output file's name.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from motune.backends.cpu import Target
from motune.backends.cpu.exported import ExportContents, Status, Symbols
from motune.ir.graph import Graph
from motune.ir.ops import Input
from motune.ir.sizes import assuming, substituted
from motune.ir.types import TensorType

#: The names, without the prefix, of the functions other than the fixed-shape runs, in the order of `Symbols`' fields.
_FUNCTIONS = "context_create", "context_destroy", "status_message", "fallbacks", "misses", "infer_shapes", "run_sized"
_C_TYPES = {
    "bool": "bool",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}


@dataclass(frozen=True)
class Parameter:
    """One array parameter of a generated C run function."""

    #: "in", "inout" or "out".
    role: str
    #: The name in the user's program, for comments and messages.
    name: str
    #: The name in C.
    identifier: str
    type: TensorType

    @property
    def declaration(self) -> str:
        element = _C_TYPES.get(self.type.dtype.name, f"{self.type.dtype.name}_t")
        return f"{'const ' if self.role == 'in' else ''}{element} *{self.identifier}"


@dataclass(frozen=True)
class Interface:
    """Everything that the templates need to know about one export. They receive it as `it`."""

    #: The program's name.
    program: str
    #: The text from which the prefix of the C names is made.
    stem: str
    #: The compiled graphs, and which run function uses each.
    contents: ExportContents
    target: Target
    #: The default thread count. None means one for each core.
    threads: int | None
    #: Warnings to show in the header and the help text.
    notes: Sequence[str]

    @property
    def prefix(self) -> str:
        return c_prefix(self.stem)

    @property
    def symbols(self) -> Symbols:
        """The C names of all the functions. The fixed-shape runs are `PREFIX_run`, `PREFIX_run_2` and so on."""
        prefix = self.prefix
        runs = [f"{prefix}_run", *(f"{prefix}_run_{number}" for number in range(2, len(self.contents.calls) + 1))]
        fields: list[Any] = [*(f"{prefix}_{name}" for name in _FUNCTIONS), runs]
        return Symbols(*fields)

    def render(self, template: str) -> str:
        """Returns the text of "program.h" or "signatures.c" for this export."""
        # `chain[0]` is the tuned graph, as opposed to its full-precision fallback.
        fixed = (parameters_of(call.chain[0], call.sizes) for call in self.contents.calls)
        signatures = dict(zip(self.symbols.runs, fixed, strict=True))
        # All variants of `run_sized` have the same parameters. The last has the most general shapes.
        sized = parameters_of(self.contents.sized[-1].chain[0]) if self.contents.sized else []
        # The int parameters of `run_sized`, from their C identifiers to their names in the user's program.
        integers = {
            f"int{number}_{_identifier(name)}".rstrip("_"): name for number, name in enumerate(self.contents.integers)
        }
        return render(template, it=self, signatures=signatures, sized=sized, integers=integers, statuses=Status)


def render(template: str, **values: object) -> str:
    """Renders `templates/<template>.jinja`, with the filters `comment` and `literal` for escaping text in C."""
    import jinja2  # Only an export should pay for loading it.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(comment=_comment, literal=_literal)
    return environment.get_template(f"{template}.jinja").render(values)


def c_prefix(stem: str) -> str:
    """Turns a file's stem into a C identifier that starts with a letter."""
    words = _identifier(stem)
    return words if words[:1].isalpha() else f"program_{words}".rstrip("_")


def parameters_of(graph: Graph, sizes: Mapping[str, int] | None = None) -> list[Parameter]:
    """Returns a run function's array parameters: the graph's inputs, then its results. `sizes` fixes named sizes."""
    with assuming(graph.sizes):
        types = {op: substituted(op.type, sizes or {}) for op in (*graph.inputs, *graph.results)}
    written = {target for target, _ in graph.writes}
    names = [op.operator.name for op in graph.inputs if isinstance(op.operator, Input)]
    # The role and number in front keep an identifier from clashing with keywords, macros and other parameters.
    inputs = [
        Parameter(role, name, f"{role}{number}_{_identifier(name)}".rstrip("_"), types[op])
        for number, (op, name) in enumerate(zip(graph.inputs, names, strict=True))
        for role in ["inout" if op in written else "in"]
    ]
    return inputs + [Parameter("out", f"result {n}", f"out{n}", types[op]) for n, op in enumerate(graph.results)]


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))


def _comment(text: str) -> str:
    """Escapes text for a C comment: one line of ASCII that cannot end or begin a comment, or form a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text.encode("unicode_escape").decode())


def _literal(text: str) -> str:
    """Returns text as a quoted C string literal, with octal escapes for all but harmless characters."""
    escaped = re.sub(rb"[^\w .,:;()\[\]=-]", lambda byte: b"\\%03o" % byte[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'
