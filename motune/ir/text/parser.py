"""Parses the IR's text form, which `docs/ir.md` specifies, into a `Graph`, by recursive descent.

Nesting is limited and no literal is expanded, so time and memory are proportional to the length of the text. An
operator's attributes are parsed according to the annotations of its dataclass fields, so a new operator needs no code
here.
"""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import functools
import re
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import msgspec
import numpy as np

from motune.errors import IRError
from motune.ir.control import Control  # noqa: F401  Defines loops and branches.
from motune.ir.graph import Builder, Graph, Location, Op
from motune.ir.limits import MAX_NESTING, MAX_OPS, MAX_RANK, require_shape
from motune.ir.ops import Bundled, Elementwise, Input, Operator
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.plan import FIELD_NAMES, Plan
from motune.ir.regions import Group  # noqa: F401  Defines the operators with regions.
from motune.ir.sizes import Condition, Sizes, assuming, names_in, parse_size, within
from motune.ir.sizes.conditions import MAX_VALUE, RELATIONS
from motune.ir.text import literals
from motune.ir.text.lexer import Lexer
from motune.ir.text.printer import VERSION
from motune.ir.types import DTYPES, Array, DType, Shape, TensorType

#: A callback that returns the array for a constant that the text refers to as `external "name"`.
Fetch = Callable[[str], Array]


def parse(text: str | bytes, filename: str = "<text>", *, locate: bool = False, fetch: Fetch | None = None) -> Graph:
    """Returns the graph that `text` describes. Any fault raises an `IRError` that starts with `filename:line:`.

    With `locate`, an op that has no source location is located at the line of `text` that defines it.
    """
    if isinstance(text, bytes):
        text = _decode(text, filename)
    if not isinstance(text, str):
        raise IRError(f"parse takes the text of a graph, not a {type(text).__name__}; read the file first")
    parser = _Parser(text.removeprefix("\ufeff"), filename if locate else None, fetch)
    try:
        return parser.graph()
    except IRError as error:
        raise IRError(f"{filename}:{parser.tokens.line}: {error}") from None


