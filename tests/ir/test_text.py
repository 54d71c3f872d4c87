import contextlib
import random
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import motune
from motune.errors import IRError
from motune.ir.graph import Builder, Location
from motune.ir.ops.core import Constant, MatMul, Operator
from motune.ir.text.parser import parse
from motune.ir.types import DTYPES, TensorType
from motune.ir.verifier import verify

#: Text of format 1, with every operator and every kind of literal. It must always read back.
FORMAT_1 = r"""moir 1

graph "a name"(%x: f32[2,3], %"p['w']": f32[3,3], %0: i64[]) {
  %1 = matmul %x, %"p['w']" key=f.1a2b id=3_2 level=int8 : f32[2,3] @ "dir/f.py":12 "y = x @ p[\"w\"]"
  %2 = constant value=f32[3](0.1, -0.0, -inf) name=bias : f32[3] @ "f.py":1
  %3 = constant value=f64[2](nan, 0xfff8000000000001) : f64[2]
  %4 = constant value=bool[2](true, false) : bool[2]
  %5 = constant value=i8[1000,1000](-7) : i8[1000,1000]
  %6 = constant value=u8[0,2]() : u8[0,2]
  %7 = constant value=u8[66](base64 "AQAA{zeros}") : u8[66]
  %8 = less %1, %2 : bool[2,3]
  %9 = select %8, %1, %2 : f32[2,3]
  %10 = reduce %9 function=maximum axes=[0] : f32[1,3]
  %11 = broadcast %10 shape=[2,3] : f32[2,3]
  %12 = transpose %11 axes=[1,0] : f32[3,2]
  %13 = reshape %12 shape=[2,3] : f32[2,3]
  %14 = slice %13 starts=[1,2] sizes=[1,2] steps=[1,-2] : f32[1,2]
  %15 = update %x, %14 starts=[0,0] steps=[1,1] : f32[2,3]
  %16 = cast %0 dtype=f64 : f64[]
  write %x = %15
  return %16, %0
}
""".replace("{zeros}", "A" * 84)

QUICK = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def program(*lines):
    return "\n".join(["moir 1", "graph f(%x: f32[2,2]) {", *lines, "return", "}"])


def test_format_1_round_trips():
    graph = parse(FORMAT_1)
    verify(graph)
    assert str(graph) == FORMAT_1
    assert graph.ops[0].location == Location("dir/f.py", 12, 'y = x @ p["w"]')
    assert repr(graph) == "<Graph a name(f32[2,3], f32[3,3], i64[]) -> (f64[], i64[]), 16 ops>"


def test_a_bom_crlf_and_bytes_read_the_same():
    assert str(parse(("\ufeff" + FORMAT_1.replace("\n", "\r\n")).encode())) == FORMAT_1


def test_hand_written_text_may_be_loose():
    graph = parse("""
        // A comment, before the version.
        moir 1
        graph f(
            %a: f32[2, 2],  // Lines run together inside brackets.
            %b: f32[2],
        ) {
            %w = constant value=f32[2,2](1, 2,
                                         3, 4e0)
            %product = matmul %a, %w id="1_1"

            write %b = %b
            write %a = %product
            return
        }""")
    assert [target for target, _ in graph.writes] == list(graph.inputs)
    assert graph.ops[0].operator.value.tolist() == [[1, 2], [3, 4]]
    assert (graph.ops[1].operator.id, graph.ops[1].location) == ("1_1", None)


@QUICK
@given(st.sampled_from(list(DTYPES.values())), st.sampled_from([(), (0,), (5,), (2, 3), (9, 9)]), st.integers(0))
def test_constants_keep_every_bit(dtype, shape, seed):
    bits = np.random.default_rng(seed).choice(np.array([0, 0, 1, 127, 128, 200, 255, 255], np.uint8), 16 * 81)
    values = (bits % 2 if dtype.kind == "b" else bits).view(dtype)[: int(np.prod(shape))].reshape(shape).T
    builder = Builder("f")
    graph = builder.finish([builder.add(Constant(values))])
    with np.printoptions(precision=2, legacy="1.13"):
        read = parse(str(graph)).ops[0].operator.value
    assert (read.dtype, read.shape, read.tobytes()) == (dtype, values.shape, values.tobytes())
    assert not read.flags.writeable


@QUICK
@given(st.text() | st.sampled_from(['"', "\\", "*/ <script>", "// x", "a\nreturn", "\ud800", "\u202e", "%0", "0"]))
def test_any_string_stays_text(text):
    builder = Builder(text)
    x = builder.input(text, TensorType(DTYPES["f32"], (1, 1)))
    builder.location = Location(text, 1, text)
    printed = str(builder.finish([builder.add(MatMul(text), x, x)]))
    graph = parse(printed.encode())
    assert len(printed.splitlines()) == 6
    assert (graph.name, graph.inputs[0].operator.name, graph.ops[0].operator.key) == (text,) * 3
    assert graph.ops[0].location == builder.location


