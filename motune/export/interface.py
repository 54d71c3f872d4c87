"""An export's C interface: its names, its arrays, and the C text that describes them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from motune.backends.cpu import Target
from motune.backends.cpu.exported import Offer, Status, Symbols
from motune.ir.graph import Graph
from motune.ir.ops import Input
from motune.ir.sizes import assuming, substituted
from motune.ir.types import TensorType

#: The functions that every export has after its prefix, in the order of the fields of `Symbols`.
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
    """An array that a run function takes."""

    #: "in", "inout" or "out".
    role: str
    name: str
    identifier: str
    type: TensorType

    @property
    def declaration(self) -> str:
        element = _C_TYPES.get(self.type.dtype.name, f"{self.type.dtype.name}_t")
        return f"{'const ' * (self.role == 'in')}{element} *{self.identifier}"


@dataclass(frozen=True)
class Interface:
    program: str
    #: What the C names are made from.
    stem: str
    offer: Offer
    target: Target
    threads: int | None
    notes: Sequence[str]

    @property
    def prefix(self) -> str:
        return c_prefix(self.stem)

    @property
    def symbols(self) -> Symbols:
        prefix = self.prefix
        runs = [f"{prefix}_run", *(f"{prefix}_run_{number}" for number in range(2, len(self.offer.calls) + 1))]
        fields: list[Any] = [*(f"{prefix}_{name}" for name in _FUNCTIONS), runs]
        return Symbols(*fields)

    def render(self, template: str) -> str:
        fixed = (parameters_of(call.tries[0], call.sizes) for call in self.offer.calls)
        signatures = dict(zip(self.symbols.runs, fixed, strict=True))
        sized = parameters_of(self.offer.gates[-1].tries[0]) if self.offer.gates else []
        integers = {
            f"int{number}_{_identifier(name)}".rstrip("_"): name for number, name in enumerate(self.offer.integers)
        }
        return render(template, it=self, signatures=signatures, sized=sized, integers=integers, statuses=Status)


def render(template: str, **values: object) -> str:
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
    words = _identifier(stem)
    return words if words[:1].isalpha() else f"program_{words}".rstrip("_")


def parameters_of(graph: Graph, sizes: Mapping[str, int] | None = None) -> list[Parameter]:
    with assuming(graph.sizes):
        types = {op: substituted(op.type, sizes or {}) for op in (*graph.inputs, *graph.results)}
    written = {target for target, _ in graph.writes}
    names = [op.operator.name for op in graph.inputs if isinstance(op.operator, Input)]
    # The role and the number keep a name clear of keywords, macros and the other names.
    inputs = [
        Parameter(role, name, f"{role}{number}_{_identifier(name)}".rstrip("_"), types[op])
        for number, (op, name) in enumerate(zip(graph.inputs, names, strict=True))
        for role in ["inout" if op in written else "in"]
    ]
    return inputs + [Parameter("out", f"result {n}", f"out{n}", types[op]) for n, op in enumerate(graph.results)]


def _identifier(text: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))


def _comment(text: str) -> str:
    """One line of ASCII that can neither end a comment, begin one, nor form a trigraph."""
    return re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text.encode("unicode_escape").decode())


def _literal(text: str) -> str:
    escaped = re.sub(rb"[^\w .,:;()\[\]=-]", lambda byte: b"\\%03o" % byte[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'