def _decode(data: bytes, filename: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise IRError(f"{filename}:{line}: this is not motune IR, which is text in UTF-8") from None


class _Parser:
    """Has one method for each rule of the grammar.

    Each method checks a line before it consumes the newline, so that errors name the right line. If `filename` is
    given, an op without a source location is located at its line in that file.
    """

    def __init__(self, text: str, filename: str | None, fetch: Fetch | None) -> None:
        self.tokens = Lexer(text)
        self.filename, self.fetch = filename, fetch
        self.lines = text.split("\n") if filename else []
        self.builder = Builder("")
        self.values: dict[str, Op] = {}
        #: The current nesting depth and the number of ops so far, both of which are limited.
        self.depth = self.ops = 0
        #: Whether the text's version has symbolic sizes.
        self.allows_sizes = False
        self.operators = {kind.mnemonic: kind for kind in _operator_classes(Operator)}
        #: The method that parses an attribute, by the annotation of its field.
        self.readers: dict[Any, Callable[[], Any]] = {
            str: self.string,
            int: lambda: self.extent() if self.tokens.kind == "string" else self.integer(),
            bool: lambda: self.element(DTYPES["bool"]).item(),
            float: self.number,
            tuple[float, ...]: lambda: self.listed(self.number),
            tuple[int, ...]: self.integers,
            tuple[TensorType, ...]: lambda: self.listed(self.type),
            DType: self.dtype,
            Array: self.array,
            Graph: self.region,
            Graph | None: self.region,
        }

    def graph(self) -> Graph:
        self.version()
        self.tokens.expect("graph")
        self.builder.name = self.string()
        graph = self.block()
        self.tokens.skip_blank_lines()
        self.tokens.take("nothing after the graph", "end")
        return graph

    def region(self) -> Graph:
        """Parses a nested graph, such as a loop's body. It cannot refer to the values of the enclosing graph."""
        outer = self.builder, self.values
        self.builder, self.values = Builder(""), {}
        with self.nested():
            body = self.block()
        self.builder, self.values = outer
        return body

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise IRError(f"this is nested past the limit of {MAX_NESTING} levels; flatten it")
        yield
        self.depth -= 1

    def block(self) -> Graph:
        """Parses `(inputs) { ... }`, for the whole graph or for a region."""
        tokens = self.tokens
        tokens.expect("(")
        inputs = tokens.until(")", self.input)
        tokens.expect("{")
        line = tokens.line
        tokens.end_line()
        # Bring the block's symbolic sizes into scope. A region adds its loop index to the enclosing graph's sizes.
        with (within if self.depth else assuming)(self.declarations()) as scope:
            # An input's type may use the sizes that are declared below it, so the inputs are built only here. The line
            # number is set back meanwhile, so that an error names the line of the inputs.
            body, tokens.line = tokens.line, line
            for name, dtype, shape in inputs:
                self.define(name, self.builder.input(name, TensorType(dtype, shape)))
            tokens.line = body
            graph = self.body()
        return dataclasses.replace(graph, sizes=scope.sizes)

    def declarations(self) -> Sizes:
        """Parses the lines that declare symbolic sizes, and the conditions on them.

        `size n = 8` declares a name with an example value, and `assume "n >= 2"` a condition under which the block is
        valid.
        """
        tokens, values, conditions = self.tokens, dict[str, int](), list[Condition]()
        while tokens.accept("size"):
            name = self.string()
            tokens.expect("=")
            is_new = name.isidentifier() and name not in values
            if not is_new or not 0 <= values.setdefault(name, self.integer()) <= MAX_VALUE:
                raise IRError("a size needs a name of its own, and a value from 0 to 2^48")
            tokens.end_line()
        while tokens.accept("assume"):
            sides = re.split(f"({'|'.join(RELATIONS)})", self.string())
            if len(sides) != 3:
                raise IRError(f"a condition compares two sizes by one of {' '.join(RELATIONS)}")
            size = parse_size(sides[0].strip()) - parse_size(sides[2].strip())
            conditions.append(Condition(size, sides[1], self.string() if tokens.accept("@") else ""))
            # The example values must meet the conditions, except in a region. A region's conditions hold only in the
            # iterations in which the region runs, and the example value of the index may be another iteration.
            if not self.depth and not ({*names_in(size)} <= {*values} and conditions[-1].holds(values)):
                raise IRError(f"the declared sizes do not meet the condition {conditions[-1]}")
            tokens.end_line()
        return Sizes(tuple(values.items()), tuple(conditions))

    def body(self) -> Graph:
        """Parses the rest of a block: its plan, ops, writes and `return`, and the closing brace."""
        tokens, plan = self.tokens, self.plan()
        while tokens.kind in ("value", "("):
            self.op()
        writes: dict[Op, Op] = {}
        while tokens.accept("write"):
            self.write(writes)
        if not tokens.accept("return"):
            raise tokens.unexpected("'write' or 'return'" if writes else "'%name = ...', 'write' or 'return'")
        results = tokens.separated(self.use) if tokens.kind == "value" else []
        tokens.end_line()
        tokens.expect("}")
        graph = self.builder.finish(results, [(op, writes[op]) for op in self.builder.inputs if op in writes])
        return dataclasses.replace(graph, plan=plan)

    def plan(self) -> Plan:
        """Parses the `plan` lines, which hold the tuning decisions that no pass has applied yet."""
        fields, plan = dict[str, Any](), Plan()
        while self.tokens.accept("plan"):
            fields.update([self.field()])
            try:
                plan = msgspec.convert(fields, Plan, strict=False)
            except msgspec.ValidationError as error:
                raise IRError(f"this is not part of a plan: {error}") from None
            self.tokens.end_line()
        return plan

    def field(self) -> tuple[str, Any]:
        """Parses one `name=data` pair of a plan."""
        name = self.tokens.take("a field's name", "word")
        if name not in FIELD_NAMES:
            raise IRError(f"a plan has no {name!r}{_hint(name, FIELD_NAMES)}")
        self.tokens.expect("=")
        return name, self.data()

    def data(self) -> Any:
        """Parses a value in a plan: a string, a list or a record. `plan` converts the strings to the fields' types."""
        with self.nested():
            if self.tokens.accept("["):
                return self.tokens.until("]", self.data)
            if self.tokens.accept("{"):
                # Parse fields until the closing brace is consumed.
                return dict(self.field() for _ in iter(lambda: self.tokens.accept("}"), True))
            return self.string()

    def version(self) -> None:
        self.tokens.skip_blank_lines()
        if not self.tokens.accept("moir"):
            raise IRError(f"this is not motune IR, which starts with the line 'moir {VERSION}'")
        version = self.integer()
        if not 1 <= version <= VERSION:
            raise IRError(f"the text has format {version}, and this motune reads {VERSION}; upgrade motune")
        self.allows_sizes = version > 1
        self.tokens.end_line()

    def input(self) -> tuple[str, DType, Shape]:
        name = self.name()
        self.tokens.expect(":")
        return name, self.dtype(), self.integers()

    def op(self) -> None:
        """Parses one line such as `%x = add %a, %b : f32[2]`, and appends its op."""
        tokens, line = self.tokens, self.tokens.line
        self.ops += 1
        if self.ops > MAX_OPS:
            raise IRError(f"the graph passes the limit of {MAX_OPS:,} operators; split it into several")
        has_several = tokens.accept("(")
        names = tokens.until(")", self.name) if has_several else [self.name()]
        tokens.expect("=")
        mnemonic = tokens.take("an operator", "word")
        operands = tokens.separated(self.use) if tokens.kind == "value" else []
        operator = self.operator(mnemonic)
        declared = self.type() if tokens.accept(":") else None
        self.builder.location = self.location() if tokens.accept("@") else self.own_location(line)
        if tokens.kind != "newline":
            raise tokens.unexpected("the end of the line")
        op = self.builder.add(operator, *operands)
        for name, value in zip(names, self.results(op, len(names)) if has_several else [op], strict=True):
            self.define(name, value)
        if declared not in (None, op.type):
            raise IRError(f"{mnemonic} gives {op.type} here, not the declared {declared}")
        tokens.end_line()

    def results(self, op: Op, count: int) -> list[Op]:
        """Appends and returns an op for each result of `op`, which must have `count` of them."""
        types = (operand.type for operand in op.operands)
        if not isinstance(op.operator, Bundled) or len(extracts := op.operator.extracts(*types)) != count:
            raise IRError(f"{op.operator.mnemonic} does not give a list of {count} results")
        return [self.builder.add(extract, op) for extract in extracts]

    def write(self, writes: dict[Op, Op]) -> None:
        """Parses `%input = %value` after `write`, which gives a mutated input its final value."""
        target = self.use()
        self.tokens.expect("=")
        value = self.use()
        if not isinstance(target.operator, Input) or target in writes:
            raise IRError("only an input can be written, and only once")
        if value.type != target.type:
            raise IRError(f"an input of {target.type} cannot hold {value.type}")
        writes[target] = value
        self.tokens.end_line()

    def operator(self, mnemonic: str) -> Operator:
        """Parses the attributes of the operator with this mnemonic, and returns the operator."""
        if mnemonic in FUNCTIONS:
            return Elementwise(mnemonic)
        if mnemonic not in self.operators:
            raise IRError(f"there is no operator {mnemonic!r}{_hint(mnemonic, [*self.operators, *FUNCTIONS])}")
        kind = self.operators[mnemonic]
        annotations, required = _attributes(cast(Any, kind))
        given: dict[str, Any] = {}
        while self.tokens.kind == "word":
            name = self.tokens.advance()
            if name not in annotations:
                raise IRError(f"{mnemonic} has no attribute {name!r}{_hint(name, annotations)}")
            if name in given:
                raise IRError(f"the attribute {name!r} is given twice")
            self.tokens.expect("=")
            given[name] = self.readers[annotations[name]]()
        if missing := [name for name in required if name not in given]:
            raise self.tokens.unexpected(f"the attribute '{missing[0]}=' of {mnemonic}")
        return kind(**given)

    def location(self) -> Location:
        file = self.string()
        self.tokens.expect(":")
        return Location(file, self.integer(), self.string() if self.tokens.kind == "string" else "")

    def own_location(self, line: int) -> Location | None:
        """Returns this line of the text as a source location, or None unless `parse` was given `locate`."""
        return Location(self.filename, line, self.lines[line - 1].strip()[:200]) if self.filename else None

    def name(self) -> str:
        return literals.parse_string(self.tokens.take("a value such as %x", "value")[1:])

    def define(self, name: str, value: Op) -> None:
        if name in self.values:
            raise IRError(f"%{literals.format_string(name)} is defined twice; give each value its own name")
        self.values[name] = value

    def use(self) -> Op:
        """Parses a reference to a value, and returns the op that defines it."""
        name = self.name()
        if name not in self.values:
            raise IRError(f"%{literals.format_string(name)} is not defined above this line")
        return self.values[name]

    def string(self) -> str:
        return literals.parse_string(self.tokens.take("a word or a quoted string", "word", "string"))

    def integer(self) -> int:
        if not re.fullmatch(literals.INTEGER, self.tokens.text) or abs(int(self.tokens.text)) >= 2**63:
            raise self.tokens.unexpected("a 64-bit integer")
        return int(self.tokens.advance())

    def extent(self) -> int:
        """Parses an integer or, from version 2 on, a symbolic size."""
        is_expression = self.allows_sizes and (self.tokens.kind == "string" or self.tokens.text.isidentifier())
        return parse_size(self.string()) if is_expression else self.integer()

    def listed(self, item: Callable[[], Any]) -> tuple[Any, ...]:
        self.tokens.expect("[")
        return tuple(self.tokens.until("]", item))

    def integers(self) -> tuple[int, ...]:
        """Parses a list with an integer or a symbolic size for each axis, such as the shape `[n,4]`."""
        items = self.listed(self.extent)
        if len(items) > MAX_RANK:
            raise IRError(f"a tensor has at most {MAX_RANK} axes, and this list has {len(items)} entries")
        return items

    def number(self) -> float:
        return float(self.element(DTYPES["f64"]))

    def dtype(self) -> DType:
        if self.tokens.text not in DTYPES:
            raise self.tokens.unexpected(f"an element type ({', '.join(DTYPES)})")
        return DTYPES[self.tokens.advance()]

    def type(self) -> TensorType:
        dtype, shape = self.dtype(), self.integers()
        require_shape(shape)
        return TensorType(dtype, shape)

    def element(self, dtype: DType) -> Array:
        return literals.parse_element(self.tokens.take("a number", "word"), dtype)

    def array(self) -> Array:
        """Parses a constant: its type, and then its elements, base64 data or an `external` name."""
        type = self.type()
        self.tokens.expect("(")
        if self.tokens.accept("base64"):
            array = literals.parse_bytes(self.tokens.take("a quoted string", "string")[1:-1], type)
            self.tokens.expect(")")
        elif self.tokens.accept("external"):
            array = self.external(type)
            self.tokens.expect(")")
        else:
            elements = np.array(self.tokens.until(")", lambda: self.element(type.dtype)), type.dtype)
            if elements.size not in (1, type.size):
                raise IRError(f"{type} takes {type.size} elements, or one for all, and got {elements.size}")
            array = elements.reshape(type.shape if elements.size == type.size else ())
        return np.broadcast_to(array, type.shape)

    def external(self, type: TensorType) -> Array:
        """Fetches a constant that is stored outside the text. An axis of extent 1 there broadcasts to `type`."""
        if not self.fetch:
            raise IRError("only a .motune file has external constants; print its graph with str(tuned.graph)")
        name = self.string()
        stored = TensorType.of(array := self.fetch(name))
        extents = zip(stored.shape, type.shape, strict=False)
        if (stored.dtype, stored.rank) != (type.dtype, type.rank) or any(n not in (1, m) for n, m in extents):
            raise IRError(f"{name!r} holds {stored}, which does not fill {type}")
        return array


def _operator_classes(base: Any) -> Iterator[type[Operator]]:
    """Yields the subclasses of `base` that the text names by their class's mnemonic.

    An `Input` appears only in a block's header, and an `Elementwise` op is named by its function, such as `add`.
    """
    for kind in base.__subclasses__():
        if "mnemonic" in vars(kind) and kind not in (Input, Elementwise):
            yield kind
        yield from _operator_classes(kind)


@functools.cache
def _attributes(kind: Any) -> tuple[dict[str, Any], list[str]]:
    """Returns an operator's attributes with their annotations, and the names of those that have no default."""
    hints, fields = typing.get_type_hints(kind), dataclasses.fields(kind)
    required = [field.name for field in fields if field.default is dataclasses.MISSING]
    return {field.name: hints[field.name] for field in fields}, required


def _hint(word: str, choices: Iterable[str]) -> str:
    """Returns a "did you mean" suffix for an error message, or "" if no choice is close."""
    close = difflib.get_close_matches(word[:40], list(choices), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""