@dataclass(frozen=True)
class Leaky(Operator):
    mnemonic = "test.leaky"
    slope: float
    times: int = 1
    exact: bool = False

    def infer(self, *operands):
        return operands[0]

    def evaluate(self, *operands):
        return np.maximum(operands[0], self.slope * operands[0])


def test_a_new_operator_needs_no_change_to_the_text_form():
    graph = parse(program("%y = test.leaky %x exact=true slope=1e-2"))
    assert graph.ops[0].operator == Leaky(0.01, exact=True)
    assert "test.leaky %x slope=0.01 exact=true :" in str(graph)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%y = matmull %x, %x", "no operator 'matmull'; did you mean 'matmul'"),
        ("%y = input name=y", "no operator 'input'"),
        ("%y = add %x, %z", "%z is not defined"),
        ("%y = add %x, %y", "%y is not defined"),
        ("%x = exp %x", "%x is defined twice"),
        ("%y = add %x", "expected 2 operands"),
        ("%y = add %x %x", "expected the end of the line, and found '%x'"),
        ("%y = exp %x : f64[2,2]", r"gives f32\[2,2\] here, not the declared f64\[2,2\]"),
        ("%y = transpose %x", "expected the attribute 'axes='"),
        ("%y = transpose %x axis=[1,0]", "did you mean 'axes'"),
        ("%y = transpose %x axes=[1,0] axes=[1,0]", "given twice"),
        ("%y = cast %x dtype=f16", "expected an element type"),
        ("%y = matmul %x, %x level=fp64", "cannot run at level"),
        ('%y = matmul %x, %x key="a', "no closing quote"),
        (r'%y = matmul %x, %x key="\q"', "bad escape"),
        ("%y = constant value=u8[](256)", "'256' is not a value that u8 can hold"),
        ("%y = constant value=f32[](1e39)", "not a value that f32 can hold"),
        ("%y = constant value=f32[3](1, 2)", "takes 3 elements"),
        ('%y = constant value=f32[3](base64 "AAAA")', "takes 12 bytes"),
        ('%y = constant value=f32[3](base64 "é")', "not base64"),
        ("%y = constant value=f32[0,99999999999,99999999999](1)", "too large"),
        ("%y = broadcast %x shape=[99999999,99999999,2,2]", "too large"),
        (f"%y = reshape %x shape=[{'1,' * 32}4]", "at most 32 axes"),
        (f"%y = reshape %x shape=[{'9' * 5000}]", "64-bit integer"),
        (f"%y = reshape %x shape={'[' * 100_000}", "64-bit integer"),
        ("write %y = %x", "not defined"),
        ("exp %x", "expected '%name = ...'"),
    ],
    ids=lambda value: value[:40],
)
def test_errors_name_the_line_and_the_cause(line, cause):
    with pytest.raises(IRError, match=rf"^f\.moir:3: .*{cause}"):
        parse(program(line), "f.moir")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", ":1: this is not motune IR"),
        ("\n{}", ":2: this is not motune IR"),
        (b"moir 1\n\xff\xfe", ":2: .*UTF-8"),
        ("moir 3\n", "format 3.*upgrade"),
        (program() + "\n" + program(), ":5: expected nothing after the graph"),
        (program("%y = exp %x", "write %y = %x"), ":4: only an input"),
        (program("%y = cast %x dtype=f64", "write %x = %y"), ":4: .*cannot hold"),
        (None, "takes the text of a graph"),
    ],
)
def test_foreign_text_is_refused(text, cause):
    with pytest.raises(IRError, match=cause):
        parse(text)


def test_every_truncation_is_an_error():
    for length in range(0, len(FORMAT_1) - 1, 3):
        with pytest.raises(IRError):
            parse(FORMAT_1[:length])


def test_damaged_text_is_an_error_or_a_valid_graph():
    rng, survivors = random.Random(0), []
    for _ in range(600):
        at = rng.randrange(len(FORMAT_1))
        patch = rng.choice([*'0-9,"%[]()\n\0 ', "", "-1", "99999999999999"])
        with contextlib.suppress(IRError):
            survivors.append(parse(FORMAT_1[:at] + patch + FORMAT_1[at + rng.randrange(3) :]))
    assert survivors
    for graph in survivors:
        verify(graph)
        assert str(parse(str(graph))) == str(graph)


MORE_OPERATORS = r"""moir 1
graph more(%a: f32[3,3], %i: i64[3], %ok: bool[]) {
  %taken = take %a, %i
  %put = put %a, %i, %taken
  %sums = scan %put function=add axis=1
  %checked = check %ok kind=value message="f.py:1: no"
  %lower = cholesky %sums
  %x = triangular_solve %lower, %a lower=true unit=false
  %lu = panel_lu %x
  %pivots = extract %lu offset=64 dtype=i64 shape=[3]
  %swapped = swap_rows %x, %pivots start=0
  %qr = host_call %a function=numpy.linalg.qr arguments="[[{\"operand\": 0}], {}]" returns=[f32[3,3], f32[3,3]]
  return %swapped, %qr
}
"""


def test_shuffled_tokens_are_an_error_that_names_the_line_or_a_valid_graph():
    examples = [path.read_text() for path in sorted((Path(__file__).parents[2] / "ir").glob("*.moir"))]
    texts = [FORMAT_1, MORE_OPERATORS] * 4 + [str(parse(text)) for text in examples]
    programs = [re.findall(r'"(?:[^"\\]|\\.)*"|[%\w.+-]+|\s+|.', text) for text in texts]
    extremes = ["0", "-1", "32", str(2**63 - 1), str(-(2**63) + 1), "external", "base64", "[]", '""', "\0"]
    rng, survivors, errors = random.Random(0), [], []
    for _ in range(800):
        tokens = list(rng.choice(programs))
        for at in rng.sample(range(len(tokens)), rng.choice([1, 1, 2])):
            # A token of the same class gets past the grammar, and reaches the type rules.
            alike = [token for token in tokens if re.sub(r"\w+", "", token) == re.sub(r"\w+", "", tokens[at])]
            tokens[at] = rng.choice(rng.choice([alike, alike, extremes, rng.choice(programs)]))
        try:
            survivors.append(parse("".join(tokens), "f.moir"))
        except IRError as error:
            errors.append(str(error))
    assert min(len(survivors), len(errors)) > 50
    assert all(re.fullmatch(r"f\.moir:\d+: [^\n]+", error) for error in errors)
    for graph in survivors:
        verify(graph)
        assert str(parse(str(graph))) == str(graph)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%y = fused_loop %x body=(%x: f32[3]) {\n%z = exp %x\nreturn %z\n}", "like the operands"),
        ("%y = fused_loop %x body=(%a: f32[2,2]) {\n%z = exp %x\nreturn %z\n}", "%x is not defined"),
        ("%y = fused_loop %x body=(%x: f32[2,2]) {\n%z = matmul %x, %x\nreturn %z\n}", "pointwise"),
        ("%y = fused_product %x body=(%x: f32[2,2]) {\nreturn %x\n}", "last op"),
        ("%y = fused_loop %x body=(%x: f32[2,2]) {\n" * 10_000, "nested past the limit of 48"),
        ("plan choices=" + "[" * 10_000, "nested past the limit of 48"),
        ("plan choices=[{kind=level}]", "missing required field"),
        ("plan choices=[{kind=levle key=a name=int8}]", "kind"),
        ("plan guard={outptus=[1]}", "did you mean 'outputs'"),
        ("plan guard={sites=[{key=a limits=[1,1,1,1] depths=[0,0]}]}", "depths"),
        *(
            (
                f"%y = fused_product %x body=(%x: f32[2,2]) {{\n%p = matmul %x, %x\n%z = {op}\nreturn %z\n}}",
                "only `addend",
            )
            for op in ("exp %p", "subtract %p, %x", "multiply %p, %x", "add %p, %p")
        ),
        *(
            (f"%y = band %x body=(%x: {tile}) {{\n%z = exp %x\nreturn %z\n}} shape={shape} axis=0", "must be tiles")
            for tile, shape in (("f32[1,2]", "[800,2]"), ("f64[1,2]", "[2,2]"), ("f32[1,1]", "[2,2]"))
        ),
        ("plan choises=[]", "a plan has no 'choises'"),
        ("(%a) = panel_lu %x", "list of 1 results"),
        ("(%a, %a) = panel_lu %x", "defined twice"),
    ],
    ids=lambda value: value[:24],
)
def test_a_faulty_region_plan_or_list_of_results_names_its_line(body, message):
    with pytest.raises(motune.MotuneError, match=rf"<text>:\d+: .*{message}"):
        motune.parse(f"moir 2\ngraph f(%x: f32[2,2]) {{\n{body}\nreturn\n}}")


def test_the_bundles_of_version_1_become_named_results():
    lines = "%b = panel_lu %x : u8[128]\n%p = extract %b offset=64 dtype=i64 shape=[2]\nreturn %p"
    assert "(%0, %1) = panel_lu %x\n  return %1" in str(motune.parse(f"moir 1\ngraph f(%x: f32[2,2]) {{\n{lines}\n}}"))


def test_a_tally_cannot_add_to_an_argument():
    graph = motune.parse("moir 1\ngraph f(%x: f32[2], %c: f64[]) {\n%y = tally %x, %x, %c\nreturn %y\n}")
    with pytest.raises(motune.MotuneError, match="must be a `cell`"):
        motune.compile(graph, (np.ones(2, np.float32), np.zeros(())))
